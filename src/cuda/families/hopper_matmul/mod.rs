//! Products by TMA and `wgmma`, on `hopper/matmul.cu`.

mod convolution;
mod finish_filters;
mod phases;
mod product;
mod search;
mod weight_grad;
mod windows;

use serde::{Deserialize, Serialize};

pub use self::product::Product;
use super::epilogue::{Split, fewest_splits};
use super::hopper::{self, BARRIER_BYTES, MOST_STAGES, WARPGROUP};
use super::{Target, UNIT_BYTES, common_power_of_two};
use crate::Result;
use crate::cuda::program::{Grid, Program, TensorMap};
use crate::error::require;
use crate::problem::{ConvProblem, MatmulProblem};

const LINE_BYTES: usize = 128;
const SLOT_BYTES: usize = 16 * LINE_BYTES;
const TILE_ROWS: [usize; 6] = [16, 32, 64, 128, 192, 256];

/// A block's share of the product.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tiles {
    rows: usize,
    /// Of each weight.
    columns: usize,
    /// Whether each of two consumers owns every other tile, instead of half of each.
    alternate: bool,
    shared: Shared,
    /// The blocks that share each sum.
    splits: usize,
}

/// The factor that the two blocks of a cluster load once for both.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Shared {
    None,
    Input,
    Weight,
}

impl Tiles {
    fn consumers(&self) -> usize {
        if self.alternate || self.rows > 64 { 2 } else { 1 }
    }

    fn cluster(&self) -> usize {
        if self.shared == Shared::None { 1 } else { 2 }
    }

    /// How many of a cluster's tiles cover the rows, and the columns.
    fn counts(&self, product: &Product) -> [usize; 2] {
        let doubled = |size, by| if self.shared == by { 2 * size } else { size };
        [
            product.rows.div_ceil(doubled(self.rows, Shared::Weight)),
            product.columns.div_ceil(doubled(self.columns, Shared::Input)),
        ]
    }

    fn split(&self, product: &Product) -> Split {
        let steps = (product.depth * product.numerics.dtype.bytes()).div_ceil(LINE_BYTES);
        let fewest = fewest_splits(product.numerics, product.depth);
        let wanted = self.splits.max(fewest.min(product.epilogue.most_splits()));
        Split::new(steps, if product.phase_count() > 1 { 1 } else { wanted })
    }

    /// The TMA boxes of the input, and of each weight. A shared factor needs one for each block.
    fn boxes(&self, product: &Product) -> [usize; 2] {
        let halved =
            [self.shared == Shared::Input, self.shared == Shared::Weight && product.products == 1];
        let fewest = |i: usize| 1 + usize::from(halved[i]);
        [0, 1].map(|i| match product.transposed[i] {
            true => [self.rows, self.columns][i].div_ceil(product.line()).max(fewest(i)),
            false => fewest(i),
        })
    }

    fn stores_by_tma(&self, product: &Product) -> bool {
        let bytes = product.numerics.dtype.bytes();
        self.split(product).count == 1
            && !product.swapped
            && product.phase_count() == 1
            && (product.columns * bytes).is_multiple_of(UNIT_BYTES)
            && (self.columns * bytes).is_multiple_of(LINE_BYTES)
    }

    fn check(&self, product: &Product) -> Result<()> {
        require(
            TILE_ROWS.contains(&self.rows) && (8..=256).contains(&self.columns),
            "no such tile",
        )?;
        require(self.rows >= product.rows.min(64), "a tile under 64 rows must hold every row")?;
        let width = self.columns * product.products;
        let sharers = if self.alternate { 1 } else { self.consumers() };
        let blocks = self.rows.div_ceil(64);
        require(blocks.is_multiple_of(sharers), "the consumers cannot share the rows")?;
        let sums = blocks / sharers * (width + if product.swapped { 16 } else { 0 });
        require(width <= 256 && sums <= 384, "too many sums for the registers")?;
        require(self.rows >= 64 || !product.swapped, "swapped rows come in whole blocks")?;
        let boxes = self.boxes(product);
        let is_whole = |i: usize, outer: usize| {
            outer.is_multiple_of(boxes[i] * if product.transposed[i] { product.line() } else { 8 })
        };
        require(
            is_whole(0, self.rows) && is_whole(1, self.columns),
            "the tile is no whole number of TMA boxes",
        )
    }
}

/// Whether the product is large enough for the pipeline, and for any copy that it needs first.
pub(super) fn is_best(matmul: &MatmulProblem, target: Target) -> bool {
    let products = matmul.rows * matmul.columns * matmul.depth;
    hopper::applies(matmul.numerics, target)
        && products > 1 << 23
        && products > 24 * Product::of_matmul(matmul).copies.bytes()
}

pub(super) fn candidates(matmul: &MatmulProblem, target: Target) -> Vec<Tiles> {
    if !hopper::applies(matmul.numerics, target) {
        return Vec::new();
    }
    search::ranked(&Product::of_matmul(matmul), target)
        .into_iter()
        .map(|(tiles, _)| tiles)
        .collect()
}

/// With their cycles, best first. Empty unless the convolution is a product.
pub(super) fn conv_candidates(conv: &ConvProblem, target: Target) -> Vec<(Tiles, f64)> {
    let product = Product::of_conv(conv, target.sizes);
    let product = product.filter(|_| hopper::applies(conv.numerics, target));
    product.map_or_else(Vec::new, |product| search::ranked(&product, target))
}

