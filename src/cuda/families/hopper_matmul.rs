//! Products by TMA and `wgmma`, on `hopper/matmul.cu`.

use serde::{Deserialize, Serialize};

use super::epilogue::{Epilogue, Split, fewest_splits};
use super::hopper::{self, BARRIER_BYTES, MOST_STAGES, WARPGROUP};
use super::repack::Factor;
use super::{Target, UNIT_BYTES, cheapest, common_power_of_two};
use crate::Result;
use crate::cuda::program::{Grid, Program, TensorMap};
use crate::error::require;
use crate::problem::{MatmulProblem, Operand};

const LINE_BYTES: usize = 128;
const SLOT_BYTES: usize = 16 * LINE_BYTES;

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
    fn counts(&self, matmul: &MatmulProblem) -> [usize; 2] {
        let doubled = |size, by| if self.shared == by { 2 * size } else { size };
        [
            matmul.rows.div_ceil(doubled(self.rows, Shared::Weight)),
            matmul.columns.div_ceil(doubled(self.columns, Shared::Input)),
        ]
    }

    fn split(&self, matmul: &MatmulProblem) -> Split {
        let steps = (matmul.depth * matmul.numerics.dtype.bytes()).div_ceil(LINE_BYTES);
        let fewest = fewest_splits(matmul.numerics, matmul.depth);
        Split::new(steps, self.splits.max(fewest.min(Epilogue::of_matmul(matmul).most_splits())))
    }

    fn check(&self, matmul: &MatmulProblem) -> Result<()> {
        let known = [8, 16, 32, 64, 128, 192, 256].contains(&self.rows)
            && (8..=256).contains(&self.columns)
            && self.columns.is_multiple_of(8);
        require(known, "no such tile")?;
        require(self.rows >= matmul.rows.min(64), "a tile under 64 rows must hold every row")?;
        let width = self.columns * matmul.products();
        let sharers = if self.alternate { 1 } else { self.consumers() };
        let blocks = self.rows.div_ceil(64);
        require(blocks.is_multiple_of(sharers), "the consumers cannot share the rows")?;
        require(
            width <= 256 && blocks / sharers * width <= 384,
            "too many sums for the registers",
        )?;
        let [input, weight] = Layouts::of(matmul).transposed;
        let whole_boxes = |outer: usize, transposed, halved: bool| {
            outer.is_multiple_of((if transposed { 64 } else { 8 }) << usize::from(halved))
        };
        let halves_weight = self.shared == Shared::Weight && matmul.products() == 1;
        require(
            whole_boxes(self.rows, input, self.shared == Shared::Input)
                && whole_boxes(self.columns, weight, halves_weight),
            "the tile is no whole number of TMA boxes",
        )
    }

    /// A rough time, from the busiest multiprocessor's products, loads and stores.
    fn cycles(&self, matmul: &MatmulProblem, target: Target) -> f64 {
        let split = self.split(matmul);
        let jobs = self.counts(matmul).iter().product::<usize>() * split.count;
        let clusters = (target.gpu.multiprocessors / self.cluster()).max(1);
        let waves = jobs.div_ceil(clusters) as f64;
        let width = self.columns * matmul.products();
        let products = 4.0 * self.rows.div_ceil(64) as f64 * hopper::wgmma_cycles(width);
        let lines = |outer: usize, by| outer as f64 * if self.shared == by { 0.55 } else { 1.0 };
        let lines = lines(self.rows.min(matmul.rows), Shared::Input) + lines(width, Shared::Weight);
        let loads = lines * LINE_BYTES as f64 / hopper::L2_BYTES_PER_CYCLE;
        // Loads that keep up still cost power, and so clock speed.
        let sum = split.steps as f64 * (products.max(loads).max(130.0) + 0.15 * loads);
        let bytes = matmul.numerics.dtype.bytes();
        let stored = if split.count > 1 { 4 * width } else { bytes * self.columns };
        let stores = 400.0 + (self.rows.min(matmul.rows) * stored) as f64 / 30.0;
        let busiest = match self.alternate {
            true => waves * sum.max(stores) + stores,
            false => waves * (sum + stores),
        };
        let read = (matmul.rows + matmul.columns * matmul.products()) * matmul.depth * bytes;
        let memory = read as f64 / hopper::MEMORY_BYTES_PER_CYCLE;
        let adding = 3000.0 + (split.count * Epilogue::of_matmul(matmul).sums()) as f64 / 600.0;
        let pairing = 300.0 * (self.cluster() - 1) as f64;
        busiest.max(memory) + 0.1 * busiest + pairing + if split.count > 1 { adding } else { 0.0 }
    }
}

