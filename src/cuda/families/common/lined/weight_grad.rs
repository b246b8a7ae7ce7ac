//! A weight gradient as one product over the pixels: the output's gradient by the input's windows.
//!
//! A tensor that cannot be read in place is copied first, and the result is put in the weight's order last.
//! That pays where the channels are many, and unlike the flat form multiplies no padding.

use std::cmp::Reverse;

use super::finish_filters::SumsByTaps;
use super::gemm::{GemmSide, Images, LinedGemm, Source};
use super::reader::Reader;
use super::tensor::windows_of;
use super::windows::{Sweep, Windows};
use crate::backend::Sizes;
use crate::cuda::families::common::conv_tensor::ConvTensor;
use crate::cuda::families::common::factor::Factor;
use crate::cuda::families::common::fusion::Epilogue;
use crate::cuda::families::common::hopper::line_elements;
use crate::cuda::families::common::packing::{Copies, Matrix};
use crate::cuda::families::common::split_k::fewest_splits;
use crate::cuda::families::common::{Target, UNIT_BYTES, unit_elements};
use crate::problem::{Axis, ConvLayout, ConvProblem};

/// Copying an element takes as long as this many products with it.
const COPY_PRODUCTS: f64 = 560.0;

pub fn product(conv: &ConvProblem, reader: Reader, target: Target) -> Option<LinedGemm> {
    let product =
        with_gradient_transposed(conv, reader).or_else(|| by_filters(conv, reader, target))?;
    // Copies must not take the room of the sums, or of the splits that keep them accurate.
    let LinedGemm { epilogue, by_taps, .. } = &product;
    let has_room = epilogue.most_splits() >= fewest_splits(conv.numerics, product.depth)
        && (by_taps.is_none() || epilogue.result_bytes() + 256 <= epilogue.workspace_limit);
    (has_room || (product.copies.bytes() == 0 && by_taps.is_none())).then_some(product)
}

/// The sums are `[filter, tap, channel]`.
fn by_filters(conv: &ConvProblem, reader: Reader, target: Target) -> Option<LinedGemm> {
    let [input, weight, gradient] = ConvTensor::all(conv);
    let numerics = conv.numerics;
    let mut copies = Copies::default();
    let [gradient_images, input_images] =
        if reader == Reader::Tma { images(conv, target.sizes) } else { [None; 2] };
    let input = match input_images {
        Some(images) => GemmSide::of_images(images),
        None => input_side(conv, reader, &input, &mut copies)?,
    };
    let gradient = (gradient_images.map(GemmSide::of_images))
        .or_else(|| in_place(reader, &gradient.pixels(), reader.transposes(numerics)))
        .unwrap_or_else(|| copied(conv, reader, &gradient.pixels(), &mut copies));

    let (filters, taps, channels) = (conv.out_channels, conv.taps(), conv.in_channels);
    let padded_channels = input.outer / taps;
    let (mut epilogue, mut by_taps) = (Epilogue::of_conv(conv), None);
    let needs_reordering = !weight.is_channels_last() || padded_channels != channels;
    if needs_reordering && weight.is_dense([4, 3, 2, 1, 0]) && taps <= SumsByTaps::most_taps(target)
    {
        by_taps = Some(SumsByTaps { numerics, filters, taps, channels, padded_channels });
        epilogue.elements = filters * input.outer;
    } else if needs_reordering {
        let [line, plane] =
            [4, 3].map(|i| padded_channels * weight.shape[i..].iter().product::<usize>());
        let strides = [input.outer, 1, plane, line, padded_channels];
        epilogue = reordered(&epilogue, &weight, strides, filters * input.outer, &mut copies);
    }
    let pixels = gradient_images.map_or(conv.output_pixels(), |images| images.padded_pixels);
    let product =
        LinedGemm::new(reader, numerics, &[gradient, input], conv.batch * pixels, epilogue, copies);
    Some(LinedGemm { by_taps, ..product })
}

/// `wgmma` reads only one TF32 factor transposed. Where that had better be the output's gradient,
/// because the input is the smaller copy, the sums are `[channel, filter]`.
fn with_gradient_transposed(conv: &ConvProblem, reader: Reader) -> Option<LinedGemm> {
    let [input, weight, gradient] = ConvTensor::all(conv);
    let (filters, channels) = (conv.out_channels, conv.in_channels);
    let suits = !reader.transposes(conv.numerics)
        && filters.is_multiple_of(2)
        && 2 * filters > 3 * channels;
    let gradient =
        in_place(reader, &gradient.pixels(), true).filter(|side| suits && side.transposed)?;
    let mut copies = Copies::default();
    let input = copied(conv, reader, &sampled(conv, &input)?, &mut copies);
    let strides = [1, filters, 0, 0, 0];
    let epilogue =
        reordered(&Epilogue::of_conv(conv), &weight, strides, filters * channels, &mut copies);
    let depth = conv.batch * conv.output_pixels();
    Some(LinedGemm::new(reader, conv.numerics, &[input, gradient], depth, epilogue, copies))
}

