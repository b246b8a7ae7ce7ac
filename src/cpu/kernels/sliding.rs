//! The register tile of a channels-last depthwise layer for a *strip* of neighbouring pixels, whose
//! windows overlap. Each source pixel is loaded once for all the taps of a row that read it.

#![expect(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]

use std::array::from_fn;

use super::copy::Elements;
use super::depthwise::{load, store};
use crate::cpu::simd::{Element, Simd};

pub const STRIP_PIXELS: usize = 4;
const LAST: usize = STRIP_PIXELS - 1;
/// With so few taps, memory is the limit, and whole pixels stream best.
const MAX_STREAMED_TAPS: usize = 9;
/// With more, so many strips take turns at a few channels, whose filters then stay in the first cache.
const STRIPS_IN_TURN: usize = 16;

/// Pixels with the same taps, which lie a pixel apart along each row of the filter.
#[derive(Clone, Copy)]
pub struct Strips<'a> {
    /// Of each strip's first pixel, in the source and in the results.
    pub starts: &'a [[usize; 2]],
    /// Of each row's first tap, in the source and in the filters.
    pub rows: &'a [[usize; 2]],
    pub row_taps: usize,
    pub source_step: usize,
    pub result_step: usize,
    pub tap_step: isize,
}

/// For each pixel `p` of each strip and each channel `c`, summed over each tap `t` of each row:
///
/// ```text
/// results[start[1] + p * result_step + c] = biases[c]
///     + Σ source[start[0] + row[0] + (p + t) * source_step + c] * filters[row[1] + t * tap_step + c]
/// ```
///
/// `source` is of the problem's type, and `results` of that type or of the sums'. `filters` and
/// `biases` are in whole vectors.
#[derive(Clone, Copy)]
pub struct SlidingSums<'a, R> {
    pub source: Elements,
    pub filters: *const R,
    pub biases: *const R,
    pub results: Elements,
    pub strips: Strips<'a>,
    pub channels: usize,
}

pub unsafe fn kernel<S: Simd, E: Element<Real = S::Real>>(sums: &SlidingSums<S::Real>) {
    let sums = *sums;
    let is_small = sums.strips.rows.len() * sums.strips.row_taps <= MAX_STREAMED_TAPS;
    let together = if is_small { 1 } else { STRIPS_IN_TURN };
    // SAFETY: a table is used only where its instructions exist, and each tile lies within the channels.
    unsafe {
        S::enter(
            #[inline(always)]
            move |simd| {
                for starts in sums.strips.starts.chunks(together) {
                    let mut channel = 0;
                    while channel + 2 * S::LANES <= sums.channels {
                        for &start in starts {
                            tile::<S, E, 2>(simd, &sums, start, channel, None);
                        }
                        channel += 2 * S::LANES;
                    }
                    while channel < sums.channels {
                        let count = S::LANES.min(sums.channels - channel);
                        for &start in starts {
                            tile::<S, E, 1>(simd, &sums, start, channel, Some(count));
                        }
                        channel += S::LANES;
                    }
                }
            },
        );
    }
}

/// With `count`, it takes only that many channels.
#[inline(always)]
unsafe fn tile<S: Simd, E: Element<Real = S::Real>, const VECTORS: usize>(
    simd: S,
    sums: &SlidingSums<S::Real>,
    start: [usize; 2],
    channel: usize,
    count: Option<usize>,
) {
    let Strips { rows, row_taps, source_step, result_step, tap_step, .. } = sums.strips;
    let mut tile = [[simd.zero(); STRIP_PIXELS]; VECTORS];
    // SAFETY: these are elements that `sums` names.
    unsafe {
        for row in rows {
            let mut source = sums.source.address.cast::<E>().add(start[0] + row[0] + channel);
            let mut filters = sums.filters.add(row[1] + channel);
            let mut window = [[simd.zero(); LAST]; VECTORS];
            for pixel in 0..LAST {
                for v in 0..VECTORS {
                    window[v][pixel] = load(simd, source.add(v * S::LANES), count);
                }
                source = source.add(source_step);
            }
            // Unrolled, its chains of sums would be scheduled one after another, and spill.
            for _ in 0..row_taps {
                for v in 0..VECTORS {
                    let weights = simd.load(filters.add(v * S::LANES));
                    for pixel in 0..LAST {
                        tile[v][pixel] = simd.mul_add(window[v][pixel], weights, tile[v][pixel]);
                    }
                    let next = load(simd, source.add(v * S::LANES), count);
                    tile[v][LAST] = simd.mul_add(next, weights, tile[v][LAST]);
                    window[v] = [window[v][1], window[v][2], next];
                }
                source = source.wrapping_add(source_step);
                filters = filters.wrapping_offset(tap_step);
            }
        }
        let biases: [_; VECTORS] = from_fn(|v| simd.load(sums.biases.add(channel + v * S::LANES)));
        for pixel in 0..STRIP_PIXELS {
            let first = start[1] + pixel * result_step + channel;
            for v in 0..VECTORS {
                let (total, at) = (simd.add(tile[v][pixel], biases[v]), first + v * S::LANES);
                match sums.results.dtype == E::DTYPE {
                    true => store(simd, sums.results.address.cast::<E>().add(at), total, count),
                    false => {
                        store(simd, sums.results.address.cast::<S::Real>().add(at), total, count)
                    }
                }
            }
        }
    }
}
