//! Coarser views of a problem. A plan's key is the problem itself; these decide what plans share.
//!
//! Each is a `Problem` with some fields rounded or blanked, and is only ever compared.

use crate::backend::Sizes;
use crate::problem::{ConvLayout, ConvProblem, MatmulProblem, MatrixLayout, Problem};

/// Blanks the batch or the rows. Problems that are then equal share kernels with fixed sizes.
pub fn shape(problem: &Problem) -> Problem {
    with_batch(problem, |_| 0)
}

/// Blanks all that changes from call to call of one layer.
pub fn layer(problem: &Problem) -> Problem {
    shape(&with_sizes(problem, |_| 0))
}

/// Rounds run-time values up to powers of two. Problems that are then equal share a tuning result.
pub fn bucket(problem: &Problem, sizes: Sizes) -> Problem {
    let round = usize::next_power_of_two;
    let sized = match (problem, sizes) {
        (Problem::Matmul(matmul), _) if sums_over_rows(matmul) => with_sizes(problem, round),
        (_, Sizes::Varying) => with_sizes(problem, round),
        (_, Sizes::Fixed) => *problem,
    };
    // A bias costs too little to change which kernel is fastest.
    match with_batch(&sized, round) {
        Problem::Conv(conv) => Problem::Conv(ConvProblem { has_bias: false, ..conv }),
        Problem::Matmul(matmul) => {
            Problem::Matmul(MatmulProblem { has_bias: false, has_up_bias: false, ..matmul })
        }
        untunable => untunable,
    }
}

/// Problems that are then equal share a guess. A weight gradient's rows are its layer's own.
pub fn guess(problem: &Problem, sizes: Sizes) -> Problem {
    match (bucket(problem, sizes), problem) {
        (Problem::Matmul(rounded), Problem::Matmul(own)) if sums_over_rows(own) => {
            Problem::Matmul(MatmulProblem { rows: own.rows, ..rounded })
        }
        (rounded, _) => rounded,
    }
}

fn with_batch(problem: &Problem, change: fn(usize) -> usize) -> Problem {
    let mut problem = *problem;
    match &mut problem {
        Problem::Conv(conv) => {
            conv.batch = change(conv.batch);
            // A batch of one has no stride, and is no new shape for that.
            (conv.input.strides[0], conv.output.strides[0]) = (0, 0);
        }
        Problem::Matmul(matmul) => {
            matmul.rows = change(matmul.rows);
            if matmul.input.outer_stride == matmul.depth {
                matmul.input.outer_stride = 0;
            }
        }
        Problem::Pointwise(_) => {}
    }
    problem
}

/// Changes the image's size, and keeps of the strides that follow it only which way they run.
fn with_sizes(problem: &Problem, change: fn(usize) -> usize) -> Problem {
    let image_order = |layout: &mut ConvLayout| {
        layout.strides = [0, usize::from(layout.strides[1] == 1), 0, 0, 0];
    };
    let matrix_order = |layout: &mut MatrixLayout| {
        (layout.outer_stride, layout.depth_stride) = (0, usize::from(layout.depth_stride == 1));
    };
    let mut problem = *problem;
    match &mut problem {
        Problem::Conv(conv) => {
            conv.axes.iter_mut().for_each(|axis| axis.input = change(axis.input));
            image_order(&mut conv.input);
            image_order(&mut conv.output);
        }
        Problem::Matmul(matmul) => {
            if sums_over_rows(matmul) {
                matmul.depth = change(matmul.depth);
                matrix_order(&mut matmul.weight);
            }
            matrix_order(&mut matmul.input);
        }
        Problem::Pointwise(_) => {}
    }
    problem
}

/// Whether this has the form of a weight's gradient, whose depth is the layer's row count.
fn sums_over_rows(matmul: &MatmulProblem) -> bool {
    matmul.input.outer_stride <= 1 && matmul.weight.outer_stride <= 1
}
