//! Linear layers and gated projections. Their backward products are the same on transposed views.

use serde::{Deserialize, Serialize};

use super::{Activation, Numerics, Operand, span};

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

/// `act(x @ weight.T + bias)`, times `x @ up_weight.T + up_bias` when gated.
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
    /// Applied to the first product.
    pub activation: Activation,
    /// Also writes [`Operand::PreActivation`], and [`Operand::Up`] when gated, for a backward pass.
    pub saves_products: bool,
}

impl MatmulProblem {
    /// 2 for a gated projection, otherwise 1.
    pub fn products(&self) -> usize {
        1 + usize::from(self.up_weight.is_some())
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
            Operand::PreActivation if self.saves_products => result,
            Operand::Up if self.saves_products && self.up_weight.is_some() => result,
            _ => 0,
        }
    }
}