/// How TMA gets at each factor.
struct Layouts {
    /// For `x` and the weights: whether the outer index, not the depth, is adjacent.
    transposed: [bool; 2],
}

impl Layouts {
    fn of(matmul: &MatmulProblem) -> Self {
        let [input, weight, up_weight] = Factor::of(matmul).map(|factor| {
            matmul.numerics.dtype.bytes() == 2
                && pitch(&factor, false).is_none()
                && pitch(&factor, true).is_some()
        });
        Self { transposed: [input, weight && up_weight] }
    }
}

/// The bytes between a factor's lines, if TMA can read it that way.
fn pitch(factor: &Factor, transposed: bool) -> Option<usize> {
    let mut axes =
        [(factor.depth, factor.layout.depth_stride), (factor.outer, factor.layout.outer_stride)];
    if transposed {
        axes.reverse();
    }
    let [(length, step), (lines, stride)] = axes;
    let bytes = factor.numerics.dtype.bytes();
    let pitch = if lines == 1 { (length * bytes).next_multiple_of(16) } else { stride * bytes };
    let aligned = factor.layout.alignment == UNIT_BYTES && pitch.is_multiple_of(UNIT_BYTES);
    (step == 1 && aligned && (length * bytes..1 << 40).contains(&pitch)).then_some(pitch)
}

pub(super) fn is_best(matmul: &MatmulProblem, target: Target) -> bool {
    hopper::applies(matmul.numerics, target)
        && matmul.rows * matmul.columns * matmul.depth > 1 << 23
        && matmul.depth >= 16
}

pub(super) fn candidates(matmul: &MatmulProblem, target: Target) -> Vec<Tiles> {
    if !hopper::applies(matmul.numerics, target) {
        return Vec::new();
    }
    // The guess is made for one of a few row counts, which keeps a layer on a few kernels.
    let steps = [64, 128, 256, 1024, 2048].into_iter().find(|&rows| rows >= matmul.rows);
    let rounded = MatmulProblem { rows: steps.unwrap_or(matmul.rows), ..*matmul };
    let mut candidates = cheapest(1, costed(&rounded, target));
    candidates.retain(|tiles| tiles.splits <= Epilogue::of_matmul(matmul).most_splits());
    // The model is rough, so spread the rest over tile shapes and schedules.
    let ranked = cheapest(usize::MAX, costed(matmul, target));
    for tiles in ranked {
        let count = |alike: fn(&Tiles, &Tiles) -> bool| {
            candidates.iter().filter(|other| alike(other, &tiles)).count()
        };
        if candidates.len() < 16
            && count(|a, b| (a.rows, a.columns, a.alternate) == (b.rows, b.columns, b.alternate))
                < 3
            && count(|a, b| (a.rows, a.alternate, a.shared) == (b.rows, b.alternate, b.shared)) < 3
        {
            candidates.push(tiles);
        }
    }
    candidates
}

fn costed(matmul: &MatmulProblem, target: Target) -> Vec<(Tiles, f64)> {
    let tallest = matmul.rows.next_power_of_two().max(8);
    let most_splits = Epilogue::of_matmul(matmul).most_splits();
    let mut all = Vec::new();
    for rows in [8, 16, 32, 64, 128, 192, 256] {
        for columns in (8..=256).step_by(8) {
            for shared in [Shared::None, Shared::Input, Shared::Weight] {
                for alternate in [false, true] {
                    let unsplit = Tiles { rows, columns, alternate, shared, splits: 1 };
                    if rows > tallest.max(64) || unsplit.check(matmul).is_err() {
                        continue;
                    }
                    let blocks =
                        unsplit.counts(matmul).iter().product::<usize>() * unsplit.cluster();
                    let filling = (target.gpu.multiprocessors / blocks).clamp(1, most_splits);
                    let filled = Tiles { splits: filling, ..unsplit };
                    let filled = Tiles { splits: filled.split(matmul).count, ..unsplit };
                    all.push(unsplit);
                    all.extend((filled.splits > 1 && !alternate).then_some(filled));
                }
            }
        }
    }
    all.into_iter().map(|tiles| (tiles, tiles.cycles(matmul, target))).collect()
}

