//! The host's side of `common/flat/tile_store.cuh`: a forward pass or data gradient, cut into jobs.

use serde::{Deserialize, Serialize};

use super::foldings::{foldings, promising};
use super::form::{Flat, Folding};
use super::gather::Gather;
use super::pack::PackedPixels;
use super::pack_weights::WeightTiles;
use super::scatter::Scatter;
use crate::Result;
use crate::backend::Sizes;
use crate::cuda::families::common::conv_tensor::skipped_bytes;
use crate::cuda::families::common::fusion::Epilogue;
use crate::cuda::families::common::hopper::{L2_BYTES, streams_result};
use crate::cuda::families::common::split_k::{Split, fewest_splits};
use crate::cuda::families::common::target::{Target, UNIT_BYTES, WARPGROUP};
use crate::cuda::program::{Grid, LaunchBuilder, Program};
use crate::error::require;
use crate::problem::{ConvPass, ConvProblem, Operand};

/// How two warpgroups divide the work. One that is alone has every turn.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sharing {
    Rows,
    Pixels,
    Turns,
}

/// The size of a job.
#[derive(Debug, Clone, Copy)]
pub struct JobTile {
    pub sharing: Sharing,
    /// Each warpgroup's blocks of 64 rows.
    pub blocks: usize,
    /// Each warpgroup's pixels.
    pub width: usize,
    /// The units of channels in one stage.
    pub units: usize,
    /// The jobs that share each sum.
    pub splits: usize,
    /// Whether a launch of its own packs the source first.
    pub packs: bool,
    /// The same for the weights.
    pub packs_weights: bool,
    /// The pixels that each warpgroup shares with the next, for [`Scatter::realigning`]; else 0.
    pub overlap: usize,
}

impl JobTile {
    pub fn rows(&self) -> usize {
        64 * self.blocks * if self.sharing == Sharing::Rows { 2 } else { 1 }
    }

    pub fn pixels(&self) -> usize {
        (self.width - self.overlap) * if self.sharing == Sharing::Pixels { 2 } else { 1 }
    }

    /// The jobs, if no sum is split.
    pub fn count(&self, flat: &Flat) -> usize {
        let row_tiles = flat.target.folded_channels().div_ceil(self.rows());
        let pixel_tiles = flat.pixels().div_ceil(self.pixels());
        flat.groups() * flat.target.outer_phases() * row_tiles * pixel_tiles
    }
}

/// All that follows from a flat convolution and the size of its jobs, whatever multiplies them.
#[derive(Clone, Copy)]
pub struct Jobs<'a> {
    pub flat: &'a Flat,
    pub epilogue: &'a Epilogue,
    /// See [`Flat::tap_masks`].
    pub masks: Option<&'a [u32]>,
    pub tile: JobTile,
    /// Whether the epilogue comes after shared memory, and not in the fragments.
    pub finishes_runs: bool,
    /// See [`Family::carries_epilogue`](crate::cuda::families::common::Family::carries_epilogue).
    pub carries_epilogue: bool,
    pub weights: WeightTiles,
    pub split: Split,
    pub slices: usize,
    /// Of each of the epilogue's images.
    pixel_tiles: usize,
    pub stage_pixels: usize,
    pub scatter: Scatter,
    packed: Option<PackedPixels>,
}

impl<'a> Jobs<'a> {
    /// The flat form for jobs with this many splits.
    pub fn flatten(
        conv: &ConvProblem,
        folding: &Folding,
        splits: usize,
        target: Target,
    ) -> Result<Flat> {
        require(conv.pass != ConvPass::WeightGrad, "the family is for another pass")?;
        let bytes = conv.numerics.dtype.bytes();
        Flat::new(conv, folding, target.sizes, if splits > 1 { 4 } else { bytes })
    }

    /// The `count` or so foldings that are worth costing, each unsplit and split.
    pub fn promising(conv: &ConvProblem, count: usize, target: Target) -> Vec<[Flat; 2]> {
        let flatten = |folding: &Folding, splits| Self::flatten(conv, folding, splits, target).ok();
        let flats = foldings(conv, target).into_iter().filter_map(|it| flatten(&it, 1));
        let flats = promising(flats, count, |flat| effort(flat, target));
        flats.into_iter().filter_map(|whole| Some([whole, flatten(&whole.folding, 2)?])).collect()
    }

