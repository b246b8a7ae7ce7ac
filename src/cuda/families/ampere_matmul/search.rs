//! Ranks a product's tiles by a model of their time.

use super::tiles::AmpereMatmulTiles;
use crate::Result;
use crate::cuda::families::common::ampere::{BlockWork, StepWork};
use crate::cuda::families::common::lined::{LinedGemm, Source};
use crate::cuda::families::common::{Target, UNIT_BYTES, varied};

/// Each keeps a multiprocessor's four schedulers equally busy.
const WARPS: [[usize; 2]; 6] = [[1, 4], [2, 2], [4, 1], [1, 8], [2, 4], [4, 2]];

/// The most promising tiles with their cycles, best first.
pub fn ranked(product: &LinedGemm, target: Target) -> Vec<(AmpereMatmulTiles, f64)> {
    let mut costed = Vec::new();
    for unsplit in shapes(product) {
        let blocks = unsplit.counts(product).iter().product::<usize>();
        // Once every multiprocessor has a block, a second launch costs more than further blocks gain.
        let has_idle = blocks < target.gpu.multiprocessors;
        let filling =
            if has_idle { unsplit.resident * target.gpu.multiprocessors / blocks } else { 1 };
        let filled =
            AmpereMatmulTiles { splits: filling.min(product.epilogue.most_splits()), ..unsplit };
        let mut splits = [unsplit, filled].map(|tiles| tiles.split(product).count).to_vec();
        splits.dedup();
        for tiles in splits.into_iter().map(|splits| AmpereMatmulTiles { splits, ..unsplit }) {
            costed.extend(cycles(product, &tiles, target).map(|cycles| (tiles, cycles)));
        }
    }
    varied(costed, |a, b| {
        [
            a.rows == b.rows,
            a.columns == b.columns,
            a.warps == b.warps,
            a.depth_units == b.depth_units,
            a.resident == b.resident,
            a.splits == b.splits,
        ]
    })
}

fn shapes(product: &LinedGemm) -> Vec<AmpereMatmulTiles> {
    let mut shapes = Vec::new();
    for warps in WARPS {
        let sizes = |axis: usize| (1..=4).map(move |n| 16 * n * warps[axis]);
        for rows in sizes(0).filter(|&rows| rows <= product.rows.next_power_of_two().max(16)) {
            for columns in sizes(1) {
                for depth_units in [4, 8, 16] {
                    shapes.extend((1..=16 / (warps[0] * warps[1])).map(|resident| {
                        AmpereMatmulTiles { rows, columns, depth_units, warps, resident, splits: 1 }
                    }));
                }
            }
        }
    }
    shapes
}

/// What a warp spends in a stage on finding its units in windows and filters.
fn placing_cycles(product: &LinedGemm, tiles: &AmpereMatmulTiles, target: Target) -> f64 {
    let costs = &target.costs.ampere;
    let of = |factor: usize| {
        let [lines, units] = tiles.copies(product)[factor].map(|count| count as f64);
        // Whichever runs along the depth is found anew.
        let found = if product.transposed[factor] { lines } else { units };
        match product.sources[factor] {
            Source::Windows(_) => costs.window_digits * found + costs.window_copy * lines * units,
            Source::Filters(..) => costs.window_digits * found,
            _ => 0.0,
        }
    };
    of(0) + of(1)
}

pub fn cycles(product: &LinedGemm, tiles: &AmpereMatmulTiles, target: Target) -> Result<f64> {
    let (stages, _) = tiles.stages(product, target)?;
    let (costs, epilogue) = (&target.costs.ampere, &product.epilogue);
    let (occupancy, warp, split) = (tiles.occupancy(), tiles.warp(product), tiles.split(product));
    let (depth, width) = ((tiles.depth_units / 2) as f64, product.products * tiles.columns);
    let units = ((tiles.rows + width) * tiles.depth_units) as f64;
    let rounding =
        if product.numerics.tf32 { costs.rounding * depth * warp.loads() as f64 } else { 0.0 };
    // Half a line takes as many requests as a whole one.
    let narrowness = if tiles.depth_units < 8 { costs.half_lines } else { 1.0 };
    let bytes = ((tiles.rows.min(product.rows) + width) * tiles.depth_units * UNIT_BYTES) as f64;
    let step = StepWork {
        depth,
        bytes: narrowness * bytes,
        issue: costs.line_copy * units / occupancy.threads() as f64
            + rounding
            + placing_cycles(product, tiles, target),
        wavefronts: narrowness * units / 8.0,
        latency: (costs.latency + bytes / costs.stage_rate) / (stages as f64 - 1.0 - 1.0 / depth),
        wait: 0.0,
    };
    let stores = costs.slab_store * (occupancy.warps * warp.products()) as f64
        + target.epilogue_cycles(epilogue, tiles.rows * tiles.columns);
    let steps = split.steps as f64 / product.phase_count() as f64;
    let work = BlockWork { occupancy, warp, steps, step, stores };
    let bytes = (narrowness * (epilogue.tensor_bytes - product.skipped_bytes) as f64) as usize
        + epilogue.side_bytes();
    let crowding =
        if tiles.depth_units < 8 && tiles.resident > 1 { costs.crowded_half_lines } else { 1.0 };
    Ok(crowding * work.cycles(tiles.blocks(product), bytes, target)
        + target.second_pass_cycles(epilogue, false)
        + product.other_cycles(split.count, target))
}
