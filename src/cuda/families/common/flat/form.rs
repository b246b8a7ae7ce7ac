//! A convolution in its flat form.

use serde::{Deserialize, Serialize};

use super::axis::FlatAxis;
use super::view::{Mixing, View};
use crate::Result;
use crate::backend::Sizes;
use crate::cuda::families::common::implicit_gemm::largest_offset;
use crate::cuda::families::common::target::uses_tensor_cores;
use crate::cuda::program::LaunchBuilder;
use crate::error::require;
use crate::problem::{Axis, ConvPass, ConvProblem, Operand};

/// Whether the flat families are worth asking.
pub fn applies(conv: &ConvProblem) -> bool {
    let depthwise = conv.groups > 1 && conv.in_channels == 1;
    uses_tensor_cores(conv.numerics) && !depthwise
}

/// Whether there is enough to multiply to pay for a second launch.
pub fn is_large(conv: &ConvProblem) -> bool {
    let outputs = conv.output_shape().iter().product::<usize>();
    outputs.saturating_mul(conv.in_channels * conv.taps()) >= 1 << 25
}

/// The choices in flattening a convolution. Axes are depth, height and width.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Folding {
    /// Neighbouring outputs that become rows of one pixel, to fill a tile that has few channels.
    pub outputs: [usize; 3],
    /// Axes whose taps all become channels, so that a tile needs no halo along them.
    pub unrolled: [bool; 3],
    /// For the source and the target.
    pub mixing: [Mixing; 2],
    /// Groups that run as one, with zeros between their weights.
    pub merged: usize,
    /// A line of the image is padded to a multiple of this, so that pixels can move in vectors.
    pub vector: usize,
    /// Whether lanes follow a pixel's channels even where those move in [narrow](View::has_narrow_runs)
    /// accesses.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub follows_channels: bool,
    /// The target's flat pixels across each of the strips into which an image is cut, so that the
    /// lines above and below a pixel are near it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub strip: Option<usize>,
}

impl Folding {
    /// Folds nothing but `merged` groups.
    pub fn of_groups(merged: usize) -> Self {
        let (outputs, unrolled, mixing) = ([1; 3], [false; 3], [Mixing::None; 2]);
        Self { outputs, unrolled, mixing, merged, vector: 1, follows_channels: false, strip: None }
    }
}

/// A convolution in its flat form. The source is shifted by the taps, and the target is not: they
/// are the input and the output, or for the data gradient the reverse.
#[derive(Debug, Clone, Copy)]
pub struct Flat {
    pub conv: ConvProblem,
    pub folding: Folding,
    pub axes: [FlatAxis; 3],
    pub source: View,
    pub target: View,
    /// The flat pixels of a line, in rows; of a plane, in lines; and of an image, in planes.
    pub periods: [usize; 3],
    /// Of one image. Each has those periods.
    pub strips: usize,
    /// The shift of the first tap, which puts the source's vectors on aligned addresses.
    pub lead: usize,
}

impl Flat {
    /// `target_bytes` is the size of the target's elements, which a split leaves as float32.
    pub fn new(
        conv: &ConvProblem,
        folding: &Folding,
        sizes: Sizes,
        target_bytes: usize,
    ) -> Result<Self> {
        require(uses_tensor_cores(conv.numerics), "the type has no tensor-core product")?;
        require(conv.groups.is_multiple_of(folding.merged), "the groups do not merge evenly")?;
        require([1, 2, 4, 8].contains(&folding.vector), "no such vector")?;
        let conv = with_pointwise_axes_joined(conv);
        let transposed = conv.pass == ConvPass::InputGrad;
        let axis = |i: usize| {
            let aligns = i == 2 && folding.mixing[0].covers(2);
            // What no tap reaches is zero, unless an epilogue makes something else of it.
            let skips_gaps = transposed && conv.epilogue.is_plain();
            let (outputs, unrolled) = (folding.outputs[i], folding.unrolled[i]);
            FlatAxis::new(&conv.axes[i], transposed, skips_gaps, outputs, unrolled, aligns)
        };
        let axes = [axis(0)?, axis(1)?, axis(2)?];
        let mut sides = [
            (Operand::Input, conv.input, conv.in_channels * folding.merged),
            (Operand::Output, conv.output, conv.out_channels * folding.merged),
        ];
        if transposed {
            sides.reverse();
        }
        let [mut source, mut target] = [0, 1].map(|side| {
            let (operand, layout, channels) = sides[side];
            let bytes = [conv.numerics.dtype.bytes(), target_bytes][side];
            let axes = axes.map(|axis| [axis.source, axis.target][side]);
            View::new(operand, layout, bytes, channels, axes, folding.mixing[side], sizes)
        });
        [source.follows_channels, target.follows_channels] = [folding.follows_channels; 2];
        let lead = source.vectorize(folding.vector, sizes);
        let mut periods = [axes[0].period(0), axes[1].period(0), axes[2].period(lead)];
        let mut strips = 1;
        if let Some(strip) = folding.strip {
            let cuts =
                (1..axes[2].outputs()).contains(&strip) && strip.is_multiple_of(source.vector);
            require(cuts && sizes == Sizes::Fixed, "no such strip")?;
            (strips, periods[2]) =
                (axes[2].outputs().div_ceil(strip), strip + axes[2].reach() + lead);
            target.strip_pixels = strip;
        }
        periods[2] = periods[2].next_multiple_of(folding.vector);
        target.vectorize(1 << (periods[2] | folding.strip.unwrap_or(0)).trailing_zeros(), sizes);
        let size =
            [strips].iter().chain(&periods).try_fold(conv.batch, |size, &n| size.checked_mul(n));
        require(size.is_some_and(|size| size < 1 << 40), "the padded images are too large")?;
        Ok(Self { conv, folding: *folding, axes, source, target, periods, strips, lead })
    }

