//! The CUDA back end: a family turns a problem into a program, which is compiled and launched.

mod backend;
pub mod compiler;
pub mod costs;
pub mod driver;
pub mod families;
mod modules;
pub(crate) mod plan_as;
pub mod program;

pub use backend::CudaBackend;
pub use driver::{flush_kernel, loaded_kernels};
