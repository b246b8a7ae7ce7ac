//! The channels-last tensors that TMA can read where they lie, for `hopper_conv/stages.cuh`.

use crate::Result;
use crate::backend::Sizes;
use crate::cuda::families::common::conv_tensor::ConvTensor;
use crate::cuda::families::common::flat::{Flat, Jobs};
use crate::cuda::families::common::hopper::{LINE_BYTES, line_elements};
use crate::cuda::families::common::{Target, UNIT_BYTES, unit_elements};
use crate::cuda::program::TensorMap;
use crate::error::require;
use crate::problem::ConvPass;

/// The units of a line, in each of the three swizzles.
const LINE_UNITS: [usize; 3] = [2, 4, 8];

/// A stage of the source as whole rows of flat pixels, which are a box each.
#[derive(Debug, Clone, Copy)]
pub struct SourceRows {
    /// The most that a stage takes, wherever in a row it starts.
    pub rows: usize,
    pub row_bytes: usize,
    /// The elements from one pixel to the next.
    pub pitch: usize,
}

impl SourceRows {
    /// Whether a row of the flat form is a box of the tensor, for some stage.
    pub fn suit(flat: &Flat, target: Target) -> bool {
        pixel_pitch(flat).is_some() && target.sizes == Sizes::Fixed
    }

    pub fn new(jobs: &Jobs, target: Target) -> Result<Self> {
        let (flat, units) = (jobs.flat, jobs.tile.units);
        let pitch = pixel_pitch(flat).filter(|_| target.sizes == Sizes::Fixed);
        let (period, row_bytes) = (flat.periods[2], flat.periods[2] * units * UNIT_BYTES);
        // A box may reach past the last channel, but not into another group.
        let line = units * unit_elements(flat.conv.numerics);
        let suits = pitch.is_some()
            && LINE_UNITS.contains(&units)
            && row_bytes.is_multiple_of(LINE_BYTES)
            && (flat.groups() == 1 || flat.source.channels.is_multiple_of(line));
        require(suits, "TMA cannot read the source by rows")?;
        let rows = (jobs.stage_pixels + period - 1).div_ceil(period);
        Ok(Self { rows, row_bytes, pitch: pitch.unwrap_or(0) })
    }

    pub fn map(&self, jobs: &Jobs) -> TensorMap {
        let (source, numerics) = (source_of(jobs.flat), jobs.flat.conv.numerics);
        let line = jobs.tile.units * unit_elements(numerics);
        let map =
            source.patch_map(source.operand.into(), self.pitch, [line, jobs.flat.periods[2], 1]);
        TensorMap { line_step: jobs.flat.axes[2].source.step, ..map }
    }
}

fn source_of(flat: &Flat) -> ConvTensor {
    let [input, _, output] = ConvTensor::all(&flat.conv);
    if flat.conv.pass == ConvPass::InputGrad { output } else { input }
}

fn pixel_pitch(flat: &Flat) -> Option<usize> {
    let step = flat.axes[2].source.step;
    let is_box = step <= 8 && step * flat.periods[2] <= 256 && !flat.source.mixes();
    source_of(flat).pixel_pitch().filter(|_| is_box)
}

/// Whether the flat form's outer phases and taps are the filter's elements, in their order or, for
/// the data gradient, backwards, and each is a box of the weight.
pub fn suits_weights(flat: &Flat) -> bool {
    let conv = &flat.conv;
    let [_, weight, _] = ConvTensor::all(conv);
    let are_phases_outermost =
        flat.axes.iter().skip_while(|axis| axis.taps == 1).all(|axis| axis.source.count == 1);
    conv.groups == 1
        && are_phases_outermost
        && !conv.numerics.tf32
        && conv.axes.iter().all(|axis| axis.stride == 1)
        && flat.folding.outputs == [1; 3]
        && !flat.source.mixes()
        && weight.pixel_pitch().is_some()
}

pub fn check_weights(jobs: &Jobs) -> Result<()> {
    let has_lines =
        jobs.flat.conv.pass == ConvPass::InputGrad || LINE_UNITS.contains(&jobs.tile.units);
    let suits = suits_weights(jobs.flat) && has_lines && !jobs.weights.pairs_rows;
    require(suits, "TMA cannot read the weights in place")
}

/// The weight as `[tap, filter, channel]`.
pub fn weight_map(jobs: &Jobs, stage_taps: usize) -> TensorMap {
    let conv = &jobs.flat.conv;
    let [_, weight, _] = ConvTensor::all(conv);
    let tap_bytes = 2 * weight.pixel_pitch().unwrap_or(0);
    let depth = jobs.tile.units * unit_elements(conv.numerics);
    TensorMap {
        buffer: weight.operand.into(),
        dtype: conv.numerics.dtype,
        rounds_to_tf32: false,
        sizes: vec![conv.in_channels, conv.out_channels, conv.taps()],
        strides: vec![conv.taps() * tap_bytes, tap_bytes],
        tile: match conv.pass {
            ConvPass::InputGrad => vec![line_elements(conv.numerics), depth, stage_taps],
            _ => vec![depth, jobs.weights.rows, stage_taps],
        },
        line_step: 1,
        windows: Vec::new(),
    }
}
