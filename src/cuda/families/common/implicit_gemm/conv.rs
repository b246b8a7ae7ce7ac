//! The host's side of `common/implicit_gemm/conv.cuh`: a pass of a convolution as a product.

use crate::backend::Sizes;
use crate::cuda::families::common::factor::Access;
use crate::cuda::families::common::target::{
    Target, UNIT_BYTES, common_power_of_two, unit_elements,
};
use crate::cuda::program::LaunchBuilder;
use crate::problem::{Axis, ConvLayout, ConvPass, ConvProblem, DType, Operand};

/// Half of the narrowest tile.
const MOST_FOLDED_CHANNELS: usize = 8;

/// How a product's indices name a convolution's pixels and taps.
#[derive(Debug, Clone, Copy)]
pub struct ConvIndexing {
    pub conv: ConvProblem,
    /// Rows, columns and depth.
    pub sizes: [usize; 3],
    pub access: [Access; 2],
    form: ConvForm,
    pixels: [usize; 3],
    taps: [usize; 3],
    tap_channels: usize,
    /// How many channels vary faster than the taps.
    channel_run: usize,
}

/// The products of `common/implicit_gemm/conv.cuh`, by their names there.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum ConvForm {
    Forward,
    WeightGrad,
    InputGrad,
    FoldedGrad,
    PatchGrad,
}

impl ConvForm {
    fn of(conv: &ConvProblem) -> Self {
        let tiles = |axis: &Axis| {
            (axis.filter, axis.padding, axis.dilation) == (axis.stride, 0, 1)
                && axis.input.is_multiple_of(axis.stride)
        };
        match conv.pass {
            ConvPass::Forward => Self::Forward,
            ConvPass::WeightGrad => Self::WeightGrad,
            ConvPass::InputGrad if conv.taps() > 1 && conv.axes.iter().all(tiles) => {
                Self::PatchGrad
            }
            ConvPass::InputGrad if folds(conv) => Self::FoldedGrad,
            ConvPass::InputGrad => Self::InputGrad,
        }
    }
}

/// Whether a data gradient's phases should be rows. The other types have the flat form for that,
/// or must not multiply by zero weights.
fn folds(conv: &ConvProblem) -> bool {
    let overlaps = |it: &Axis| it.dilation == 1 && it.filter >= it.stride && it.padding < it.filter;
    (conv.numerics.dtype, conv.numerics.tf32) == (DType::Float32, false)
        && conv.in_channels <= MOST_FOLDED_CHANNELS
        && conv.axes.iter().all(overlaps)
        && conv.axes.iter().any(|axis| axis.stride > 1)
}

impl ConvIndexing {
    pub fn describe(&self, launch: &mut LaunchBuilder) {
        let conv = &self.conv;
        let each = |value: fn(&Axis) -> usize| conv.axes.each_ref().map(value);
        launch
            .define("FORM_OF_PRODUCT", format_args!("{:?}", self.form))
            .pointer("input", "const Element", Operand::Input)
            .pointer("weight", "const Element", Operand::Weight)
            .pointer("output", "const Element", Operand::Output)
            .fixed("in_channels", conv.in_channels)
            .fixed("out_channels", conv.out_channels)
            .fixed("tap_channels", self.tap_channels)
            .fixed("channel_run", self.channel_run)
            .fixed_list("taps", &self.taps)
            .fixed_list("filter", &each(|axis| axis.filter))
            .fixed_list("stride", &each(|axis| axis.stride))
            .fixed_list("padding", &each(|axis| axis.padding))
            .fixed_list("dilation", &each(|axis| axis.dilation))
            .fixed_list("tap_step", &each(tap_step))
            .fixed_list("output_step", &each(|axis| tap_step(axis) * axis.dilation / axis.stride))
            .fixed_list("weight_stride", &conv.weight.strides)
            .divisor_list("phases", &each(phases))
            .divisor_list("pixels", &self.pixels)
            .size_list("input_size", &each(|axis| axis.input))
            .size_list("output_size", &each(Axis::output))
            .strides("input_stride", &conv.input.strides)
            .strides("output_stride", &conv.output.strides);
    }

