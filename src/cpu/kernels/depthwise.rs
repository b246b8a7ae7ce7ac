//! The register tile of a channels-last depthwise layer, whose lanes are neighbouring channels.

#![expect(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]

use std::array::from_fn;

use super::copy::Elements;
use crate::cpu::blocks::even_block;
use crate::cpu::simd::{Element, Simd};

/// The most rows that share each load of the right factor.
const MAX_ROWS: usize = 4;

/// For each row and each channel `c`, summed over the terms:
///
/// `results[row[1] + c] = Σ left[row[0] + term[0] + c] * right[term[1] + c] + addend[c]`
///
/// Rows are pixels and terms are taps, or in a weight gradient the reverse. `left` is of the
/// problem's type. `right` and `results` are of that type or of the sums'.
#[derive(Clone, Copy)]
pub struct DepthwiseSums<'a, R> {
    pub left: Elements,
    pub right: Elements,
    pub rows: &'a [[usize; 2]],
    pub terms: &'a [[usize; 2]],
    pub channels: usize,
    /// In whole vectors. With none, the sums are added to the results, which are then of type `R`
    /// and in whole vectors too.
    pub addend: Option<*const R>,
    pub results: Elements,
}

pub unsafe fn kernel<S: Simd, E: Element<Real = S::Real>>(sums: &DepthwiseSums<S::Real>) {
    // SAFETY: a table is used only where its instructions exist, and `sums` names its elements.
    unsafe {
        match sums.right.dtype == E::DTYPE {
            true => all_rows::<S, E, E>(*sums),
            false => all_rows::<S, E, S::Real>(*sums),
        }
    }
}

unsafe fn all_rows<S: Simd, E: Element<Real = S::Real>, Right: Element<Real = S::Real>>(
    sums: DepthwiseSums<S::Real>,
) {
    // SAFETY: as for `kernel`.
    unsafe {
        S::enter(
            #[inline(always)]
            move |simd| {
                for rows in sums.rows.chunks(even_block(sums.rows.len(), MAX_ROWS)) {
                    match *rows {
                        [a] => strip::<S, E, Right, 1>(simd, &sums, [a]),
                        [a, b] => strip::<S, E, Right, 2>(simd, &sums, [a, b]),
                        [a, b, c] => strip::<S, E, Right, 3>(simd, &sums, [a, b, c]),
                        _ => strip::<S, E, Right, MAX_ROWS>(simd, &sums, from_fn(|r| rows[r])),
                    }
                }
            },
        );
    }
}

/// Every channel of some rows, in the widest tiles that fit.
#[inline(always)]
unsafe fn strip<S, E, Right, const ROWS: usize>(
    simd: S,
    sums: &DepthwiseSums<S::Real>,
    rows: [[usize; 2]; ROWS],
) where
    S: Simd,
    E: Element<Real = S::Real>,
    Right: Element<Real = S::Real>,
{
    let mut channel = 0;
    // SAFETY: each tile lies within the channels.
    unsafe {
        while 4 * ROWS < S::REGISTERS && channel + 4 * S::LANES <= sums.channels {
            tile::<S, E, Right, ROWS, 4>(simd, sums, rows, channel, None);
            channel += 4 * S::LANES;
        }
        while channel + 2 * S::LANES <= sums.channels {
            tile::<S, E, Right, ROWS, 2>(simd, sums, rows, channel, None);
            channel += 2 * S::LANES;
        }
        while channel < sums.channels {
            let count = S::LANES.min(sums.channels - channel);
            tile::<S, E, Right, ROWS, 1>(simd, sums, rows, channel, Some(count));
            channel += S::LANES;
        }
    }
}

/// With `count`, it takes only that many channels.
#[inline(always)]
unsafe fn tile<S, E, Right, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    sums: &DepthwiseSums<S::Real>,
    rows: [[usize; 2]; ROWS],
    channel: usize,
    count: Option<usize>,
) where
    S: Simd,
    E: Element<Real = S::Real>,
    Right: Element<Real = S::Real>,
{
    let lefts = rows.map(|row| sums.left.address.cast::<E>().wrapping_add(row[0] + channel));
    let right = sums.right.address.cast::<Right>().wrapping_add(channel);
    let mut tile = [[simd.zero(); VECTORS]; ROWS];
    // SAFETY: these are elements that `sums` names.
    unsafe {
        for term in sums.terms {
            for v in 0..VECTORS {
                let shared = load(simd, right.add(term[1] + v * S::LANES), count);
                for r in 0..ROWS {
                    let own = load(simd, lefts[r].add(term[0] + v * S::LANES), count);
                    tile[r][v] = simd.mul_add(own, shared, tile[r][v]);
                }
            }
        }
        for r in 0..ROWS {
            let at = rows[r][1] + channel;
            let wide = sums.results.address.cast::<S::Real>().wrapping_add(at);
            let narrow = sums.results.address.cast::<E>().wrapping_add(at);
            let addend = sums.addend.map_or(wide.cast_const(), |addend| addend.add(channel));
            for v in 0..VECTORS {
                let total = simd.add(tile[r][v], simd.load(addend.add(v * S::LANES)));
                match sums.results.dtype == E::DTYPE {
                    true => store(simd, narrow.add(v * S::LANES), total, count),
                    false => store(simd, wide.add(v * S::LANES), total, count),
                }
            }
        }
    }
}

#[inline(always)]
pub unsafe fn load<S: Simd, E: Element<Real = S::Real>>(
    simd: S,
    from: *const E,
    count: Option<usize>,
) -> S::Vector {
    // SAFETY: the caller vouches for `count` elements, or for a vector.
    unsafe {
        match count {
            Some(count) => simd.load_first(from, count),
            None => simd.load(from),
        }
    }
}

#[inline(always)]
pub unsafe fn store<S: Simd, E: Element<Real = S::Real>>(
    simd: S,
    to: *mut E,
    value: S::Vector,
    count: Option<usize>,
) {
    // SAFETY: as for `load`.
    unsafe {
        match count {
            Some(count) => simd.store_first(to, value, count),
            None => simd.store(to, value),
        }
    }
}
