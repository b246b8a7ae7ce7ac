//! The launches that put weights, and optionally pixels, in the order that a kernel copies in bulk.

use super::Flat;
use super::gather::Gather;
use super::view::View;
use crate::cuda::families::hopper::{L2_BYTES, memory_cycles, slowest};
use crate::cuda::families::{Target, UNIT_BYTES};
use crate::cuda::program::{Buffer, Grid, Program};
use crate::problem::{ConvPass, Operand};

const THREADS: usize = 256;

/// How `hopper/conv.cu` cuts the weights.
#[derive(Debug, Clone, Copy)]
pub struct WeightTiles {
    pub rows: usize,
    pub row_tiles: usize,
    pub units: usize,
    pub chunks: usize,
}

impl WeightTiles {
    /// The packed weights' size.
    pub fn total_units(&self, flat: &Flat) -> usize {
        let slices = flat.groups() * flat.target.outer_phases() * self.row_tiles;
        slices * self.chunks * flat.taps() * self.units * self.rows
    }

    /// Roughly the cycles that packing adds. What L2 cannot keep goes to memory, and is read back.
    pub fn cycles(&self, flat: &Flat) -> f64 {
        let units = self.total_units(flat);
        let evicted = (units * UNIT_BYTES).saturating_sub(L2_BYTES / 3);
        units as f64 / 190.0 + 2.0 * memory_cycles(evicted)
    }

    /// Appends `hopper/pack_weights.cu`.
    pub fn pack(&self, program: &mut Program, flat: &Flat, target: Target) -> Buffer {
        let conv = &flat.conv;
        let total = self.total_units(flat);
        let packed = program.reserve(total * UNIT_BYTES);
        let [filter, channel, depth, height, width] = conv.weight.strides;
        let [row, unit] = match conv.pass {
            ConvPass::InputGrad => [channel, filter],
            _ => [filter, channel],
        };
        let tap = [depth, height, width].into_iter().filter(|&stride| stride > 0).min();
        let order = [(row, 0), (unit, 1), (tap.unwrap_or(usize::MAX), 2)];
        let turn = |i: usize| order.iter().filter(|&&other| other < order[i]).count();
        let largest = total.max(conv.span(Operand::Weight));
        let mut launch =
            target.launch("pack_weights", "hopper/pack_weights.cu", conv.numerics, largest);
        flat.describe_filter(&mut launch);
        launch
            .constant("MERGED", flat.folding.merged)
            .constant("PAIRS_ROWS", flat.target.pairs_rows())
            .constant("ROW_TURN", turn(0))
            .constant("UNIT_TURN", turn(1))
            .constant("FOLLOWS_PIXELS", !program.launches.is_empty())
            .nested("Source", "source", |launch| flat.source.describe_folding(launch))
            .nested("Target", "target", |launch| flat.target.describe_folding(launch))
            .pointer("weight", "const Element", Operand::Weight)
            .pointer("packed", "Unit", packed)
            .value("units", total)
            .value("row_tiles", self.row_tiles)
            .value("chunks", self.chunks)
            .value_divisor("tile_rows", self.rows)
            .value_divisor("chunk_units", self.units)
            .value_divisor("row_pairs", self.row_tiles * self.rows / 2)
            .value_divisor("phase_units", self.chunks / flat.source.outer_phases() * self.units)
            .fixed("row_stride", row)
            .fixed("channel_stride", unit)
            .fixed("group_stride", conv.out_channels * filter)
            .fixed_list("filter_stride", &[depth, height, width]);
        program.launches.push(launch.finish(Grid::new(total.div_ceil(THREADS), THREADS, 0)));
        packed
    }
}

/// A view's flat form in the workspace.
#[derive(Debug, Clone, Copy)]
pub struct PackedPixels {
    gather: Gather,
    view: View,
    block_units: usize,
    /// Of each outer phase.
    pub units: usize,
    pub pixels: usize,
}

impl PackedPixels {
    const BLOCK_UNITS: usize = 1024;

    /// Room for at least `units` units of `pixels` pixels.
    pub fn new(view: &View, units: usize, pixels: usize) -> Self {
        let block_units = units.next_power_of_two().clamp(2, 8);
        let block_pixels = Self::BLOCK_UNITS / block_units;
        Self {
            gather: Gather::new(view, block_units, block_pixels, THREADS),
            view: *view,
            block_units,
            units: units.next_multiple_of(block_units),
            pixels: pixels.next_multiple_of(block_pixels),
        }
    }

    pub fn total_units(&self, flat: &Flat) -> usize {
        flat.groups() * self.view.outer_phases() * self.units * self.pixels
    }

    /// Roughly the cycles that packing takes.
    pub fn cycles(&self, flat: &Flat, target: Target) -> f64 {
        let units = self.total_units(flat);
        let blocks = (units / Self::BLOCK_UNITS) as f64 / target.gpu.multiprocessors as f64;
        let block = slowest([2.0 * self.gather.issue_cycles(), self.gather.wavefronts() + 256.0]);
        3800.0 + slowest([blocks * block, 2.5 * memory_cycles(units * UNIT_BYTES)])
    }

    /// Appends `hopper/pack_pixels.cu`.
    pub fn pack(
        &self,
        program: &mut Program,
        flat: &Flat,
        by_pixels: bool,
        target: Target,
    ) -> Buffer {
        let total = self.total_units(flat);
        let packed = program.reserve(total * UNIT_BYTES);
        let block_pixels = Self::BLOCK_UNITS / self.block_units;
        let largest = total.max(flat.largest_index());
        let mut launch =
            target.launch("pack_pixels", "hopper/pack_pixels.cu", flat.conv.numerics, largest);
        flat.describe_pixels(&mut launch);
        launch
            .constant("UNITS", self.block_units)
            .constant("PIXELS", block_pixels)
            .constant("BY_PIXELS", by_pixels)
            .constant("FOLLOWS_PIXELS", !program.launches.is_empty())
            .nested("View", "view", |launch| self.view.describe(launch, self.gather.line_threads))
            .pointer("packed", "Unit", packed)
            .fixed("packed_units", self.units)
            .value("packed_pixels", self.pixels)
            .value_divisor("pixel_tiles", self.pixels / block_pixels);
        let shared_bytes = (Self::BLOCK_UNITS + block_pixels / 4) * UNIT_BYTES;
        program.launches.push(launch.finish(Grid::new(
            total / Self::BLOCK_UNITS,
            THREADS,
            shared_bytes,
        )));
        packed
    }
}
