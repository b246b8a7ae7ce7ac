//! What every driver of the kernels is given.

use super::config::Config;
use super::kernels::{Dim, Elements, Float, Kernels};
use crate::backend::Operands;
use crate::problem::Operand;

/// One call's kernels, blocking and tensors.
pub struct Call<'a, R: 'static> {
    pub kernels: &'static Kernels<R>,
    pub config: Config,
    pub operands: &'a Operands,
}

// SAFETY: the operands are only addresses. The tasks that share them write disjoint elements.
unsafe impl<R> Sync for Call<'_, R> {}

impl<R: Float> Call<'_, R> {
    /// The address of a tensor's element.
    pub fn at(&self, operand: Operand, offset: usize) -> Elements {
        self.kernels.at(Elements(self.operands[operand]), offset)
    }

    /// Widens `len` values of a bias, from `start` on.
    ///
    /// # Safety
    /// The bias must have those values, and `to` must have room for them.
    pub unsafe fn load_bias(&self, bias: Operand, start: usize, len: usize, to: *mut R) {
        // SAFETY: the caller vouches for both sides.
        unsafe { self.kernels.load(self.at(bias, start), to, &[Dim { len, from: 1, to: 1 }]) }
    }
}
