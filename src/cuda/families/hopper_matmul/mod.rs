//! Products by TMA and `wgmma`, on `hopper_matmul/matmul.cu`.

mod maps;
mod model;
mod search;
mod tiles;

pub use self::tiles::MatmulTiles;
use self::tiles::Shared;
use super::common::hopper::{self, LINE_BYTES};
use super::common::lined::{LinedGemm, Reader};
use super::common::roll_call::Work;
use super::common::{
    Claim, Family, Offer, Sources, Target, UNIT_BYTES, WARPGROUP, common_power_of_two, embed, flat,
};
use crate::Result;
use crate::cuda::program::{Grid, Program};
use crate::problem::Problem;

impl Family for MatmulTiles {
    const SOURCES: Sources = embed![
        "hopper_matmul/halves.cuh",
        "hopper_matmul/load.cuh",
        "hopper_matmul/matmul.cu",
        "hopper_matmul/store_boxes.cuh",
        "hopper_matmul/store_runs.cuh",
        "hopper_matmul/swapped.cuh",
    ];

    fn offer(problem: &Problem, target: Target) -> Offer<Self> {
        let Ok(product) = as_product(problem, target) else { return Offer::NONE };
        let ranked = search::ranked(&product, target);
        if let Problem::Conv(conv) = problem {
            let scale = |(tiles, cycles)| (tiles, model::on_flat_scale(cycles, conv, target));
            let ranked = ranked.into_iter().map(scale).collect();
            return Offer::claiming(Claim::Leads, flat::is_large(conv), ranked);
        }
        // It must be large enough for the pipeline, and for any copy that it needs first.
        let products = product.rows * product.columns * product.depth;
        Offer::claiming(Claim::Suits, products > (1 << 23).max(24 * product.copies.bytes()), ranked)
    }

    fn cycles(&self, problem: &Problem, target: Target) -> Option<f64> {
        let cycles = model::cycles(&as_product(problem, target).ok()?, self, target);
        let Problem::Conv(conv) = problem else { return Some(cycles) };
        Some(model::on_flat_scale(cycles, conv, target))
    }

    fn program(&self, problem: &Problem, target: Target) -> Result<Program> {
        program(&as_product(problem, target)?, self, target)
    }

    fn carries_epilogue(&self, problem: &Problem, target: Target) -> bool {
        as_product(problem, target)
            .is_ok_and(|product| self.check(&product).is_ok() && self.can_carry(&product, target))
    }
}

fn as_product(problem: &Problem, target: Target) -> Result<LinedGemm> {
    hopper::check(problem.numerics(), target)?;
    LinedGemm::of(problem, Reader::Tma, target)
}

fn work(product: &LinedGemm, tiles: &MatmulTiles, target: Target) -> Work {
    let [row_tiles, column_tiles] = tiles.counts(product);
    let cycles = model::kernel_cycles(product, tiles, target);
    if tiles.shares_depth(product, target) {
        let teams = row_tiles * column_tiles;
        let quorum = Work::quorum_of_stages(product.numerics, product.depth);
        return Work {
            items: teams * product.depth.div_ceil(product.line()),
            teams,
            quorum,
            cycles,
        };
    }
    Work {
        items: tiles.jobs(product),
        teams: if tiles.keeps_columns(product, target) { column_tiles } else { 1 },
        quorum: Work::quorum_of_tiles(product.numerics, product.epilogue.fusion.has_sums()),
        cycles,
    }
}

