//! Ranks a product's tiles by a model of their time.

use super::gemm::LinedGemm;
use super::tiles::AmpereMatmulTiles;
use crate::Result;
use crate::cuda::families::common::ampere::{BlockWork, StepWork};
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
        issue: costs.line_copy * units / occupancy.threads() as f64 + rounding,
        wavefronts: narrowness * units / 8.0,
        latency: (costs.latency + bytes / costs.stage_rate) / (stages as f64 - 1.0 - 1.0 / depth),
        wait: 0.0,
    };
    let stores = costs.slab_store * (occupancy.warps * warp.products()) as f64
        + target.epilogue_cycles(epilogue, tiles.rows * tiles.columns);
    let work = BlockWork { occupancy, warp, steps: split.steps as f64, step, stores };
    let blocks = tiles.counts(product).iter().product::<usize>() * split.count;
    let bytes = (narrowness * epilogue.tensor_bytes as f64) as usize + epilogue.side_bytes();
    Ok(work.cycles(blocks, bytes, target)
        + product.copies.cycles(target)
        + target.second_pass_cycles(epilogue, false)
        + target.adding_cycles(split.count, epilogue.sums()))
}
