//! The kernel families: which configurations suit a problem, and the program that each one makes.
//!
//! A family is a folder here, one in `kernels/`, and a line in the list below. What several share
//! is in [`common`].

mod ampere_conv;
mod ampere_matmul;
mod ampere_weight_grad;
mod common;
mod direct;
mod hopper_conv;
mod hopper_matmul;
mod hopper_patch_grad;
mod hopper_thirds;
mod hopper_weight_grad;
mod list;
mod pointwise;
mod portable;
mod selection;
mod stream;
mod unfused;

pub use self::list::{Config, program, sources};
pub use self::selection::{candidates, claims, cycles};
