//! What to compute, with everything that a kernel's choice depends on and no addresses.

mod conv;
mod epilogue_grad;
mod matmul;
mod scalar;

pub use conv::{Axis, ConvLayout, ConvPass, ConvProblem};
pub use epilogue_grad::EpilogueGradProblem;
pub use matmul::{MatmulProblem, MatrixLayout};
pub use scalar::{Activation, DType, Numerics};

use serde::{Deserialize, Serialize};

/// Alignment past this many bytes changes no kernel, so layouts record no more.
pub const MAX_ALIGNMENT: usize = 16;

/// One call's work. No size is 0, and every size is below 2^31.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Problem {
    /// One pass of a convolution.
    Conv(ConvProblem),
    /// A linear layer, a gated projection, or a product in their backward passes.
    Matmul(MatmulProblem),
    /// The rest of a backward pass: through the bias, the activation and the gate.
    EpilogueGrad(EpilogueGradProblem),
}

impl Problem {
    /// The element type and the rules of arithmetic.
    pub fn numerics(&self) -> Numerics {
        match self {
            Self::Conv(conv) => conv.numerics,
            Self::Matmul(matmul) => matmul.numerics,
            Self::EpilogueGrad(epilogue) => epilogue.numerics,
        }
    }

    /// Whether there is more than one way to run it.
    pub fn is_tunable(&self) -> bool {
        !matches!(self, Self::EpilogueGrad(_))
    }
}

/// The part that a tensor plays in a problem.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Operand {
    /// A convolution's input side, which the data gradient writes; a product's `x`.
    Input,
    /// A convolution's filters, which the weight gradient writes; a product's (first) weight.
    Weight,
    /// A convolution's output side, which both gradients read; a product's result.
    Output,
    /// One contiguous value for each output channel or column.
    Bias,
    /// A gated projection's second weight.
    UpWeight,
    /// A gated projection's second bias.
    UpBias,
    /// Receives `x @ weight.T + bias`, laid out like the result.
    PreActivation,
    /// Receives `x @ up_weight.T + up_bias`, laid out like the result.
    Up,
    /// Receives the gradient of [`Operand::PreActivation`].
    PreActivationGrad,
    /// Receives the gradient of [`Operand::Up`].
    UpGrad,
}

impl Operand {
    /// How many parts there are.
    pub const COUNT: usize = Self::UpGrad as usize + 1;
}

/// The number of elements from a tensor's first to just past its last.
fn span(sizes: &[usize], strides: &[usize]) -> usize {
    1 + sizes.iter().zip(strides).map(|(size, stride)| (size - 1) * stride).sum::<usize>()
}
