//! What every driver of the kernels is given.

use super::config::Config;
use super::kernels::{Elements, Float, Kernels};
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
}
