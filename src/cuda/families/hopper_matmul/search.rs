//! The tiles of `hopper_matmul/matmul.cu` that are worth costing, ranked.

use super::model::cycles;
use super::tiles::{MatmulTiles, Shared, TILE_ROWS};
use crate::cuda::families::common::lined::LinedGemm;
use crate::cuda::families::common::{Target, varied};

/// The most promising tiles with their cycles, best first.
pub fn ranked(product: &LinedGemm, target: Target) -> Vec<(MatmulTiles, f64)> {
    let tallest = product.rows.next_power_of_two().max(64);
    let mut all = Vec::new();
    for rows in TILE_ROWS.into_iter().filter(|&rows| rows <= tallest) {
        for columns in (8..=256).step_by(8) {
            for shared in [Shared::None, Shared::Input, Shared::Weight, Shared::Sums] {
                for alternate in [false, true] {
                    let unsplit = MatmulTiles { rows, columns, alternate, shared, splits: 1 };
                    if unsplit.check(product).and_then(|()| unsplit.room(product, target)).is_ok() {
                        all.extend(with_splits(product, unsplit, target));
                    }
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

/// The tile as it is, and with splits that fill the GPU.
fn with_splits(product: &LinedGemm, unsplit: MatmulTiles, target: Target) -> Vec<MatmulTiles> {
    let blocks = unsplit.counts(product).iter().product::<usize>() * unsplit.cluster();
    // With one tile for each block, turns only serve rows that two consumers cannot share.
    let suits_one_tile = !unsplit.alternate || unsplit.rows == 192;
    if unsplit.shared == Shared::Sums {
        let is_one_wave = blocks <= target.gpu.multiprocessors;
        return Vec::from_iter((suits_one_tile && is_one_wave).then_some(unsplit));
    }
    let fewest = unsplit.split(product).count;
    let filling = (fewest * blocks).next_multiple_of(target.gpu.multiprocessors) / blocks;
    let most = filling.min(product.epilogue.most_splits());
    let with = |splits| MatmulTiles { splits, ..unsplit };
    let mut counts =
        Vec::from([most, most * 2 / 3].map(|splits| with(splits).split(product).count));
    counts.dedup();
    counts
        .retain(|&splits| splits > fewest && suits_one_tile && with(splits).check(product).is_ok());
    [unsplit].into_iter().chain(counts.into_iter().map(with)).collect()
}
