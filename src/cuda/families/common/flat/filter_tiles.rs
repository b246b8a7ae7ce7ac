//! The host's side of `common/flat/filter_tile.cuh`: a weight gradient, cut into tiles and splits.

use super::filter_sums::FilterSums;
use super::foldings::{foldings, promising};
use super::form::{Flat, Folding};
use super::gather::Gather;
use super::pack::PackedPixels;
use super::view::Mixing;
use crate::Result;
use crate::backend::Sizes;
use crate::cuda::families::common::conv_tensor::skipped_bytes;
use crate::cuda::families::common::fusion::Epilogue;
use crate::cuda::families::common::split_k::Split;
use crate::cuda::families::common::target::{Target, UNIT_BYTES, unit_elements};
use crate::cuda::program::{Grid, LaunchBuilder, Program};
use crate::error::require;
use crate::problem::{ConvPass, ConvProblem, Operand};

/// A block's share of the gradient.
#[derive(Debug, Clone, Copy)]
pub struct FilterTile {
    /// The filters' elements.
    pub rows: usize,
    /// The output channels.
    pub width: usize,
    /// Of one stage.
    pub pixels: usize,
    /// For the source and the target: whether a launch of its own packs it first.
    pub packs: [bool; 2],
    /// The blocks that a multiprocessor runs at once.
    pub resident: usize,
}

/// All that follows from a flat convolution and its tile, whatever multiplies it. The pixels are
/// split so that the blocks fill the GPU.
#[derive(Clone, Copy)]
pub struct FilterTiles<'a> {
    pub flat: &'a Flat,
    tile: FilterTile,
    row_tiles: usize,
    column_tiles: usize,
    pub split: Split,
    /// The most units of the source that one tile's rows span.
    source_units: usize,
    packed: [Option<PackedPixels>; 2],
}

impl<'a> FilterTiles<'a> {
    pub fn flatten(conv: &ConvProblem, folding: &Folding, target: Target) -> Result<Flat> {
        require(conv.pass == ConvPass::WeightGrad, "the family is for another pass")?;
        let is_unfolded = folding.outputs == [1; 3] && folding.mixing[1] == Mixing::None;
        require(is_unfolded, "outputs cannot fold")?;
        let whole_fours = folding.merged == 1 || conv.out_channels.is_multiple_of(4);
        require(whole_fours, "merged groups need their filters in fours")?;
        Flat::new(conv, folding, target.sizes, conv.numerics.dtype.bytes())
    }

    /// The `count` or so foldings that are worth costing.
    pub fn promising(conv: &ConvProblem, count: usize, target: Target) -> Vec<Flat> {
        let foldings = foldings(conv, target).into_iter();
        let flats = foldings.filter_map(|folding| Self::flatten(conv, &folding, target).ok());
        promising(flats, count, |flat| effort(flat, target))
    }

    /// Of the whole product.
    pub fn rows(flat: &Flat) -> usize {
        flat.source.units() * slots(flat) * unit_elements(flat.conv.numerics)
    }

    /// The caller has checked that the tile's sizes are modest.
    pub fn new(flat: &'a Flat, tile: FilterTile, target: Target) -> Result<Self> {
        let (conv, slots) = (&flat.conv, slots(flat));
        let unit = unit_elements(conv.numerics);
        let tile_pairs = tile.rows / unit;
        let row_tiles = Self::rows(flat).div_ceil(tile.rows);
        let column_tiles = flat.target.channels.div_ceil(tile.width);
        let latest_start =
            if row_tiles == 1 { 0 } else { slots - num_integer::gcd(slots, tile_pairs) };
        let source_units = (latest_start + tile_pairs).div_ceil(slots).min(flat.source.units());

        let steps = flat.pixels().div_ceil(tile.pixels);
        let (pixels, beyond) = (steps * tile.pixels, flat.halo(target.sizes) + flat.source.vector);
        let target_units = column_tiles * tile.width / unit;
        let packed = [
            tile.packs[0]
                .then(|| PackedPixels::new(&flat.source, flat.source.units(), pixels + beyond)),
            tile.packs[1].then(|| PackedPixels::new(&flat.target, target_units, pixels)),
        ];
        let packed_units: usize = packed.iter().flatten().map(|it| it.total_units(flat)).sum();
        let limit = Epilogue::of_conv(conv).workspace_limit;
        let room = limit.saturating_sub(packed_units * UNIT_BYTES + 1024);
        let tile_count = flat.groups() * row_tiles * column_tiles;
        let most = room / (tile_count * tile.rows * tile.width * 4);
        let wave = target.gpu.multiprocessors * tile.resident;
        let split =
            Split::filling([tile_count, wave], steps, (conv.numerics, flat.pixels()), most)?;
        let tiles = Self { flat, tile, row_tiles, column_tiles, split, source_units, packed };
        require(tiles.blocks() < 1 << 31, "the grid is too large").map(|()| tiles)
    }

