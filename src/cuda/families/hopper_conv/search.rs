//! Ranks the tiles of `hopper_conv/conv.cu` by a model of their time.

use super::schedule::{ConvSchedule, ConvTiles};
use crate::backend::Sizes;
use crate::cuda::families::common::flat::{Flat, Jobs, Sharing};
use crate::cuda::families::common::fusion::Epilogue;
use crate::cuda::families::common::split_k::{Split, fewest_splits};
use crate::cuda::families::common::{Target, UNIT_BYTES, cheapest, hopper, slowest, varied};
use crate::problem::ConvProblem;

pub(super) fn ranked(conv: &ConvProblem, target: Target) -> Vec<(ConvTiles, f64)> {
    let flats = Jobs::promising(conv, 10, target);
    let costed = flats.into_iter().flat_map(|flats| costed_tiles(conv, flats, target));
    varied(costed.collect(), |a, b| {
        [
            a.folding == b.folding,
            a.folding.vector == b.folding.vector,
            a.sharing == b.sharing,
            a.job().rows() == b.job().rows(),
            a.width == b.width,
            a.units == b.units,
            a.teams == b.teams,
            (a.teams == 0) == (b.teams == 0),
            a.realigns == b.realigns,
        ]
    })
}

fn costed_tiles(
    conv: &ConvProblem,
    [whole, split]: [Flat; 2],
    target: Target,
) -> Vec<(ConvTiles, f64)> {
    let (epilogue, masks) = (Epilogue::of_conv(conv), whole.tap_masks());
    let varying = target.sizes == Sizes::Varying;
    let fewest = fewest_splits(conv.numerics, whole.depth());
    let mut costed = Vec::new();
    // In short planes most tiles reach into a second image.
    let is_worth_realigning = whole.target.has_loose_planes() && whole.target.plane() >= 512;
    let realigned = is_worth_realigning.then(|| shapes(&whole, true, target));
    for shape in shapes(&whole, false, target).into_iter().chain(realigned.into_iter().flatten()) {
        for units in [2, 4, 6, 8, 16].into_iter().filter(|&units| units < whole.source.units() + 2)
        {
            let chunks = whole.source.outer_phases() * whole.source.units().div_ceil(units);
            let filling =
                if varying { 1 } else { target.gpu.multiprocessors / shape.job().count(&whole) };
            let mut splits = [fewest, filling.max(fewest)]
                .map(|wanted| Split::new(chunks, wanted).count)
                .to_vec();
            splits.dedup();
            for splits in splits {
                let flat = if splits > 1 { &split } else { &whole };
                for teams in [0, 1, 2].into_iter().filter(|&teams| !varying || teams == 1) {
                    let tiles = ConvTiles { units, teams, splits, ..shape };
                    let schedule =
                        ConvSchedule::new(flat, &epilogue, masks.as_deref(), &tiles, target);
                    costed.extend(schedule.map(|schedule| (tiles, cycles(&schedule, target))));
                }
            }
        }
    }
    costed
}

/// Each way to arrange the consumers, at the widths that fill their last wave best.
fn shapes(flat: &Flat, realigns: bool, target: Target) -> Vec<ConvTiles> {
    let mut shapes = Vec::new();
    for sharing in [Sharing::Rows, Sharing::Pixels, Sharing::Turns] {
        for (blocks, widest) in [(1, 256), (2, 192)] {
            // Wider lines would leave the stages too little shared memory.
            let widest = if realigns { widest.min(512 / flat.target.bytes) } else { widest };
            let with = |width| ConvTiles {
                folding: flat.folding,
                sharing,
                blocks,
                width,
                units: 2,
                teams: 1,
                splits: 1,
                realigns,
            };
            if with(0).job().rows() >= 2 * flat.target.folded_channels().next_multiple_of(64) {
                continue;
            }
            // With varying sizes, a short menu keeps a layer on a few kernels.
            if target.sizes == Sizes::Varying {
                shapes.push(with(256 / blocks));
                continue;
            }
            let cycles = |tiles: ConvTiles| {
                let waves = tiles.job().count(flat).div_ceil(target.gpu.multiprocessors);
                (tiles, (waves * (tiles.width + 16)) as f64)
            };
            let narrow = (48..=widest * 2 / 3).step_by(16).map(with).map(cycles);
            let wide = (48..=widest)
                .step_by(16)
                .filter(|&width| width > widest * 2 / 3)
                .map(with)
                .map(cycles);
            shapes.extend(cheapest(2, narrow).into_iter().chain(cheapest(3 - blocks / 2, wide)));
            // With too few tiles the sums are split, which suits a wider tile.
            shapes.extend(
                (with(128).job().count(flat) < target.gpu.multiprocessors / 2).then(|| with(128)),
            );
        }
    }
    shapes
}

/// A rough time, from the busiest multiprocessor's products, loads and stores.
pub fn cycles(schedule: &ConvSchedule, target: Target) -> f64 {
    let costs = &target.costs.hopper_conv;
    let ConvSchedule { jobs, tiles, gather, rings, .. } = schedule;
    let (chunks, taps) = jobs.work();
    let sharers = if tiles.sharing == Sharing::Turns { 1.0 } else { 2.0 };

    let instructions = taps * sharers * (tiles.blocks * tiles.units / 2) as f64;
    let batches = taps / rings.stage_taps as f64;
    let products =
        instructions * hopper::wgmma_cycles(tiles.width) + batches * costs.batch / sharers;
    let source_bytes = (tiles.units * jobs.stage_pixels * UNIT_BYTES) as f64;
    let weight_bytes = taps * jobs.tap_bytes() as f64;
    let streamed = if rings.resident { 0.0 } else { weight_bytes };
    let loads =
        target.l2_cycles(costs.source_traffic * source_bytes + costs.weight_traffic * streamed);
    let congestion = if hopper::streams_result(jobs.epilogue) { costs.congestion } else { 0.0 };
    let (latency, filling) = match tiles.teams {
        0 => (0.0, source_bytes / 128.0),
        _ => (
            gather.wait_cycles(target)
                + congestion
                + costs.issue * gather.issue_cycles(target)
                + gather.wavefronts(target),
            gather.wavefronts(target),
        ),
    };
    let gathering = latency * if tiles.teams == 2 { costs.two_teams } else { 1.0 };
    let shared = costs.operand_reads * instructions * (16.0 + tiles.width as f64 / 4.0)
        + costs.filling * filling
        + streamed / 128.0;
    let sum = chunks * slowest([products, loads, gathering, shared]);

    let stores = jobs.store_cycles(target);
    let waves = jobs.count().div_ceil(schedule.blocks) as f64;
    let busiest = match tiles.sharing {
        Sharing::Turns => {
            waves
                * slowest([
                    sum,
                    costs.ping_pong_work * (chunks * products + stores),
                    costs.ping_pong_stores * stores,
                ])
                + stores
        }
        _ => waves * (costs.mainloop * sum + costs.stores * stores),
    };
    let memory = costs.traffic * target.memory_cycles(jobs.memory_bytes());
    costs.launch
        + slowest([busiest + costs.first_gather * latency, memory])
        + jobs.other_cycles(target)
        + target.first_pass_cycles(&jobs.flat.conv, schedule.carries_prologue)
}
