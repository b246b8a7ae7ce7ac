//! The convolutions that are one product of matrices, windows or planes.

use super::gemm::{GemmSide, LinedGemm, Source, is_transposed};
use super::phases::Phases;
use super::reader::Reader;
use super::weight_grad;
use super::windows::Sweep;
use crate::backend::Sizes;
use crate::cuda::families::common::conv_tensor::{ConvTensor, pointwise_factors, skipped_bytes};
use crate::cuda::families::common::fusion::Epilogue;
use crate::cuda::families::common::hopper::line_elements;
use crate::cuda::families::common::packing::Copies;
use crate::cuda::families::common::split_k::fewest_splits;
use crate::cuda::families::common::{Target, unit_elements};
use crate::problem::{Axis, ConvPass, ConvProblem};

/// The product that a convolution is, if there is one.
pub fn product(conv: &ConvProblem, reader: Reader, target: Target) -> Option<LinedGemm> {
    let [input, _, output] = ConvTensor::all(conv);
    let (product, suffix) = match conv.pass {
        _ if conv.groups > 1 => return None,
        ConvPass::Forward if output.is_channels_last() => (forward(conv, reader)?, "_conv_forward"),
        ConvPass::InputGrad if input.is_channels_last() => {
            (input_grad(conv, reader)?, "_conv_input_grad")
        }
        ConvPass::Forward => (of_planes(conv, reader, target)?, "_planes_forward"),
        ConvPass::InputGrad => (of_planes(conv, reader, target)?, "_planes_input_grad"),
        ConvPass::WeightGrad => (weight_grad::product(conv, reader, target)?, "_conv_weight_grad"),
    };
    let fits = product.rows.max(product.columns).max(product.depth) < 1 << 30
        && product.epilogue.workspace_limit > 0;
    fits.then_some(LinedGemm { suffix, skipped_bytes: skipped_bytes(conv), ..product })
}

/// A 1x1 layer on NCHW tensors, as its weight by the source's planes, which are a transposed factor.
fn of_planes(conv: &ConvProblem, reader: Reader, target: Target) -> Option<LinedGemm> {
    let [input, weight, output] = ConvTensor::all(conv);
    let (epilogue, weight) = (Epilogue::of_conv(conv), weight.pixels().as_factor()?);
    let (source, weight, result) = match conv.pass {
        ConvPass::Forward => (input, weight, output),
        _ => (output, weight.transposed(), input),
    };
    // With varying sizes only some planes are aligned, and a layer would need more kernels.
    let suits = reader == Reader::Tma
        && reader.transposes(conv.numerics)
        && target.sizes == Sizes::Fixed
        && conv.axes.iter().all(Axis::is_pointwise)
        && epilogue.needs_only_sums()
        && result.planes().is_some();
    // TMA is slow to fill up a stage that has fewer channels.
    let planes =
        source.planes().filter(|it| suits && it.channels >= line_elements(conv.numerics))?;
    let mut copies = Copies::default();
    let sides = [
        GemmSide::read(&weight, is_transposed(&weight, reader), reader, &mut copies),
        GemmSide::of_planes(planes),
    ];
    Some(LinedGemm::new(reader, conv.numerics, &sides, weight.depth, epilogue, copies))
}

fn forward(conv: &ConvProblem, reader: Reader) -> Option<LinedGemm> {
    let [input, weight, _] = ConvTensor::all(conv);
    let epilogue = Epilogue::of_conv(conv);
    if conv.axes.iter().all(Axis::is_pointwise) {
        return Some(LinedGemm::of_factors(reader, &pointwise_factors(conv)?, epilogue));
    }
    let windows = input.windows(reader, conv.axes.each_ref().map(Sweep::of))?;
    let mut copies = Copies::default();
    let filters = weight.filters(reader, reader.tap_multiple(conv.numerics), &mut copies);
    let sides = [GemmSide::of_windows(windows), GemmSide::of(filters, false)];
    Some(LinedGemm::new(reader, conv.numerics, &sides, filters.depth, epilogue, copies))
}

fn input_grad(conv: &ConvProblem, reader: Reader) -> Option<LinedGemm> {
    let [_, weight, gradient] = ConvTensor::all(conv);
    let epilogue = Epilogue::of_conv(conv);
    if conv.axes.iter().all(Axis::is_pointwise) {
        return Some(LinedGemm::of_factors(reader, &pointwise_factors(conv)?, epilogue));
    }
    let (phases, unit) = (Phases::of(conv)?, unit_elements(conv.numerics));
    let windows = gradient.windows(reader, phases.sweeps)?;
    let depth = conv.taps() * windows.padded_channels;
    let cannot_split = phases.count() > 1 && fewest_splits(conv.numerics, depth) > 1;
    if cannot_split || !conv.in_channels.is_multiple_of(unit) {
        return None;
    }
    let mut copies = Copies::default();
    let source = Source::Filters(weight.filters(reader, unit, &mut copies), conv.in_channels);
    let sides = [
        GemmSide::of_windows(windows),
        GemmSide { source, transposed: true, outer: conv.in_channels },
    ];
    let product = LinedGemm::new(reader, conv.numerics, &sides, depth, epilogue, copies);
    Some(LinedGemm { phases: Some(phases), ..product })
}