    /// The units of a stage of the source, over all outer phases.
    pub fn source_groups(&self) -> usize {
        self.source_units * self.flat.source.outer_phases()
    }

    pub fn tiles(&self) -> usize {
        self.flat.groups() * self.row_tiles * self.column_tiles
    }

    /// Of all splits of all tiles.
    pub fn stages(&self) -> usize {
        self.tiles() * self.flat.pixels().div_ceil(self.tile.pixels)
    }

    pub fn blocks(&self) -> usize {
        self.tiles() * self.split.count
    }

    pub fn partial_sums(&self) -> usize {
        self.blocks() * self.tile.rows * self.tile.width
    }

    /// What the kernel reads from memory.
    pub fn memory_bytes(&self) -> usize {
        let conv = &self.flat.conv;
        (conv.span(Operand::Input) + conv.span(Operand::Output)) * conv.numerics.dtype.bytes()
            - skipped_bytes(conv)
    }

    pub fn packing_cycles(&self, target: Target) -> f64 {
        self.packed.iter().flatten().map(|packed| packed.cycles(self.flat, target)).sum()
    }

    /// The launches around the kernel in `family`'s file. `describe` adds what only that one reads.
    pub fn program(
        &self,
        (family, file): (&str, &'static str),
        grid: Grid,
        gathers: &[Gather; 2],
        target: Target,
        describe: impl FnOnce(&mut Program, &mut LaunchBuilder),
    ) -> Program {
        let Self { flat, tile, packed, .. } = *self;
        let numerics = flat.conv.numerics;
        let mut program = Program::default();
        let partials = program.reserve(4 * self.partial_sums());
        let buffers = [0, 1].map(|side| {
            let by_pixels = side == 1 && numerics.tf32;
            packed[side].map_or(partials, |it| it.pack(&mut program, flat, by_pixels, target))
        });
        let largest = flat.largest_index().max(program.workspace_bytes / 4).max(self.stages());
        let mut launch = target.launch(&format!("{family}_weight_grad"), file, numerics, largest);
        describe(&mut program, &mut launch);
        flat.describe_pixels(&mut launch);
        flat.describe_shifts(&mut launch);
        flat.describe_filter(&mut launch);
        for (side, name) in ["source", "target"].into_iter().enumerate() {
            launch
                .pointer(&format!("packed_{name}"), "const Unit", buffers[side])
                .fixed(&format!("{name}_units"), packed[side].map_or(0, |it| it.units))
                .value(&format!("{name}_pixels"), packed[side].map_or(0, |it| it.pixels));
        }
        launch
            .constant("TILE_ROWS", tile.rows)
            .constant("WIDTH", tile.width)
            .constant("PIXELS", tile.pixels)
            .constant("SOURCE_UNITS", self.source_units)
            .nested("Source", "source", |it| flat.source.describe(it, gathers[0].line_threads))
            .nested("Target", "target", |it| flat.target.describe(it, gathers[1].line_threads))
            .pointer("partials", "float", partials)
            .fixed("pairs", flat.source.units() * slots(flat))
            .fixed("row_tiles", self.row_tiles)
            .fixed("column_tiles", self.column_tiles)
            .fixed("groups", flat.groups())
            .value("pixels", flat.pixels())
            .value("split_pixels", self.split.steps * tile.pixels);
        let (rows, columns) = (self.row_tiles * tile.rows, self.column_tiles * tile.width);
        let sums = FilterSums { flat: *flat, rows, columns, splits: self.split.count };
        program.launches.extend([launch.finish(grid), sums.finish(partials, target)]);
        program
    }
}

/// The rows' slots, as in `common/flat/filter_rows.cuh`.
fn slots(flat: &Flat) -> usize {
    let along =
        |i| if flat.source.is_mixed(i) { flat.axes[i].taps } else { flat.conv.axes[i].filter };
    (0..3).map(along).product()
}

/// A folding's cycles on one multiprocessor with a typical tile, to choose the few that get costed.
fn effort(flat: &Flat, target: Target) -> f64 {
    let rows = FilterTiles::rows(flat).next_multiple_of(64);
    let columns = flat.target.channels.next_multiple_of(8);
    let products = (rows * (columns + 32) * flat.source.bytes) as f64 / 4096.0;
    let units = flat.source.outer_phases() * flat.source.units();
    let source =
        Gather::new(&flat.source, units, 256 + flat.halo(Sizes::Fixed), 128).wavefronts(target);
    let gradient = Gather::new(&flat.target, flat.target.units(), 256, 128).wavefronts(target);
    let loads = columns.div_ceil(128) as f64 * source + rows.div_ceil(256) as f64 * gradient;
    (flat.groups() * flat.pixels()) as f64 * (products + loads / 256.0)
}
