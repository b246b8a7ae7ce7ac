//! Ranks the tiles of `hopper_patch_grad/weight_grad.cu` by a model of their time.

use super::layer::PatchLayer;
use super::schedule::{LINES, PatchSchedule, PatchTiles};
use crate::backend::Sizes;
use crate::cuda::families::common::{Target, common_power_of_two, hopper, slowest, varied};
use crate::problem::Operand;

pub fn ranked(layer: &PatchLayer, target: Target) -> Vec<(PatchTiles, f64)> {
    let conv = &layer.conv;
    let mut costed = Vec::new();
    for (channels, filters) in LINES.into_iter().flat_map(|it| LINES.map(|other| (it, other))) {
        let fits = |merged: &usize| {
            conv.groups.is_multiple_of(*merged)
                && merged * conv.in_channels <= channels
                && merged * conv.out_channels <= filters
                && (merged * conv.in_channels).is_multiple_of(8)
                && (merged * conv.out_channels).is_multiple_of(8)
        };
        let merged = (2..=64).rev().find(fits).unwrap_or(1);
        for [width, height] in patches(layer, target.sizes) {
            let tiles = PatchTiles { channels, filters, width, height, merged };
            let schedule = PatchSchedule::new(layer, &tiles, target);
            costed.extend(schedule.map(|schedule| (tiles, cycles(&schedule, target))));
        }
    }
    varied(costed, |a, b| {
        let is_same_tile = (a.channels, a.filters) == (b.channels, b.filters);
        [is_same_tile, is_same_tile, a.width == b.width, a.width * a.height == b.width * b.height]
    })
}

/// With varying sizes, a short menu keeps a layer on a few kernels.
fn patches(layer: &PatchLayer, sizes: Sizes) -> Vec<[usize; 2]> {
    if sizes == Sizes::Varying {
        return vec![[16, 8]];
    }
    let [_, rows, columns] = layer.conv.axes;
    let widths = (8..=columns.input.next_multiple_of(8).min(64)).step_by(8);
    let heights = (2..=rows.output().next_multiple_of(2).min(32)).step_by(2);
    widths.flat_map(|width| heights.clone().map(move |height| [width, height])).collect()
}

/// The cycles for which a stage of the input (0) or the gradient (1) keeps L2 busy, and TMA.
fn load_cycles(schedule: &PatchSchedule, side: usize, target: Target) -> [f64; 2] {
    let costs = &target.costs.hopper_patch_grad;
    let (patch, conv) = (schedule.boxes[side], &schedule.layer.conv);
    let [_, channels, _, height, width] = [conv.input_shape(), conv.output_shape()][side];
    let covered = schedule.patches[1] * schedule.patches[2] * patch.lines();
    // Halos between two patches are inside.
    let halos = (schedule.patches[1] - 1) * (patch.height - schedule.tiles.height) * width
        + (schedule.patches[2] - 1) * (patch.width - schedule.tiles.width) * height;
    let inside = ((height * width + halos) as f64 / covered as f64).min(1.0);
    let ragged = f64::from(!channels.is_multiple_of(patch.channels))
        / channels.div_ceil(patch.channels) as f64;
    let line = 2 * patch.channels;
    let is_aligned = common_power_of_two(line, [schedule.layer.pitch_bytes(side)]) == line;
    let straddling = if is_aligned { 1.0 } else { costs.unaligned_lines };
    let each =
        costs.line * straddling + costs.absent_line * (1.0 - inside) + costs.ragged_line * ragged;
    let bytes = patch.bytes() as f64 * inside * straddling;
    [target.l2_cycles(costs.stage_traffic * bytes), patch.lines() as f64 * each]
}

/// The busiest multiprocessor's products, loads and stores.
pub fn kernel_cycles(schedule: &PatchSchedule, target: Target) -> f64 {
    let (costs, conv) = (&target.costs.hopper_patch_grad, &schedule.layer.conv);
    let PatchSchedule { tiles, consumers, boxes, .. } = schedule;
    let waves = schedule.blocks().div_ceil(target.gpu.multiprocessors) as f64;
    let busy = schedule.blocks() as f64 / (waves * target.gpu.multiprocessors as f64);
    let instructions = (consumers * tiles.width * tiles.height / 16) as f64;
    let bytes = (boxes[0].bytes() + boxes[1].bytes()) as f64;
    let [input, gradient] = [0, 1].map(|side| load_cycles(schedule, side, target));
    let from_l2 = (input[0] + gradient[0]) * busy;
    let stage = slowest([
        instructions
            * hopper::wgmma_cycles(schedule.width())
            * (costs.product + costs.throttling * busy),
        costs.shared * (instructions * (16 + schedule.width() / 4) as f64 + bytes / 128.0),
        from_l2,
        input[1] + gradient[1],
        costs.load_latency / (schedule.stages - 1) as f64,
    ]) + costs.load_power * from_l2
        + costs.stage;
    let steps = schedule.patch_count().div_ceil(schedule.sums.splits) as f64;
    let stores = costs.store * (consumers * schedule.width()) as f64 / tiles.merged.min(8) as f64;
    let tensors = 2 * (conv.span(Operand::Input) + conv.span(Operand::Output));
    let run_bytes = tiles.width * schedule.layer.pitch_bytes(0).min(schedule.layer.pitch_bytes(1));
    let traffic = costs.traffic + costs.short_runs / run_bytes as f64;
    let memory = traffic * target.memory_cycles(tensors) / busy.powf(costs.idle_power);
    // The first stage is only loaded, and the last only multiplied.
    slowest([waves * steps * stage, memory]) + waves * (costs.ends * stage + stores)
}

/// A rough time of all the launches.
pub fn cycles(schedule: &PatchSchedule, target: Target) -> f64 {
    let (costs, conv) = (&target.costs.hopper_patch_grad, &schedule.layer.conv);
    let weights = conv.weight_shape().iter().product::<usize>() as f64;
    costs.launch
        + schedule.layer.copies.cycles(target)
        + kernel_cycles(schedule, target)
        + weights * (schedule.sums.splits as f64 + costs.ordering) / costs.adding_rate
}
