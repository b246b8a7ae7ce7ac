//! The CUDA back end: a family turns a problem into a program, which is compiled and launched.

mod backend;
pub mod compiler;
pub mod driver;
pub mod families;
mod launch;
mod modules;
pub mod program;
pub mod sources;
mod timer;

pub use backend::CudaBackend;
pub use modules::loaded_kernels;
pub use timer::flush_kernel;