    /// The caller has checked that the tile's sizes are modest.
    pub fn new(
        flat: &'a Flat,
        epilogue: &'a Epilogue,
        masks: Option<&'a [u32]>,
        tile: JobTile,
        target: Target,
    ) -> Result<Self> {
        let stores_more = epilogue.demands.stored_bytes > 0;
        let finishes_runs = tile.splits == 1 && (epilogue.wants_runs() || stores_more);
        let staged_bytes = if finishes_runs { epilogue.staged_bytes() } else { flat.target.bytes };
        let mut scatter = Scatter::new(&flat.target, staged_bytes, finishes_runs, target);
        if tile.overlap > 0 {
            require(tile.splits == 1 && !finishes_runs, "only finished values are realigned")?;
            scatter = scatter.realigning(tile.width, target)?;
        }
        let phase_chunks = flat.source.units().div_ceil(tile.units);
        let weights = WeightTiles {
            rows: tile.rows(),
            row_tiles: flat.target.folded_channels().div_ceil(tile.rows()),
            units: tile.units,
            chunks: phase_chunks * flat.source.outer_phases(),
            pairs_rows: scatter.pairs_rows(),
        };
        let split = Split::new(weights.chunks, tile.splits);
        require(split.count == tile.splits, "the sum does not split that way")?;
        let fewest = fewest_splits(flat.conv.numerics, flat.depth()).min(epilogue.most_splits());
        require(split.count >= fewest, "the sums are too long to stay accurate")?;

        let earlier_pixels = (epilogue.images - 1) * flat.image_period();
        let pixel_tiles = (flat.pixels() - earlier_pixels).div_ceil(tile.pixels());
        let halo = flat.halo(target.sizes) + tile.overlap;
        let packed = tile.packs.then(|| {
            let pixels = earlier_pixels + pixel_tiles * tile.pixels() + halo;
            PackedPixels::new(&flat.source, phase_chunks * tile.units, pixels)
        });
        let weight_units = if tile.packs_weights { weights.total_units(flat) } else { 0 };
        let packed_units = weight_units + packed.map_or(0, |packed| packed.total_units(flat));
        let partials = if split.count > 1 { 4 * split.count * epilogue.sums() } else { 0 };
        let fits = packed_units * UNIT_BYTES + partials + 1024 <= epilogue.workspace_limit;
        require(fits, "the packed tensors take too much workspace")?;

        let carries_epilogue = finishes_runs
            && epilogue.fusion.may_need_own_pass()
            && epilogue.may_be_carried()
            && flat.target.lines_adjoin()
            && flat.target.access_bytes() == UNIT_BYTES
            && (flat.groups() == 1 || flat.target.outer_phases() == 1)
            && flat.groups() * weights.row_tiles <= target.gpu.multiprocessors;
        Ok(Self {
            flat,
            epilogue,
            masks,
            tile,
            finishes_runs,
            carries_epilogue,
            weights,
            split,
            slices: flat.groups() * flat.target.outer_phases() * weights.row_tiles,
            pixel_tiles,
            stage_pixels: tile.pixels() + halo,
            scatter,
            packed,
        })
    }

    pub fn count(&self) -> usize {
        self.slices * self.pixel_tiles * self.split.count * self.epilogue.images
    }

    /// Whether masks give some slices more work than others.
    pub fn is_uneven(&self) -> bool {
        self.masks.is_some() && self.flat.target.outer_phases() > 1
    }

    /// The most blocks, up to `most`, that can loop over the jobs and that `suit`.
    pub fn looping_blocks(&self, most: usize, suit: impl Fn(usize) -> bool) -> usize {
        let step = if self.carries_epilogue { self.row_sets() } else { 1 };
        // Each block then meets light and heavy slices in turn.
        let mixes = |sets| !self.is_uneven() || num_integer::gcd(sets, self.slices / step) == 1;
        let sets = (1..=most / step).rev().find(|&sets| mixes(sets) && suit(sets * step));
        (sets.unwrap_or(1) * step).min(self.count())
    }

