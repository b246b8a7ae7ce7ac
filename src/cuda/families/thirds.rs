//! Float32 products and convolutions on tensor cores, on `hopper/thirds.cu`.

use serde::{Deserialize, Serialize};

use super::epilogue::{MOST_UNSLICED_SPLITS, Split, fewest_splits};
use super::hopper::{self, BARRIER_BYTES, Registers, l2_cycles, memory_cycles, slowest};
use super::product::{Access, Product};
use super::{Target, UNIT_BYTES, cheapest, common_power_of_two, varied};
use crate::Result;
use crate::cuda::program::{Grid, Program};
use crate::error::require;
use crate::problem::{DType, Numerics};

pub const STAGE_DEPTH: usize = 32;
/// The units of one line of a packed stage: three bfloat16 values for each depth.
const LINE_UNITS: usize = 3 * STAGE_DEPTH * 2 / UNIT_BYTES;
/// The rest is L1, where the loaded factor waits.
const RING_BYTES: usize = 99 << 10;
const PACK_WARPS: usize = 8;

/// A block's share of the product.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tiles {
    /// Whether consumers load the factor of the columns, and that of the rows is packed.
    loads_columns: bool,
    /// Each has 64 lines of the loaded factor.
    consumers: usize,
    /// The lines of the packed factor.
    width: usize,
    /// The blocks that share each sum.
    splits: usize,
}

fn applies(numerics: Numerics, target: Target) -> bool {
    target.gpu.is_hopper() && numerics.dtype == DType::Float32 && !numerics.tf32
}

/// All that follows from a product and its tiles.
struct Schedule<'a> {
    product: &'a Product,
    tiles: Tiles,
    loaded_tiles: usize,
    packed_tiles: usize,
    stages: usize,
    split: Split,
    registers: Registers,
}

impl<'a> Schedule<'a> {
    fn new(product: &'a Product, tiles: &Tiles) -> Result<Self> {
        let known = (1..=4).contains(&tiles.consumers)
            && (16..=256).contains(&tiles.width)
            && tiles.width.is_multiple_of(16);
        require(known, "no such tile")?;
        // Two sets of sums, the thirds, the next stage's loads and their places.
        let held = tiles.width + 72;
        let registers = Registers::divide(tiles.consumers, 0, tiles.width, held, 0)?;
        let [loaded, packed] = by_role(product.lines(), tiles.loads_columns);
        let stages = product.depth.div_ceil(STAGE_DEPTH);
        // Each stage is one term of the rounded sum.
        let fewest = fewest_splits(product.numerics, stages).min(product.epilogue.most_splits());
        let schedule = Self {
            product,
            tiles: *tiles,
            loaded_tiles: loaded.div_ceil(64 * tiles.consumers),
            packed_tiles: packed.div_ceil(tiles.width),
            stages,
            split: Split::new(stages, tiles.splits.max(fewest)),
            registers,
        };
        let workspace = schedule.packed_units() * UNIT_BYTES + 4 * schedule.partial_sums() + 1024;
        require(workspace <= product.epilogue.workspace_limit, "it takes too much workspace")?;
        Ok(schedule)
    }

    fn packed_units(&self) -> usize {
        self.product.slices * self.packed_tiles * self.stages * self.tiles.width * LINE_UNITS
    }

    fn partial_sums(&self) -> usize {
        if self.split.count > 1 { self.split.count * self.product.epilogue.sums() } else { 0 }
    }

    fn jobs(&self) -> usize {
        self.product.slices * self.loaded_tiles * self.packed_tiles * self.split.count
    }

    /// A stride's phases differ in their work, so each block should meet them all in turn.
    fn blocks(&self, target: Target) -> usize {
        let phases = self.product.phases();
        let suits = |blocks: &usize| num_integer::gcd(*blocks, phases) == 1;
        (1..=target.gpu.multiprocessors).rev().find(suits).unwrap_or(1).min(self.jobs())
    }

    /// A rough time, from the packing and the busiest multiprocessor's stages and stores.
    fn cycles(&self, target: Target) -> f64 {
        let Self { product, tiles, split, .. } = self;
        let (consumers, width) = (tiles.consumers as f64, tiles.width as f64);
        let [loaded, _] = by_role(product.access, tiles.loads_columns);
        let runs = match (product.windows(), depth_run(product, target)) {
            (None, _) | (_, STAGE_DEPTH) => 1,
            (_, 1 | 2) => 4,
            _ => 2,
        };
        let (placing, wavefronts) = match loaded {
            Access::Units => (40.0, 130.0),
            _ => (40.0 + 40.0 * runs as f64, 320.0),
        };
        let issuing = 170.0 + placing + width / 2.0;
        let products = 12.0 * (width / 2.0).max(16.0);
        let bytes = (tiles.consumers * 64 * 4 + tiles.width * 6) * STAGE_DEPTH;
        let stage = slowest([
            consumers * products,
            consumers * issuing,
            consumers * (wavefronts + 3.0 * width) + 1.5 * width,
            (products + 1.3 * issuing + 100.0).max(700.0),
            l2_cycles(bytes as f64),
        ]);
        let stores = 800.0 + consumers * width * 8.0;
        let waves = self.jobs().div_ceil(self.blocks(target)) as f64;
        let busiest = waves * (split.steps as f64 * product.density() * stage + stores);
        let packing = product.density() * memory_cycles(self.packed_units() * UNIT_BYTES * 5 / 3);
        // Only one launch more than the portable family, whose model leaves its own out.
        2500.0
            + 1.2 * packing
            + slowest([busiest, memory_cycles(product.epilogue.tensor_bytes)])
            + hopper::adding_cycles(split.count, product.epilogue.sums())
    }
}

