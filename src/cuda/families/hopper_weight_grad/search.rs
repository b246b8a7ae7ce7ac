//! Ranks the tiles of `hopper_weight_grad/weight_grad.cu` by a model of their time.

use super::schedule::{WeightGradSchedule, WeightGradTiles};
use crate::backend::Sizes;
use crate::cuda::families::common::flat::{FilterTiles, Flat};
use crate::cuda::families::common::{Target, slowest, unit_elements, varied};
use crate::problem::ConvProblem;

pub(super) fn ranked(conv: &ConvProblem, target: Target) -> Vec<(WeightGradTiles, f64)> {
    let flats = FilterTiles::promising(conv, 8, target);
    varied(flats.iter().flat_map(|flat| costed_tiles(flat, target)).collect(), |a, b| {
        [
            a.folding == b.folding,
            a.folding.vector == b.folding.vector,
            a.consumers == b.consumers,
            a.blocks == b.blocks,
            a.width == b.width,
            a.pixels == b.pixels,
            a.teams == b.teams,
            (a.teams == 0) == (b.teams == 0),
        ]
    })
}

fn costed_tiles(flat: &Flat, target: Target) -> Vec<(WeightGradTiles, f64)> {
    let unit = unit_elements(flat.conv.numerics);
    let row_blocks = FilterTiles::rows(flat).div_ceil(64);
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
        for &width in widths.iter().filter(|&&width| blocks * width <= 384) {
            for teams in teams.clone() {
                // A stage that does not fit rules out every longer one.
                costed.extend([2, 4, 6, 8, 12, 16, 32].into_iter().map_while(|steps| {
                    let pixels = steps * 2 * unit;
                    let tiles = WeightGradTiles {
                        folding: flat.folding,
                        consumers,
                        blocks,
                        width,
                        pixels,
                        teams,
                    };
                    Some((
                        tiles,
                        cycles(&WeightGradSchedule::new(flat, &tiles, target).ok()?, target),
                    ))
                }));
            }
        }
    }
    costed
}

/// A rough time, from the busiest multiprocessor's products, loads and stores.
pub fn cycles(schedule: &WeightGradSchedule, target: Target) -> f64 {
    let costs = &target.costs.hopper_weight_grad;
    let WeightGradSchedule { filters, tiles, gathers, .. } = schedule;
    let FilterTiles { flat, split, .. } = filters;
    let conv = &flat.conv;
    let steps = (tiles.pixels / (2 * unit_elements(conv.numerics))) as f64;
    let (width, blocks) = (tiles.width as f64, (tiles.consumers * tiles.blocks) as f64);
    let products = steps * blocks * width * costs.product;
    // A consumer loads, issues and waits in turn, however little there is to multiply.
    let issuing =
        steps * (costs.step + tiles.blocks as f64 * (costs.step_block + width * costs.step_column));
    let loads = target.l2_cycles(costs.stage_traffic * schedule.stage_bytes as f64);
    let (latency, filling) = match tiles.teams {
        0 => (0.0, schedule.stage_bytes as f64 / 128.0),
        _ => {
            let wavefronts = gathers[0].wavefronts(target) + gathers[1].wavefronts(target);
            // Channels-last TF32 is stored one channel at a time.
            let storing = if conv.numerics.tf32 && flat.target.lines_adjoin() {
                costs.single_channels
            } else {
                1.0
            };
            let issue = gathers[0].issue_cycles(target) + storing * gathers[1].issue_cycles(target);
            (costs.gather_wait + costs.issue * issue + costs.wavefront * wavefronts, wavefronts)
        }
    };
    let gathering = latency * [1.0, 1.0, costs.two_teams, costs.three_teams][tiles.teams];
    let shared = steps * blocks * (costs.operand_reads + width / 4.0) + costs.filling * filling;
    let stage = slowest([products, issuing, loads, gathering, shared]) + costs.stage;
    let stores = blocks * width * costs.store;
    let waves = filters.blocks().div_ceil(target.gpu.multiprocessors) as f64;
    let busiest =
        waves * (split.steps as f64 * stage + stores + costs.first_gather * latency + costs.wave);
    costs.launch
        + slowest([busiest, costs.traffic * target.memory_cycles(filters.memory_bytes())])
        + filters.packing_cycles(target)
        + filters.partial_sums() as f64 / costs.adding_rate
}
