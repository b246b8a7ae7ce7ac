//! The tiles of `hopper_patch_grad/weight_grad.cu`, and all that follows from them.

use serde::{Deserialize, Serialize};

use super::layer::{PatchBox, PatchLayer};
use crate::Result;
use crate::cuda::families::common::Target;
use crate::cuda::families::common::flat::{FilterSums, FilterTiles, Folding};
use crate::cuda::families::common::fusion::Epilogue;
use crate::cuda::families::common::hopper::BARRIER_BYTES;
use crate::cuda::families::common::split_k::Split;
use crate::error::require;

/// The channels of a line, in each of the three swizzles.
pub const LINES: [usize; 3] = [16, 32, 64];
/// The widest swizzle repeats after this many bytes.
const PATTERN_BYTES: usize = 1024;

/// A block's share of the gradient. The patches are split so that the blocks fill the GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct PatchTiles {
    pub channels: usize,
    pub filters: usize,
    /// Of a patch, in pixels.
    pub width: usize,
    pub height: usize,
    /// Groups that run as one. Their products with each other are dropped.
    pub merged: usize,
}

pub struct PatchSchedule<'a> {
    pub layer: &'a PatchLayer,
    pub tiles: PatchTiles,
    pub consumers: usize,
    pub channel_tiles: usize,
    pub filter_tiles: usize,
    /// Of the filter's rows.
    pub row_tiles: usize,
    /// Along each axis of an image.
    pub patches: [usize; 3],
    /// For the input and the gradient.
    pub boxes: [PatchBox; 2],
    pub gradient_at: usize,
    pub stage_bytes: usize,
    pub stages: usize,
    pub shared_bytes: usize,
    pub sums: FilterSums,
}

impl<'a> PatchSchedule<'a> {
    pub fn new(layer: &'a PatchLayer, tiles: &PatchTiles, target: Target) -> Result<Self> {
        let PatchTiles { channels, filters, width, height, merged } = *tiles;
        let known = LINES.contains(&channels)
            && LINES.contains(&filters)
            && (8..=64).contains(&width)
            && width.is_multiple_of(8)
            && (2..=64).contains(&height)
            && height.is_multiple_of(2)
            && width * height <= 512
            && (1..=64).contains(&merged);
        require(known, "no such tile")?;
        let conv = &layer.conv;
        let flat = FilterTiles::flatten(conv, &Folding::of_groups(merged), target)?;
        let (all_channels, all_filters) = (flat.source.channels, flat.target.channels);
        let starts_on_units = flat.groups() == 1 || (all_channels | all_filters).is_multiple_of(8);
        require(starts_on_units, "a box must start on a unit")?;

        let ([planes, rows, columns], stacked) = (conv.axes, 64 / channels);
        // ptxas checks the instruction's width against the registers of all warpgroups at entry.
        let most_consumers = if columns.filter * filters > 192 { 2 } else { 3 };
        require(columns.filter * filters <= 256, "a row of the filter is too wide")?;
        let row_tiles = rows.filter.div_ceil(most_consumers * stacked);
        let consumers = rows.filter.div_ceil(row_tiles * stacked);
        let input_of = |filter_rows: usize| PatchBox {
            channels,
            width,
            height: height + (filter_rows - 1) * rows.dilation,
        };
        let input = input_of(rows.filter.min(consumers * stacked));
        let gradient = PatchBox { channels: filters, width: width + columns.reach(), height };
        require(input.height.max(gradient.width) <= 256, "the halo is too wide for a box")?;
        let gradient_at = input.bytes().next_multiple_of(PATTERN_BYTES);
        let read = (gradient_at + gradient.bytes()).max(input_of(consumers * stacked).bytes());
        let stage_bytes = read.next_multiple_of(PATTERN_BYTES);
        // memcheck takes a factor's panels to follow each other, so leave room for that after the ring.
        let beyond = 32 * (columns.filter * filters).max(64) + BARRIER_BYTES;
        let stages = ((target.gpu.shared_bytes - beyond) / stage_bytes).min(16);
        require(stages >= 3, "the patch leaves too few stages")?;

        let mut schedule = Self {
            layer,
            tiles: *tiles,
            consumers,
            channel_tiles: all_channels.div_ceil(channels),
            filter_tiles: all_filters.div_ceil(filters),
            row_tiles,
            patches: [
                planes.output(),
                rows.output().div_ceil(height),
                columns.input.div_ceil(width),
            ],
            boxes: [input, gradient],
            gradient_at,
            stage_bytes,
            stages,
            shared_bytes: stages * stage_bytes + beyond,
            sums: FilterSums {
                flat,
                rows: FilterTiles::rows(&flat),
                columns: all_filters.next_multiple_of(8),
                splits: 1,
            },
        };
        let room = Epilogue::of_conv(conv).beside(layer.copies.bytes() + 4096).workspace_limit;
        schedule.sums.splits = Split::filling(
            [schedule.tile_count(), target.gpu.multiprocessors],
            schedule.patch_count(),
            (conv.numerics, conv.batch * conv.output_pixels()),
            room / schedule.sums.bytes(),
        )?
        .count;
        require(schedule.blocks() < 1 << 31, "the grid is too large").map(|()| schedule)
    }

    /// The columns of its instruction.
    pub fn width(&self) -> usize {
        self.layer.conv.axes[2].filter * self.tiles.filters
    }

    pub fn tile_count(&self) -> usize {
        let planes = self.layer.conv.axes[0].filter;
        self.sums.flat.groups() * planes * self.row_tiles * self.channel_tiles * self.filter_tiles
    }

    pub fn patch_count(&self) -> usize {
        self.layer.conv.batch * self.patches.iter().product::<usize>()
    }

    pub fn blocks(&self) -> usize {
        self.tile_count() * self.sums.splits
    }
}