    pub fn groups(&self) -> usize {
        self.conv.groups / self.folding.merged
    }

    pub fn taps(&self) -> usize {
        self.axes.iter().map(|axis| axis.taps).product()
    }

    /// The terms of one of the target's sums, zeros included.
    pub fn depth(&self) -> usize {
        self.source.outer_phases() * self.source.folded_channels() * self.taps()
    }

    /// The flat distance between neighbours along each axis.
    pub fn pitches(&self) -> [usize; 3] {
        [self.periods[1] * self.periods[2], self.periods[2], 1]
    }

    pub fn distance(&self, along: impl Fn(&FlatAxis) -> usize) -> usize {
        self.axes.iter().zip(self.pitches()).map(|(axis, pitch)| along(axis) * pitch).sum()
    }

    /// The flat pixels from one image to the next.
    pub fn image_period(&self) -> usize {
        self.strips * self.periods.iter().product::<usize>()
    }

    /// From the first flat pixel to just past the target's last.
    pub fn pixels(&self) -> usize {
        let earlier = (self.conv.batch * self.strips - 1) * self.periods.iter().product::<usize>();
        let in_earlier_strips = (self.strips - 1) * self.folding.strip.unwrap_or(0);
        earlier + self.distance(|axis| axis.outputs() - 1) + 1 - in_earlier_strips
    }

    /// The source pixels that a tile reads beyond its own. It is a constant of the kernel, so with
    /// varying sizes it takes few values.
    pub fn halo(&self, sizes: Sizes) -> usize {
        let halo = self.lead + self.distance(FlatAxis::reach);
        match sizes {
            Sizes::Varying if halo > self.axes[2].reach() => halo.next_power_of_two().max(128),
            _ => halo.next_multiple_of(self.source.vector),
        }
    }

    pub fn largest_index(&self) -> usize {
        largest_offset(&self.conv).max(self.pixels() + self.halo(Sizes::Fixed))
    }

    /// What `common/flat/view.cuh` needs to place a pixel.
    pub fn describe_pixels(&self, launch: &mut LaunchBuilder) {
        launch
            .value("batch", self.conv.batch)
            .divisor_list("period", &self.periods)
            .fixed("strips", self.strips)
            .fixed("strip", self.folding.strip.unwrap_or(0));
    }

    /// The shift of each tap.
    pub fn describe_shifts(&self, launch: &mut LaunchBuilder) {
        let pitches = self.pitches();
        let shifts =
            [0, 1, 2].map(|i| self.axes[i].reach().min(self.axes[i].tap_step) * pitches[i]);
        launch.fixed("lead", self.lead).size_list("tap_shift", &shifts);
    }

    /// How taps and phases name the filter's elements.
    pub fn describe_filter(&self, launch: &mut LaunchBuilder) {
        launch
            .fixed_list("taps", &self.axes.map(|axis| axis.taps))
            .fixed_list("filter", &self.conv.axes.map(|axis| axis.filter))
            .fixed_list("dilation", &self.conv.axes.map(|axis| axis.dilation))
            .fixed_list("reach_origin", &self.axes.map(|axis| axis.element.origin))
            .fixed_list("reach_by_channel", &self.axes.map(|axis| axis.element.by_channel))
            .fixed_list("reach_by_row", &self.axes.map(|axis| axis.element.by_row))
            .fixed_list("reach_by_tap", &self.axes.map(|axis| axis.element.by_tap));
    }

    /// For each outer phase of the target and then of the source, a bit for each tap that has any
    /// weight. `None` if every tap has, or there are too many to list.
    pub fn tap_masks(&self) -> Option<Vec<u32>> {
        let (targets, sources) = (self.target.outer_phases(), self.source.outer_phases());
        if self.taps() > 30 || targets * sources > 64 {
            return None;
        }
        let mask = |pair: usize| {
            let rows = self.target.phase_ranges(pair / sources);
            let channels = self.source.phase_ranges(pair % sources);
            let has_weights = |mut tap: usize| {
                (0..3).rev().all(|i| {
                    let digit = tap % self.axes[i].taps;
                    tap /= self.axes[i].taps;
                    self.axes[i].has_weights(rows[i].clone(), channels[i].clone(), digit)
                })
            };
            (0..self.taps()).map(|tap| u32::from(has_weights(tap)) << tap).sum()
        };
        let masks: Vec<u32> = (0..targets * sources).map(mask).collect();
        masks.iter().any(|mask| mask.count_ones() as usize != self.taps()).then_some(masks)
    }
}

/// Joins axes that the filter does not span into one line, where the tensors allow, so that the
/// pixels of a 1x1 convolution move in long vectors.
fn with_pointwise_axes_joined(conv: &ConvProblem) -> ConvProblem {
    let mut conv = *conv;
    for i in [1, 0] {
        let [outer, line] = [conv.axes[i], conv.axes[2]];
        let adjoins = [conv.input, conv.output]
            .iter()
            .all(|layout| layout.strides[2 + i] == layout.strides[4] * line.input);
        if outer.is_pointwise() && line.is_pointwise() && adjoins && line.input > 1 {
            conv.axes[2].input *= outer.input;
            conv.axes[i] = Axis::UNIT;
            conv.input.strides[2 + i] = 0;
            conv.output.strides[2 + i] = 0;
        }
    }
    conv
}
