//! A convolution's windows, as they are gathered from a channels-last tensor.

use crate::cuda::program::{Buffer, LaunchBuilder, WindowAxis};
use crate::problem::{Axis, Numerics};

/// The windows along one axis.
#[derive(Debug, Clone, Copy)]
pub struct Sweep {
    /// The tensor's extent.
    pub size: usize,
    pub corners: WindowAxis,
    /// A window's elements, and the step between them.
    pub filter: usize,
    pub dilation: usize,
}

impl Sweep {
    /// The windows of the forward pass.
    pub fn of(axis: &Axis) -> Self {
        let (padding, reach) = (axis.padding as isize, axis.reach() as isize);
        let corners = WindowAxis { lower: -padding, upper: padding - reach, step: axis.stride };
        Self { size: axis.input, corners, filter: axis.filter, dilation: axis.dilation }
    }

    pub fn count(&self) -> usize {
        let WindowAxis { lower, upper, step } = self.corners;
        (self.size as isize - 1 + upper - lower) as usize / step + 1
    }

    /// The share of its windows' elements that lie inside the tensor.
    fn coverage(&self) -> f64 {
        let step = self.corners.step as f64;
        let inside = (0..self.filter).map(|tap| {
            let first = (self.corners.lower + (tap * self.dilation) as isize) as f64;
            let end = ((self.size as f64 - first) / step).ceil().min(self.count() as f64);
            (end - (-first / step).ceil().max(0.0)).max(0.0)
        });
        inside.sum::<f64>() / (self.filter * self.count()) as f64
    }

    fn reach(&self) -> usize {
        (self.filter - 1) * self.dilation
    }
}

/// The matrix `[window, (tap, channel)]` of a tensor whose pixels are evenly spaced and aligned.
#[derive(Debug, Clone, Copy)]
pub struct Windows {
    pub buffer: Buffer,
    pub numerics: Numerics,
    pub batch: usize,
    pub channels: usize,
    /// The length of each tap in the matrix.
    pub padded_channels: usize,
    /// The elements from one pixel to the next.
    pub pitch: usize,
    pub sweeps: [Sweep; 3],
}

impl Windows {
    /// Whether they are within the limits of TMA's im2col mode, which `cp.async` keeps to as well.
    pub fn are_readable(&self) -> bool {
        let limit = if self.is_volume() { 16 } else { 128 };
        let is_modest = |sweep: &Sweep| {
            let WindowAxis { lower, upper, step } = sweep.corners;
            let are_near = [lower, upper].iter().all(|corner| (-limit..limit).contains(corner));
            step <= 8 && are_near && sweep.reach() <= limit as usize
        };
        let pixels = self.sizes()[1..].iter().product::<usize>();
        let bytes = pixels.saturating_mul(self.pitch * self.numerics.dtype.bytes());
        self.sweeps.iter().all(is_modest) && bytes < 1 << 40
    }

    /// The share of its lines that lie in the padding.
    pub fn padding(&self) -> f64 {
        1.0 - self.sweeps.iter().map(Sweep::coverage).product::<f64>()
    }

    pub fn is_strided(&self) -> bool {
        self.sweeps.iter().any(|sweep| sweep.corners.step > 1)
    }

    pub fn count(&self) -> usize {
        self.batch * self.sweeps.iter().map(Sweep::count).product::<usize>()
    }

    /// A bound on the offsets of its windows' elements, be they inside the tensor or not.
    pub fn largest_index(&self) -> usize {
        let padded = self.sweeps.map(|Sweep { size, corners, filter, dilation }| {
            size + corners.lower.unsigned_abs() + corners.upper.unsigned_abs() + filter * dilation
                - dilation
        });
        padded.into_iter().fold(self.batch * self.pitch, usize::saturating_mul)
    }

    /// The tensor's extents, innermost first.
    pub fn sizes(&self) -> Vec<usize> {
        let pixels = self.spatial().map(|sweep| sweep.size);
        [self.channels].into_iter().chain(pixels).chain([self.batch]).collect()
    }

    /// Of all those extents but the first.
    pub fn strides(&self) -> Vec<usize> {
        let sizes = self.sizes();
        (1..sizes.len()).map(|rank| self.pitch * sizes[1..rank].iter().product::<usize>()).collect()
    }

    /// Where the windows start, along each of those extents that has pixels.
    pub fn corners(&self) -> Vec<WindowAxis> {
        self.spatial().map(|sweep| sweep.corners).collect()
    }

    pub fn describe(&self, launch: &mut LaunchBuilder) {
        let each = |value: fn(&Sweep) -> usize| self.sweeps.each_ref().map(value);
        launch
            .fixed("is_volume", self.is_volume().into())
            .fixed("channels", self.padded_channels)
            .divisor_list("outputs", &each(Sweep::count))
            .fixed_list("filter", &each(|sweep| sweep.filter))
            .fixed_list("stride", &each(|sweep| sweep.corners.step))
            .fixed_list("first_corner", &self.sweeps.map(|sweep| sweep.corners.lower))
            .fixed_list("dilation", &each(|sweep| sweep.dilation));
    }

    fn is_volume(&self) -> bool {
        let Sweep { size, corners, filter, .. } = self.sweeps[0];
        (size, corners.lower, corners.upper, filter) != (1, 0, 0, 1)
    }

    fn spatial(&self) -> impl Iterator<Item = &Sweep> {
        self.sweeps[usize::from(!self.is_volume())..].iter().rev()
    }
}
