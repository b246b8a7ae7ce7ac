//! Convolutions with few channels in a group, depthwise ones included, on CUDA cores.
//!
//! `portable/direct_tile.cuh` explains targets, sources, windows and steps.

use serde::{Deserialize, Serialize};

use super::conv_product::largest_offset;
use super::direct_tile::{MOST_PRODUCTS, Run, Shape, Tile};
use super::epilogue::Epilogue;
use super::{Target, direct_search};
use crate::Result;
use crate::backend::Sizes;
use crate::cuda::program::{Grid, LaunchBuilder, Program};
use crate::error::require;
use crate::problem::{Axis, ConvPass, ConvProblem, DType, Operand};

/// With more channels than this on both sides of a group, tensor cores are always faster.
const MOST_CHANNELS: usize = 8;
const MOST_THREADS: usize = 512;
/// The most terms that one thread adds in a row, for the sake of accuracy.
const LONGEST_SUM: usize = 1 << 14;

/// A thread's tile, and how tiles make blocks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tiles {
    #[serde(flatten)]
    pub(super) shape: Shape,
    #[serde(flatten)]
    pub(super) block: Block,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Block {
    /// Sets of channels, side by side.
    pub lanes: usize,
    /// Tiles, side by side.
    pub items: usize,
    /// Steps, side by side.
    pub slices: usize,
    /// For a weight's gradient, the blocks that share each sum. Otherwise a thread's tiles.
    pub repeats: usize,
}

impl Block {
    pub fn threads(&self) -> usize {
        self.lanes * self.items * self.slices
    }

    pub fn shared_bytes(&self, tile: &Tile) -> usize {
        let sums = if tile.conv.pass == ConvPass::WeightGrad {
            tile.step_weights() * (self.threads() | 1)
        } else {
            let filter = 4 * ((tile.steps() * tile.step_weights().div_ceil(4)) | 1);
            self.lanes * (filter + self.items * (self.slices - 1) * tile.elements())
        };
        sums * size_of::<f32>()
    }

    /// The blocks that share the tiles of one set of channels.
    pub fn item_blocks(&self, tile: &Tile) -> usize {
        let batches = tile.count().div_ceil(self.items);
        if tile.conv.pass != ConvPass::WeightGrad {
            return batches.div_ceil(self.repeats);
        }
        let fewest = batches.div_ceil(LONGEST_SUM / (tile.shape.rows * tile.shape.columns));
        batches.div_ceil(batches.div_ceil(self.repeats.max(fewest)))
    }

    pub fn count(&self, tile: &Tile) -> usize {
        let step_blocks = match tile.conv.pass {
            ConvPass::WeightGrad => tile.steps() / self.slices,
            _ => 1,
        };
        let channel_blocks = tile.channel_sets().div_ceil(self.lanes);
        (self.item_blocks(tile) * channel_blocks).saturating_mul(step_blocks)
    }

    /// An estimate of how many run at once on a multiprocessor.
    pub fn resident(&self, tile: &Tile, target: Target) -> usize {
        let warps = 4 * (512 / tile.registers(self.slices).next_multiple_of(8));
        let by_shared = target.gpu.shared_bytes / (self.shared_bytes(tile) + 1024);
        (warps / self.threads().div_ceil(32)).min(by_shared).max(1)
    }

    /// A grid that starts early gets whichever places are free, and so is spread unevenly. That is
    /// harmless only if it fits beside this one, or has waves enough to even itself out.
    fn releases_early(&self, tile: &Tile, target: Target) -> bool {
        let wave = target.gpu.multiprocessors * self.resident(tile, target);
        !(wave / 2 + 1..3 * wave).contains(&self.count(tile))
    }