/// The depths of a stage that a kernel places together.
fn depth_run(product: &Product, target: Target) -> usize {
    let run = product.windows().map_or(1, |windows| windows.depth_run(target.sizes));
    common_power_of_two(STAGE_DEPTH, [run])
}

/// From the rows' and the columns' to the loaded factor's and the packed one's.
fn by_role<T>([rows, columns]: [T; 2], loads_columns: bool) -> [T; 2] {
    if loads_columns { [columns, rows] } else { [rows, columns] }
}

/// A shape of tile with each number of splits that fills whole waves, and their cycles.
fn costed_splits(product: &Product, unsplit: Tiles, target: Target) -> Vec<(Tiles, f64)> {
    let Ok(whole) = Schedule::new(product, &unsplit) else { return Vec::new() };
    let filling = |waves: usize| waves * target.gpu.multiprocessors / whole.jobs();
    let mut counts: Vec<_> =
        (0..=4).map(|waves| Split::new(whole.stages, filling(waves)).count).collect();
    counts.dedup();
    let costed = |splits| {
        let tiles = Tiles { splits, ..unsplit };
        Some((tiles, Schedule::new(product, &tiles).ok()?.cycles(target)))
    };
    counts.into_iter().filter_map(costed).collect()
}

/// A guess whose shape hardly depends on the rows, so that a layer needs few kernels.
pub(super) fn steady_guess(product: &Product, target: Target) -> Option<Tiles> {
    let [_, columns] = product.lines();
    let loads_columns = columns >= 512;
    let (consumers, width) = match product.rows {
        _ if !loads_columns => (2, columns.next_multiple_of(16).min(128)),
        ..=32 => (3, 32),
        _ => (2, 128),
    };
    let unsplit = Tiles { loads_columns, consumers, width, splits: 1 };
    // More splits than these would be added by another kernel.
    let steady = |(tiles, cycles): (Tiles, f64)| {
        (Tiles { splits: tiles.splits.min(MOST_UNSLICED_SPLITS), ..tiles }, cycles)
    };
    cheapest(1, costed_splits(product, unsplit, target).into_iter().map(steady)).pop()
}

/// The most promising tiles with their cycles, best first.
pub(super) fn ranked(product: &Product, target: Target) -> Vec<(Tiles, f64)> {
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
                let unsplit = Tiles { loads_columns, consumers, width, splits: 1 };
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

/// Appends the product's launches.
pub(super) fn program(
    mut program: Program,
    product: &Product,
    tiles: &Tiles,
    target: Target,
) -> Result<Program> {
    require(applies(product.numerics, target), "thirds need sm_90 and float32 with TF32 off")?;
    let schedule = Schedule::new(product, tiles)?;
    let Schedule { loaded_tiles, packed_tiles, stages, split, registers, .. } = schedule;
    let packed = program.reserve(schedule.packed_units() * UNIT_BYTES);
    let partials = product.epilogue.reserve(&mut program, split.count)?;
    let largest =
        (schedule.packed_units().max(schedule.jobs())).max(split.count * product.epilogue.sums());
    let start = |name: &str, file, partials| {
        let mut launch = product.launch(name, file, largest, target);
        product.epilogue.describe(&mut launch, partials);
        launch
            .define("IS_CONV", u8::from(product.windows().is_some()))
            .constant("LOADS_B", tiles.loads_columns)
            .constant("DEPTH_RUN", depth_run(product, target))
            .pointer("packed", "Unit", packed)
            .fixed("slices", product.slices)
            .value_divisor("stages", stages)
            .value_divisor("packed_tiles", packed_tiles);
        launch
    };

    let pack_blocks = (schedule.packed_units() / (16 * LINE_UNITS)).div_ceil(PACK_WARPS);
    require(pack_blocks < 1 << 31, "the grid is too large")?;
    let mut pack = start("pack_thirds", "hopper/pack_thirds.cu", None);
    pack.value_divisor("tile_warps", tiles.width / 16);
    program.launches.push(pack.finish(Grid::new(pack_blocks, 32 * PACK_WARPS, 0)));

    let mut launch = start(&format!("thirds_{}", product.name()), "hopper/thirds.cu", partials);
    let stage_bytes = tiles.width * LINE_UNITS * UNIT_BYTES;
    let ring_stages = ((RING_BYTES - BARRIER_BYTES) / stage_bytes).min(8);
    // A wave reads least when its tiles make a square.
    let band_width = (1024 / tiles.width).min(packed_tiles);
    let [_, pairs_adjoin] = by_role(product.result_adjoins(), tiles.loads_columns);
    let thirds = Numerics { dtype: DType::Bfloat16, ..product.numerics };
    hopper::define_wgmma(&mut launch, thirds, tiles.width);
    registers.describe(&mut launch);
    launch
        .constant("WIDTH", tiles.width)
        .constant("STAGES", ring_stages)
        .constant("PAIRS_ADJOIN", pairs_adjoin)
        .value("jobs", schedule.jobs())
        .value("split_depth", split.steps * STAGE_DEPTH)
        .value("band_width", band_width)
        .value_divisor("band_tiles", band_width * loaded_tiles)
        .value_divisor("tiles", loaded_tiles * packed_tiles);
    let shared_bytes = ring_stages * stage_bytes + BARRIER_BYTES;
    let grid = Grid::new(schedule.blocks(target), registers.threads, shared_bytes);
    program.launches.push(launch.finish(grid));
    product.epilogue.finish(&mut program, partials, target);
    Ok(program)
}