    /// The sets of rows that blocks take. For sums, each block keeps to one.
    pub fn row_sets(&self) -> usize {
        self.flat.groups() * self.weights.row_tiles
    }

    /// The bytes of one tap's weights in a stage.
    pub fn tap_bytes(&self) -> usize {
        self.tile.units * self.weights.rows * UNIT_BYTES
    }

    /// The most taps that make a stage of weights within `bytes`, and at least one.
    pub fn taps_within(&self, bytes: usize) -> usize {
        let taps = self.flat.taps();
        let most = if self.masks.is_some() { 1 } else { taps.min(bytes / self.tap_bytes()) };
        (1..=most).rev().find(|&count| taps.is_multiple_of(count)).unwrap_or(1)
    }

    /// In the mean, a job's chunks that have any work, and the taps of each.
    pub fn work(&self) -> (f64, f64) {
        let with_work = self.masks.map_or(1.0, |masks| {
            masks.iter().filter(|&&mask| mask != 0).count() as f64 / masks.len() as f64
        });
        let taps = self.flat.taps() as f64 * density(self.flat, self.masks);
        (self.split.steps as f64 * with_work, taps / with_work)
    }

    /// Roughly the cycles of one warpgroup's epilogue.
    pub fn store_cycles(&self, target: Target) -> f64 {
        let JobTile { blocks, width, .. } = self.tile;
        let is_padded = self.flat.image_period() > self.flat.target.plane();
        blocks as f64 * self.scatter.cycles(width, is_padded, target)
            + target.epilogue_cycles(self.epilogue, blocks * 64 * width)
    }

    /// What the kernel moves to and from memory.
    pub fn memory_bytes(&self) -> usize {
        let conv = &self.flat.conv;
        (conv.span(Operand::Input) + conv.span(Operand::Output)) * conv.numerics.dtype.bytes()
            - skipped_bytes(conv)
            + self.epilogue.side_bytes()
            + if self.tile.overlap > 0 { 0 } else { refilled_bytes(conv) }
    }

    /// Roughly the cycles of the launches around the kernel, a prologue's apart.
    pub fn other_cycles(&self, target: Target) -> f64 {
        let Self { flat, epilogue, .. } = *self;
        self.packed.map_or(0.0, |packed| packed.cycles(flat, target))
            + if self.tile.packs_weights { self.weights.cycles(flat, target) } else { 0.0 }
            + target.second_pass_cycles(epilogue, self.carries_epilogue)
            + target.adding_cycles(self.split.count, flat.conv.span(flat.conv.result()))
    }

