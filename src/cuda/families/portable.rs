//! The tiles of `portable/tiled_product.cuh`, which convolutions and products share.

use std::iter::zip;

use serde::{Deserialize, Serialize};

use super::epilogue::{Split, fewest_splits};
use super::product::{Access, Product};
use super::{Target, UNIT_BYTES, cheapest, unit_elements, uses_tensor_cores};
use crate::Result;
use crate::cuda::program::{Grid, Program};
use crate::error::require;

/// A block's share of the product.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tiles {
    rows: usize,
    /// Of both weights together, when gated.
    columns: usize,
    /// The 16-byte units of depth in one stage.
    depth_units: usize,
    /// The blocks that share each sum.
    splits: usize,
}

/// Rows, columns and units of depth, with the grid of warps that covers them.
const SHAPES: [([usize; 3], [usize; 2]); 12] = [
    ([128, 256, 2], [2, 4]),
    ([128, 128, 2], [2, 2]),
    ([64, 256, 2], [1, 4]),
    ([128, 128, 4], [2, 4]),
    ([64, 128, 4], [2, 4]),
    ([64, 64, 4], [2, 2]),
    ([32, 128, 4], [1, 4]),
    ([16, 128, 4], [1, 4]),
    ([32, 64, 8], [2, 4]),
    ([16, 64, 8], [1, 4]),
    ([32, 32, 16], [2, 2]),
    ([16, 32, 16], [1, 2]),
];

/// The most promising tiles with their cycles, best first.
pub(super) fn ranked(product: &Product, target: Target) -> Vec<(Tiles, f64)> {
    let fewest = fewest_splits(product.numerics, product.depth);
    let most = product.epilogue.most_splits();
    let best_of_shape = SHAPES.iter().filter_map(|&([rows, columns, depth_units], _)| {
        let unsplit = Tiles { rows, columns, depth_units, splits: 1 };
        product.warps(&unsplit).ok()?;
        let split = |splits| Tiles { splits: product.split(&unsplit, splits).count, ..unsplit };
        (0..12)
            .map(|doublings| split((fewest << doublings).min(most)))
            .map(|tiles| (tiles, product.cycles(&tiles, target)))
            .min_by(|a, b| a.1.total_cmp(&b.1))
    });
    cheapest(6, best_of_shape.map(|best| (best, best.1)))
}

/// Appends the product's launches.
pub(super) fn program(
    mut program: Program,
    product: &Product,
    tiles: &Tiles,
    target: Target,
) -> Result<Program> {
    let Product { numerics, epilogue, .. } = *product;
    let [warp_rows, warp_columns] = product.warps(tiles)?;
    let fewest = fewest_splits(numerics, product.depth).min(epilogue.most_splits());
    let split = product.split(tiles, tiles.splits.max(fewest));
    let partials = epilogue.reserve(&mut program, split.count)?;
    let [row_tiles, column_tiles] = product.tile_counts(tiles);
    let file = if product.windows().is_some() { "portable/conv.cu" } else { "portable/matmul.cu" };
    let mut launch = product.launch(product.name(), file, split.count * epilogue.sums(), target);
    epilogue.describe(&mut launch, partials);
    launch
        .constant("TILE_ROWS", tiles.rows)
        .constant("TILE_COLUMNS", tiles.columns)
        .constant("DEPTH_UNITS", tiles.depth_units)
        .constant("WARP_ROWS", warp_rows)
        .value("split_depth", split.steps * product.tile_depth(tiles))
        .value_divisor("row_tiles", row_tiles)
        .value_divisor("column_tiles", column_tiles)
        .value_divisor("splits", split.count);
    let blocks = row_tiles * column_tiles * split.count * product.slices;
    require(blocks < 1 << 31, "the grid is too large")?;
    // Each row of a tile has a margin of one unit.
    let margins = match uses_tensor_cores(numerics) {
        true => tiles.rows + tiles.columns,
        false => 2 * product.tile_depth(tiles),
    };
    let shared_bytes =
        2 * ((tiles.rows + tiles.columns) * tiles.depth_units + margins) * UNIT_BYTES;
    let grid = Grid::new(blocks, 32 * warp_rows * warp_columns, shared_bytes);
    program.launches.push(launch.finish(grid));
    epilogue.finish(&mut program, partials, target);
    Ok(program)
}