pub(super) fn program(matmul: &MatmulProblem, tiles: &Tiles, target: Target) -> Result<Program> {
    hopper::check(matmul.numerics, target)?;
    tiles.check(matmul)?;
    let numerics = matmul.numerics;
    let bytes = numerics.dtype.bytes();
    let epilogue = Epilogue::of_matmul(matmul);
    let split = tiles.split(matmul);
    let mut program = Program::default();
    let partials = epilogue.reserve(&mut program, split.count)?;
    let largest = (split.count * epilogue.sums()).max(matmul.depth);
    let mut launch = target.launch("hopper_matmul", "hopper/matmul.cu", numerics, largest);
    epilogue.describe(&mut launch, partials);

    let [input_transposed, weight_transposed] = Layouts::of(matmul).transposed;
    let box_of =
        |outer, transposed, halved| if transposed { 64 } else { outer >> usize::from(halved) };
    let input_box = box_of(tiles.rows, input_transposed, tiles.shared == Shared::Input);
    let halves_weight = tiles.shared == Shared::Weight && matmul.products() == 1;
    let weight_box = box_of(tiles.columns, weight_transposed, halves_weight);
    let mut maps: Vec<_> = Factor::of(matmul)[..=matmul.products()]
        .iter()
        .enumerate()
        .map(|(i, factor)| match i {
            0 => factor_map(&mut program, factor, input_transposed, input_box, target),
            _ => factor_map(&mut program, factor, weight_transposed, weight_box, target),
        })
        .collect();

    let stored_bytes = if partials.is_some() { 4 } else { bytes };
    let stores_by_tma = partials.is_none()
        && (matmul.columns * bytes).is_multiple_of(UNIT_BYTES)
        && (tiles.columns * bytes).is_multiple_of(LINE_BYTES);
    let result_map = |operand: Operand| TensorMap {
        buffer: operand.into(),
        dtype: numerics.dtype,
        rounds_to_tf32: false,
        sizes: vec![matmul.columns, matmul.rows],
        strides: vec![matmul.columns * bytes],
        tile: vec![LINE_BYTES / bytes, 16],
    };
    if stores_by_tma {
        let saved = if matmul.saves_products { matmul.products() } else { 0 };
        maps.extend(
            [Operand::Output, Operand::PreActivation, Operand::Up][..=saved]
                .iter()
                .copied()
                .map(result_map),
        );
    }
    launch.tensor_maps("maps", maps);

    let consumers = tiles.consumers();
    let stage_bytes = (tiles.rows + tiles.columns * matmul.products()) * LINE_BYTES;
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

    let [row_tiles, column_tiles] = tiles.counts(matmul);
    let jobs = row_tiles * column_tiles * split.count;
    let clusters = jobs.min((target.gpu.multiprocessors / tiles.cluster()).max(1));
    // A wave reads least when its tiles make a square.
    let band_rows = (2048 / (matmul.rows.div_ceil(row_tiles))).clamp(1, row_tiles);
    hopper::define_wgmma(&mut launch, numerics, tiles.columns * matmul.products());
    launch
        .constant("TILE_ROWS", tiles.rows)
        .constant("TILE_COLUMNS", tiles.columns)
        .constant("ALTERNATE", tiles.alternate)
        .constant("SHARES_INPUT", tiles.shared == Shared::Input)
        .constant("SHARES_WEIGHT", tiles.shared == Shared::Weight)
        .constant("INPUT_TRANSPOSED", input_transposed)
        .constant("WEIGHT_TRANSPOSED", weight_transposed)
        .constant("INPUT_BOX", input_box)
        .constant("WEIGHT_BOX", weight_box)
        .constant("STAGES", stages)
        .constant("STORES_BY_TMA", stores_by_tma)
        .constant("STORE_SLOTS", slots)
        .constant("STORE_VECTOR", common_power_of_two(UNIT_BYTES / stored_bytes, [matmul.columns]))
        .value("rows", matmul.rows)
        .value("columns", matmul.columns)
        .value("depth", matmul.depth)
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
    epilogue.finish(&mut program, partials, target);
    Ok(program)
}

/// Describes a factor to TMA, after a copy if TMA cannot read it where it lies.
fn factor_map(
    program: &mut Program,
    factor: &Factor,
    transposed: bool,
    box_outer: usize,
    target: Target,
) -> TensorMap {
    let bytes = factor.numerics.dtype.bytes();
    let (buffer, pitch) = match pitch(factor, transposed) {
        Some(pitch) => (factor.buffer, pitch),
        None => {
            let packed = factor.repacked(program, target);
            (packed.buffer, packed.layout.outer_stride * bytes)
        }
    };
    let (mut sizes, mut tile) =
        (vec![factor.depth, factor.outer], vec![LINE_BYTES / bytes, box_outer]);
    if transposed {
        sizes.reverse();
        tile.reverse();
    }
    let (dtype, rounds_to_tf32) = (factor.numerics.dtype, factor.numerics.tf32);
    TensorMap { buffer, dtype, rounds_to_tf32, sizes, strides: vec![pitch], tile }
}
