//! Blocks of running sums, whose error does not grow with the number of terms.
//!
//! Kernels sum up to [`MAX_TERMS`] terms in registers, and add that to a block. After [`SHORT`] such
//! rounds the block is emptied into float64 totals.

use std::slice;

use super::simd::Real;
use super::workers::{Layout, ScratchArea, ScratchSlot};
use crate::Result;

/// The most terms that one lane sums in a round.
pub const MAX_TERMS: usize = 320;
const SHORT: usize = 96;

/// Room in a thread's scratch for some blocks of one size.
#[derive(Clone, Copy)]
pub struct SumSlots {
    count: usize,
    len: usize,
    recent: ScratchSlot,
    totals: Option<ScratchSlot>,
}

impl SumSlots {
    /// For `count` blocks of `len` sums, each of which takes at most `rounds` rounds.
    pub fn reserve<R>(
        layout: &mut Layout,
        count: usize,
        len: usize,
        rounds: usize,
    ) -> Result<Self> {
        let recent = layout.reserve::<R>(count * len)?;
        let totals = (rounds > SHORT).then(|| layout.reserve::<f64>(count * len)).transpose()?;
        Ok(Self { count, len, recent, totals })
    }

    /// The blocks, all empty.
    pub fn blocks<R>(&self, scratch: ScratchArea) -> Vec<Sums<R>> {
        let block = |start| Sums {
            recent: scratch.get::<R>(self.recent).wrapping_add(start),
            totals: self.totals.map(|slot| scratch.get::<f64>(slot).wrapping_add(start)),
            len: self.len,
            rounds: 0,
        };
        (0..self.count).map(|index| block(index * self.len)).collect()
    }

    /// Gives every sum a value, for users whose kernels leave gaps in a block.
    ///
    /// # Safety
    /// `scratch` must have the layout that these slots were reserved in.
    pub unsafe fn clear<R>(&self, scratch: ScratchArea) {
        // SAFETY: this is the room that was reserved.
        unsafe { scratch.get::<R>(self.recent).write_bytes(0, self.count * self.len) }
    }
}

/// One block.
pub struct Sums<R> {
    recent: *mut R,
    totals: Option<*mut f64>,
    len: usize,
    rounds: usize,
}

impl<R: Real> Sums<R> {
    /// Starts a round. Gives the block, and whether the kernel adds to it or overwrites it.
    ///
    /// # Safety
    /// The block's scratch must be alive.
    pub unsafe fn next_round(&mut self) -> (*mut R, bool) {
        let mut adds = self.rounds > 0;
        if let Some(totals) = self.totals.filter(|_| adds && self.rounds.is_multiple_of(SHORT)) {
            // SAFETY: both hold `len` values.
            unsafe {
                if self.rounds == SHORT {
                    totals.write_bytes(0, self.len);
                }
                let totals = slice::from_raw_parts_mut(totals, self.len);
                for (total, &sum) in
                    totals.iter_mut().zip(slice::from_raw_parts(self.recent, self.len))
                {
                    *total += sum.into();
                }
            }
            adds = false;
        }
        self.rounds += 1;
        (self.recent, adds)
    }

    /// Gives the finished sums. The next round starts afresh.
    ///
    /// # Safety
    /// The block's scratch must be alive, and there must have been a round.
    pub unsafe fn finish(&mut self) -> *mut R {
        if let Some(totals) = self.totals.filter(|_| self.rounds > SHORT) {
            // SAFETY: both hold `len` values.
            unsafe {
                let sums = slice::from_raw_parts_mut(self.recent, self.len);
                for (sum, total) in sums.iter_mut().zip(slice::from_raw_parts(totals, self.len)) {
                    *sum = R::from_f64(total + (*sum).into());
                }
            }
        }
        self.rounds = 0;
        self.recent
    }
}

/// Adds `count` parts of `len` sums into the first, in order.
///
/// # Safety
/// The parts must be initialised, and lie `pitch >= len` apart.
pub unsafe fn add_parts<R: Real>(first: *mut R, len: usize, count: usize, pitch: usize) {
    for part in 1..count {
        // SAFETY: the caller vouches for both, and they do not overlap.
        let (sums, terms) = unsafe {
            let terms = slice::from_raw_parts(first.add(part * pitch), len);
            (slice::from_raw_parts_mut(first, len), terms)
        };
        sums.iter_mut().zip(terms).for_each(|(sum, &term)| *sum = *sum + term);
    }
}