impl Product {
    fn warps(&self, tiles: &Tiles) -> Result<[usize; 2]> {
        let shape = [tiles.rows, tiles.columns, tiles.depth_units];
        let warps = SHAPES.iter().find(|(known, _)| *known == shape).map(|&(_, warps)| warps);
        let [warp_rows, warp_columns] = warps.ok_or(crate::Error::Inapplicable("no such tile"))?;
        let threads = 32 * warp_rows * warp_columns;
        let sums = tiles.rows * tiles.columns / threads * self.epilogue.sum_bytes() / 4;
        // A thread that reads single elements along the depth keeps a place for each of its rows.
        let places = |outer: usize, access| match access {
            Access::AlongDepth => outer * self.tile_depth(tiles) / threads,
            _ => 0,
        };
        let places = places(tiles.rows, self.access[0]) + places(tiles.columns, self.access[1]);
        require(sums <= 128 && sums + 4 * places <= 176, "the tile needs too many registers")?;
        Ok([warp_rows, warp_columns])
    }

    fn tile_depth(&self, tiles: &Tiles) -> usize {
        tiles.depth_units.clamp(1, 64) * unit_elements(self.numerics)
    }

    fn split(&self, tiles: &Tiles, wanted: usize) -> Split {
        Split::new(self.depth.div_ceil(self.tile_depth(tiles)), wanted)
    }

    fn tile_counts(&self, tiles: &Tiles) -> [usize; 2] {
        let [rows, columns] = self.lines();
        [rows.div_ceil(tiles.rows), columns.div_ceil(tiles.columns)]
    }

    /// A rough time: the busiest multiprocessor's work, or one block's chain of loads if longer.
    fn cycles(&self, tiles: &Tiles, target: Target) -> f64 {
        let split = self.split(tiles, tiles.splits);
        let blocks = self.tile_counts(tiles).iter().product::<usize>() * split.count * self.slices;
        let depth = self.tile_depth(tiles) as f64;
        let loads = |outer: usize, access| match access {
            Access::Units => (outer * tiles.depth_units) as f64 / 2.0,
            _ => outer as f64 * depth / 10.0,
        };
        let products_per_cycle = match self.numerics.dtype.bytes() {
            bytes if uses_tensor_cores(self.numerics) => 2400 / bytes,
            bytes => 400 / bytes,
        };
        let step = (tiles.rows * tiles.columns) as f64 * depth / products_per_cycle as f64
            + loads(tiles.rows, self.access[0])
            + loads(tiles.columns, self.access[1])
            + 200.0;
        let stores = (tiles.rows * tiles.columns) as f64 / 6.0;
        // Threads with 128 sums leave room for too few warps to hide their waits.
        let crowding = if tiles.depth_units == 2 { 1.15 } else { 1.0 };
        let steps = split.steps as f64 * self.density();
        let work = (steps * step + stores) * crowding;
        let busiest = blocks.div_ceil(target.gpu.multiprocessors) as f64 * work;
        // A thread that reads single elements issues their loads one after another.
        let threads = self.warps(tiles).map_or(1, |[rows, columns]| 32 * rows * columns);
        let singles = zip([tiles.rows, tiles.columns], self.access)
            .map(|(outer, access)| if access == Access::Units { 0 } else { outer })
            .sum::<usize>();
        let chain = steps * (900.0 + 20.0 * singles as f64 * depth / threads as f64) + work;
        let adding = 3000.0 + (split.count * self.epilogue.sums()) as f64 / 300.0;
        busiest.max(chain) + if split.count > 1 { adding } else { 0.0 }
    }
}