    /// The depth comes in runs of this many evenly spaced elements.
    pub fn depth_run(&self, sizes: Sizes) -> usize {
        match (self.form, sizes) {
            (ConvForm::WeightGrad, Sizes::Fixed) => self.pixels[2],
            (ConvForm::WeightGrad, Sizes::Varying) => 1,
            (ConvForm::PatchGrad, _) => self.conv.out_channels,
            _ => self.channel_run,
        }
    }

    pub fn phases(&self) -> usize {
        match self.form {
            ConvForm::InputGrad => self.conv.axes.iter().map(phases).product(),
            _ => 1,
        }
    }

    /// The share of the depth that kernels multiply. They skip a phase's missing taps if those come
    /// in whole stages.
    pub fn density(&self) -> f64 {
        let taps = self.phases() * self.taps.iter().product::<usize>();
        let skips = self.channel_run.is_multiple_of(32);
        if skips { (self.conv.taps() as f64 / taps as f64).min(1.0) } else { 1.0 }
    }

    /// Whether each even row of the result is followed in memory by the next.
    pub fn rows_adjoin(&self) -> bool {
        let ConvProblem { input, weight, output, axes, .. } = &self.conv;
        match self.form {
            ConvForm::Forward => output.strides[1] == 1,
            ConvForm::WeightGrad => weight.strides[0] == 1,
            ConvForm::InputGrad => input.strides[1] == 1,
            ConvForm::FoldedGrad => false,
            ConvForm::PatchGrad if self.channel_run > 1 => self.channel_run.is_multiple_of(2),
            ConvForm::PatchGrad => input.strides[4] == 1 && axes[2].filter.is_multiple_of(2),
        }
    }
}

/// A bound on the offsets of all three tensors, padding included.
pub fn largest_offset(conv: &ConvProblem) -> usize {
    let beyond = |layout: &ConvLayout| {
        let margins = conv.axes.iter().map(|axis| axis.padding + axis.reach() + axis.stride);
        let offsets = margins.zip(&layout.strides[2..]).map(|(m, s)| m.saturating_mul(*s.max(&1)));
        offsets.fold(0, usize::saturating_add)
    };
    let input = conv.span(Operand::Input).saturating_add(beyond(&conv.input));
    let output = conv.span(Operand::Output).saturating_add(beyond(&conv.output));
    input.max(output).max(conv.span(Operand::Weight))
}

/// The distance between the taps that reach one phase of the input.
fn tap_step(axis: &Axis) -> usize {
    axis.stride / num_integer::gcd(axis.stride, axis.dilation)
}

fn phases(axis: &Axis) -> usize {
    axis.stride.min(axis.input)
}

