//! Products with few rows, on `stream/stream.cu`.

use serde::{Deserialize, Serialize};

use super::common::factor::Factor;
use super::common::fusion::Epilogue;
use super::common::{Claim, Family, Offer, Sources, Target, embed, uses_tensor_cores};
use crate::cuda::program::{Grid, LaunchBuilder, Program};
use crate::error::require;
use crate::problem::{MatmulProblem, Operand, Problem, RowNorm};
use crate::{Error, Result};

/// A team's share of the product.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamTiles {
    rows: usize,
    columns: usize,
    /// The warps that share the depth.
    warps: usize,
    /// The loads in flight for each column of each weight.
    unroll: usize,
}

impl Family for StreamTiles {
    const SOURCES: Sources = embed!["stream/stream.cu"];

    /// It needs no model of its time, since no other family leads where it does.
    fn offer(problem: &Problem, target: Target) -> Offer<Self> {
        let Problem::Matmul(matmul) = problem else { return Offer::NONE };
        let ranked = candidates(matmul, target).into_iter().map(|tiles| (tiles, 0.0));
        Offer::claiming(Claim::Leads, is_best(matmul), ranked.collect())
    }

    fn program(&self, problem: &Problem, target: Target) -> Result<Program> {
        let Problem::Matmul(matmul) = problem else {
            return Err(Error::Inapplicable("the family is for another operator"));
        };
        program(matmul, self, target)
    }

    fn carries_prologue(&self, problem: &Problem, _: Target) -> bool {
        matches!(problem, Problem::Matmul(_))
    }
}

/// Products this small take less time than one pass of a tiled kernel's pipeline.
const TINY_PRODUCTS: usize = 1 << 23;

fn is_tiny(matmul: &MatmulProblem) -> bool {
    // A warp lies along the depth, so a short one idles its lanes.
    matmul.rows * matmul.columns * matmul.depth.max(128) * matmul.products() <= TINY_PRODUCTS
}

fn applies(matmul: &MatmulProblem) -> bool {
    matmul.depth == 1 || Factor::of(matmul).iter().all(|factor| factor.layout.depth_stride == 1)
}

fn is_best(matmul: &MatmulProblem) -> bool {
    let few = if uses_tensor_cores(matmul.numerics) { 1 } else { 16 };
    applies(matmul) && (matmul.rows <= few || is_tiny(matmul) || matmul.row_norm.is_some())
}

fn candidates(matmul: &MatmulProblem, target: Target) -> Vec<StreamTiles> {
    if !applies(matmul) || (matmul.rows > 4 && !is_best(matmul)) {
        return Vec::new();
    }
    let products = matmul.products();
    let runs = (matmul.depth / vector(matmul)).div_ceil(32);
    let tiles = |rows: usize, weights: usize, unroll: usize| {
        let columns = (weights / products).max(1);
        // Enough warps to fill the GPU, as long as each has something to load.
        let teams = matmul.columns.div_ceil(columns);
        let wanted = (target.gpu.multiprocessors * 128).div_ceil(teams);
        let warps = wanted.min(runs.div_ceil(unroll)).next_power_of_two().min(8);
        StreamTiles { rows, columns, warps, unroll: unroll.min(runs) }
    };
    // Narrow teams leave a shorter tail, but only long rows give them enough to load.
    let wide = if matmul.columns * products >= 4096 && runs < 16 { 4 } else { 2 };
    let mut candidates = match matmul.rows {
        1 => vec![tiles(1, wide, 1), tiles(1, 6 - wide, 1), tiles(1, 2, 2), tiles(1, 8, 1)],
        2..=4 => vec![tiles(4, 4, 1), tiles(4, 2, 2), tiles(4, 8, 1), tiles(2, 4, 1)],
        _ if is_tiny(matmul) => {
            vec![tiles(8, 4, 1), tiles(4, 4, 1), tiles(8, 8, 1), tiles(16, 4, 1)]
        }
        _ => vec![tiles(16, 8, 1), tiles(16, 4, 1), tiles(8, 8, 1), tiles(8, 4, 2)],
    };
    let first = candidates[0];
    candidates.extend([1, 2, 4].map(|warps| StreamTiles { warps, ..first }));
    candidates
}

fn program(matmul: &MatmulProblem, tiles: &StreamTiles, target: Target) -> Result<Program> {
    let StreamTiles { rows, columns, warps, unroll } = *tiles;
    require(applies(matmul), "a factor's depth is not adjacent")?;
    let is_one_of = |size: usize, most| size.is_power_of_two() && size <= most;
    require(is_one_of(rows, 16) && is_one_of(columns, 8) && is_one_of(warps, 8), "no such tile")?;
    let epilogue = Epilogue::of_matmul(matmul);
    let weights = columns * matmul.products();
    let sum_bytes =
        rows * (weights + usize::from(matmul.row_norm.is_some())) * epilogue.sum_bytes();
    let fits = (1..=8).contains(&unroll) && sum_bytes + 32 * weights * unroll <= 768;
    require(fits, "the tile needs too many registers")?;

    let factors = Factor::of(matmul);
    let largest = factors.iter().map(Factor::span).fold(epilogue.largest_index(1), usize::max);
    let mut launch = target.launch("stream", "stream/stream.cu", matmul.numerics, largest);
    for (name, factor) in Factor::NAMES.iter().zip(factors) {
        factor.describe(&mut launch, name);
    }
    epilogue.describe(&mut launch, None);
    describe_norm(&mut launch, matmul.row_norm);
    let row_tiles = matmul.rows.div_ceil(rows);
    launch
        .constant("ROWS", rows)
        .constant("COLUMNS", columns)
        .constant("TEAM_WARPS", warps)
        .constant("UNROLL", unroll)
        .constant("VECTOR", vector(matmul))
        .value("rows", matmul.rows)
        .value("columns", matmul.columns)
        .value("depth", matmul.depth)
        .value_divisor("row_tiles", row_tiles);
    let block_warps = warps.max(4);
    let blocks = row_tiles * matmul.columns.div_ceil(columns * block_warps / warps);
    require(blocks < 1 << 31, "the grid is too large")?;
    let grid = Grid::new(blocks, 32 * block_warps, block_warps * sum_bytes);
    Ok(Program { launches: vec![launch.finish(grid)], workspace_bytes: 0 })
}

fn describe_norm(launch: &mut LaunchBuilder, norm: Option<RowNorm>) {
    let has_scale = norm.is_some_and(|norm| norm.has_scale);
    launch
        .constant("NORMALISES", norm.is_some())
        .constant("EPSILON_BITS", format_args!("{}u", norm.map_or(0, |norm| norm.epsilon_bits)))
        .constant("HAS_SCALE", has_scale)
        .pointer("scale", "const Element", if has_scale { RowNorm::SCALE } else { Operand::Input });
}

fn vector(matmul: &MatmulProblem) -> usize {
    Factor::of(matmul).iter().map(Factor::vector).min().unwrap_or(1)
}
