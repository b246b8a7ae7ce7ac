//! Tiles are guessed for a typical size of the problem's class, so that a layer needs few kernels.

use super::target::{Target, UNIT_BYTES, unit_elements, uses_tensor_cores};
use crate::backend::Sizes;
use crate::problem::{Axis, ConvLayout, ConvProblem, MatmulProblem, Problem};

/// The typical output images have this many pixels, times a power of [`CLASS_RATIO`].
const SMALLEST_CLASS: f64 = 14.0 * 14.0;
const CLASS_RATIO: f64 = 16.0;
/// A product with more rows is a class of its own.
pub const MOST_CLASS_ROWS: usize = 2048;

/// The problem that stands for this one's class.
pub fn typical(problem: &Problem, target: Target) -> Problem {
    match problem {
        Problem::Conv(conv) => Problem::Conv(typical_conv(conv, target.sizes)),
        Problem::Matmul(matmul) => Problem::Matmul(typical_product(matmul, target)),
        other => *other,
    }
}

/// If sizes vary, the same layer with a typical image and a batch that is a power of two.
fn typical_conv(conv: &ConvProblem, sizes: Sizes) -> ConvProblem {
    let rounded = ConvProblem { batch: conv.batch.next_power_of_two(), ..*conv };
    if sizes == Sizes::Varying { with_typical_image(&rounded, 0.0) } else { *conv }
}

/// What stands for the next class up, for an image that is too wide for its own class's tiles.
pub fn wider(typical: &Problem, sizes: Sizes) -> Option<Problem> {
    let (Problem::Conv(conv), Sizes::Varying) = (typical, sizes) else { return None };
    Some(Problem::Conv(with_typical_image(conv, 1.0)))
}

/// The same layer on the square image of the class that is `above` the nearest.
fn with_typical_image(conv: &ConvProblem, above: f64) -> ConvProblem {
    let class = (conv.output_pixels() as f64 / SMALLEST_CLASS).log(CLASS_RATIO).round().max(0.0);
    let varies = |axis: &Axis| axis.input > 1 && axis.output() > 1;
    let rank = conv.axes.iter().filter(|axis| varies(axis)).count().max(1);
    let side =
        (SMALLEST_CLASS * CLASS_RATIO.powf(class + above)).powf(1.0 / rank as f64).round() as usize;
    let mut typical = *conv;
    for axis in typical.axes.iter_mut().filter(|axis| varies(axis)) {
        let input = (side * axis.stride + axis.reach()).saturating_sub(2 * axis.padding);
        // A vast stride must not make a vast image.
        axis.input = input.clamp(2, 128 * axis.input);
    }
    typical.input = dense_like(&conv.input, typical.input_shape());
    typical.output = dense_like(&conv.output, typical.output_shape());
    typical
}

/// Keeps the order of the dimensions, and the step between the closest elements.
fn dense_like(layout: &ConvLayout, shape: [usize; 5]) -> ConvLayout {
    let mut order: Vec<usize> = (0..5).filter(|&i| layout.strides[i] > 0).collect();
    order.sort_by_key(|&i| layout.strides[i]);
    let mut dense = *layout;
    for pair in order.windows(2) {
        dense.strides[pair[1]] = dense.strides[pair[0]].saturating_mul(shape[pair[0]]);
    }
    dense
}

/// The product with the most rows of its class. Guessing for that one keeps a layer on a few
/// kernels, whatever row counts it sees.
fn typical_product(matmul: &MatmulProblem, target: Target) -> MatmulProblem {
    // A weight gradient's rows are the layer's own, and its depth is what varies.
    if [matmul.input, matmul.weight].iter().all(|it| it.outer_stride == 1 && it.depth_stride > 1) {
        return *matmul;
    }
    let are_aligned = [matmul.input, matmul.weight].iter().all(|it| {
        let pitch = it.outer_stride.max(it.depth_stride);
        it.alignment == UNIT_BYTES && pitch.is_multiple_of(unit_elements(matmul.numerics))
    });
    let classes: &[usize] = match uses_tensor_cores(matmul.numerics) && matmul.row_norm.is_none() {
        // `wgmma` multiplies 64 rows at the least, and `mma.sync` 16.
        // The registry keeps each bucket of more rows on one guess. That makes one more kernel, for
        // which a layer has room unless it needs a copy.
        true if target.gpu.is_hopper() && target.sizes == Sizes::Fixed && are_aligned => &[1, 64],
        true if target.gpu.is_hopper() => &[1, 64, 128, 256, 1024, MOST_CLASS_ROWS],
        true => &[1, 16, 64, 256, 1024, MOST_CLASS_ROWS],
        false => &[1, 4, 16, 128, 512, MOST_CLASS_ROWS],
    };
    let rows = classes.iter().copied().find(|&rows| rows >= matmul.rows).unwrap_or(matmul.rows);
    let mut input = matmul.input;
    if input.outer_stride == 1 {
        // A transposed input's lines grow with the rows, and stay as aligned as they were.
        input.depth_stride += (rows - matmul.rows).next_multiple_of(8) * input.depth_stride.min(1);
    }
    MatmulProblem { rows, input, ..*matmul }
}
