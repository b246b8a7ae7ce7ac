//! The convolutions that are one product of matrices or windows.

use super::phases::Phases;
use super::product::{Product, Side, Source, is_readable, line_elements};
use super::weight_grad;
use super::windows::{Sweep, Windows};
use crate::backend::Sizes;
use crate::cuda::families::epilogue::{Epilogue, fewest_splits};
use crate::cuda::families::factor::Factor;
use crate::cuda::families::repack::{Copies, Dimension, Matrix};
use crate::cuda::families::unit_elements;
use crate::problem::{Axis, ConvLayout, ConvPass, ConvProblem, MatrixLayout, Numerics, Operand};

/// One of a convolution's three tensors.
#[derive(Debug, Clone, Copy)]
pub struct Tensor {
    pub operand: Operand,
    pub numerics: Numerics,
    pub layout: ConvLayout,
    pub shape: [usize; 5],
}

impl Tensor {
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

    /// Its windows, if TMA can gather them in place.
    pub fn windows(&self, sweeps: [Sweep; 3]) -> Option<Windows> {
        windows_of(&self.pixels().as_factor()?, self.shape[0], sweeps)
    }

    /// A weight as `[filter, (tap, channel)]`, with a multiple of `multiple` channels to each tap.
    /// It is copied unless it lies so.
    fn filters(&self, multiple: usize, copies: &mut Copies) -> Factor {
        let [filters, channels, ..] = self.shape;
        let lies_so = self.is_channels_last() && channels.is_multiple_of(multiple);
        let in_place = self.pixels().as_factor().filter(|taps| lies_so && is_readable(taps, false));
        let taps = in_place.unwrap_or_else(|| copies.pack(&self.pixels(), false, multiple));
        let depth = taps.outer / filters * channels.next_multiple_of(multiple);
        let layout = MatrixLayout { outer_stride: depth, ..taps.layout };
        Factor { outer: filters, depth, layout, ..taps }
    }
}

/// The windows of `[pixel of the batch, channel]`, if TMA can gather them.
pub fn windows_of(pixels: &Factor, batch: usize, sweeps: [Sweep; 3]) -> Option<Windows> {
    let Factor { buffer, numerics, depth: channels, layout, .. } = *pixels;
    let windows = Windows { buffer, numerics, batch, channels, pitch: layout.outer_stride, sweeps };
    (pixels.outer > 1 && is_readable(pixels, false) && windows.are_readable()).then_some(windows)
}

impl Product {
    /// The product that a convolution is, if there is one.
    pub fn of_conv(conv: &ConvProblem, sizes: Sizes) -> Option<Self> {
        let [input, _, output] = Tensor::all(conv);
        let (product, name) = match conv.pass {
            _ if conv.groups > 1 => return None,
            ConvPass::Forward if output.is_channels_last() => {
                (forward(conv)?, "hopper_matmul_conv_forward")
            }
            ConvPass::InputGrad if input.is_channels_last() => {
                (input_grad(conv)?, "hopper_matmul_conv_input_grad")
            }
            ConvPass::WeightGrad => {
                (weight_grad::product(conv, sizes)?, "hopper_matmul_conv_weight_grad")
            }
            _ => return None,
        };
        let fits = product.rows.max(product.columns).max(product.depth) < 1 << 30
            && product.epilogue.workspace_limit > 0;
        fits.then_some(Self { name, ..product })
    }
}

fn forward(conv: &ConvProblem) -> Option<Product> {
    let [input, weight, _] = Tensor::all(conv);
    let epilogue = Epilogue::of_conv(conv);
    if conv.axes.iter().all(Axis::is_pointwise) {
        let factors = [input.pixels().as_factor()?, weight.pixels().as_factor()?];
        return Some(Product::of_factors(&factors, epilogue));
    }
    let windows = input.windows(conv.axes.each_ref().map(Sweep::of))?;
    let mut copies = Copies::default();
    let filters = weight.filters(line_elements(conv.numerics), &mut copies);
    let sides = [Side::of_windows(windows), Side::of(filters, false)];
    Some(Product::new(conv.numerics, &sides, filters.depth, epilogue, copies))
}

fn input_grad(conv: &ConvProblem) -> Option<Product> {
    let [_, weight, gradient] = Tensor::all(conv);
    let epilogue = Epilogue::of_conv(conv);
    if conv.axes.iter().all(Axis::is_pointwise) {
        let factors = [gradient.pixels().as_factor()?, weight.pixels().as_factor()?.transposed()];
        return Some(Product::of_factors(&factors, epilogue));
    }
    let (phases, unit) = (Phases::of(conv)?, unit_elements(conv.numerics));
    let windows = gradient.windows(phases.sweeps)?;
    let depth = conv.taps() * windows.padded_channels();
    let cannot_split = phases.count() > 1 && fewest_splits(conv.numerics, depth) > 1;
    if cannot_split || !conv.in_channels.is_multiple_of(unit) {
        return None;
    }
    let mut copies = Copies::default();
    let source = Source::Filters(weight.filters(unit, &mut copies), conv.in_channels);
    let sides =
        [Side::of_windows(windows), Side { source, transposed: true, outer: conv.in_channels }];
    let product = Product::new(conv.numerics, &sides, depth, epilogue, copies);
    Some(Product { phases: Some(phases), ..product })
}
