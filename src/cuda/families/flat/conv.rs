//! The forward pass and the data gradient, on `hopper/conv.cu`.

use serde::{Deserialize, Serialize};

use super::gather::{Gather, SHARED_BYTES_WITH_GATHERS, Scatter};
use super::pack::{PackedPixels, WeightTiles};
use super::{Flat, Folding};
use crate::Result;
use crate::cuda::families::epilogue::{Epilogue, Split, fewest_splits};
use crate::cuda::families::hopper::{self, BARRIER_BYTES, MOST_STAGES, Registers};
use crate::cuda::families::{Target, UNIT_BYTES};
use crate::cuda::program::{Grid, Program};
use crate::error::require;
use crate::problem::{ConvPass, ConvProblem};

/// The threads that gather one stage.
const TEAM_THREADS: usize = 96;

/// A block's share of the convolution.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tiles {
    pub(super) folding: Folding,
    pub(super) sharing: Sharing,
    /// Each consumer's blocks of 64 rows.
    pub(super) blocks: usize,
    /// Each consumer's pixels.
    pub(super) width: usize,
    /// The units of channels in one stage.
    pub(super) units: usize,
    /// The warpgroups that gather the source. With none, a launch of its own packs it first.
    pub(super) teams: usize,
    /// The blocks that share each sum.
    pub(super) splits: usize,
}

/// How the two consumers divide the work.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Sharing {
    Rows,
    Pixels,
    Turns,
}

impl Tiles {
    pub(super) fn rows(&self) -> usize {
        64 * self.blocks * if self.sharing == Sharing::Rows { 2 } else { 1 }
    }

    pub(super) fn pixels(&self) -> usize {
        self.width * if self.sharing == Sharing::Pixels { 2 } else { 1 }
    }
}

/// All that follows from a flat convolution and its tiles.
pub(super) struct Schedule<'a> {
    pub flat: &'a Flat,
    pub masks: Option<&'a [u32]>,
    pub tiles: Tiles,
    pub weights: WeightTiles,
    pub split: Split,
    pub slices: usize,
    pub pixel_tiles: usize,
    pub stage_pixels: usize,
    pub gather: Gather,
    pub scatter: Scatter,
    pub packed: Option<PackedPixels>,
    pub registers: Registers,
    pub rings: Rings,
    pub blocks: usize,
}

/// How shared memory is divided.
#[derive(Debug, Clone, Copy)]
pub(super) struct Rings {
    pub source_stages: usize,
    pub weight_stages: usize,
    pub stage_taps: usize,
    /// Whether a block's weights are loaded once, and stay.
    pub resident: bool,
    pub bytes: usize,
}

impl<'a> Schedule<'a> {
    pub fn new(
        flat: &'a Flat,
        masks: Option<&'a [u32]>,
        tiles: &Tiles,
        target: Target,
    ) -> Result<Self> {
        let known = (1..=2).contains(&tiles.blocks)
            && (16..=256).contains(&tiles.width)
            && tiles.width.is_multiple_of(16)
            && (2..=16).contains(&tiles.units)
            && tiles.units.is_multiple_of(2)
            && tiles.teams <= 2;
        require(known, "no such tile")?;
        let phase_chunks = flat.source.units().div_ceil(tiles.units);
        let weights = WeightTiles {
            rows: tiles.rows(),
            row_tiles: flat.target.folded_channels().div_ceil(tiles.rows()),
            units: tiles.units,
            chunks: phase_chunks * flat.source.outer_phases(),
        };
        let split = Split::new(weights.chunks, tiles.splits);
        require(split.count == tiles.splits, "the sum does not split that way")?;
        let epilogue = Epilogue::of_conv(&flat.conv);
        let fewest = fewest_splits(flat.conv.numerics, flat.depth()).min(epilogue.most_splits());
        require(split.count >= fewest, "the sums are too long to stay accurate")?;

        let pixel_tiles = flat.pixels().div_ceil(tiles.pixels());
        let halo = flat.halo(target.sizes);
        let stage_pixels = tiles.pixels() + halo;
        let gather = Gather::new(&flat.source, tiles.units, stage_pixels, TEAM_THREADS);
        let gathered =
            if tiles.teams == 0 { 0 } else { gather.registers() + 3 * gather.passes().min(4) };
        let registers = Registers::divide(
            2,
            tiles.teams,
            tiles.width,
            tiles.blocks * tiles.width / 2 + 32,
            gathered,
        )?;
        let packed = (tiles.teams == 0).then(|| {
            PackedPixels::new(
                &flat.source,
                phase_chunks * tiles.units,
                pixel_tiles * tiles.pixels() + halo,
            )
        });
        let packed_units =
            weights.total_units(flat) + packed.map_or(0, |packed| packed.total_units(flat));
        let partials = if split.count > 1 { 4 * split.count * epilogue.sums() } else { 0 };
        let fits = packed_units * UNIT_BYTES + partials + 1024 <= epilogue.workspace_limit;
        require(fits, "the packed tensors take too much workspace")?;

        let slices = flat.groups() * flat.target.outer_phases() * weights.row_tiles;
        let mut schedule = Self {
            flat,
            masks,
            tiles: *tiles,
            weights,
            split,
            slices,
            pixel_tiles,
            stage_pixels,
            gather,
            scatter: Scatter::new(&flat.target),
            packed,
            registers,
            rings: Rings {
                source_stages: 0,
                weight_stages: 0,
                stage_taps: 1,
                resident: false,
                bytes: 0,
            },
            blocks: 0,
        };
        schedule.rings = schedule.divide_shared_memory(target)?;
        schedule.blocks = schedule.count_blocks(target);
        Ok(schedule)
    }

