//! Float32 products and convolutions on tensor cores, on `hopper_thirds/thirds.cu`.

mod schedule;
mod search;

pub use self::schedule::ThirdsTiles;
use self::schedule::{LINE_UNITS, STAGE_DEPTH, ThirdsSchedule, applies, by_role, depth_run};
use super::common::hopper::{self, BARRIER_BYTES};
use super::common::implicit_gemm::ImplicitGemm;
use super::common::packing::Copies;
use super::common::roll_call::Work;
use super::common::size_class::MOST_CLASS_ROWS;
use super::common::{Claim, Family, Offer, Sources, Target, UNIT_BYTES, embed};
use crate::Result;
use crate::cuda::program::{Grid, Program};
use crate::error::require;
use crate::problem::{DType, MatmulProblem, Numerics, Problem};

/// The rest is L1, where the loaded factor waits.
const RING_BYTES: usize = 99 << 10;
const PACK_WARPS: usize = 8;

impl Family for ThirdsTiles {
    const SOURCES: Sources =
        embed!["hopper_thirds/loader.cuh", "hopper_thirds/pack.cu", "hopper_thirds/thirds.cu"];

    fn offer(problem: &Problem, target: Target) -> Offer<Self> {
        let product = ImplicitGemm::of(problem, Some(STAGE_DEPTH), target);
        let ranked = product.map(|(_, product)| search::ranked(&product, target));
        Offer { claim: Claim::General, ranked: ranked.unwrap_or_default() }
    }

    fn cycles(&self, problem: &Problem, target: Target) -> Option<f64> {
        let (_, product) = ImplicitGemm::of(problem, Some(STAGE_DEPTH), target).ok()?;
        Some(search::cycles(&ThirdsSchedule::new(&product, self).ok()?, target))
    }

    fn program(&self, problem: &Problem, target: Target) -> Result<Program> {
        let (copies, product) = ImplicitGemm::of(problem, Some(STAGE_DEPTH), target)?;
        program(copies.begin(target), &product, self, target)
    }

    fn steadied(self, problem: &Problem, target: Target) -> Self {
        match problem {
            Problem::Matmul(matmul) if matmul.rows <= MOST_CLASS_ROWS => {
                let rounded = MatmulProblem { rows: matmul.rows.next_multiple_of(32), ..*matmul };
                let product = ImplicitGemm::of_matmul(&rounded, &mut Copies::default());
                search::steady_guess(&product, target).unwrap_or(self)
            }
            _ => self,
        }
    }
}

/// Appends the product's launches.
fn program(
    mut program: Program,
    product: &ImplicitGemm,
    tiles: &ThirdsTiles,
    target: Target,
) -> Result<Program> {
    require(applies(product.numerics, target), "thirds need sm_90 and float32 with TF32 off")?;
    let schedule = ThirdsSchedule::new(product, tiles)?;
    let ThirdsSchedule { loaded_tiles, packed_tiles, stages, split, registers, .. } = schedule;
    let packed = program.reserve(schedule.packed_units() * UNIT_BYTES);
    let partials = product.epilogue.reserve(&mut program, split.count)?;
    let largest = (schedule.packed_units().max(schedule.jobs()))
        .max(product.epilogue.largest_index(split.count));
    let start = |name: &str, file| {
        let mut launch = product.launch(name, file, largest, target);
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
    let mut pack = start("pack_thirds", "hopper_thirds/pack.cu");
    pack.constant("PRODUCTS", product.products);
    pack.value_divisor("tile_warps", tiles.width / 16);
    program.launches.push(pack.finish(Grid::new(pack_blocks, 32 * PACK_WARPS, 0)));

    let mut launch = start(&format!("thirds_{}", product.name()), "hopper_thirds/thirds.cu");
    product.epilogue.describe(&mut launch, partials);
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
        .value("split_depth", split.steps * STAGE_DEPTH)
        .value("band_width", band_width)
        .value_divisor("band_tiles", band_width * loaded_tiles)
        .value_divisor("tiles", loaded_tiles * packed_tiles);
    let shared_bytes = ring_stages * stage_bytes + BARRIER_BYTES;
    let grid = Grid::new(schedule.blocks(target), registers.threads, shared_bytes);
    let cycles = search::cycles(&schedule, target);
    let work = Work { items: schedule.jobs(), teams: 1, quorum: Some(1), cycles };
    work.describe(&mut program, &mut launch, grid, target);
    program.launches.push(launch.finish(grid));
    product.epilogue.finish(&mut program, partials, target);
    Ok(program)
}
