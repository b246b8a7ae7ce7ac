//! Ranks the tiles of [`conv`](super::conv) by a model of their time.

use super::conv::{Schedule, Sharing, Tiles, flatten};
use super::foldings::foldings;
use super::{Flat, Folding};
use crate::backend::Sizes;
use crate::cuda::families::epilogue::{Epilogue, Split, fewest_splits};
use crate::cuda::families::hopper::{self, L2_BYTES_PER_CYCLE, MEMORY_BYTES_PER_CYCLE};
use crate::cuda::families::{Target, UNIT_BYTES, cheapest, varied};
use crate::problem::{ConvProblem, Operand};

pub(super) fn candidates(conv: &ConvProblem, target: Target) -> Vec<Tiles> {
    let flats = foldings(conv, target.sizes)
        .into_iter()
        .filter_map(|folding| flatten(conv, &folding, 1, target).ok());
    let flats = cheapest(24, flats.map(|flat| (flat.folding, effort(&flat))));
    let costed = flats.iter().flat_map(|folding| costed_tiles(conv, folding, target));
    varied(costed.collect(), |a, b| {
        let alike = [
            a.folding == b.folding,
            a.folding.vector == b.folding.vector,
            a.sharing == b.sharing,
            a.rows() == b.rows(),
            a.width == b.width,
            a.units == b.units,
            a.teams == b.teams,
            a.teams == b.teams,
        ];
        alike.iter().filter(|&&same| same).count() as f64 / alike.len() as f64
    })
}

/// The share of the taps that have weights.
fn density(flat: &Flat, masks: Option<&[u32]>) -> f64 {
    let taps = |masks: &[u32]| masks.iter().map(|mask| mask.count_ones()).sum::<u32>();
    masks.map_or(1.0, |masks| f64::from(taps(masks)) / (masks.len() * flat.taps()) as f64)
}

/// A folding's cycles on one multiprocessor with a typical tile, to choose the few that get costed.
fn effort(flat: &Flat) -> f64 {
    let blocks = flat.target.outer_phases() * flat.target.folded_channels().div_ceil(64);
    let units = flat.source.outer_phases() * flat.source.units().next_multiple_of(2);
    let products =
        (blocks * units * flat.taps()) as f64 * density(flat, flat.tap_masks().as_deref()) / 4.0;
    let pixels = 256 + flat.halo(Sizes::Fixed);
    let gather = super::gather::Gather::new(&flat.source, units, pixels, 96);
    let loads = blocks.div_ceil(2) as f64 * gather.wavefronts() / 256.0;
    let stores = blocks as f64 * super::gather::Scatter::new(&flat.target).cycles(256) / 256.0;
    (flat.groups() * flat.pixels()) as f64 * (products + loads + stores / 2.0)
}

fn costed_tiles(conv: &ConvProblem, folding: &Folding, target: Target) -> Vec<(Tiles, f64)> {
    let [Ok(whole), Ok(split)] = [1, 2].map(|splits| flatten(conv, folding, splits, target)) else {
        return Vec::new();
    };
    let masks = whole.tap_masks();
    let varying = target.sizes == Sizes::Varying;
    let fewest = fewest_splits(conv.numerics, whole.source.channels * conv.taps());
    let mut costed = Vec::new();
    for (sharing, blocks) in [Sharing::Rows, Sharing::Pixels, Sharing::Turns]
        .into_iter()
        .flat_map(|sharing| [(sharing, 1), (sharing, 2)])
    {
        // With varying sizes, a short menu keeps a layer on a few kernels.
        let widths = (48..=256).step_by(16).filter(|width| !varying || width % 128 == 0);
        for (width, units) in widths.flat_map(|width| [2, 4, 6, 8, 16].map(|units| (width, units)))
        {
            let unsplit =
                Tiles { folding: *folding, sharing, blocks, width, units, teams: 1, splits: 1 };
            let rows = whole.target.folded_channels();
            if unsplit.rows() >= 2 * rows.next_multiple_of(64) || units >= whole.source.units() + 2
            {
                continue;
            }
            let slices =
                whole.groups() * whole.target.outer_phases() * rows.div_ceil(unsplit.rows());
            let jobs = slices * whole.pixels().div_ceil(unsplit.pixels());
            let chunks = whole.source.outer_phases() * whole.source.units().div_ceil(units);
            let filling = if varying { 1 } else { target.gpu.multiprocessors / jobs };
            let mut splits = vec![fewest, filling.max(fewest)];
            splits.dedup();
            for wanted in splits {
                let splits = Split::new(chunks, wanted).count;
                let flat = if splits > 1 { &split } else { &whole };
                for teams in [0, 1, 2].into_iter().filter(|&teams| !varying || teams == 1) {
                    let tiles = Tiles { teams, splits, ..unsplit };
                    let schedule = Schedule::new(flat, masks.as_deref(), &tiles, target);
                    costed.extend(schedule.map(|schedule| (tiles, cycles(&schedule, target))));
                }
            }
        }
    }
    costed
}

