//! A tensor in its flat form, and the widest accesses that reach it.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::axis::AxisPhases;
use crate::backend::Sizes;
use crate::cuda::families::common::target::{UNIT_BYTES, common_power_of_two};
use crate::cuda::program::LaunchBuilder;
use crate::problem::{ConvLayout, Operand};

/// Which phases share units with the channel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mixing {
    None,
    Width,
    All,
}

impl Mixing {
    pub fn covers(self, axis: usize) -> bool {
        self == Self::All || (self == Self::Width && axis == 2)
    }
}

/// The host's side of a `View` in `common/flat/view.cuh`.
#[derive(Debug, Clone, Copy)]
pub struct View {
    operand: Operand,
    layout: ConvLayout,
    /// Of one element.
    pub bytes: usize,
    /// Of one merged group.
    pub channels: usize,
    axes: [AxisPhases; 3],
    mixed: [bool; 3],
    /// How many folded channels follow each other in memory.
    pub run: usize,
    /// How many of them one access moves.
    pub adjacent: usize,
    /// How many flat pixels one access moves.
    pub vector: usize,
    /// Whether a store also writes the zero after each pixel.
    widens: bool,
    /// As in [`Folding`](super::Folding).
    pub follows_channels: bool,
    /// Unless 0, only so many pixels of a strip's line exist. The rest are the next strip's.
    pub strip_pixels: usize,
}

impl View {
    pub fn new(
        operand: Operand,
        layout: ConvLayout,
        bytes: usize,
        channels: usize,
        axes: [AxisPhases; 3],
        mixing: Mixing,
        sizes: Sizes,
    ) -> Self {
        let mixed = [0, 1, 2].map(|i| mixing.covers(i) && axes[i].count > 1);
        let mut view = Self {
            operand,
            layout,
            bytes,
            channels,
            axes,
            mixed,
            run: 1,
            adjacent: 1,
            vector: 1,
            widens: false,
            follows_channels: false,
            strip_pixels: 0,
        };
        let (width, stride) = (axes[2], layout.strides[4]);
        view.run = view.adjacent_channels();
        let mut steps = [stride, 0, 0];
        if sizes == Sizes::Fixed && mixed[2] && width.phase_step == 1 && stride == view.run {
            view.run *= width.count;
            steps = [width.step, width.origin.unsigned_abs(), width.size].map(|n| n * stride);
        }
        view.adjacent = view.widest_access(steps.into_iter().chain([view.run]));
        view
    }

    /// Moves up to `most` pixels in each access, if they are neighbours in memory. Returns how many
    /// pixels it had to put before the first, to keep the accesses aligned.
    pub fn vectorize(&mut self, most: usize, sizes: Sizes) -> usize {
        let (width, stride) = (self.axes[2], self.layout.strides[4]);
        let phases = self.run / self.adjacent_channels();
        let whole_pixels = self.adjacent == self.run;
        if sizes == Sizes::Fixed && (width.span, stride) == (2, 1) {
            let widest = self.widest_access([width.size]);
            (self.widens, self.vector) = (widest > 1, (widest / 2).clamp(1, most));
        }
        if sizes == Sizes::Varying || !whole_pixels || width.step * stride != self.adjacent {
            return 0;
        }
        // Phases that are read apart, such as the taps of a wide dilation, must each be aligned.
        let phase_step = if phases == width.count { 0 } else { width.phase_step };
        let widest = self.widest_access([width.size * stride, phase_step * stride]);
        self.vector = (widest / self.adjacent).clamp(1, most);
        let lead = (width.origin / width.step as isize).rem_euclid(self.vector as isize);
        self.axes[2].origin -= lead * width.step as isize;
        lead as usize
    }

    /// Whether it is dense planes, not folded, that have to be reached in narrow accesses.
    pub fn has_loose_planes(&self) -> bool {
        let is_plain = |it: &AxisPhases| (it.count, it.step, it.span, it.origin) == (1, 1, 1, 0);
        let extend = |elements: usize, i: usize| {
            let size = self.axes[i].size;
            (size == 1 || self.layout.strides[2 + i] == elements).then_some(elements * size)
        };
        self.axes.iter().all(is_plain)
            && self.strip_pixels == 0
            && (0..3).rev().try_fold(1, extend).is_some_and(|plane| plane > 1)
            && self.access_bytes() < UNIT_BYTES
    }

    /// The values of the phases that are not mixed.
    pub fn outer_phases(&self) -> usize {
        self.phases(false)
    }

    /// The channels and mixed phases of one outer phase.
    pub fn folded_channels(&self) -> usize {
        self.channels * self.phases(true)
    }

    /// The units that hold them.
    pub fn units(&self) -> usize {
        self.folded_channels().div_ceil(UNIT_BYTES / self.bytes)
    }

    /// The real pixels of one image.
    pub fn plane(&self) -> usize {
        self.axes.iter().map(|axis| axis.size).product()
    }

