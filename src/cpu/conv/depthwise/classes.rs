//! Sorts a tile's pixels into *classes*, each of which has the same taps outside the padding.

use std::ops::Range;

use super::tables::{Tables, TapClass};
use crate::cpu::conv::geometry::{PixelTile, dot, split_strides};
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
    tables: Tables,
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
            tables: Tables::default(),
        }
    }

    /// Calls `visit` with each class. `pitches` give a pixel's place in the tile.
    pub fn for_each(
        &mut self,
        tile: PixelTile,
        pitches: [usize; 4],
        mut visit: impl FnMut(TapClass),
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
                visit(TapClass {
                    first: [image, dot([0, d.first, h.first, w.first], pitches)],
                    shape: [tile.shape[0], d.pixels, h.pixels, w.pixels],
                    steps: [source_steps, place_steps],
                    terms: [&d.terms, &h.terms, &w.terms],
                    tables: &mut self.tables,
                });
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
