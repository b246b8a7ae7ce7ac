//! The launch that puts weights in the order that a kernel copies as they lie.

use super::form::Flat;
use crate::cuda::families::common::hopper::L2_BYTES;
use crate::cuda::families::common::target::{Target, UNIT_BYTES};
use crate::cuda::program::{Buffer, Grid, Program};
use crate::problem::{ConvPass, Operand};

const THREADS: usize = 256;

/// How a kernel cuts the weights.
#[derive(Debug, Clone, Copy)]
pub struct WeightTiles {
    pub rows: usize,
    pub row_tiles: usize,
    pub units: usize,
    pub chunks: usize,
    /// See [`Scatter::pairs_rows`](super::scatter::Scatter::pairs_rows).
    pub pairs_rows: bool,
}

impl WeightTiles {
    /// The packed weights' size.
    pub fn total_units(&self, flat: &Flat) -> usize {
        let slices = flat.groups() * flat.target.outer_phases() * self.row_tiles;
        slices * self.chunks * flat.taps() * self.units * self.rows
    }

    /// Roughly the cycles that packing adds. What L2 cannot keep goes to memory, and is read back.
    pub fn cycles(&self, flat: &Flat, target: Target) -> f64 {
        let units = self.total_units(flat);
        let evicted = (units * UNIT_BYTES).saturating_sub(L2_BYTES / 3);
        let lies_in_units = strides(flat)[1] == 1;
        let crossing = if lies_in_units { 1.0 } else { target.costs.packing.crossing_weights };
        crossing * units as f64 / target.costs.packing.weight_rate
            + target.costs.packing.weight_traffic * target.memory_cycles(evicted)
    }

    /// Appends `common/flat/pack_weights.cu`.
    pub fn pack(&self, program: &mut Program, flat: &Flat, target: Target) -> Buffer {
        let conv = &flat.conv;
        let total = self.total_units(flat);
        let packed = program.reserve(total * UNIT_BYTES);
        let [filter, _, depth, height, width] = conv.weight.strides;
        let [row, unit] = strides(flat);
        let tap = [depth, height, width].into_iter().filter(|&stride| stride > 0).min();
        let order = [(row, 0), (unit, 1), (tap.unwrap_or(usize::MAX), 2)];
        let turn = |i: usize| order.iter().filter(|&&other| other < order[i]).count();
        let largest = total.max(conv.span(Operand::Weight));
        let mut launch =
            target.launch("pack_weights", "common/flat/pack_weights.cu", conv.numerics, largest);
        flat.describe_filter(&mut launch);
        launch
            .constant("MERGED", flat.folding.merged)
            .constant("PAIRS_ROWS", self.pairs_rows)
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

/// The weight's strides along the rows, and along a unit.
fn strides(flat: &Flat) -> [usize; 2] {
    let [filter, channel, ..] = flat.conv.weight.strides;
    if flat.conv.pass == ConvPass::InputGrad { [channel, filter] } else { [filter, channel] }
}