/// The planes of the output's gradient and of the input, where they are best read in place.
fn images(conv: &ConvProblem, sizes: Sizes) -> [Option<Images>; 2] {
    let pixels = conv.output_pixels();
    let padded_pixels = pixels.next_multiple_of(line_elements(conv.numerics));
    let [input, _, gradient] = ConvTensor::all(conv);
    let input = input.planes().filter(|_| conv.axes.iter().all(Axis::is_pointwise));
    // With varying sizes, always copying keeps a layer on a few kernels.
    let gradient = gradient.planes().filter(|_| sizes == Sizes::Fixed || input.is_some());
    let uses = [gradient.map(|_| conv.taps() * conv.in_channels), input.map(|_| conv.out_channels)];
    let saving: f64 = uses.into_iter().flatten().map(|uses| COPY_PRODUCTS / uses as f64).sum();
    let pays = padded_pixels as f64 <= pixels as f64 * (1.0 + saving);
    if pays && gradient.is_some() { [gradient, input] } else { [None; 2] }
}

/// The input's pixels that a filter of one tap reads. `None` for other filters, and with padding.
fn sampled(conv: &ConvProblem, input: &ConvTensor) -> Option<Matrix> {
    let mut sampled = *input;
    for (i, axis) in conv.axes.iter().enumerate() {
        sampled.shape[2 + i] = axis.output();
        sampled.layout.strides[2 + i] *= axis.stride.min(axis.input);
    }
    conv.axes.iter().all(|axis| (axis.filter, axis.padding) == (1, 0)).then(|| sampled.pixels())
}

fn input_side(
    conv: &ConvProblem,
    reader: Reader,
    input: &ConvTensor,
    copies: &mut Copies,
) -> Option<GemmSide> {
    let sweeps = conv.axes.each_ref().map(Sweep::of);
    let by_depth = |windows: Windows| {
        let outer = conv.taps() * windows.padded_channels;
        GemmSide { source: Source::Windows(windows), transposed: true, outer }
    };
    let windows = input.windows(reader, sweeps).map(by_depth);
    if let Some(pixels) = sampled(conv, input) {
        // The result of swapped factors is stored in pairs of channels.
        let may_transpose = reader.transposes(conv.numerics) || conv.in_channels.is_multiple_of(2);
        let direct = in_place(reader, &pixels, may_transpose).or(windows);
        return Some(direct.unwrap_or_else(|| copied(conv, reader, &pixels, copies)));
    }
    windows.or_else(|| {
        let copy = copies.pack(&input.pixels(), false, unit_elements(conv.numerics));
        windows_of(reader, &Factor { depth: copy.layout.outer_stride, ..copy }, conv.batch, sweeps)
            .map(by_depth)
    })
}

fn in_place(reader: Reader, pixels: &Matrix, may_transpose: bool) -> Option<GemmSide> {
    let factor = pixels.as_factor()?.transposed();
    let suits =
        |&transposed: &bool| (may_transpose || !transposed) && reader.reads(&factor, transposed);
    [false, true].into_iter().find(suits).map(|transposed| GemmSide::of(factor, transposed))
}

/// A copy keeps the order that the tensor has, if it can be read transposed.
fn copied(conv: &ConvProblem, reader: Reader, pixels: &Matrix, copies: &mut Copies) -> GemmSide {
    let pixels_adjoin = !reader.transposes(conv.numerics) || pixels.rows_adjoin();
    let copy = copies.pack(pixels, pixels_adjoin, unit_elements(conv.numerics));
    GemmSide::of(copy.transposed(), !pixels_adjoin)
}

/// Sends the result to `elements` of the workspace with `strides`, and from there to `weight`.
fn reordered(
    epilogue: &Epilogue,
    weight: &ConvTensor,
    strides: [usize; 5],
    elements: usize,
    copies: &mut Copies,
) -> Epilogue {
    let staged = ConvTensor { layout: ConvLayout { strides, alignment: UNIT_BYTES }, ..*weight };
    let mut order = [0, 2, 3, 4];
    order.sort_by_key(|&i| Reverse(weight.layout.strides[i]));
    let buffer = copies.unpack(&weight.by_channels(order), &staged.by_channels(order), elements);
    epilogue.diverted(buffer, elements)
}
