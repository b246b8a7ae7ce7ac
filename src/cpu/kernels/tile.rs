//! The register tile, which does nearly all the arithmetic.
//!
//! It broadcasts values of one factor against vectors of the other. Both are found through tables
//! of offsets, so that one kernel serves a matrix product and every pass of a convolution, whose
//! filter taps read the same staged pixels in place.

use std::array::from_fn;

use super::{Float, Kernels};
use crate::cpu::blocks::{blocks, even_block};
use crate::cpu::simd::Simd;

const MAX_ROWS: usize = 8;
const MAX_VECTORS: usize = 8;

/// Where one term of the sum lies in each factor.
#[derive(Debug, Clone, Copy)]
pub struct Step {
    pub scalar: u32,
    pub vector: u32,
}

/// `sums[i][j] = Σ scalars[rows[i] + step.scalar] * vectors[step.vector + j]`, over the steps.
#[derive(Clone, Copy)]
pub struct Product<'a, R> {
    pub scalars: *const R,
    pub rows: &'a [u32],
    pub vectors: *const R,
    /// The extent of `j`. It is rounded up to whole vectors, in `vectors` and in `sums`.
    pub columns: usize,
    pub steps: &'a [Step],
    pub sums: *mut R,
    /// The elements between rows of `sums`.
    pub pitch: usize,
    /// Whether to add to `sums`, or to overwrite them.
    pub adds: bool,
}

type Kernel<R> = unsafe fn(&Product<R>);
/// By rows and vectors, less one. Holds the tiles that fit in registers.
pub type Table<R> = [[Option<Kernel<R>>; MAX_VECTORS]; MAX_ROWS];

pub const fn table<S: Simd>() -> Table<S::Real> {
    const fn entry<S: Simd, const ROWS: usize, const VECTORS: usize>() -> Option<Kernel<S::Real>> {
        // Beside the sums, all of the shorter side is held, and one register of the longer.
        let held = if ROWS < VECTORS { ROWS } else { VECTORS };
        if ROWS * VECTORS + held < S::REGISTERS { Some(kernel::<S, ROWS, VECTORS>) } else { None }
    }
    macro_rules! row {
        ($rows:literal: $($vectors:literal)*) => {{
            let mut row = [None; MAX_VECTORS];
            $(row[$vectors - 1] = entry::<S, $rows, $vectors>();)*
            row
        }};
    }
    [
        row!(1: 1 2 3 4 5 6 7 8),
        row!(2: 1 2 3 4 5 6),
        row!(3: 1 2 3 4 5 6),
        row!(4: 1 2 3 4 5 6),
        [None; MAX_VECTORS],
        row!(6: 1 2 3 4),
        [None; MAX_VECTORS],
        row!(8: 1 2 3),
    ]
}

impl<R: Float> Kernels<R> {
    /// The columns of the tile that suits many rows.
    pub fn panel(&self) -> usize {
        self.widest(6) * self.lanes
    }

    fn widest(&self, rows: usize) -> usize {
        self.tiles[rows - 1].iter().flatten().count()
    }

    /// Computes a product of any size.
    ///
    /// # Safety
    /// Every element that the product names must be valid, with its columns rounded up.
    pub unsafe fn multiply(&self, product: &Product<R>) {
        let height = match product.rows.len() {
            few @ 1..=4 => few,
            5 | 8 | 16 => 4,
            _ => 6,
        };
        let vectors = product.columns.div_ceil(self.lanes);
        for strip in blocks(vectors, even_block(vectors, self.widest(height))) {
            let column = strip.start * self.lanes;
            let mut row = 0;
            for (tiles, height) in self.tiles.iter().zip(1..MAX_ROWS + 1).rev() {
                let left = product.rows.len() - row;
                let Some(kernel) = tiles[strip.len() - 1].filter(|_| height <= left) else {
                    continue;
                };
                let rows = &product.rows[row..][..left - left % height];
                // SAFETY: this is a part of the caller's product.
                unsafe {
                    let vectors = product.vectors.add(column);
                    let sums = product.sums.add(row * product.pitch + column);
                    kernel(&Product { rows, vectors, sums, ..*product });
                }
                row += rows.len();
            }
        }
    }
}

/// A strip that is `VECTORS` wide, whose rows are a multiple of `ROWS`.
unsafe fn kernel<S: Simd, const ROWS: usize, const VECTORS: usize>(product: &Product<S::Real>) {
    // SAFETY: a table is used only where its instructions exist; `multiply` vouches for the rest.
    unsafe {
        S::enter(
            #[inline(always)]
            |simd| {
                let mut sums = product.sums;
                for rows in product.rows.as_chunks::<ROWS>().0 {
                    let rows = from_fn(|row| product.scalars.add(rows[row] as usize));
                    let tile = sum_tile::<S, ROWS, VECTORS>(simd, rows, product);
                    store_tile(simd, tile, sums, product.pitch, product.adds);
                    sums = sums.wrapping_add(ROWS * product.pitch);
                }
            },
        );
    }
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
unsafe fn sum_tile<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    rows: [*const S::Real; ROWS],
    product: &Product<S::Real>,
) -> [[S::Vector; VECTORS]; ROWS] {
    let mut tile = [[simd.zero(); VECTORS]; ROWS];
    for step in product.steps {
        // SAFETY: these are the elements that the product names.
        unsafe {
            let vectors = product.vectors.add(step.vector as usize);
            if ROWS >= VECTORS {
                let mut held = [simd.zero(); VECTORS];
                for v in 0..VECTORS {
                    held[v] = simd.load(vectors.add(v * S::LANES));
                }
                for r in 0..ROWS {
                    let scalar = simd.splat(*rows[r].add(step.scalar as usize));
                    for v in 0..VECTORS {
                        tile[r][v] = simd.mul_add(scalar, held[v], tile[r][v]);
                    }
                }
            } else {
                let mut held = [simd.zero(); ROWS];
                for r in 0..ROWS {
                    held[r] = simd.splat(*rows[r].add(step.scalar as usize));
                }
                for v in 0..VECTORS {
                    let vector = simd.load(vectors.add(v * S::LANES));
                    for r in 0..ROWS {
                        tile[r][v] = simd.mul_add(held[r], vector, tile[r][v]);
                    }
                }
            }
        }
    }
    tile
}

/// Earlier sums are added last, not used as a start: two short sums round less than one long one.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
unsafe fn store_tile<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    mut tile: [[S::Vector; VECTORS]; ROWS],
    sums: *mut S::Real,
    pitch: usize,
    adds: bool,
) {
    // SAFETY: these are the sums that the product names.
    unsafe {
        if adds {
            for r in 0..ROWS {
                for v in 0..VECTORS {
                    tile[r][v] =
                        simd.add(tile[r][v], simd.load(sums.add(r * pitch + v * S::LANES)));
                }
            }
        }
        for r in 0..ROWS {
            for v in 0..VECTORS {
                simd.store(sums.add(r * pitch + v * S::LANES), tile[r][v]);
            }
        }
    }
}
