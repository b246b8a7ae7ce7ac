//! A convolution's tensors as matrices.

use super::factor::Factor;
use super::packing::{Dimension, Matrix};
use crate::problem::{Axis, ConvLayout, ConvPass, ConvProblem, Numerics, Operand};

/// The bytes of the input that a stride skips in whole sectors, so that they are not read.
pub fn skipped_bytes(conv: &ConvProblem) -> usize {
    let bytes = conv.numerics.dtype.bytes();
    let read = conv.axes.iter().zip(&conv.input.strides[2..]).map(|(axis, stride)| {
        let skips = conv.pass != ConvPass::InputGrad && stride * bytes >= 32;
        if skips { (axis.filter as f64 / axis.stride as f64).min(1.0) } else { 1.0 }
    });
    let elements = conv.input_shape().iter().product::<usize>().min(conv.span(Operand::Input));
    ((elements * bytes) as f64 * (1.0 - read.product::<f64>())) as usize
}

/// One of a convolution's three tensors.
#[derive(Debug, Clone, Copy)]
pub struct ConvTensor {
    pub operand: Operand,
    pub numerics: Numerics,
    pub layout: ConvLayout,
    pub shape: [usize; 5],
}

impl ConvTensor {
    /// The input, the weight and the output.
    pub fn all(conv: &ConvProblem) -> [Self; 3] {
        [
            (Operand::Input, conv.input, conv.input_shape()),
            (Operand::Weight, conv.weight, conv.weight_shape()),
            (Operand::Output, conv.output, conv.output_shape()),
        ]
        .map(|(operand, layout, shape)| Self {
            operand,
            numerics: conv.numerics,
            layout,
            shape,
        })
    }

    pub fn dimension(&self, i: usize) -> Dimension {
        Dimension { size: self.shape[i], stride: self.layout.strides[i] }
    }

    /// As a matrix whose columns are the channels, and whose rows are the other dimensions in `order`.
    pub fn by_channels(&self, order: [usize; 4]) -> Matrix {
        let digits = order.map(|i| self.dimension(i));
        Matrix::new(self.operand, self.numerics, self.layout.alignment, digits, self.dimension(1))
    }

    /// As `[pixel of the batch, channel]`.
    pub fn pixels(&self) -> Matrix {
        self.by_channels([0, 2, 3, 4])
    }

    pub fn is_dense(&self, innermost_first: [usize; 5]) -> bool {
        let mut stride = 1;
        innermost_first.into_iter().all(|i| {
            stride *= self.shape[i];
            self.shape[i] == 1 || self.layout.strides[i] * self.shape[i] == stride
        })
    }

    pub fn is_channels_last(&self) -> bool {
        self.is_dense([1, 4, 3, 2, 0])
    }
}

/// The two factors, if it is the forward pass or data gradient of a channels-last 1x1 layer.
pub fn pointwise_factors(conv: &ConvProblem) -> Option<[Factor; 2]> {
    if conv.groups > 1 || !conv.axes.iter().all(Axis::is_pointwise) {
        return None;
    }
    let [input, weight, output] = ConvTensor::all(conv);
    let weight = weight.pixels().as_factor()?;
    let (source, weight, result) = match conv.pass {
        ConvPass::Forward => (input, weight, output),
        ConvPass::InputGrad => (output, weight.transposed(), input),
        ConvPass::WeightGrad => return None,
    };
    Some([source.pixels().as_factor()?, weight]).filter(|_| result.is_channels_last())
}