pub(super) fn program(product: &Product, tiles: &Tiles, target: Target) -> Result<Program> {
    let Product { numerics, mut epilogue, .. } = *product;
    hopper::check(numerics, target)?;
    tiles.check(product)?;
    let bytes = numerics.dtype.bytes();
    let split = tiles.split(product);
    let mut program = product.copies.begin(target);
    let partials = epilogue.reserve(&mut program, split.count)?;
    if product.by_taps.is_some() && partials.is_none() {
        epilogue = epilogue.diverted(program.reserve(epilogue.result_bytes()), epilogue.elements);
    }
    let largest = (split.count * epilogue.sums()).max(product.depth);
    let mut launch = target.launch(product.name, "hopper/matmul.cu", numerics, largest);
    epilogue.describe(&mut launch, partials);
    product.describe(&mut launch);

    // TMA is slow to fill lines that are out of bounds, so boxes stop soon after a factor's last.
    let boxes @ [input_boxes, weight_boxes] = tiles.boxes(product);
    let outers = [tiles.rows.min(product.rows), tiles.columns.min(product.columns)];
    let box_of = |source: usize| match source.min(1) {
        i if product.transposed[i] => product.line(),
        i => outers[i].div_ceil(boxes[i]).next_multiple_of(8),
    };
    let mut maps: Vec<_> =
        (0..=product.products).map(|source| product.map(source, box_of(source))).collect();
    let stores_by_tma = tiles.stores_by_tma(product);
    if stores_by_tma {
        maps.extend(epilogue.results().map(|buffer| TensorMap {
            buffer,
            dtype: numerics.dtype,
            rounds_to_tf32: false,
            sizes: vec![product.columns, product.rows],
            strides: vec![product.columns * bytes],
            tile: vec![LINE_BYTES / bytes, 16],
            windows: Vec::new(),
        }));
    }
    launch.tensor_maps("maps", maps);

    let consumers = tiles.consumers();
    let stage_bytes = (tiles.rows + tiles.columns * product.products) * LINE_BYTES;
    let slots_bytes = |slots: usize| consumers * 4 * slots * SLOT_BYTES;
    let stages_with = |slots| {
        let room = target.gpu.shared_bytes - BARRIER_BYTES - slots_bytes(slots);
        (room / stage_bytes).min(MOST_STAGES)
    };
    // Spare memory goes to the stores, which then wait for each other less.
    let slots = (1..=4).rev().find(|&slots| stages_with(slots) >= stages_with(2).min(6));
    let slots = slots.filter(|_| stores_by_tma).unwrap_or(1);
    let stages = stages_with(slots);
    require(stages >= 3, "the tile leaves too few stages")?;

    let [row_tiles, column_tiles] = tiles.counts(product);
    let jobs = row_tiles * column_tiles * split.count;
    let clusters = jobs.min((target.gpu.multiprocessors / tiles.cluster()).max(1));
    // A wave reads least when its tiles make a square.
    let band_rows = (2048 / (product.rows.div_ceil(row_tiles))).clamp(1, row_tiles);
    // L2 should drop first what will not be read from it again, or that crowds out the rest.
    let reads_weight_once = row_tiles == 1 && !product.has_windows();
    let stored_bytes = if partials.is_some() { 4 } else { bytes };
    hopper::define_wgmma(&mut launch, numerics, tiles.columns * product.products);
    launch
        .constant("TILE_ROWS", tiles.rows)
        .constant("TILE_COLUMNS", tiles.columns)
        .constant("ALTERNATE", tiles.alternate)
        .constant("SHARES_INPUT", tiles.shared == Shared::Input)
        .constant("SHARES_WEIGHT", tiles.shared == Shared::Weight)
        .constant("INPUT_BOXES", input_boxes)
        .constant("WEIGHT_BOXES", weight_boxes)
        .constant("STAGES", stages)
        .constant("STORES_BY_TMA", stores_by_tma)
        .constant("STORE_SLOTS", slots)
        .constant("STORE_VECTOR", common_power_of_two(UNIT_BYTES / stored_bytes, [product.columns]))
        .value("rows", product.rows)
        .value("columns", product.columns)
        .value("depth", product.depth)
        .constant("SWAPPED", product.swapped)
        .value("input_box", box_of(0))
        .value("weight_box", box_of(1))
        .value("reads_weight_once", reads_weight_once.into())
        .value("reads_input_at_once", (reads_weight_once && jobs == clusters).into())
        .value("streams_result", hopper::streams_result(&epilogue).into())
        .value("split_depth", split.steps * LINE_BYTES / bytes)
        .value("jobs", jobs)
        .value("row_tiles", row_tiles)
        .value("band_rows", band_rows)
        .value_divisor("band_tiles", band_rows * column_tiles)
        .value_divisor("tiles", row_tiles * column_tiles);
    program.launches.push(launch.finish(Grid {
        blocks: clusters * tiles.cluster(),
        threads: (consumers + 1) * WARPGROUP,
        cluster: tiles.cluster(),
        shared_bytes: stages * stage_bytes + slots_bytes(slots) + BARRIER_BYTES,
    }));
    match product.by_taps {
        Some(sums) => {
            program.launches.push(sums.finish(epilogue.sums_at(partials), split.count, target))
        }
        None => epilogue.finish(&mut program, partials, target),
    }
    product.copies.end(&mut program, target);
    Ok(program)
}
