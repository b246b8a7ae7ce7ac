//! Problems as the operators would make them.

use crate::problem::{
    Axis, ConvLayout, ConvPass, ConvProblem, DType, MatmulProblem, MatrixLayout, Numerics, Problem,
};

const NUMERICS: Numerics = Numerics { dtype: DType::Float32, tf32: false, deterministic: false };

/// A padded 3x3 convolution of contiguous tensors.
pub fn conv(batch: usize, channels: usize, height: usize, width: usize) -> ConvProblem {
    let contiguous = |shape: [usize; 5]| ConvLayout {
        strides: std::array::from_fn(|at| stride(shape[at], shape[at + 1..].iter().product())),
        alignment: 16,
    };
    let axis = |input| Axis { input, filter: 3, padding: 1, ..Axis::UNIT };
    ConvProblem {
        pass: ConvPass::Forward,
        numerics: NUMERICS,
        batch,
        groups: 1,
        in_channels: channels,
        out_channels: channels,
        axes: [Axis::UNIT, axis(height), axis(width)],
        has_bias: false,
        prologue: Default::default(),
        epilogue: Default::default(),
        input: contiguous([batch, channels, 1, height, width]),
        weight: contiguous([channels, channels, 1, 3, 3]),
        output: contiguous([batch, channels, 1, height, width]),
    }
}

/// One layer, at a batch and an image size.
pub fn image(batch: usize, size: usize) -> Problem {
    Problem::Conv(conv(batch, 8, size, size))
}

pub fn linear(rows: usize, columns: usize, depth: usize) -> Problem {
    let layout = |outer| matrix(stride(outer, depth), stride(depth, 1));
    product([rows, columns, depth], layout(rows), layout(columns))
}

/// The weight's gradient of a linear layer.
pub fn weight_grad(rows: usize, columns: usize, depth: usize) -> Problem {
    let layout = |outer| matrix(stride(outer, 1), stride(rows, outer));
    product([columns, depth, rows], layout(columns), layout(depth))
}

fn product(sizes: [usize; 3], input: MatrixLayout, weight: MatrixLayout) -> Problem {
    let [rows, columns, depth] = sizes;
    Problem::Matmul(MatmulProblem {
        numerics: NUMERICS,
        rows,
        columns,
        depth,
        input,
        weight,
        up_weight: None,
        has_bias: false,
        has_up_bias: false,
        epilogue: Default::default(),
        row_norm: None,
    })
}

fn matrix(outer_stride: usize, depth_stride: usize) -> MatrixLayout {
    MatrixLayout { outer_stride, depth_stride, alignment: 16 }
}

fn stride(size: usize, stride: usize) -> usize {
    if size == 1 { 0 } else { stride }
}
