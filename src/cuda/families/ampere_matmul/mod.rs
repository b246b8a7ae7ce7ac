//! Products by `cp.async` and `mma.sync`, on `ampere_matmul/matmul.cu`.

mod gemm;
mod search;
mod tiles;

use self::gemm::LinedGemm;
pub use self::tiles::AmpereMatmulTiles;
use super::common::factor::Factor;
use super::common::{
    Claim, Family, Offer, Sources, Target, ampere, common_power_of_two, embed, flat, unit_elements,
};
use crate::cuda::program::{Grid, Program};
use crate::error::require;
use crate::problem::Problem;
use crate::{Error, Result};

impl Family for AmpereMatmulTiles {
    const SOURCES: Sources =
        embed!["ampere_matmul/factor.cuh", "ampere_matmul/matmul.cu", "ampere_matmul/store.cuh"];

    fn offer(problem: &Problem, target: Target) -> Offer<Self> {
        let Ok(product) = as_product(problem, target) else { return Offer::NONE };
        let ranked = search::ranked(&product, target);
        if let Problem::Conv(conv) = problem {
            let prologue = target.first_pass_cycles(conv, false);
            let ranked = ranked.into_iter().map(|(tiles, cycles)| (tiles, cycles + prologue));
            return Offer::claiming(Claim::Leads, flat::is_large(conv), ranked.collect());
        }
        // It must be large enough for any copy that it needs first.
        let products = product.rows * product.columns * product.depth;
        Offer::claiming(Claim::Suits, products > (1 << 22).max(24 * product.copies.bytes()), ranked)
    }

    fn cycles(&self, problem: &Problem, target: Target) -> Option<f64> {
        search::cycles(&as_product(problem, target).ok()?, self, target).ok()
    }

    fn program(&self, problem: &Problem, target: Target) -> Result<Program> {
        program(&as_product(problem, target)?, self, target)
    }
}

fn as_product(problem: &Problem, target: Target) -> Result<LinedGemm> {
    ampere::check(problem.numerics(), target)?;
    LinedGemm::of(problem).ok_or(Error::Inapplicable("the tensors make no product"))
}

fn program(product: &LinedGemm, tiles: &AmpereMatmulTiles, target: Target) -> Result<Program> {
    let LinedGemm { numerics, epilogue, .. } = *product;
    let (stages, shared_bytes) = tiles.stages(product, target)?;
    let (split, [row_tiles, column_tiles]) = (tiles.split(product), tiles.counts(product));
    let blocks = row_tiles * column_tiles * split.count;
    require(blocks < 1 << 31, "the grid is too large")?;
    let mut program = product.copies.begin(target);
    let partials = epilogue.reserve(&mut program, split.count)?;
    // Addresses are worked out for whole tiles, and for the stages past the last.
    let beyond = 1024;
    let reaches =
        product.lines.iter().map(|it| (it.outer + beyond) * it.layout.outer_stride.max(it.depth));
    let largest =
        reaches.fold(epilogue.largest_index(split.count) + beyond * product.columns, usize::max);
    let mut launch = target.launch("ampere_matmul", "ampere_matmul/matmul.cu", numerics, largest);
    epilogue.describe(&mut launch, partials);
    for (name, lines) in Factor::NAMES.iter().zip(&product.lines) {
        launch
            .pointer(name, "const Element", lines.buffer)
            .value(&format!("{name}_pitch"), lines.layout.outer_stride);
    }
    // A wave reads least when its tiles make a square.
    let band_rows = (2048 / tiles.rows).min(row_tiles);
    launch
        .constant("TILE_ROWS", tiles.rows)
        .constant("TILE_COLUMNS", tiles.columns)
        .constant("DEPTH_UNITS", tiles.depth_units)
        .constant("ROW_WARPS", tiles.warps[0])
        .constant("STAGES", stages)
        .constant("RESIDENT_BLOCKS", tiles.resident)
        .constant("INPUT_TRANSPOSED", product.transposed[0])
        .constant("WEIGHT_TRANSPOSED", product.transposed[1])
        .constant("VECTOR", common_power_of_two(unit_elements(numerics), [product.columns]))
        .value("rows", product.rows)
        .value("columns", product.columns)
        .value("depth", product.depth)
        .value("split_depth", split.steps * tiles.depth_units * unit_elements(numerics))
        .value("row_tiles", row_tiles)
        .value("band_rows", band_rows)
        .value_divisor("band_tiles", band_rows * column_tiles)
        .value_divisor("tiles", row_tiles * column_tiles);
    program.launches.push(launch.finish(Grid::new(
        blocks,
        tiles.occupancy().threads(),
        shared_bytes,
    )));
    epilogue.finish(&mut program, partials, target);
    Ok(program)
}
