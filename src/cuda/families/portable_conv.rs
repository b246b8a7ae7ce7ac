//! Convolutions of any type, geometry and strides, on `portable/conv.cu`.

use super::epilogue::Epilogue;
use super::portable::{Access, Product, Tiles};
use super::{Target, UNIT_BYTES, unit_elements};
use crate::Result;
use crate::backend::Sizes;
use crate::cuda::program::Program;
use crate::problem::{Axis, ConvLayout, ConvPass, ConvProblem, Operand};

pub(super) fn candidates(conv: &ConvProblem, target: Target) -> Vec<Tiles> {
    Windows::of(conv, target).product.candidates(target)
}

pub(super) fn program(conv: &ConvProblem, tiles: &Tiles, target: Target) -> Result<Program> {
    let windows = Windows::of(conv, target);
    let largest = largest_offset(conv).max(windows.product.largest_index(tiles));
    let (name, pass) = match conv.pass {
        ConvPass::Forward => ("conv_forward", "Pass::forward"),
        ConvPass::InputGrad => ("conv_input_grad", "Pass::input_grad"),
        ConvPass::WeightGrad => ("conv_weight_grad", "Pass::weight_grad"),
    };
    let each = |value: fn(&Axis) -> usize| conv.axes.each_ref().map(value);
    let mut launch = target.launch(name, "portable/conv.cu", conv.numerics, largest);
    launch
        .constant("PASS", pass)
        .constant("CHANNELS_FIRST", windows.channels_first)
        .pointer("input", "const Element", Operand::Input)
        .pointer("weight", "const Element", Operand::Weight)
        .pointer("output", "const Element", Operand::Output)
        .fixed("in_channels", conv.in_channels)
        .fixed("out_channels", conv.out_channels)
        .fixed("tap_channels", windows.tap_channels)
        .fixed_list("taps", &windows.taps)
        .fixed_list("filter", &each(|axis| axis.filter))
        .fixed_list("stride", &each(|axis| axis.stride))
        .fixed_list("padding", &each(|axis| axis.padding))
        .fixed_list("dilation", &each(|axis| axis.dilation))
        .fixed_list("tap_step", &each(tap_step))
        .fixed_list("output_step", &each(|axis| tap_step(axis) * axis.dilation / axis.stride))
        .fixed_list("weight_stride", &conv.weight.strides)
        .divisor_list("phases", &each(phases))
        .divisor_list("pixels", &windows.pixels)
        .size_list("input_size", &each(|axis| axis.input))
        .size_list("output_size", &each(Axis::output))
        .strides("input_stride", &conv.input.strides)
        .strides("output_stride", &conv.output.strides);
    let mut program = Program::default();
    windows.product.launch(&mut program, launch, tiles, target)?;
    Ok(program)
}

/// A bound on the offsets of all three tensors, padding included.
pub(super) fn largest_offset(conv: &ConvProblem) -> usize {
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

/// A pass as a product: see the table in `portable/conv.cu`.
struct Windows {
    product: Product,
    pixels: [usize; 3],
    taps: [usize; 3],
    tap_channels: usize,
    /// Whether channels vary faster than taps.
    channels_first: bool,
}

impl Windows {
    fn of(conv: &ConvProblem, target: Target) -> Self {
        let each = |value: fn(&Axis) -> usize| conv.axes.each_ref().map(value);
        let (pixels, taps, tap_channels, gathered) = match conv.pass {
            ConvPass::InputGrad => (
                each(|axis| axis.input.div_ceil(axis.stride)),
                each(|axis| axis.filter.div_ceil(tap_step(axis))),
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
        let channels_first = channels_last || conv.pass == ConvPass::InputGrad;
        let pixel_count = conv.batch * pixels.iter().product::<usize>();
        let window = tap_channels * taps.iter().product::<usize>();
        let along = |depth| if depth { Access::AlongDepth } else { Access::AlongOuter };
        let windows = match in_units(&gathered, tap_channels) {
            true => Access::Units,
            false => along(channels_last),
        };
        let (rows, columns, depth, access) = match conv.pass {
            ConvPass::Forward => {
                let filters = match channels_first {
                    true => in_units(&conv.weight, conv.in_channels),
                    false => are_dense_units(conv),
                };
                let filters =
                    if filters { Access::Units } else { along(conv.weight.strides[0] != 1) };
                (conv.out_channels, pixel_count, window, [filters, windows])
            }
            ConvPass::InputGrad => {
                let filters = along(conv.weight.strides[0] == 1);
                (conv.in_channels, pixel_count, window, [filters, windows])
            }
            ConvPass::WeightGrad => {
                let gradient = match target.sizes == Sizes::Fixed && has_pixel_units(conv) {
                    true => Access::Units,
                    false => along(conv.output.strides[1] != 1),
                };
                (conv.out_channels, window, pixel_count, [gradient, along(!channels_last)])
            }
        };
        let phases = match conv.pass {
            ConvPass::InputGrad => each(phases).iter().product(),
            _ => 1,
        };
        let product = Product {
            numerics: conv.numerics,
            rows,
            columns,
            depth,
            slices: conv.groups * phases,
            products: 1,
            access,
            epilogue: Epilogue::of_conv(conv),
        };
        Self { product, pixels, taps, tap_channels, channels_first }
    }
}

/// Whether each filter is a run of whole, aligned units.
fn are_dense_units(conv: &ConvProblem) -> bool {
    is_run_of_units(&conv.weight, &conv.weight_shape(), 1, unit_elements(conv.numerics))
}

/// Whether each plane of the output is.
fn has_pixel_units(conv: &ConvProblem) -> bool {
    is_run_of_units(&conv.output, &conv.output_shape(), 2, unit_elements(conv.numerics))
}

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
