//! What to compute, with everything that a kernel's choice depends on and no addresses.

mod activation;
mod conv;
mod fusion;
mod matmul;
mod operand;
mod pointwise;
mod scalar;
mod stored;

pub use activation::Activation;
pub use conv::{Axis, ConvLayout, ConvPass, ConvProblem};
pub use fusion::{Extent, Function, Fusion, LayerSteps, SideTensor, Step, StepIndex};
pub use matmul::{MatmulProblem, MatrixLayout, RowNorm};
pub use operand::{Footprint, MAX_ALIGNMENT, Operand};
pub use pointwise::{DenseShape, PointwiseProblem};
pub use scalar::{DType, Numerics};

use serde::{Deserialize, Serialize};

/// One call's work. No size is 0, and every size is below 2^31.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", remote = "Self")]
#[allow(clippy::large_enum_variant, reason = "a warm call makes one, and must not allocate")]
pub enum Problem {
    /// One pass of a convolution.
    Conv(ConvProblem),
    /// A linear layer, a gated projection, or a product in their backward passes.
    Matmul(MatmulProblem),
    /// Steps with no product.
    Pointwise(PointwiseProblem),
}

impl Problem {
    /// The element type and the rules of arithmetic.
    pub fn numerics(&self) -> Numerics {
        match self {
            Self::Conv(conv) => conv.numerics,
            Self::Matmul(matmul) => matmul.numerics,
            Self::Pointwise(pointwise) => pointwise.numerics,
        }
    }

    /// The steps that make its results.
    pub fn epilogue(&self) -> Fusion {
        match self {
            Self::Conv(conv) => conv.epilogue,
            Self::Matmul(matmul) => matmul.epilogue,
            Self::Pointwise(pointwise) => pointwise.fusion,
        }
    }

    /// The tensor that those steps return.
    pub fn result(&self) -> Operand {
        if let Self::Conv(conv) = self { conv.result() } else { Operand::Output }
    }

    /// Its shape. There is one whenever the steps have tensors of their own.
    pub fn result_shape(&self) -> Option<DenseShape> {
        match self {
            Self::Conv(conv) => conv.dense_shape(conv.result()),
            Self::Matmul(matmul) => Some(matmul.result_shape()),
            Self::Pointwise(pointwise) => Some(pointwise.shape),
        }
    }

    /// Whether there is more than one way to run it.
    pub fn is_tunable(&self) -> bool {
        !matches!(self, Self::Pointwise(_))
    }

    /// Every tensor that it reads or writes.
    pub fn tensors(&self) -> Vec<Footprint> {
        use Operand::*;
        let dtype = self.numerics().dtype;
        let own = [Input, Weight, Output, Bias, UpWeight, UpBias, RowNorm::SCALE].map(|operand| {
            let (span, alignment) = match self {
                Self::Conv(_) if operand == RowNorm::SCALE => (0, 0),
                Self::Conv(conv) => (conv.span(operand), conv.layout(operand).1.alignment),
                Self::Matmul(matmul) => (matmul.span(operand), matmul.alignment(operand)),
                Self::Pointwise(pointwise) => (pointwise.span(operand), MAX_ALIGNMENT),
            };
            let alignment =
                if [Bias, UpBias].contains(&operand) { dtype.bytes() } else { alignment };
            Footprint { operand, dtype, span, alignment, is_written: operand == self.result() }
        });
        let mut tensors: Vec<_> = own.into_iter().filter(|tensor| tensor.span > 0).collect();
        if let Some(shape) = self.result_shape() {
            tensors.extend(shape.footprints(&self.epilogue(), dtype, Epilogue));
        }
        if let Self::Conv(conv) = self
            && let Some(shape) = conv.dense_shape(conv.source())
        {
            tensors.extend(shape.footprints(&conv.prologue, dtype, Prologue));
        }
        tensors
    }
}