    /// Whether the pixels of a row are neighbours in memory.
    pub fn is_planar(&self) -> bool {
        self.layout.strides[4] == 1
    }

    /// How many more times a row is fetched, because its phases are in different stages.
    pub fn refetches(&self) -> usize {
        let width = self.axes[2];
        if self.is_planar() && !self.mixed[2] { width.count.min(width.step) - 1 } else { 0 }
    }

    pub fn mixes(&self) -> bool {
        self.mixed.contains(&true)
    }

    pub fn is_mixed(&self, axis: usize) -> bool {
        self.mixed[axis]
    }

    /// Whether a unit's channels lie at different distances in different units, which a kernel
    /// then has to work out one by one.
    pub fn is_irregular(&self) -> bool {
        let unit = UNIT_BYTES / self.bytes;
        !unit.is_multiple_of(self.phases(true)) && !self.run.is_multiple_of(unit)
    }

    /// The bytes from one access to the next along a line of pixels.
    pub fn lane_bytes(&self) -> usize {
        self.vector * self.axes[2].step * self.layout.strides[4] * self.bytes
    }

    pub fn access_bytes(&self) -> usize {
        (self.vector * self.adjacent * self.bytes) << usize::from(self.widens)
    }

    /// The elements that each one of its flat form stands for.
    pub fn span(&self) -> usize {
        self.axes.iter().map(|axis| axis.span).product()
    }

    /// The phases along each axis that belong to outer phase `outer`.
    pub fn phase_ranges(&self, mut outer: usize) -> [Range<usize>; 3] {
        let mut ranges = self.axes.map(|axis| 0..axis.count);
        for i in (0..3).rev().filter(|&i| !self.mixed[i]) {
            let phase = outer % self.axes[i].count;
            outer /= self.axes[i].count;
            ranges[i] = phase..phase + 1;
        }
        ranges
    }

    /// Adds what names its folded channels, which does not depend on the image's size.
    pub fn describe_folding(&self, launch: &mut LaunchBuilder) {
        let channels_fastest = self.adjacent_channels() > 1 && self.mixes();
        launch
            .fixed("channels", self.channels)
            .fixed("folded_channels", self.folded_channels())
            .fixed("outer_phases", self.outer_phases())
            .fixed("channels_fastest", channels_fastest.into())
            .fixed_list("phases", &self.axes.map(|axis| axis.count))
            .fixed_list("mixed", &self.mixed.map(u8::from));
    }

    /// Adds all that a kernel needs to reach its elements with the given `Spread`.
    pub fn describe(&self, launch: &mut LaunchBuilder, line_threads: usize) {
        self.describe_folding(launch);
        launch
            .pointer("data", "const Element", self.operand)
            .strides("stride", &self.layout.strides)
            .size_list("size", &self.axes.map(|axis| axis.size))
            .fixed_list("step", &self.axes.map(|axis| axis.step))
            .fixed_list("origin", &self.axes.map(|axis| axis.origin))
            .fixed_list("phase_step", &self.axes.map(|axis| axis.phase_step))
            .fixed_list("span", &self.axes.map(|axis| axis.span))
            .fixed("widens", self.widens.into())
            .fixed("strip_pixels", self.strip_pixels)
            .fixed("adjacent", self.adjacent)
            .fixed("vector", self.vector)
            .fixed("line_threads", line_threads)
            .fixed("lines_adjoin", self.lines_adjoin().into());
    }

    /// Whether one access's channels are followed in memory by the next one's.
    pub fn lines_adjoin(&self) -> bool {
        let is_wide = self.adjacent * self.bytes >= 8;
        self.run > self.adjacent && (is_wide || (self.follows_channels && self.has_narrow_runs()))
    }

    /// Whether a pixel has several units of channels, which are aligned to 4 bytes at most.
    pub fn has_narrow_runs(&self) -> bool {
        self.adjacent * self.bytes < 8 && self.run * self.bytes >= 2 * UNIT_BYTES
    }

    fn phases(&self, mixed: bool) -> usize {
        (0..3).filter(|&i| self.mixed[i] == mixed).map(|i| self.axes[i].count).product()
    }

    fn adjacent_channels(&self) -> usize {
        if self.layout.strides[1] == 1 { self.channels } else { 1 }
    }

    /// The most elements in an access that every line of the tensor, and each of `steps`, keeps aligned.
    fn widest_access(&self, steps: impl IntoIterator<Item = usize>) -> usize {
        let [image, channel, plane, line, _] = self.layout.strides;
        let channel = if self.adjacent_channels() > 1 { 0 } else { channel };
        let aligned = self.layout.alignment / self.bytes;
        let sizes = [aligned, image, channel, plane, line].into_iter().chain(steps);
        common_power_of_two(UNIT_BYTES / self.bytes, sizes)
    }
}