    pub fn jobs(&self) -> usize {
        self.slices * self.pixel_tiles * self.split.count
    }

    /// Whether masks give some slices more work than others.
    fn is_uneven(&self) -> bool {
        self.masks.is_some() && self.flat.target.outer_phases() > 1
    }

    fn divide_shared_memory(&self, target: Target) -> Result<Rings> {
        let limit = if self.tiles.teams == 0 { usize::MAX } else { SHARED_BYTES_WITH_GATHERS };
        let fixed = 2 * self.scatter.staging_bytes() + BARRIER_BYTES;
        let room = target.gpu.shared_bytes.min(limit) - fixed;
        let source = self.tiles.units * self.gather.pitch() * UNIT_BYTES;
        let tap = self.tiles.units * self.weights.rows * UNIT_BYTES;
        let rings = |stage_taps: usize, weight_stages: usize, resident| {
            let weights = weight_stages * stage_taps * tap;
            let source_stages = (room.saturating_sub(weights) / source).min(6);
            let bytes = fixed + weights + source_stages * source;
            Rings { source_stages, weight_stages, stage_taps, resident, bytes }
        };
        let taps = self.flat.taps();
        let most_taps = if self.masks.is_some() { 1 } else { taps };
        let taps_within =
            |bytes| (1..=most_taps).rev().find(|n| taps.is_multiple_of(*n) && n * tap <= bytes);

        let stage_taps = taps_within(32 * self.weights.rows * 32).unwrap_or(1);
        let resident = rings(stage_taps, self.weights.chunks * taps / stage_taps, true);
        // A block keeps its slice only if the slices divide the grid, which should idle few.
        let processors = target.gpu.multiprocessors;
        let keeps_slice = self.split.count == 1
            && !self.is_uneven()
            && processors % self.slices <= processors / 32;
        if keeps_slice && resident.weight_stages <= MOST_STAGES && resident.source_stages >= 3 {
            return Ok(resident);
        }
        let stage_taps = taps_within(20 << 10).unwrap_or(1);
        let stages_beside =
            |sources: usize| room.saturating_sub(sources * source) / (stage_taps * tap);
        // With few taps the two rings turn together, and need the same depth.
        let together = room / (source + taps * tap);
        let sources = if stages_beside(3) >= 3 { together.clamp(3, 6) } else { 2 };
        let streamed = rings(stage_taps, stages_beside(sources).min(MOST_STAGES), false);
        require(streamed.weight_stages >= 3, "the tile leaves too few stages")?;
        Ok(streamed)
    }

    fn count_blocks(&self, target: Target) -> usize {
        let processors = target.gpu.multiprocessors;
        let suits = |blocks: &usize| match (self.rings.resident, self.is_uneven()) {
            (true, _) => blocks.is_multiple_of(self.slices),
            // Each block then meets light and heavy slices in turn.
            (_, true) => num_integer::gcd(*blocks, self.slices) == 1,
            _ => true,
        };
        (1..=processors).rev().find(suits).unwrap_or(1).min(self.jobs())
    }
}

