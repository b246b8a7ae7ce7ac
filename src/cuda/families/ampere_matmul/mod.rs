//! Products and convolutions as products, by `cp.async` and `mma.sync`, on `ampere_matmul/matmul.cu`.

mod search;
mod tiles;

pub use self::tiles::AmpereMatmulTiles;
use super::common::factor::Factor;
use super::common::lined::{LinedGemm, Reader, Source, pitch};
use super::common::{
    Claim, Family, Offer, Sources, Target, common_power_of_two, embed, flat, unit_elements,
    uses_tensor_cores,
};
use crate::cuda::program::{Buffer, Grid, Program};
use crate::error::require;
use crate::problem::Problem;
use crate::{Error, Result};

impl Family for AmpereMatmulTiles {
    const SOURCES: Sources = embed![
        "ampere_matmul/factor.cuh",
        "ampere_matmul/matmul.cu",
        "ampere_matmul/source.cuh",
        "ampere_matmul/store.cuh"
    ];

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
    require(uses_tensor_cores(problem.numerics()), "mma.sync needs a tensor-core type")?;
    let product = LinedGemm::of(problem, Reader::CpAsync, target)?;
    // `wgmma` would need a copy of one of them.
    let has_edge = product.numerics.tf32 && product.transposed == [true; 2];
    require(has_edge || !target.gpu.is_hopper(), "sm_90 has families of its own").map(|()| product)
}

/// Addresses are worked out for whole tiles, and for the stages past the last.
const BEYOND: usize = 1024;

/// Where a factor starts, the elements between its lines or pixels, and a bound on its offsets.
fn lines_of(product: &LinedGemm, index: usize) -> Result<(Buffer, usize, usize)> {
    let matrix = |lines: Factor| {
        (lines.buffer, pitch(&lines), (lines.outer + BEYOND) * pitch(&lines).max(lines.depth))
    };
    Ok(match product.sources[index] {
        Source::Matrix(factor) if product.transposed[index.min(1)] => matrix(factor.transposed()),
        Source::Matrix(factor) | Source::Filters(factor, _) => matrix(factor),
        Source::Windows(windows) => (windows.buffer, windows.pitch, windows.largest_index()),
        Source::Images(_) | Source::Planes(_) => {
            return Err(Error::Inapplicable("only TMA reads planes in place"));
        }
    })
}

fn program(product: &LinedGemm, tiles: &AmpereMatmulTiles, target: Target) -> Result<Program> {
    let numerics = product.numerics;
    let (stages, shared_bytes) = tiles.stages(product, target)?;
    let (split, [row_tiles, column_tiles]) = (tiles.split(product), tiles.counts(product));
    let blocks = tiles.blocks(product);
    require(blocks < 1 << 31, "the grid is too large")?;
    let (mut program, epilogue, partials) = product.begin(split.count, target)?;
    let lines = [lines_of(product, 0)?, lines_of(product, 1)?, lines_of(product, 2)?];
    let result =
        epilogue.largest_index(split.count) + BEYOND * product.phase_count() * product.columns;
    let largest = lines.iter().map(|it| it.2).fold(result.max(product.depth), usize::max);
    let name = format!("ampere_matmul{}", product.suffix);
    let mut launch = target.launch(&name, "ampere_matmul/matmul.cu", numerics, largest);
    epilogue.describe(&mut launch, partials);
    product.describe(&mut launch);
    for (name, (buffer, pitch, _)) in Factor::NAMES.iter().zip(lines) {
        launch.pointer(name, "const Element", buffer).value(&format!("{name}_pitch"), pitch);
    }
    if let Some(windows) = product.windows() {
        launch.size_list("extent", &windows.sweeps.map(|sweep| sweep.size));
    }
    let across = column_tiles * product.phase_count();
    // A wave reads least when its tiles make a square.
    let band_rows = (2048 / tiles.rows).min(row_tiles);
    launch
        .constant("TILE_ROWS", tiles.rows)
        .constant("TILE_COLUMNS", tiles.columns)
        .constant("DEPTH_UNITS", tiles.depth_units)
        .constant("ROW_WARPS", tiles.warps[0])
        .constant("STAGES", stages)
        .constant("RESIDENT_BLOCKS", tiles.resident)
        .constant("VECTOR", common_power_of_two(unit_elements(numerics), [product.columns]))
        .value("split_depth", split.steps * tiles.depth_units * unit_elements(numerics))
        .value("row_tiles", row_tiles)
        .value("band_rows", band_rows)
        .value_divisor("band_tiles", band_rows * across)
        .value_divisor("column_tiles", column_tiles)
        .value_divisor("tiles", row_tiles * across);
    program.launches.push(launch.finish(Grid::new(
        blocks,
        tiles.occupancy().threads(),
        shared_bytes,
    )));
    product.end(&mut program, &epilogue, partials, target);
    Ok(program)
}
