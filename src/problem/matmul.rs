//! Linear layers and gated projections. Their backward products are the same on transposed views.

use serde::{Deserialize, Serialize};

use super::operand::span;
use super::{DenseShape, Fusion, Numerics, Operand};

/// Where the elements of a factor lie. A dimension of size 1 has stride 0.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MatrixLayout {
    /// Elements between rows of `x`, or between a weight's output columns.
    pub outer_stride: usize,
    /// Elements between terms of the sum.
    pub depth_stride: usize,
    /// As in [`ConvLayout`](super::ConvLayout).
    pub alignment: usize,
}

/// RMS normalisation of each row of `x`, before the products and with no rounding.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RowNorm {
    /// The bits of the float32 that is added to a row's mean square.
    pub epsilon_bits: u32,
    /// Whether [`RowNorm::SCALE`] then multiplies the row.
    pub has_scale: bool,
}

impl RowNorm {
    /// `[depth]`, contiguous and fully aligned.
    pub const SCALE: Operand = Operand::Prologue(0);

    /// What is added to a row's mean square.
    pub fn epsilon(self) -> f32 {
        f32::from_bits(self.epsilon_bits)
    }
}

/// The epilogue of `x @ weight.T + bias` and, when gated, of `x @ up_weight.T + up_bias`.
///
/// `x` is `[rows, depth]` and the weights are `[columns, depth]`, with any strides. Results are
/// `[rows, columns]`, contiguous and fully aligned.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MatmulProblem {
    /// The element type and the rules of arithmetic.
    pub numerics: Numerics,
    /// M.
    pub rows: usize,
    /// N.
    pub columns: usize,
    /// K, the length of each sum.
    pub depth: usize,
    /// The layout of `x`.
    pub input: MatrixLayout,
    /// The layout of the (first) weight.
    pub weight: MatrixLayout,
    /// The layout of the second weight, which makes this a gated projection.
    pub up_weight: Option<MatrixLayout>,
    /// Whether the first product has a bias.
    pub has_bias: bool,
    /// Whether the second product has a bias.
    pub has_up_bias: bool,
    /// Applied after the biases.
    pub epilogue: Fusion,
    /// Only for a GPU, and factors that are contiguous along the depth.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub row_norm: Option<RowNorm>,
}

impl MatmulProblem {
    /// 2 for a gated projection, otherwise 1.
    pub fn products(&self) -> usize {
        1 + usize::from(self.up_weight.is_some())
    }

    /// Of the result, as one image whose channels are the columns.
    pub fn result_shape(&self) -> DenseShape {
        DenseShape { images: 1, channels: self.columns, pixels: self.rows, channels_last: true }
    }

    /// Of a factor or the result.
    pub fn alignment(&self, operand: Operand) -> usize {
        let layout = match operand {
            Operand::Input => Some(self.input),
            Operand::Weight => Some(self.weight),
            Operand::UpWeight => self.up_weight,
            _ => None,
        };
        layout.map_or(super::MAX_ALIGNMENT, |layout| layout.alignment)
    }

    /// The elements from a tensor's first to just past its last; 0 for one that is absent.
    pub fn span(&self, operand: Operand) -> usize {
        let factor = |outer, layout: MatrixLayout| {
            span(&[outer, self.depth], &[layout.outer_stride, layout.depth_stride])
        };
        let result = self.rows * self.columns;
        match operand {
            Operand::Input => factor(self.rows, self.input),
            Operand::Weight => factor(self.columns, self.weight),
            Operand::UpWeight => self.up_weight.map_or(0, |layout| factor(self.columns, layout)),
            Operand::Output => result,
            Operand::Bias if self.has_bias => self.columns,
            Operand::UpBias if self.has_up_bias => self.columns,
            RowNorm::SCALE if self.row_norm.is_some_and(|norm| norm.has_scale) => self.depth,
            _ => 0,
        }
    }
}
