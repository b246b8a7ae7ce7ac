//! Convolutions with few channels in a group, depthwise ones included, on CUDA cores.
//!
//! `direct/tile.cuh` explains targets, sources, windows and steps.

mod block;
mod search;
mod tile;

pub use self::block::DirectTiles;
use self::block::LONGEST_SUM;
use self::tile::{MOST_PRODUCTS, Run, Tile};
use super::common::fusion::Epilogue;
use super::common::implicit_gemm::largest_offset;
use super::common::{Claim, Family, Offer, Sources, Target, embed, flat};
use crate::backend::Sizes;
use crate::cuda::program::{Grid, LaunchBuilder, Program};
use crate::error::require;
use crate::problem::{Axis, ConvPass, ConvProblem, DType, Operand, Problem};
use crate::{Error, Result};

/// With more channels than this on both sides of a group, tensor cores are always faster.
const MOST_CHANNELS: usize = 8;

impl Family for DirectTiles {
    const SOURCES: Sources =
        embed!["direct/conv.cu", "direct/patch.cuh", "direct/tile.cuh", "direct/weight_grad.cu"];

    fn offer(problem: &Problem, target: Target) -> Offer<Self> {
        let conv = match problem {
            Problem::Conv(conv) if applies(conv) => conv,
            _ => return Offer::NONE,
        };
        let ranked = search::best_tiles(conv, target);
        // Its model is too hopeful of channels-last tensors to be set beside the flat families'.
        let has_planes = [conv.input, conv.output].iter().all(|layout| layout.strides[1] != 1);
        match has_planes && flat::applies(conv) && flat::is_large(conv) {
            true => Offer { claim: Claim::Leads, ranked },
            false => Offer::claiming(Claim::Suits, is_best(conv), ranked),
        }
    }

    fn cycles(&self, problem: &Problem, target: Target) -> Option<f64> {
        let Problem::Conv(conv) = problem else { return None };
        Some(search::cycles(&Tile::new(conv, self.shape, target.sizes).ok()?, &self.block, target))
    }

    fn program(&self, problem: &Problem, target: Target) -> Result<Program> {
        let Problem::Conv(conv) = problem else {
            return Err(Error::Inapplicable("the family is for another operator"));
        };
        program(conv, self, target)
    }

    fn carries_epilogue(&self, problem: &Problem, _: Target) -> bool {
        matches!(problem, Problem::Conv(conv) if Epilogue::of_conv(conv).has_only_channel_sums())
    }
}

fn applies(conv: &ConvProblem) -> bool {
    let filter = conv.taps().saturating_mul(conv.in_channels * conv.out_channels);
    conv.numerics.dtype != DType::Float64
        && conv.in_channels.min(conv.out_channels) <= MOST_CHANNELS
        && filter <= LONGEST_SUM
}

/// Whether a tensor core's tile would be mostly empty.
fn is_best(conv: &ConvProblem) -> bool {
    let outs = if conv.pass == ConvPass::InputGrad { conv.in_channels } else { conv.out_channels };
    let (window, is_large) = (conv.in_channels * conv.taps(), flat::is_large(conv));
    // A large filter fills the tile that its few channels would leave empty.
    let is_deep = is_large && window >= 128 && outs >= 32;
    let is_shallow = is_large && window <= 16 && conv.pass == ConvPass::Forward;
    (conv.in_channels * conv.out_channels <= 128 && !is_deep) || outs <= 4 || is_shallow
}

