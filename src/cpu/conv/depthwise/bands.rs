//! Cuts a layer into tasks: bands of channels, and tiles of pixels.

use std::ops::Range;

use crate::cpu::blocks::{block, even_multiple};
use crate::cpu::call::CpuCall;
use crate::cpu::conv::geometry::{Tiling, dense};
use crate::cpu::kernels::Dim;
use crate::cpu::workers::Workers;
use crate::problem::{ConvPass, ConvProblem, Operand};

const TASKS_FOR_A_THREAD: usize = 4;

/// The channels in bands. A band's filters are packed tap by tap, in whole vectors.
pub struct Bands {
    channels: usize,
    pub count: usize,
    pub pitch: usize,
    pub tap_pitches: [usize; 3],
    pub filter_len: usize,
}

impl Bands {
    pub fn new<R>(problem: &ConvProblem, call: &CpuCall<R>) -> Self {
        let channels = problem.groups;
        let pitch = even_multiple(channels, call.config.columns, call.kernels.lanes);
        let tap_pitches = dense(problem.axes.map(|axis| axis.filter), pitch);
        let (count, filter_len) = (channels.div_ceil(pitch), problem.taps() * pitch);
        Self { channels, count, pitch, tap_pitches, filter_len }
    }

    pub fn channels(&self, band: usize) -> Range<usize> {
        block(self.channels, self.pitch, band)
    }

    /// A band's offset in the weight, and the copy from there to its packed filters.
    pub fn weight_dims(&self, problem: &ConvProblem, band: usize) -> (usize, [Dim; 4]) {
        let (channels, from) = (self.channels(band), problem.weight.strides);
        let taps = |axis: usize| {
            let len = problem.axes[axis].filter;
            Dim { len, from: from[axis + 2], to: self.tap_pitches[axis] }
        };
        let across = Dim { len: channels.len(), from: from[0], to: 1 };
        (channels.start * from[0], [across, taps(2), taps(1), taps(0)])
    }
}

/// Of the pixels that [`super::classes::TapClasses`] sorts.
pub fn tiling<R>(
    problem: &ConvProblem,
    call: &CpuCall<R>,
    bands: &Bands,
    workers: Workers,
) -> Tiling {
    let is_backward = problem.pass == ConvPass::InputGrad;
    let ([images, _, depth, height, width], _) =
        problem.layout(if is_backward { Operand::Input } else { Operand::Output });
    let least_tiles = (TASKS_FOR_A_THREAD * workers.count).div_ceil(bands.count);
    let limit = (images * depth * height * width).div_ceil(least_tiles);
    Tiling::over([images, depth, height, width], call.config.rows.min(limit))
}
