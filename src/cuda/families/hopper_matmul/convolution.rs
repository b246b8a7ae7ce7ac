//! The convolutions that are one product of matrices or windows.

use super::gemm::{GemmSide, Source, TmaGemm};
use super::phases::Phases;
use super::weight_grad;
use super::windows::Sweep;
use crate::backend::Sizes;
use crate::cuda::families::common::conv_tensor::{ConvTensor, pointwise_factors, skipped_bytes};
use crate::cuda::families::common::fusion::Epilogue;
use crate::cuda::families::common::hopper::line_elements;
use crate::cuda::families::common::packing::Copies;
use crate::cuda::families::common::split_k::fewest_splits;
use crate::cuda::families::common::unit_elements;
use crate::problem::{Axis, ConvPass, ConvProblem};

/// The product that a convolution is, if there is one.
pub fn product(conv: &ConvProblem, sizes: Sizes) -> Option<TmaGemm> {
    let [input, _, output] = ConvTensor::all(conv);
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
    fits.then_some(TmaGemm { name, skipped_bytes: skipped_bytes(conv), ..product })
}

fn forward(conv: &ConvProblem) -> Option<TmaGemm> {
    let [input, weight, _] = ConvTensor::all(conv);
    let epilogue = Epilogue::of_conv(conv);
    if conv.axes.iter().all(Axis::is_pointwise) {
        return Some(TmaGemm::of_factors(&pointwise_factors(conv)?, epilogue));
    }
    let windows = input.windows(conv.axes.each_ref().map(Sweep::of))?;
    let mut copies = Copies::default();
    let filters = weight.filters(line_elements(conv.numerics), &mut copies);
    let sides = [GemmSide::of_windows(windows), GemmSide::of(filters, false)];
    Some(TmaGemm::new(conv.numerics, &sides, filters.depth, epilogue, copies))
}

fn input_grad(conv: &ConvProblem) -> Option<TmaGemm> {
    let [_, weight, gradient] = ConvTensor::all(conv);
    let epilogue = Epilogue::of_conv(conv);
    if conv.axes.iter().all(Axis::is_pointwise) {
        return Some(TmaGemm::of_factors(&pointwise_factors(conv)?, epilogue));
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
    let sides = [
        GemmSide::of_windows(windows),
        GemmSide { source, transposed: true, outer: conv.in_channels },
    ];
    let product = TmaGemm::new(conv.numerics, &sides, depth, epilogue, copies);
    Some(TmaGemm { phases: Some(phases), ..product })
}