fn program(product: &LinedGemm, tiles: &MatmulTiles, target: Target) -> Result<Program> {
    let numerics = product.numerics;
    tiles.check(product)?;
    let room = tiles.room(product, target)?;
    let bytes = numerics.dtype.bytes();
    let split = tiles.split(product);
    let (mut program, epilogue, partials) = product.begin(split.count, target)?;
    let [row_tiles, column_tiles] = tiles.counts(product);
    let (jobs, clusters) = (tiles.jobs(product), tiles.clusters(product, target));
    let (consumers, storing) = (tiles.consumers(), tiles.storing(product));
    // Each warp that has a column leaves a part of its sums.
    let blocks_of_column =
        clusters / column_tiles * if tiles.shared == Shared::Weight { 2 } else { 1 };
    let channel_sums =
        epilogue.reserve_channel_sums(&mut program, blocks_of_column * 4 * consumers);
    let work = work(product, tiles, target);
    let spans = [product.depth, channel_sums.elements(), work.items];
    let largest = spans.into_iter().fold(epilogue.largest_index(split.count), usize::max);
    let name = format!("hopper_matmul{}", product.suffix);
    let mut launch = target.launch(&name, "hopper_matmul/matmul.cu", numerics, largest);
    epilogue.describe(&mut launch, partials);
    channel_sums.describe(&mut launch);
    product.describe(&mut launch);

    // TMA is slow to fill lines that are out of bounds, so boxes stop soon after a factor's last.
    let boxes @ [input_boxes, weight_boxes] = tiles.boxes(product);
    let outers = [tiles.rows.min(product.rows), tiles.columns.min(product.columns)];
    let box_of = |source: usize| match source.min(1) {
        i if product.transposed[i] => tiles.panels(product)[i],
        i => outers[i].div_ceil(boxes[i]).next_multiple_of(8),
    };
    let mut maps: Vec<_> =
        (0..=product.products).map(|source| product.map(source, box_of(source))).collect();
    let stores_by_tma = tiles.stores_by_tma(product);
    if stores_by_tma {
        maps.extend(epilogue.results().map(|buffer| product.result_map(buffer)));
    }
    launch.tensor_maps("maps", maps);

    let band_rows = tiles.band_rows(product, target);
    // L2 should drop first what will not be read from it again, or that crowds out the rest.
    let reads_weight_once =
        row_tiles == 1 && product.windows().is_none() && product.planes().is_none();
    let stored_bytes = if partials.is_some() { 4 } else { bytes };
    hopper::define_wgmma(&mut launch, numerics, tiles.columns * product.products);
    launch
        .constant("TILE_ROWS", tiles.rows)
        .constant("TILE_COLUMNS", tiles.columns)
        .constant("ALTERNATE", tiles.alternate)
        .constant("SHARES_DEPTH", tiles.shares_depth(product, target))
        .constant("SHARES_INPUT", tiles.shared == Shared::Input)
        .constant("SHARES_WEIGHT", tiles.shared == Shared::Weight)
        .constant("SHARES_SUMS", tiles.shared == Shared::Sums)
        .constant("INPUT_BOXES", input_boxes)
        .constant("WEIGHT_BOXES", weight_boxes)
        .constant("WEIGHT_PANEL", tiles.panels(product)[1])
        .constant("STAGES", room.stages)
        .constant("STORES_BY_TMA", stores_by_tma)
        .constant("STORE_SLOTS", room.slots)
        .constant("AHEAD", room.ahead)
        .constant("LOADED_UNITS", epilogue.demands.loaded_units)
        .constant("STORE_VECTOR", common_power_of_two(UNIT_BYTES / stored_bytes, [product.columns]))
        .constant("STORING", format!("Storing::{}", format!("{storing:?}").to_lowercase()))
        .value("input_box", box_of(0))
        .value("weight_box", box_of(1))
        .value("reads_weight_once", reads_weight_once.into())
        .value("reads_input_at_once", (reads_weight_once && jobs == clusters).into())
        .value("streams_result", hopper::streams_result(&epilogue).into())
        .value("split_depth", split.steps * LINE_BYTES / bytes)
        .value("image_rows", product.rows / product.images())
        .value_divisor("image_tiles", tiles.image_tiles(product))
        .value("row_tiles", row_tiles)
        .value("band_rows", band_rows)
        .value_divisor("band_tiles", band_rows * column_tiles)
        .value_divisor("tiles", row_tiles * column_tiles);
    let grid = Grid {
        blocks: clusters * tiles.cluster(),
        threads: (consumers + 1) * WARPGROUP,
        cluster: tiles.cluster(),
        shared_bytes: room.bytes,
    };
    work.describe(&mut program, &mut launch, grid, target);
    program.launches.push(launch.finish(grid));
    product.end(&mut program, &epilogue, partials, target);
    channel_sums.finish(&mut program, target);
    Ok(program)
}
