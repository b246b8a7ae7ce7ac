//! Ranks a product's tiles by a model of their time.

use super::product::Product;
use super::{LINE_BYTES, Shared, TILE_ROWS, Tiles};
use crate::cuda::families::hopper::{self, l2_cycles, memory_cycles, slowest};
use crate::cuda::families::{Target, varied};

/// The most promising tiles with their cycles, best first.
pub fn ranked(product: &Product, target: Target) -> Vec<(Tiles, f64)> {
    let tallest = product.rows.next_power_of_two().max(64);
    let mut all = Vec::new();
    for rows in TILE_ROWS.into_iter().filter(|&rows| rows <= tallest) {
        for columns in (8..=256).step_by(8) {
            for shared in [Shared::None, Shared::Input, Shared::Weight] {
                for alternate in [false, true] {
                    let unsplit = Tiles { rows, columns, alternate, shared, splits: 1 };
                    if unsplit.check(product).is_err() {
                        continue;
                    }
                    let blocks =
                        unsplit.counts(product).iter().product::<usize>() * unsplit.cluster();
                    let fewest = unsplit.split(product).count;
                    let filling =
                        (fewest * blocks).next_multiple_of(target.gpu.multiprocessors) / blocks;
                    let filled =
                        Tiles { splits: filling.min(product.epilogue.most_splits()), ..unsplit };
                    let splits = filled.split(product).count;
                    all.push(unsplit);
                    all.extend(
                        (splits > fewest && !alternate).then_some(Tiles { splits, ..unsplit }),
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

/// A rough time, from the busiest multiprocessor's products, loads and stores.
pub fn cycles(product: &Product, tiles: &Tiles, target: Target) -> f64 {
    let split = tiles.split(product);
    let jobs = tiles.counts(product).iter().product::<usize>() * split.count;
    let waves = jobs.div_ceil((target.gpu.multiprocessors / tiles.cluster()).max(1)) as f64;
    let (rows, width) = (tiles.rows.min(product.rows), tiles.columns * product.products);

    let products = 4.0 * tiles.rows.div_ceil(64) as f64 * hopper::wgmma_cycles(width);
    // Blocks that share an odd number of boxes load unequal parts of them.
    let shares =
        tiles.boxes(product).map(|boxes| if boxes > 1 && boxes % 2 == 1 { 0.78 } else { 0.69 });
    let lines = match tiles.shared {
        Shared::None => (rows + width) as f64,
        Shared::Input => rows as f64 * shares[0] + width as f64,
        Shared::Weight => rows as f64 + width as f64 * shares[1],
    };
    let loads = l2_cycles(lines * LINE_BYTES as f64);
    // Loads that keep up still cost power, and so clock speed.
    let sum = split.steps as f64 * (products.max(loads).max(140.0) + 0.19 * loads);
    let bytes = product.numerics.dtype.bytes();
    let stored = match split.count {
        1 if tiles.stores_by_tma(product) => (bytes * tiles.columns) as f64 * 0.017,
        1 => (bytes * tiles.columns) as f64 * 0.084,
        _ => (4 * width) as f64 * 0.049,
    };
    let stores = 470.0 + rows as f64 * stored;
    let busiest = match tiles.alternate {
        true => waves * slowest([sum, stores]) + stores,
        false => waves * (sum + stores),
    };
    // It takes the loads of nearly every multiprocessor to keep memory busy.
    let idle = 0.9 * waves * target.gpu.multiprocessors as f64 / (jobs * tiles.cluster()) as f64;
    let memory = memory_cycles(product.read_bytes + product.rows * product.columns * bytes)
        * idle.max(1.0).powf(0.4);
    let pairing = 260.0 * (tiles.cluster() - 1) as f64;
    6100.0
        + slowest([busiest, memory])
        + pairing
        + hopper::adding_cycles(split.count, product.epilogue.sums())
}