fn program(conv: &ConvProblem, tiles: &DirectTiles, target: Target) -> Result<Program> {
    require(applies(conv), "the direct kernels are for few channels, and not for float64")?;
    let (tile, block) = (Tile::new(conv, tiles.shape, target.sizes)?, tiles.block);
    block.check(&tile, target)?;

    let (name, file, pass) = match conv.pass {
        ConvPass::Forward => ("direct_forward", "direct/conv.cu", "forward"),
        ConvPass::InputGrad => ("direct_input_grad", "direct/conv.cu", "input_grad"),
        ConvPass::WeightGrad => ("direct_weight_grad", "direct/weight_grad.cu", "weight_grad"),
    };
    let is_weight_grad = conv.pass == ConvPass::WeightGrad;
    let splits = if is_weight_grad { block.item_blocks(&tile) } else { 1 };
    let epilogue = Epilogue::of_conv(conv);
    let mut program = Program::default();
    let partials = epilogue.reserve(&mut program, splits)?;

    let channel_sums = epilogue.reserve_channel_sums(&mut program, block.item_blocks(&tile));
    let largest = largest_offset(conv).max(tile.count()).max(epilogue.largest_index(splits));
    let mut launch = target.launch(
        name,
        file,
        conv.numerics,
        largest.max(block.count(&tile)).max(channel_sums.elements()),
    );
    describe_tile(&mut launch, &tile);
    launch
        .constant("PASS", format_args!("Pass::{pass}"))
        .constant("FIXED_SIZES", target.sizes == Sizes::Fixed)
        .constant("LANES", block.lanes)
        .constant("ITEMS", block.items)
        .constant("SLICES", block.slices)
        .fixed("channel_blocks", tile.channel_sets().div_ceil(block.lanes))
        .value("releases_early", block.releases_early(&tile, target).into());
    // The compiler unrolls a loop of known length whatever it is told, so long ones are run-time.
    if is_weight_grad {
        epilogue.describe_split(&mut launch, partials);
        launch
            .pointer("result", "Element", Operand::Weight)
            .value("splits", splits)
            .value("block_weights", block.lanes * block.slices * tile.step_weights());
    } else {
        epilogue.describe(&mut launch, partials);
        channel_sums.describe(&mut launch);
        launch.constant("ROUNDS", block.repeats);
        let turns = tile.steps() / block.slices;
        match turns > 1 && turns * tile.products() > MOST_PRODUCTS {
            true => launch.value("steps", tile.steps()),
            false => launch.fixed("steps", tile.steps()),
        };
    }
    let grid = Grid::new(block.count(&tile), block.threads(), block.shared_bytes(&tile));
    program.launches.push(launch.finish(grid));
    epilogue.finish(&mut program, partials, target);
    channel_sums.finish(&mut program, target);
    Ok(program)
}

fn describe_tile(launch: &mut LaunchBuilder, tile: &Tile) {
    let Tile { conv, shape, source, target, rows, columns, .. } = tile;
    let each = |value: fn(&Axis) -> usize| conv.axes.each_ref().map(value);
    let run = |run: Run| format!("RunShape<{}, {}>", run.channels, run.columns);
    launch
        .define("SOURCE_RUN", run(tile.source_run))
        .define("TARGET_RUN", run(tile.target_run))
        .constant("TILE_ROWS", shape.rows)
        .constant("TILE_COLUMNS", shape.columns)
        .constant("OUTS", shape.outs)
        .constant("INS", shape.ins)
        .constant("DIAGONAL", tile.is_diagonal())
        .constant("STEPS_ROWS", shape.steps_rows)
        .constant("WINDOW_TOP", rows.first)
        .constant("WINDOW_BOTTOM", rows.last)
        .constant("WINDOW_LEFT", columns.first)
        .constant("WINDOW_RIGHT", columns.last)
        .pointer("source", "const Element", source.operand)
        .pointer("target", "const Element", target.operand)
        .pointer("weight", "const Element", Operand::Weight)
        .fixed("source_channels", source.channels)
        .fixed("target_channels", target.channels)
        .fixed("channel_sets", tile.channel_sets())
        .fixed_list("filter", &each(|axis| axis.filter))
        .fixed_list("stride", &each(|axis| axis.stride))
        .fixed_list("padding", &each(|axis| axis.padding))
        .fixed_list("dilation", &each(|axis| axis.dilation))
        .fixed_list("weight_stride", &conv.weight.strides)
        .divisor_list("tiles", &tile.counts())
        .size_list("source_size", &source.sizes)
        .size_list("target_size", &target.sizes)
        .strides("source_stride", &source.layout.strides)
        .strides("target_stride", &target.layout.strides)
        .value("items", tile.count());
}