/// A rough time, from the busiest multiprocessor's products, loads and stores.
fn cycles(schedule: &Schedule, target: Target) -> f64 {
    let Schedule { flat, tiles, gather, rings, split, .. } = schedule;
    let taps = flat.taps() as f64 * density(flat, schedule.masks);
    let with_work = schedule.masks.map_or(1.0, |masks| {
        masks.iter().filter(|&&mask| mask != 0).count() as f64 / masks.len() as f64
    });
    let chunks = split.steps as f64 * with_work;
    let taps = taps / with_work;
    let sharers = if tiles.sharing == Sharing::Turns { 1.0 } else { 2.0 };

    let instructions = taps * sharers * (tiles.blocks * tiles.units / 2) as f64;
    let batches = taps / rings.stage_taps as f64;
    let products = instructions * hopper::wgmma_cycles(tiles.width) + batches * 30.0 / sharers;
    let source_bytes = (tiles.units * schedule.stage_pixels * UNIT_BYTES) as f64;
    let streamed =
        if rings.resident { 0.0 } else { taps * (tiles.units * tiles.rows() * UNIT_BYTES) as f64 };
    let loads = (source_bytes + streamed) / L2_BYTES_PER_CYCLE;
    let (gathering, filling) = match tiles.teams {
        0 => (0.0, source_bytes / 128.0),
        teams => (
            (700.0 + 2.0 * gather.instructions() + gather.wavefronts()) / teams as f64,
            gather.wavefronts(),
        ),
    };
    let shared = instructions * (16.0 + tiles.width as f64 / 4.0) + filling + streamed / 128.0;
    let chunk = hopper::slowest([products, loads, gathering, shared]);

    let sum = chunks * chunk;
    let stores = tiles.blocks as f64 * schedule.scatter.cycles(tiles.width);
    let waves = schedule.jobs().div_ceil(schedule.blocks) as f64;
    let busiest = match tiles.sharing {
        Sharing::Turns => {
            waves * hopper::slowest([sum, (chunks * products + stores) / 2.0]) + stores
        }
        _ => waves * hopper::slowest([sum, chunks * products + 1.3 * stores]),
    };
    let conv = &flat.conv;
    let bytes =
        (conv.span(Operand::Input) + conv.span(Operand::Output)) * conv.numerics.dtype.bytes();
    let packing = schedule.packed.map_or(0.0, |packed| packed.cycles(flat, target))
        + schedule.weights.total_units(flat) as f64 / 80.0;
    let adding = 3000.0 + (split.count * Epilogue::of_conv(conv).sums()) as f64 / 600.0;
    let first_stage = gathering * tiles.teams as f64;
    hopper::slowest([busiest + first_stage, bytes as f64 / MEMORY_BYTES_PER_CYCLE])
        + packing
        + if split.count > 1 { adding } else { 0.0 }
}