    /// The launches around the kernel in `family`'s file. `describe` adds what only that one reads.
    pub fn program(
        &self,
        (family, file): (&str, &'static str),
        grid: Grid,
        gather: &Gather,
        target: Target,
        describe: impl FnOnce(&mut Program, &mut LaunchBuilder),
    ) -> Result<Program> {
        let Self { flat, epilogue, masks, tile, weights, split, scatter, packed, .. } = *self;
        let conv = &flat.conv;
        let mut program = Program::default();
        let packed_source = packed.map(|packed| packed.pack(&mut program, flat, false, target));
        let packed_weights = match tile.packs_weights {
            true => weights.pack(&mut program, flat, target),
            false => Operand::Weight.into(),
        };
        let partials = epilogue.reserve(&mut program, split.count)?;
        // The sums by channel have a part for each mixed phase of each warp that has a channel.
        let warps = if tile.sharing == Sharing::Rows || grid.threads == WARPGROUP { 4 } else { 8 };
        let phases = flat.target.folded_channels() / flat.target.channels;
        let parts = grid.blocks / self.row_sets() * warps * phases;
        let channel_sums = epilogue.reserve_channel_sums(&mut program, parts);
        let largest = flat.largest_index().max(self.count()).max(program.workspace_bytes / 4);
        let pass = if conv.pass == ConvPass::Forward { "forward" } else { "input_grad" };
        let (name, largest) = (format!("{family}_{pass}"), largest.max(epilogue.largest_index(1)));
        let mut launch = target.launch(&name, file, conv.numerics, largest);
        epilogue.describe(&mut launch, partials);
        channel_sums.describe(&mut launch);
        describe(&mut program, &mut launch);
        flat.describe_pixels(&mut launch);
        flat.describe_shifts(&mut launch);
        launch
            .constant(
                "SHARING",
                format!("Sharing::{}", format!("{:?}", tile.sharing).to_lowercase()),
            )
            .constant("ROW_BLOCKS", tile.blocks)
            .constant("WIDTH", tile.width)
            .constant("UNITS", tile.units)
            .constant("CHUNKS", weights.chunks)
            .constant("KEEPS_PLACES", gather.passes() <= 4)
            .constant("MASKED", masks.is_some())
            .constant("MAY_STREAM", conv.taps() == 1 && flat.target.span() == 1)
            .constant("STAGE_PIXELS", self.stage_pixels)
            .constant("STAGING_LINE_BYTES", scatter.line_bytes())
            .constant("PAIRS_ROWS", weights.pairs_rows)
            .constant("OVERLAP", tile.overlap)
            .constant("FINISHES_RUNS", self.finishes_runs)
            .fixed("groups", flat.groups())
            .nested("Source", "source", |launch| flat.source.describe(launch, gather.line_threads))
            .nested("Target", "target", |launch| flat.target.describe(launch, scatter.line_threads))
            .pointer("packed_weights", "const Unit", packed_weights)
            .pointer("packed_source", "const Unit", packed_source.unwrap_or(packed_weights))
            .fixed("packed_units", packed.map_or(0, |packed| packed.units))
            .value("packed_pixels", packed.map_or(0, |packed| packed.pixels))
            .fixed_list("taps", &flat.axes.map(|axis| axis.taps))
            .fixed_list("tap_mask", masks.unwrap_or(&[1]))
            .fixed("slices", self.slices)
            .fixed("row_tiles", weights.row_tiles)
            .value("streams_result", streams_result(epilogue).into())
            .value("image_period", flat.image_period())
            .value("split_chunks", split.steps)
            .value_divisor("pixel_tiles", self.pixel_tiles);
        program.launches.push(launch.finish(grid));
        epilogue.finish(&mut program, partials, target);
        channel_sums.finish(&mut program, target);
        Ok(program)
    }
}

/// The share of the taps that have weights.
fn density(flat: &Flat, masks: Option<&[u32]>) -> f64 {
    let taps = |masks: &[u32]| masks.iter().map(|mask| mask.count_ones()).sum::<u32>();
    masks.map_or(1.0, |masks| f64::from(taps(masks)) / (masks.len() * flat.taps()) as f64)
}

/// A folding's cycles on one multiprocessor with a typical tile, to choose the few that get costed.
fn effort(flat: &Flat, target: Target) -> f64 {
    let blocks = flat.target.outer_phases() * flat.target.folded_channels().div_ceil(64);
    let units = flat.source.outer_phases() * flat.source.units().next_multiple_of(2);
    let products =
        (blocks * units * flat.taps()) as f64 * density(flat, flat.tap_masks().as_deref()) / 4.0;
    let pixels = 256 + flat.halo(Sizes::Fixed);
    let gather = Gather::new(&flat.source, units, pixels, 96);
    let loads = blocks.div_ceil(2) as f64 * gather.wavefronts(target) / 256.0;
    let scatter = Scatter::new(&flat.target, flat.target.bytes, false, target);
    let stores = blocks as f64 * scatter.cycles(256, false, target) / 256.0;
    (flat.groups() * flat.pixels()) as f64 * (products + loads + stores / 2.0)
}

/// Planes that start inside a sector are stored in parts of sectors, which memory has to complete.
fn refilled_bytes(conv: &ConvProblem) -> usize {
    let result = if conv.pass == ConvPass::Forward { conv.output } else { conv.input };
    let [bytes, plane] =
        [conv.span(conv.result()), result.strides[1]].map(|n| n * conv.numerics.dtype.bytes());
    let straddles = result.strides[1] > 1 && !plane.is_multiple_of(UNIT_BYTES);
    if straddles && bytes > L2_BYTES { bytes } else { 0 }
}
