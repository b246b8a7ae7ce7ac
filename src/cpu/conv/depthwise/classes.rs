//! Sorts a tile's pixels into *classes*, each of which has the same taps outside the padding.

use std::ops::Range;

use crate::cpu::conv::geometry::{PixelTile, for_each_offset, split_strides};
use crate::cpu::conv::series::Series;
use crate::problem::{Axis, ConvPass, ConvProblem};

/// Pixels along one axis that have the same taps.
struct Stretch {
    /// Counted from the tile's origin.
    first: usize,
    pixels: usize,
    /// Of the first pixel.
    terms: Series,
}

/// The stretches of one axis, which are kept while tiles cover the same part of it.
#[derive(Default)]
struct AxisStretches {
    range: Range<usize>,
    stretches: Vec<Stretch>,
}

/// One thread's tables. Pixels are the input's in a data gradient, and otherwise the output's.
pub struct TapClasses {
    pass: ConvPass,
    axes: [Axis; 3],
    source_strides: [usize; 4],
    tap_pitches: [usize; 3],
    along: [AxisStretches; 3],
    pixels: Vec<[usize; 2]>,
    taps: Vec<[usize; 2]>,
}

impl TapClasses {
    pub fn new(problem: &ConvProblem, tap_pitches: [usize; 3]) -> Self {
        let is_backward = problem.pass == ConvPass::InputGrad;
        Self {
            pass: if is_backward { ConvPass::InputGrad } else { ConvPass::Forward },
            axes: problem.axes,
            source_strides: split_strides(problem.layout(problem.source()).1.strides).1,
            tap_pitches,
            along: Default::default(),
            pixels: Vec::new(),
            taps: Vec::new(),
        }
    }

    /// Calls `visit` with each class's pixels and taps. Their first offsets add up to one in the
    /// source. A pixel's second is its place in the tile, by `pitches`, and a tap's is in the filter.
    pub fn for_each(
        &mut self,
        tile: PixelTile,
        pitches: [usize; 4],
        mut visit: impl FnMut(&[[usize; 2]], &[[usize; 2]]),
    ) {
        // A stretch's pixels are this far apart, and their sources that far.
        let (mut place_steps, mut source_steps) = (pitches, self.source_strides);
        for axis in 0..3 {
            let start = tile.origin[axis + 1];
            self.cut(axis, start..start + tile.shape[axis + 1]);
            let steps = match self.pass {
                ConvPass::InputGrad => &mut place_steps,
                _ => &mut source_steps,
            };
            steps[axis + 1] = steps[axis + 1].wrapping_mul(self.axes[axis].stride);
        }
        let image = tile.origin[0] * self.source_strides[0];
        let [planes, rows, columns] = self.along.each_ref().map(|axis| &axis.stretches);
        for (d, h) in planes.iter().flat_map(|d| rows.iter().map(move |h| (d, h))) {
            for w in columns {
                list_taps([&d.terms, &h.terms, &w.terms], &mut self.taps);
                let first = d.first * pitches[1] + h.first * pitches[2] + w.first * pitches[3];
                let shape = [tile.shape[0], d.pixels, h.pixels, w.pixels];
                self.pixels.resize(shape.iter().product(), [0; 2]);
                for (side, start, steps) in [(0, image, source_steps), (1, first, place_steps)] {
                    let mut pixels = self.pixels.iter_mut();
                    for_each_offset(shape, steps, |offset| {
                        pixels.next().expect("one for each offset")[side] = start + offset;
                    });
                }
                visit(&self.pixels, &self.taps);
            }
        }
    }

    fn cut(&mut self, index: usize, range: Range<usize>) {
        let (axis, kept) = (self.axes[index], &mut self.along[index]);
        if std::mem::replace(&mut kept.range, range.clone()) == range {
            return;
        }
        let spacing = if self.pass == ConvPass::InputGrad { axis.stride } else { 1 };
        let strides = [self.source_strides[index + 1], self.tap_pitches[index]];
        let series = |pixel| Series::along(self.pass, axis, range.start + pixel);
        let taps = |terms: &Series| (terms.inside.len(), terms.at(1, terms.inside.start));
        kept.stretches.clear();
        for mut first in 0..spacing.min(range.len()) {
            while first < range.len() {
                // The taps move one way only, so those that share them are neighbours.
                let terms = series(first);
                let pixels = leading((range.len() - first).div_ceil(spacing), |pixel| {
                    taps(&series(first + pixel * spacing)) == taps(&terms)
                });
                kept.stretches.push(Stretch { first, pixels, terms: terms.scaled(strides) });
                first += pixels * spacing;
            }
        }
    }
}

/// How many of `0..len` hold, if 0 does and those that do come first. It is quickest with few.
fn leading(len: usize, holds: impl Fn(usize) -> bool) -> usize {
    let (mut count, mut step) = (1, 1);
    while step > 0 {
        if count + step <= len && holds(count + step - 1) {
            (count, step) = (count + step, 2 * step);
        } else {
            step /= 2;
        }
    }
    count
}

/// The offsets, in the source and in the weights, of the terms that read no padding.
fn list_taps([planes, rows, columns]: [&Series; 3], taps: &mut Vec<[usize; 2]>) {
    taps.clear();
    for plane in planes.inside.clone() {
        for row in rows.inside.clone() {
            let line = [0, 1].map(|factor| planes.at(factor, plane) + rows.at(factor, row));
            let tap = |column| [0, 1].map(|i| (line[i] + columns.at(i, column)) as usize);
            taps.extend(columns.inside.clone().map(tap));
        }
    }
}
