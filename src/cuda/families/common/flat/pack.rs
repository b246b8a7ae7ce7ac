//! The launch that puts pixels in the order that a kernel copies in bulk.

use super::form::Flat;
use super::gather::Gather;
use super::view::View;
use crate::cuda::families::common::cost::slowest;
use crate::cuda::families::common::target::{Target, UNIT_BYTES};
use crate::cuda::program::{Buffer, Grid, Program};

const THREADS: usize = 256;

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
        let block = slowest([
            target.costs.packing.pixel_issue * self.gather.issue_cycles(target),
            self.gather.wavefronts(target) + target.costs.packing.pixel_stores,
        ]);
        target.costs.packing.pixel_launch
            + slowest([
                blocks * block,
                target.costs.packing.pixel_traffic * target.memory_cycles(units * UNIT_BYTES),
            ])
    }

    /// Appends `common/flat/pack_pixels.cu`.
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
            target.launch("pack_pixels", "common/flat/pack_pixels.cu", flat.conv.numerics, largest);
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
