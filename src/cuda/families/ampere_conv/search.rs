//! Ranks the tiles of `ampere_conv/conv.cu` by a model of their time.

use super::schedule::{AmpereConvSchedule, AmpereConvTiles};
use crate::backend::Sizes;
use crate::cuda::families::common::ampere::{BlockWork, Feeding, StepWork};
use crate::cuda::families::common::flat::{Flat, Jobs, Sharing};
use crate::cuda::families::common::fusion::Epilogue;
use crate::cuda::families::common::split_k::{Split, fewest_splits};
use crate::cuda::families::common::{Target, UNIT_BYTES, varied};
use crate::problem::ConvProblem;

pub fn ranked(conv: &ConvProblem, target: Target) -> Vec<(AmpereConvTiles, f64)> {
    let flats = Jobs::promising(conv, 8, target);
    let costed = flats.into_iter().flat_map(|flats| costed_tiles(conv, flats, target));
    varied(costed.collect(), |a, b| {
        [
            a.folding == b.folding,
            a.sharing == b.sharing,
            a.job().rows() == b.job().rows(),
            a.width == b.width,
            a.units == b.units,
            a.packs == b.packs,
            a.resident == b.resident,
            a.splits == b.splits,
        ]
    })
}

fn costed_tiles(
    conv: &ConvProblem,
    [whole, split]: [Flat; 2],
    target: Target,
) -> Vec<(AmpereConvTiles, f64)> {
    let (epilogue, masks) = (Epilogue::of_conv(conv), whole.tap_masks());
    // With varying sizes, a short menu keeps a layer on a few kernels.
    let is_fixed = target.sizes == Sizes::Fixed;
    let may_pack = is_fixed && Feeding::of(&whole.source, false) == Feeding::Gathered;
    let fewest = fewest_splits(conv.numerics, whole.depth());
    let mut costed = Vec::new();
    for shape in shapes(&whole, is_fixed) {
        let chunks = whole.source.outer_phases() * whole.source.units().div_ceil(shape.units);
        let filling = shape.resident * target.gpu.multiprocessors / shape.job().count(&whole);
        let wanted = [fewest, if is_fixed { filling.max(fewest) } else { fewest }];
        let mut splits = wanted.map(|wanted| Split::new(chunks, wanted).count).to_vec();
        splits.dedup();
        for splits in splits {
            let flat = if splits > 1 { &split } else { &whole };
            for packs in [false, true].into_iter().filter(|&packs| may_pack || !packs) {
                let tiles = AmpereConvTiles { splits, packs, ..shape };
                let schedule =
                    AmpereConvSchedule::new(flat, &epilogue, masks.as_deref(), &tiles, target);
                costed.extend(schedule.map(|schedule| (tiles, cycles(&schedule, target))));
            }
        }
    }
    costed
}

/// Each arrangement of the warps, with each depth of a stage and each number of blocks.
fn shapes(flat: &Flat, is_fixed: bool) -> Vec<AmpereConvTiles> {
    let mut shapes = Vec::new();
    for (sharing, most_resident) in [(Sharing::Turns, 4), (Sharing::Rows, 2), (Sharing::Pixels, 2)]
    {
        for blocks in [1, 2] {
            let narrowest = if is_fixed { 32 } else { 128 / blocks };
            for width in (narrowest..=256 / blocks).step_by(narrowest) {
                for units in
                    [2, 4, 6, 8].into_iter().filter(|&units| units < flat.source.units() + 2)
                {
                    shapes.extend((1..=most_resident).map(|resident| AmpereConvTiles {
                        folding: flat.folding,
                        sharing,
                        blocks,
                        width,
                        units,
                        packs: false,
                        resident,
                        splits: 1,
                    }));
                }
            }
        }
    }
    shapes.retain(|it| it.job().rows() < 2 * flat.target.folded_channels().next_multiple_of(64));
    shapes
}

pub fn cycles(schedule: &AmpereConvSchedule, target: Target) -> f64 {
    let AmpereConvSchedule { ref jobs, occupancy, warp, ref source, stages } = *schedule;
    let (costs, (chunks, taps)) = (&target.costs.ampere, jobs.work());
    let chunk_steps = taps / stages.taps as f64;
    let weight_units =
        (stages.taps * jobs.tap_bytes() / UNIT_BYTES * warp.slabs / (4 * jobs.tile.blocks)) as f64;
    let weight_copies = costs.copy * weight_units / occupancy.threads() as f64;
    let gathers = if source.is_gathered() { 1.0 / chunk_steps } else { 0.0 };
    let step = StepWork {
        depth: (stages.taps * jobs.tile.units / 2) as f64,
        bytes: weight_units * UNIT_BYTES as f64 + source.drawn_bytes(target) / chunk_steps,
        issue: weight_copies + source.issue_cycles(target) / chunk_steps,
        wavefronts: weight_units / 8.0 + source.wavefronts(target) / chunk_steps,
        latency: (costs.latency / (stages.weights - 1) as f64).max(costs.gather_latency * gathers),
        wait: source.stall_cycles(target) / chunk_steps
            + if jobs.masks.is_some() { costs.masked_step } else { 0.0 },
    };
    // Two warpgroups store side by side, and get in each other's way.
    let stores =
        jobs.store_cycles(target) * if occupancy.warps > 4 { costs.two_stores } else { 1.0 };
    let work = BlockWork { occupancy, warp, steps: chunks * chunk_steps, step, stores };
    let lonely = if occupancy.warps * occupancy.blocks == 4 { costs.lone_warps } else { 1.0 };
    lonely * work.cycles(jobs.count(), jobs.memory_bytes(), target)
        + jobs.other_cycles(target)
        + target.first_pass_cycles(&jobs.flat.conv, false)
}
