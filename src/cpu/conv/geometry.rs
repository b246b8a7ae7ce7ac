//! Which pixels a filter reads, and how pixels are cut into tiles.
//!
//! The forward pass and the data gradient are one computation. In the data gradient, the results
//! whose index has the same remainder by the stride form a *phase*. Each tap serves one phase, which
//! is a forward pass of stride 1 over the output's gradient.

use std::array::from_fn;
use std::collections::BTreeMap;
use std::ops::Range;

use crate::cpu::blocks::even_block;
use crate::problem::Axis;

/// One axis: tap `r` of position `p` reads the source at `p * step + offsets[r]`, or else 0.
pub struct Reading {
    /// The source's extent.
    pub extent: usize,
    pub positions: usize,
    pub step: usize,
    pub offsets: Vec<isize>,
    /// The result's extent.
    pub results: usize,
    /// Position `p` of a phase is result `phase + p * spacing`.
    pub spacing: usize,
    /// The taps of each phase that has some.
    pub phases: BTreeMap<usize, Vec<usize>>,
}

impl Reading {
    pub fn forward(axis: Axis) -> Self {
        Self {
            extent: axis.input,
            positions: axis.output(),
            step: axis.stride,
            offsets: (0..axis.filter).map(|tap| tap_offset(axis, tap)).collect(),
            results: axis.output(),
            spacing: 1,
            phases: BTreeMap::from([(0, (0..axis.filter).collect())]),
        }
    }

    pub fn backward(axis: Axis) -> Self {
        let stride = axis.stride as isize;
        let mut phases = BTreeMap::<_, Vec<_>>::new();
        for tap in 0..axis.filter {
            let phase = tap_offset(axis, tap).rem_euclid(stride) as usize;
            if phase < axis.input {
                phases.entry(phase).or_default().push(tap);
            }
        }
        Self {
            extent: axis.output(),
            positions: axis.input.div_ceil(axis.stride),
            step: 1,
            offsets: (0..axis.filter)
                .map(|tap| -tap_offset(axis, tap).div_euclid(stride))
                .collect(),
            results: axis.input,
            spacing: axis.stride,
            phases,
        }
    }

    /// The positions at which a tap reads the source, and not its padding.
    pub fn inside(&self, tap: usize) -> Range<usize> {
        let before = |pixel: isize| {
            ((pixel - self.offsets[tap]).max(0) as usize).div_ceil(self.step).min(self.positions)
        };
        before(0)..before(self.extent as isize)
    }

    /// Whether some tap reads padding.
    pub fn meets_padding(&self) -> bool {
        // Offsets are monotonic in the tap.
        [0, self.offsets.len() - 1].iter().any(|&tap| self.inside(tap).len() < self.positions)
    }

    /// Whether some results belong to no phase.
    pub fn has_gaps(&self) -> bool {
        self.phases.len() < self.spacing.min(self.results)
    }
}

fn tap_offset(axis: Axis, tap: usize) -> isize {
    (tap * axis.dilation) as isize - axis.padding as isize
}

/// A phase of all three axes.
pub struct Phase {
    /// Its first result.
    pub first: [usize; 3],
    /// Its taps, as indices into a dense filter.
    pub taps: Vec<usize>,
}

pub fn phases(readings: &[Reading; 3]) -> Vec<Phase> {
    let [depth, height, width] = readings;
    let (rows, columns) = (height.offsets.len(), width.offsets.len());
    let mut phases = Vec::new();
    for (&d, ts) in &depth.phases {
        for (&h, rs) in &height.phases {
            for (&w, ss) in &width.phases {
                let lines =
                    ts.iter().flat_map(|t| rs.iter().map(move |r| (t * rows + r) * columns));
                let taps = lines.flat_map(|line| ss.iter().map(move |s| line + s)).collect();
                phases.push(Phase { first: [d, h, w], taps });
            }
        }
    }
    phases
}

/// A box of positions, by image, depth, height and width.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PixelTile {
    pub origin: [usize; 4],
    pub shape: [usize; 4],
}

/// A cut of every image's positions into tiles.
#[derive(Debug, Clone, Copy)]
pub struct Tiling {
    extents: [usize; 4],
    /// That of the largest tile.
    pub shape: [usize; 4],
}

impl Tiling {
    /// Into tiles of at most `limit` positions, which take whole rows, planes and images if they can.
    pub fn new(batch: usize, readings: &[Reading; 3], limit: usize) -> Self {
        let [depth, height, width] = readings.each_ref().map(|reading| reading.positions);
        Self::over([batch, depth, height, width], limit)
    }

    /// The same for a box of any pixels.
    pub fn over(extents: [usize; 4], mut limit: usize) -> Self {
        let mut shape = [1; 4];
        for axis in (0..4).rev() {
            shape[axis] = even_block(extents[axis], limit);
            limit = if shape[axis] == extents[axis] { limit / shape[axis] } else { 1 };
        }
        Self { extents, shape }
    }

    /// The positions in the largest tile.
    pub fn size(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn count(&self) -> usize {
        self.extents.iter().zip(self.shape).map(|(extent, size)| extent.div_ceil(size)).product()
    }

    pub fn tile(&self, mut index: usize) -> PixelTile {
        let mut origin = [0; 4];
        for axis in (0..4).rev() {
            let count = self.extents[axis].div_ceil(self.shape[axis]);
            (origin[axis], index) = (index % count * self.shape[axis], index / count);
        }
        let shape = from_fn(|axis| self.shape[axis].min(self.extents[axis] - origin[axis]));
        PixelTile { origin, shape }
    }
}

/// The pitches of a dense box whose innermost elements lie `pitch` apart.
pub fn dense<const N: usize>(shape: [usize; N], pitch: usize) -> [usize; N] {
    from_fn(|axis| pitch * shape[axis + 1..].iter().product::<usize>())
}

pub fn dot<const N: usize>(index: [usize; N], pitches: [usize; N]) -> usize {
    index.iter().zip(pitches).map(|(index, pitch)| index * pitch).sum()
}

/// Calls `visit` with the offset of every element of a box, in order.
pub fn for_each_offset(shape: [usize; 4], pitches: [usize; 4], mut visit: impl FnMut(usize)) {
    for image in 0..shape[0] {
        for d in 0..shape[1] {
            for h in 0..shape[2] {
                let row = dot([image, d, h, 0], pitches);
                (0..shape[3]).for_each(|w| visit(row + w * pitches[3]));
            }
        }
    }
}

/// Splits an image tensor's strides into the channel's and those of a [`PixelTile`]'s axes.
pub fn split_strides([image, channel, d, h, w]: [usize; 5]) -> (usize, [usize; 4]) {
    (channel, [image, d, h, w])
}
