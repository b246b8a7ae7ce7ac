//! The operators. Each states its schema, its checks, its problem and its derivatives once, here, in
//! terms of a [`Framework`]. Nothing in this folder knows how that reaches libtorch.

mod argument;
mod aten;
mod bilinear;
mod conv;
mod epilogue_grad;
mod forecast;
mod framework;
mod intercepted;
mod list;
mod matmul;
mod norm;
mod operator;
mod pointwise;
mod rms_norm;
mod steps;
mod submission;
mod tensor;
#[cfg(test)]
mod tests;

pub use argument::{Named, refusal};
pub use forecast::forecast;
pub use framework::{
    Arithmetic, Backward, CheckedProblem, Formula, Framework, IValue, Precision, Tensors,
};
pub use intercepted::{AtenOperator, AtenSettings, AtenSubject, aten_operator};
pub use list::{operator_named, operators};
pub use operator::Operator;
pub use tensor::{Description, Dims, Location, Tensor};