    pub fn check(&self, tile: &Tile, target: Target) -> Result<()> {
        let counts = [self.lanes, self.items, self.slices];
        require(counts.iter().all(|n| (1..=MOST_THREADS).contains(n)), "no such block")?;
        require(self.threads() <= MOST_THREADS, "the block has too many threads")?;
        require((1..=1 << 16).contains(&self.repeats), "the repeats are out of range")?;
        require(tile.steps().is_multiple_of(self.slices), "slices must divide the steps")?;
        let registers = tile.registers(self.slices) * self.threads().next_multiple_of(128);
        require(registers <= 15 << 12, "the block needs too many registers")?;
        require(self.shared_bytes(tile) <= target.gpu.shared_bytes, "the filters do not fit")?;
        require(self.count(tile) < 1 << 31, "the grid is too large")
    }
}

fn applies(conv: &ConvProblem) -> bool {
    let filter = conv.taps().saturating_mul(conv.in_channels * conv.out_channels);
    conv.numerics.dtype != DType::Float64
        && conv.in_channels.min(conv.out_channels) <= MOST_CHANNELS
        && filter <= LONGEST_SUM
}

/// Whether a tensor core's tile would be mostly empty.
pub(super) fn is_best(conv: &ConvProblem) -> bool {
    let outs = if conv.pass == ConvPass::InputGrad { conv.in_channels } else { conv.out_channels };
    conv.in_channels * conv.out_channels <= 128 || outs <= 4
}

pub(super) fn candidates(conv: &ConvProblem, target: Target) -> Vec<(Tiles, f64)> {
    if applies(conv) { direct_search::best_tiles(conv, target) } else { Vec::new() }
}

pub(super) fn program(conv: &ConvProblem, tiles: &Tiles, target: Target) -> Result<Program> {
    require(applies(conv), "the direct kernels are for few channels, and not for float64")?;
    let (tile, block) = (Tile::new(conv, tiles.shape, target.sizes)?, tiles.block);
    block.check(&tile, target)?;

    let (name, file, pass) = match conv.pass {
        ConvPass::Forward => ("direct_forward", "portable/direct_conv.cu", "forward"),
        ConvPass::InputGrad => ("direct_input_grad", "portable/direct_conv.cu", "input_grad"),
        ConvPass::WeightGrad => {
            ("direct_weight_grad", "portable/direct_weight_grad.cu", "weight_grad")
        }
    };
    let is_weight_grad = conv.pass == ConvPass::WeightGrad;
    let splits = if is_weight_grad { block.item_blocks(&tile) } else { 1 };
    let epilogue = Epilogue::of_conv(conv);
    let mut program = Program::default();
    let partials = epilogue.reserve(&mut program, splits)?;

    let largest = largest_offset(conv).max(tile.count()).max(splits * epilogue.sums());
    let mut launch = target.launch(name, file, conv.numerics, largest.max(block.count(&tile)));
    epilogue.describe(&mut launch, partials);
    describe_tile(&mut launch, &tile);
    launch
        .constant("PASS", format_args!("Pass::{pass}"))
        .constant("FIXED_SIZES", target.sizes == Sizes::Fixed)
        .constant("LANES", block.lanes)
        .constant("ITEMS", block.items)
        .constant("SLICES", block.slices)
        .constant("ROUNDS", if is_weight_grad { 1 } else { block.repeats })
        .fixed("channel_blocks", tile.channel_sets().div_ceil(block.lanes))
        .value("releases_early", block.releases_early(&tile, target).into())
        .value("splits", splits);
    // The compiler unrolls a loop of known length whatever it is told, so long ones are run-time.
    if is_weight_grad {
        launch.value("block_weights", block.lanes * block.slices * tile.step_weights());
    } else if tile.steps() > block.slices
        && tile.steps() / block.slices * tile.products() > MOST_PRODUCTS
    {
        launch.value("steps", tile.steps());
    } else {
        launch.fixed("steps", tile.steps());
    }
    let grid = Grid::new(block.count(&tile), block.threads(), block.shared_bytes(&tile));
    program.launches.push(launch.finish(grid));
    epilogue.finish(&mut program, partials, target);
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
