//! A box of pixels that have the same taps, and the tables from which a kernel reads it.
//!
//! A pixel's first offset and a tap's add up to one in the source. A pixel's second is its place in
//! the tile, and a tap's is in the filter.

use crate::cpu::conv::geometry::for_each_offset;
use crate::cpu::conv::series::Series;
use crate::cpu::kernels::{STRIP_PIXELS, Strips};

type Offsets = [usize; 2];

/// One thread's, which serve each class in turn.
#[derive(Default)]
pub struct Tables {
    pixels: Vec<Offsets>,
    taps: Vec<Offsets>,
}

pub struct TapClass<'a> {
    pub first: Offsets,
    pub shape: [usize; 4],
    /// Along each axis, for each of a pixel's offsets.
    pub steps: [[usize; 4]; 2],
    /// The first pixel's, along each spatial axis.
    pub terms: [&'a Series; 3],
    pub tables: &'a mut Tables,
}

impl TapClass<'_> {
    pub fn pixels_and_taps(&mut self) -> (&[Offsets], &[Offsets]) {
        self.list_pixels(self.shape[3], |nth| nth);
        self.list_taps(self.terms[2].inside.len());
        (&self.tables.pixels, &self.tables.taps)
    }

    /// If taps are a pixel apart, and few pixels would be in two strips.
    pub fn strips(&mut self) -> Option<Strips<'_>> {
        let (width, columns) = (self.shape[3], self.terms[2]);
        let [source_step, result_step] = self.steps.map(|steps| steps[3]);
        let slides = columns.steps[0].unsigned_abs() == source_step
            && width >= STRIP_PIXELS
            && 3 * width.next_multiple_of(STRIP_PIXELS) <= 4 * width;
        if !slides {
            return None;
        }
        self.list_pixels(width.div_ceil(STRIP_PIXELS), |nth| {
            (nth * STRIP_PIXELS).min(width - STRIP_PIXELS)
        });
        self.list_taps(1);
        let (starts, rows) = (&self.tables.pixels, &self.tables.taps);
        let tap_step = if columns.steps[0] < 0 { -columns.steps[1] } else { columns.steps[1] };
        Some(Strips {
            starts,
            rows,
            row_taps: columns.inside.len(),
            source_step,
            result_step,
            tap_step,
        })
    }

    /// So many of each line.
    fn list_pixels(&mut self, count: usize, column: impl Fn(usize) -> usize) {
        let [images, depth, height, _] = self.shape;
        self.tables.pixels.resize(images * depth * height * count, [0; 2]);
        for (side, steps) in self.steps.into_iter().enumerate() {
            let mut lines = self.tables.pixels.chunks_exact_mut(count);
            for_each_offset([images, depth, height, 1], steps, |line| {
                let start = self.first[side] + line;
                for (nth, pixel) in
                    lines.next().expect("one for each offset").iter_mut().enumerate()
                {
                    pixel[side] = start + column(nth) * steps[3];
                }
            });
        }
    }

    /// So many of each row that read no padding, from the left of the source. Both kernels add
    /// them in this order, so a result's bits do not depend on its class's width.
    fn list_taps(&mut self, count: usize) {
        let [planes, rows, columns] = self.terms;
        self.tables.taps.clear();
        for plane in planes.inside.clone() {
            for row in rows.inside.clone() {
                let line = [0, 1].map(|factor| planes.at(factor, plane) + rows.at(factor, row));
                let tap = |column| [0, 1].map(|i| (line[i] + columns.at(i, column)) as usize);
                let inside = columns.inside.clone().map(tap);
                match columns.steps[0] < 0 {
                    true => self.tables.taps.extend(inside.rev().take(count)),
                    false => self.tables.taps.extend(inside.take(count)),
                }
            }
        }
    }
}
