//! Convolution, linear and fused gated projection for libtorch, on kernels tuned for each shape.

#[doc(hidden)]
pub mod backend;
#[cfg(feature = "plugin")]
#[doc(hidden)]
pub mod bridge;
#[doc(hidden)]
pub mod cpu;
#[doc(hidden)]
pub mod cuda;
mod error;
#[cfg(feature = "plugin")]
mod ops;
#[doc(hidden)]
pub mod problem;
mod recent;
#[doc(hidden)]
pub mod registry;
mod report;
mod store;

pub use error::{Error, Result};
pub use problem::Activation;
