//! A problem as one product whose factors lie in aligned *lines*, in place or after copies.
//!
//! `hopper_matmul` reads the lines by TMA, and `ampere_matmul` by `cp.async`.

mod convolution;
mod finish_filters;
mod gemm;
mod phases;
mod problem;
mod reader;
mod tensor;
mod weight_grad;
mod windows;

pub use self::gemm::{Images, LinedGemm, Source};
pub use self::reader::{Reader, pitch};
