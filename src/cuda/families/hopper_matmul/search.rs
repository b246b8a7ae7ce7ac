//! Ranks a product's tiles by a model of their time.

use super::gemm::{Source, TmaGemm};
use super::tiles::{MatmulTiles, Shared, Storing, TILE_ROWS};
use crate::cuda::families::common::hopper::{self, LINE_BYTES};
use crate::cuda::families::common::{Target, slowest, varied};
use crate::problem::ConvProblem;

/// The most promising tiles with their cycles, best first.
pub fn ranked(product: &TmaGemm, target: Target) -> Vec<(MatmulTiles, f64)> {
    let tallest = product.rows.next_power_of_two().max(64);
    let mut all = Vec::new();
    for rows in TILE_ROWS.into_iter().filter(|&rows| rows <= tallest) {
        for columns in (8..=256).step_by(8) {
            for shared in [Shared::None, Shared::Input, Shared::Weight] {
                for alternate in [false, true] {
                    let unsplit = MatmulTiles { rows, columns, alternate, shared, splits: 1 };
                    if unsplit.check(product).and_then(|()| unsplit.room(product, target)).is_err()
                    {
                        continue;
                    }
                    let blocks =
                        unsplit.counts(product).iter().product::<usize>() * unsplit.cluster();
                    let fewest = unsplit.split(product).count;
                    let filling =
                        (fewest * blocks).next_multiple_of(target.gpu.multiprocessors) / blocks;
                    let filled = MatmulTiles {
                        splits: filling.min(product.epilogue.most_splits()),
                        ..unsplit
                    };
                    let splits = filled.split(product).count;
                    all.push(unsplit);
                    all.extend(
                        (splits > fewest && !alternate)
                            .then_some(MatmulTiles { splits, ..unsplit }),
                    );
                }
            }
        }
    }
    let costed = all.into_iter().map(|tiles| (tiles, cycles(product, &tiles, target)));
    varied(costed.collect(), |a, b| {
        let shape = a.rows == b.rows && a.columns == b.columns;
        [
            shape,
            a.rows == b.rows,
            a.alternate == b.alternate,
            a.shared == b.shared,
            a.splits == b.splits,
        ]
    })
}

/// Puts a convolution's cycles on the scale of the flat families' models.
pub fn on_flat_scale(cycles: f64, conv: &ConvProblem, target: Target) -> f64 {
    target.costs.hopper_matmul.flat_scale * cycles + target.first_pass_cycles(conv, false)
}

/// The cycles for which a factor's stage keeps L2 busy, and TMA's im2col mode.
struct Load {
    from_l2: f64,
    gathering: f64,
}

fn load(
    product: &TmaGemm,
    tiles: &MatmulTiles,
    factor: usize,
    lines: usize,
    target: Target,
) -> Load {
    let costs = &target.costs.hopper_matmul;
    let lines =
        lines as f64 * if product.has_aligned_lines(factor) { 1.0 } else { costs.unaligned_lines };
    let is_shared = tiles.shared == [Shared::Input, Shared::Weight][factor];
    let (share, gatherers) = match tiles.boxes(product)[factor] {
        _ if !is_shared => (1.0, 1.0),
        // Blocks that share an odd number of boxes load unequal parts of them.
        boxes if boxes > 1 && boxes % 2 == 1 => (costs.uneven_multicast, 2.0),
        _ => (costs.multicast, 2.0),
    };
    let each_line =
        if matches!(product.sources[factor], Source::Windows(_)) { costs.im2col_line } else { 0.0 };
    Load {
        from_l2: target.l2_cycles(share * lines * LINE_BYTES as f64),
        gathering: lines * each_line / gatherers,
    }
}

/// A rough time of all the launches.
pub fn cycles(product: &TmaGemm, tiles: &MatmulTiles, target: Target) -> f64 {
    let (costs, splits) = (&target.costs.hopper_matmul, tiles.split(product).count);
    costs.launch
        + kernel_cycles(product, tiles, target)
        + costs.cluster * (tiles.cluster() - 1) as f64
        + target.second_pass_cycles(&product.epilogue, tiles.can_carry(product, target))
        + product.copies.cycles(target)
        + product.by_taps.filter(|_| splits == 1).map_or(0.0, |sums| sums.unsplit_cycles(target))
        + target.adding_cycles(splits, product.epilogue.sums())
}

/// The busiest multiprocessor's products, loads and stores.
pub fn kernel_cycles(product: &TmaGemm, tiles: &MatmulTiles, target: Target) -> f64 {
    let costs = &target.costs.hopper_matmul;
    let split = tiles.split(product);
    let jobs = tiles.jobs(product);
    let waves = jobs.div_ceil(tiles.clusters(product, target)) as f64;
    let (rows, width) = (tiles.rows.min(product.rows), tiles.columns * product.products);

    // A consumer that works alone cannot hide the loads of a swapped factor.
    let exposed = if product.swapped && tiles.alternate { costs.exposed_loads } else { 0.0 };
    let products = 4.0 * tiles.rows.div_ceil(64) as f64 * (hopper::wgmma_cycles(width) + exposed);
    let [input, weight] =
        [(0, rows), (1, width)].map(|(i, lines)| load(product, tiles, i, lines, target));
    let (loads, gathering) = (input.from_l2 + weight.from_l2, input.gathering + weight.gathering);
    // Loads that keep up still cost power, and so clock speed.
    let sum = split.steps as f64
        * (products.max(loads).max(gathering).max(costs.shortest_stage) + costs.load_power * loads);
    let bytes = product.numerics.dtype.bytes();
    let by_runs = tiles.storing(product) == Storing::Runs;
    let boxed = tiles.columns.next_multiple_of(if by_runs { 64 } else { 1 });
    let stored = match split.count {
        1 if tiles.stores_by_tma(product) => (bytes * tiles.columns) as f64 * costs.box_store,
        1 if by_runs => {
            // A box that is not whole takes as long as one that is, and its stores cut lines.
            let cut = if tiles.columns.is_multiple_of(32) { 1.0 } else { costs.cut_boxes };
            (product.epilogue.staged_bytes() * boxed) as f64 * costs.box_store * cut
        }
        1 => (bytes * tiles.columns) as f64 * costs.direct_store,
        _ => (4 * width) as f64 * costs.partial_store,
    };
    // Two warpgroups that share a tile also hide each other's waits.
    let steps = target.epilogue_cycles(&product.epilogue, rows * boxed)
        * if tiles.alternate { 1.0 } else { costs.cooperative_steps };
    let stores = product.phase_count() as f64 * (costs.tile + rows as f64 * stored + steps);
    let spills = costs.spilled_register * tiles.spilled_registers(product) as f64 * steps;
    let busiest = match tiles.alternate {
        true => waves * slowest([sum, stores]) + stores,
        false => waves * (sum + stores),
    };
    // It takes the loads of nearly every multiprocessor to keep memory busy.
    let idle = costs.saturation * waves * target.gpu.multiprocessors as f64
        / (jobs * tiles.cluster()) as f64;
    let memory = target
        .memory_cycles(product.epilogue.tensor_bytes + product.epilogue.side_bytes())
        * idle.max(1.0).powf(costs.idle_power);
    slowest([busiest, memory]) + waves * spills
}
