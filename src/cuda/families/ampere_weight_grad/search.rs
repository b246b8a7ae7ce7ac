//! Ranks the tiles of `ampere_weight_grad/weight_grad.cu` by a model of their time.

use super::schedule::{AmpereWeightGradSchedule, AmpereWeightGradTiles};
use crate::backend::Sizes;
use crate::cuda::families::common::ampere::{BlockWork, Feed, Feeding, StepWork};
use crate::cuda::families::common::flat::{FilterTiles, Flat};
use crate::cuda::families::common::{Target, unit_elements, varied};
use crate::problem::ConvProblem;

/// Each keeps a multiprocessor's four schedulers equally busy.
const WARPS: [[usize; 2]; 7] = [[4, 1], [2, 2], [1, 4], [8, 1], [4, 2], [2, 4], [1, 8]];

pub fn ranked(conv: &ConvProblem, target: Target) -> Vec<(AmpereWeightGradTiles, f64)> {
    let flats = FilterTiles::promising(conv, 6, target);
    varied(flats.iter().flat_map(|flat| costed_tiles(flat, target)).collect(), |a, b| {
        [
            a.folding == b.folding,
            a.warps == b.warps,
            a.warps[0] * a.slabs == b.warps[0] * b.slabs,
            a.warps[1] * a.strips == b.warps[1] * b.strips,
            a.pixels == b.pixels,
            a.packs == b.packs,
            a.resident == b.resident,
        ]
    })
}

/// The shares of `count` things for each of `warps` warps that waste least, up to each of `limits`.
fn even_shares(count: usize, warps: usize, limits: &[usize]) -> Vec<usize> {
    let share = |most| count.div_ceil(warps * count.div_ceil(warps * most));
    let mut shares: Vec<_> = limits.iter().map(share).collect();
    shares.dedup();
    shares
}

fn costed_tiles(flat: &Flat, target: Target) -> Vec<(AmpereWeightGradTiles, f64)> {
    // With varying sizes, a short menu keeps a layer on a few kernels.
    let is_gathered = [flat.source, flat.target]
        .map(|view| target.sizes == Sizes::Fixed && Feeding::of(&view, false) == Feeding::Gathered);
    let mut packings = vec![[false; 2], [is_gathered[0], false], is_gathered];
    packings.dedup();
    let mut costed = Vec::new();
    for shape in shapes(flat) {
        for &packs in &packings {
            // A stage that does not fit rules out every longer one.
            costed.extend([2, 4, 8, 16].into_iter().map_while(|steps| {
                let pixels = steps * 2 * unit_elements(flat.conv.numerics);
                let tiles = AmpereWeightGradTiles { packs, pixels, ..shape };
                let schedule = AmpereWeightGradSchedule::new(flat, &tiles, target).ok()?;
                Some((tiles, cycles(&schedule, target)))
            }));
        }
    }
    costed
}

fn shapes(flat: &Flat) -> Vec<AmpereWeightGradTiles> {
    let counts = [FilterTiles::rows(flat).div_ceil(16), flat.target.channels.div_ceil(8)];
    let mut shapes = Vec::new();
    for warps in WARPS {
        for slabs in even_shares(counts[0], warps[0], &[9, 6, 5, 4, 3, 2, 1]) {
            let strips = even_shares(counts[1], warps[1], &[8, 6, 4, 2]);
            for strips in strips.into_iter().filter(|strips| slabs * strips <= 40) {
                shapes.extend((1..=16 / (warps[0] * warps[1])).map(|resident| {
                    AmpereWeightGradTiles {
                        folding: flat.folding,
                        warps,
                        slabs,
                        strips,
                        pixels: 0,
                        packs: [false; 2],
                        resident,
                    }
                }));
            }
        }
    }
    shapes
}

pub fn cycles(schedule: &AmpereWeightGradSchedule, target: Target) -> f64 {
    let AmpereWeightGradSchedule { filters, occupancy, warp, depth, feeds, stages } = *schedule;
    let costs = &target.costs.ampere;
    let gathers = feeds.iter().any(Feed::is_gathered);
    let total = |each: &dyn Fn(&Feed) -> f64| feeds.iter().map(each).sum::<f64>();
    let step = StepWork {
        depth: depth as f64,
        bytes: total(&|feed| feed.drawn_bytes(target)),
        issue: total(&|feed| feed.issue_cycles(target)),
        wavefronts: total(&|feed| feed.wavefronts(target)),
        latency: if gathers { costs.gather_latency } else { costs.latency / (stages - 1) as f64 },
        wait: total(&|feed| feed.stall_cycles(target)),
    };
    let stores = costs.partial_store * (occupancy.warps * warp.products()) as f64;
    let work = BlockWork { occupancy, warp, steps: filters.split.steps as f64, step, stores };
    work.cycles(filters.blocks(), filters.memory_bytes(), target)
        + filters.packing_cycles(target)
        + filters.partial_sums() as f64 / costs.adding_rate
}