/// The flat form for tiles with this many splits.
pub(super) fn flatten(
    conv: &ConvProblem,
    folding: &Folding,
    splits: usize,
    target: Target,
) -> Result<Flat> {
    hopper::check(conv.numerics, target)?;
    require(conv.pass != ConvPass::WeightGrad, "the family is for another pass")?;
    let bytes = conv.numerics.dtype.bytes();
    Flat::new(conv, folding, target.sizes, if splits > 1 { 4 } else { bytes })
}

pub(in crate::cuda::families) fn program(
    conv: &ConvProblem,
    tiles: &Tiles,
    target: Target,
) -> Result<Program> {
    let flat = flatten(conv, &tiles.folding, tiles.splits, target)?;
    let masks = flat.tap_masks();
    let schedule = Schedule::new(&flat, masks.as_deref(), tiles, target)?;
    let Schedule { weights, split, gather, scatter, packed, rings, .. } = schedule;

    let mut program = Program::default();
    let packed_source = packed.map(|packed| packed.pack(&mut program, &flat, false, target));
    let packed_weights = weights.pack(&mut program, &flat, target);
    let epilogue = Epilogue::of_conv(conv);
    let partials = epilogue.reserve(&mut program, split.count)?;
    let largest = flat.largest_index().max(schedule.jobs()).max(program.workspace_bytes / 4);
    let name = match conv.pass {
        ConvPass::Forward => "hopper_conv_forward",
        _ => "hopper_conv_input_grad",
    };
    let sharing = match tiles.sharing {
        Sharing::Rows => "Sharing::rows",
        Sharing::Pixels => "Sharing::pixels",
        Sharing::Turns => "Sharing::turns",
    };
    let mut launch = target.launch(name, "hopper/conv.cu", conv.numerics, largest);
    hopper::define_wgmma(&mut launch, conv.numerics, tiles.width);
    schedule.registers.describe(&mut launch);
    epilogue.describe(&mut launch, partials);
    flat.describe_pixels(&mut launch);
    flat.describe_shifts(&mut launch);
    launch
        .constant("SHARING", sharing)
        .constant("ROW_BLOCKS", tiles.blocks)
        .constant("WIDTH", tiles.width)
        .constant("UNITS", tiles.units)
        .constant("CHUNKS", weights.chunks)
        .constant("TEAMS", tiles.teams)
        .constant("KEEPS_PLACES", gather.passes() <= 4)
        .constant("MASKED", masks.is_some())
        .constant("MAY_STREAM", conv.taps() == 1 && flat.target.span() == 1)
        .constant("STAGE_PIXELS", schedule.stage_pixels)
        .constant("SOURCE_PITCH", gather.pitch())
        .constant("SOURCE_STAGES", rings.source_stages)
        .constant("WEIGHT_STAGES", rings.weight_stages)
        .constant("STAGE_TAPS", rings.stage_taps)
        .constant("RESIDENT", rings.resident)
        .constant("STAGING_LINE_BYTES", scatter.line_bytes())
        .constant("PAIRS_ROWS", flat.target.pairs_rows())
        .nested("Source", "source", |launch| flat.source.describe(launch, gather.line_threads))
        .nested("Target", "target", |launch| flat.target.describe(launch, scatter.line_threads))
        .pointer("packed_weights", "const Unit", packed_weights)
        .pointer("packed_source", "const Unit", packed_source.unwrap_or(packed_weights))
        .fixed("packed_units", packed.map_or(0, |packed| packed.units))
        .value("packed_pixels", packed.map_or(0, |packed| packed.pixels))
        .fixed_list("taps", &flat.axes.map(|axis| axis.taps))
        .fixed_list("tap_mask", masks.as_deref().unwrap_or(&[1]))
        .fixed("slices", schedule.slices)
        .fixed("row_tiles", weights.row_tiles)
        .value("streams_result", hopper::streams_result(&epilogue).into())
        .value("jobs", schedule.jobs())
        .value("split_chunks", split.steps)
        .value_divisor("pixel_tiles", schedule.pixel_tiles);
    let grid = Grid::new(schedule.blocks, schedule.registers.threads, rings.bytes);
    program.launches.push(launch.finish(grid));
    epilogue.finish(&mut program, partials, target);
    Ok(program)
}