impl ConvIndexing {
    /// See the table in `common/implicit_gemm/conv.cuh`. With `stage_depth`, a depth of channels and taps
    /// is ordered so that each stage has few taps, and the next stage reads the same channels.
    pub fn new(conv: &ConvProblem, stage_depth: Option<usize>, target: Target) -> Self {
        let each = |value: fn(&Axis) -> usize| conv.axes.each_ref().map(value);
        let form = ConvForm::of(conv);
        let (pixels, taps, tap_channels, gathered) = match form {
            ConvForm::InputGrad => (
                each(|axis| axis.input.div_ceil(axis.stride)),
                each(|axis| axis.filter.div_ceil(tap_step(axis))),
                conv.out_channels,
                conv.output,
            ),
            ConvForm::FoldedGrad => (
                each(|axis| (axis.input + axis.padding).div_ceil(axis.stride)),
                each(|axis| axis.filter.div_ceil(axis.stride)),
                conv.out_channels,
                conv.output,
            ),
            _ => (each(Axis::output), each(|axis| axis.filter), conv.in_channels, conv.input),
        };
        let unit = unit_elements(conv.numerics);
        let in_units = |layout: &ConvLayout, channels: usize| {
            let mut strides = layout.strides;
            std::mem::take(&mut strides[1]) == 1
                && layout.alignment == UNIT_BYTES
                && strides.iter().chain([&channels]).all(|size| size % unit == 0)
        };
        let channels_last = gathered.strides[1] == 1 && tap_channels > 1;
        let sums_filters = matches!(form, ConvForm::InputGrad | ConvForm::FoldedGrad);
        let staged = stage_depth
            .map(|depth| common_power_of_two(depth, [tap_channels]))
            .filter(|&run| run >= unit && (form == ConvForm::Forward || sums_filters));
        let channels_first = channels_last || sums_filters;
        let channel_run = staged.unwrap_or(if channels_first { tap_channels } else { 1 });
        let pixel_count = conv.batch * pixels.iter().product::<usize>();
        let window = tap_channels * taps.iter().product::<usize>();
        let along = |depth| if depth { Access::AlongDepth } else { Access::AlongOuter };
        let windows = match in_units(&gathered, tap_channels) {
            true => Access::Units,
            false => along(channels_last),
        };
        let (rows, columns, depth, access) = match form {
            ConvForm::Forward => {
                let filters = match channel_run > 1 && (channels_first || conv.taps() > 1) {
                    true => in_units(&conv.weight, conv.in_channels),
                    false => are_dense_units(conv),
                };
                let filters =
                    if filters { Access::Units } else { along(conv.weight.strides[0] != 1) };
                (conv.out_channels, pixel_count, window, [filters, windows])
            }
            ConvForm::PatchGrad => {
                let gradient = match in_units(&conv.output, conv.out_channels) {
                    true => Access::Units,
                    false => along(conv.output.strides[1] == 1),
                };
                let filters = along(conv.weight.strides[0] == 1);
                (window, pixel_count, conv.out_channels, [filters, gradient])
            }
            ConvForm::InputGrad => {
                let filters = along(conv.weight.strides[0] == 1);
                (conv.in_channels, pixel_count, window, [filters, windows])
            }
            ConvForm::FoldedGrad => {
                let rows = conv.axes.iter().fold(conv.in_channels, |rows, it| rows * it.stride);
                (rows, pixel_count, window, [along(conv.weight.strides[0] == 1), windows])
            }
            ConvForm::WeightGrad => {
                let in_planes = |layout, shape| {
                    target.sizes == Sizes::Fixed && is_run_of_units(layout, &shape, 2, unit)
                };
                let gradient = match in_planes(&conv.output, conv.output_shape()) {
                    true => Access::Units,
                    false => along(conv.output.strides[1] != 1),
                };
                let pointwise = conv.axes.iter().all(Axis::is_pointwise);
                let input = match pointwise && in_planes(&conv.input, conv.input_shape()) {
                    true => Access::Units,
                    false => along(!channels_last),
                };
                (conv.out_channels, window, pixel_count, [gradient, input])
            }
        };
        let sizes = [rows, columns, depth];
        Self { conv: *conv, sizes, access, form, pixels, taps, tap_channels, channel_run }
    }
}

/// Whether each filter is a run of whole, aligned units.
fn are_dense_units(conv: &ConvProblem) -> bool {
    is_run_of_units(&conv.weight, &conv.weight_shape(), 1, unit_elements(conv.numerics))
}

/// Whether the dimensions from `first` on make runs of whole, aligned units.
fn is_run_of_units(layout: &ConvLayout, shape: &[usize; 5], first: usize, unit: usize) -> bool {
    let mut run = 1;
    for (&size, &stride) in shape[first..].iter().zip(&layout.strides[first..]).rev() {
        if size > 1 && stride != run {
            return false;
        }
        run *= size;
    }
    layout.alignment == UNIT_BYTES
        && layout.strides[..first].iter().chain([&run]).all(|size| size % unit == 0)
}
