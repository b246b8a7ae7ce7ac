//! Ranks the tiles of [`weight_grad`](super::weight_grad) by a model of their time.

use super::Flat;
use super::foldings::foldings;
use super::weight_grad::{Schedule, Tiles, flatten, slots};
use crate::backend::Sizes;
use crate::cuda::families::hopper::{self, L2_BYTES_PER_CYCLE, MEMORY_BYTES_PER_CYCLE};
use crate::cuda::families::{Target, unit_elements, varied};
use crate::problem::{ConvProblem, Operand};

pub(super) fn candidates(conv: &ConvProblem, target: Target) -> Vec<Tiles> {
    let flats = foldings(conv, target.sizes)
        .into_iter()
        .filter_map(|folding| flatten(conv, &folding, target).ok());
    varied(flats.flat_map(|flat| costed_tiles(&flat, target)).collect(), |a, b| {
        let alike = [
            a.folding == b.folding,
            a.folding.vector == b.folding.vector,
            a.consumers == b.consumers,
            a.blocks == b.blocks,
            a.width == b.width,
            a.pixels == b.pixels,
            a.teams == b.teams,
            (a.teams == 0) == (b.teams == 0),
        ];
        alike.iter().filter(|&&same| same).count() as f64 / alike.len() as f64
    })
}

fn costed_tiles(flat: &Flat, target: Target) -> Vec<(Tiles, f64)> {
    let unit = unit_elements(flat.conv.numerics);
    let row_blocks = (flat.source.units() * slots(flat) * unit).div_ceil(64);
    let mut widths: Vec<_> = [256, 192, 128, 96, 64, 32]
        .map(|most| {
            flat.target.channels.div_ceil(flat.target.channels.div_ceil(most)).next_multiple_of(8)
        })
        .into();
    widths.dedup();
    // With varying sizes, a short menu keeps a layer on a few kernels.
    let teams = if target.sizes == Sizes::Varying { 1..=2 } else { 0..=3 };
    let mut costed = Vec::new();
    for (consumers, blocks) in
        (1..=3).flat_map(|consumers| (1..=5).map(move |blocks| (consumers, blocks)))
    {
        if consumers * (blocks - 1) >= row_blocks || consumers > row_blocks {
            continue;
        }
        for (&width, steps) in
            widths.iter().flat_map(|width| [2, 4, 6, 8, 12, 16, 32].map(|steps| (width, steps)))
        {
            for teams in teams.clone() {
                let tiles = Tiles {
                    folding: flat.folding,
                    consumers,
                    blocks,
                    width,
                    pixels: steps * 2 * unit,
                    teams,
                };
                let schedule = Schedule::new(flat, &tiles, target);
                costed.extend(schedule.map(|schedule| (tiles, cycles(&schedule, target))));
            }
        }
    }
    costed
}

/// A rough time, from the busiest multiprocessor's products, loads and stores.
fn cycles(schedule: &Schedule, target: Target) -> f64 {
    let Schedule { flat, tiles, gathers, split, .. } = schedule;
    let conv = &flat.conv;
    let steps = (tiles.pixels / (2 * unit_elements(conv.numerics))) as f64;
    let (width, blocks) = (tiles.width as f64, (tiles.consumers * tiles.blocks) as f64);
    let products = steps * blocks * width / 2.0;
    // A consumer loads, issues and waits in turn, however little there is to multiply.
    let issuing = steps * (50.0 + tiles.blocks as f64 * (8.0 + width / 4.0));
    let loads = schedule.stage_bytes as f64 / L2_BYTES_PER_CYCLE;
    let (gathering, filling) = match tiles.teams {
        0 => (0.0, schedule.stage_bytes as f64 / 128.0),
        teams => {
            let wavefronts = gathers[0].wavefronts() + gathers[1].wavefronts();
            let instructions = gathers[0].instructions() + gathers[1].instructions();
            ((700.0 + 2.0 * instructions + wavefronts) / teams as f64, wavefronts)
        }
    };
    let shared = steps * blocks * (16.0 + width / 4.0) + filling;
    let stage = hopper::slowest([products, issuing, loads, gathering, shared]) + 30.0;
    let stores = blocks * 64.0 * width * 4.0 / 24.0;
    let waves = schedule.blocks().div_ceil(target.gpu.multiprocessors) as f64;
    let busiest =
        waves * (split.steps as f64 * stage + stores + gathering * tiles.teams as f64 + 1500.0);
    let bytes =
        (conv.span(Operand::Input) + conv.span(Operand::Output)) * conv.numerics.dtype.bytes();
    let packing: f64 =
        schedule.packed.iter().flatten().map(|packed| packed.cycles(flat, target)).sum();
    hopper::slowest([busiest, bytes as f64 / MEMORY_BYTES_PER_CYCLE])
        + packing
        + schedule.partial_sums() as f64 / 600.0
}
