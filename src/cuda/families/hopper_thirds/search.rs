//! Ranks the tiles of `hopper_thirds/thirds.cu` by a model of their time.

use super::schedule::{STAGE_DEPTH, ThirdsSchedule, ThirdsTiles, applies, by_role, depth_run};
use crate::cuda::families::common::factor::Access;
use crate::cuda::families::common::implicit_gemm::ImplicitGemm;
use crate::cuda::families::common::slowest;
use crate::cuda::families::common::split_k::Split;
use crate::cuda::families::common::{Target, UNIT_BYTES, cheapest, varied};

/// A shape of tile with each number of splits that fills whole waves, and their cycles.
fn costed_splits(
    product: &ImplicitGemm,
    unsplit: ThirdsTiles,
    target: Target,
) -> Vec<(ThirdsTiles, f64)> {
    let Ok(whole) = ThirdsSchedule::new(product, &unsplit) else { return Vec::new() };
    let filling = |waves: usize| waves * target.gpu.multiprocessors / whole.jobs();
    let mut counts: Vec<_> =
        (0..=8).map(|waves| Split::new(whole.stages, filling(waves)).count).collect();
    counts.dedup();
    let costed = |splits| {
        let tiles = ThirdsTiles { splits, ..unsplit };
        Some((tiles, cycles(&ThirdsSchedule::new(product, &tiles).ok()?, target)))
    };
    counts.into_iter().filter_map(costed).collect()
}

/// A guess whose shape hardly depends on the rows, so that a layer needs few kernels.
pub fn steady_guess(product: &ImplicitGemm, target: Target) -> Option<ThirdsTiles> {
    let [_, columns] = product.lines();
    let loads_columns = columns >= 512;
    let (consumers, width) = match product.rows {
        _ if !loads_columns => (2, columns.next_multiple_of(16).min(128)),
        ..=32 => (3, 32),
        _ => (2, 128),
    };
    let unsplit = ThirdsTiles { loads_columns, consumers, width, splits: 1 };
    cheapest(1, costed_splits(product, unsplit, target)).pop()
}

/// The most promising tiles with their cycles, best first.
pub fn ranked(product: &ImplicitGemm, target: Target) -> Vec<(ThirdsTiles, f64)> {
    if !applies(product.numerics, target) {
        return Vec::new();
    }
    let mut costed = Vec::new();
    for loads_columns in [false, true] {
        let [_, packed] = by_role(product.lines(), loads_columns);
        // A width is worth trying if no narrower one needs as few tiles.
        let is_tight =
            |&width: &usize| width == 16 || packed.div_ceil(width - 16) > packed.div_ceil(width);
        for width in (16..=256).step_by(16).filter(is_tight) {
            for consumers in 1..=4 {
                let unsplit = ThirdsTiles { loads_columns, consumers, width, splits: 1 };
                costed.extend(costed_splits(product, unsplit, target));
            }
        }
    }
    varied(costed, |a, b| {
        [
            a.loads_columns == b.loads_columns,
            a.consumers == b.consumers,
            a.width == b.width,
            a.splits == b.splits,
        ]
    })
}

/// A rough time, from the packing and the busiest multiprocessor's stages and stores.
pub fn cycles(schedule: &ThirdsSchedule, target: Target) -> f64 {
    let costs = &target.costs.hopper_thirds;
    let ThirdsSchedule { product, tiles, split, .. } = schedule;
    let (consumers, width) = (tiles.consumers as f64, tiles.width as f64);
    let [loaded, _] = by_role(product.access, tiles.loads_columns);
    let runs = match (product.windows(), depth_run(product, target)) {
        (None, _) | (_, STAGE_DEPTH) => 1,
        (_, 1 | 2) => 4,
        _ => 2,
    };
    let (placing, wavefronts) = match loaded {
        Access::Units => (costs.placing, costs.unit_wavefronts),
        _ => (costs.placing + costs.run * runs as f64, costs.element_wavefronts),
    };
    let issuing = costs.issue + placing + width / 2.0;
    let products = 12.0 * (width / 2.0).max(16.0);
    let bytes = (tiles.consumers * 64 * 4 + tiles.width * 6) * STAGE_DEPTH;
    let stage = slowest([
        consumers * products,
        consumers * issuing,
        consumers * (wavefronts + 3.0 * width) + 1.5 * width,
        (products + costs.chain_issue * issuing + costs.chain_wait).max(costs.shortest_stage),
        target.l2_cycles(bytes as f64),
    ]);
    let stores = costs.tile + consumers * width * costs.store;
    let waves = schedule.jobs().div_ceil(schedule.blocks(target)) as f64;
    let busiest = waves * (split.steps as f64 * product.density() * stage + stores);
    let packing =
        product.density() * target.memory_cycles(schedule.packed_units() * UNIT_BYTES * 5 / 3);
    // Only one launch more than the portable family, whose model leaves its own out.
    costs.launch
        + costs.packing * packing
        + slowest([busiest, target.memory_cycles(product.epilogue.tensor_bytes)])
        + target.adding_cycles(split.count, product.epilogue.sums())
}
