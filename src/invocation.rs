//! One call of the engine: a problem, its tensors, and the program that called.
//!
//! Whoever makes an [`Invocation`] vouches for its memory, once. From there to the driver's wrapper
//! and the CPU's kernels, all code is safe.

use std::ffi::c_void;
use std::ops::{Index, IndexMut, Range};
use std::ptr::NonNull;

use crate::Result;
use crate::error::require;
use crate::problem::{Operand, Problem};

/// The address of each tensor's first element, on the call's device. Null where absent.
#[derive(Debug, Clone, Copy)]
pub struct Operands([*mut c_void; Operand::COUNT]);

impl Default for Operands {
    fn default() -> Self {
        Self([std::ptr::null_mut(); Operand::COUNT])
    }
}

impl Index<Operand> for Operands {
    type Output = *mut c_void;

    fn index(&self, operand: Operand) -> &Self::Output {
        &self.0[operand.index()]
    }
}

impl IndexMut<Operand> for Operands {
    fn index_mut(&mut self, operand: Operand) -> &mut Self::Output {
        &mut self.0[operand.index()]
    }
}

/// The services of the program that called, for the length of one call.
pub trait Host {
    /// The `CUstream` to launch on. Unused on the CPU.
    fn stream(&self) -> *mut c_void;

    /// Uninitialised memory on the call's device, aligned to 64 bytes (256 on a GPU). It lasts until
    /// the next request or the end of the call, and on a GPU for all work queued by then.
    fn workspace(&self, bytes: usize) -> Result<NonNull<u8>>;

    /// The most threads that [`Host::parallel_for`] uses.
    fn threads(&self) -> usize;

    /// Runs `body` on disjoint ranges that cover `0..count`, and returns when all are done.
    fn parallel_for(&self, count: usize, body: &(dyn Fn(Range<usize>) + Sync));

    /// The multiprocessors to leave to other kernels, such as NCCL's.
    fn carve_out(&self) -> usize {
        0
    }

    /// The problems that this call will lead to: those of its backward pass. Asked for only when
    /// the call has no plan.
    fn upcoming(&self) -> Vec<Problem> {
        Vec::new()
    }
}

/// A problem, with what it takes to run it.
#[derive(Clone, Copy)]
pub struct Invocation<'a> {
    problem: &'a Problem,
    operands: &'a Operands,
    host: &'a dyn Host,
}

impl<'a> Invocation<'a> {
    /// # Safety
    /// For as long as the result lives, `operands` must hold tensors that are laid out as `problem`
    /// says, of which the results overlap nothing, and `host` must keep the promises of its trait.
    /// Both must be on the device that the result is given to.
    pub unsafe fn new(problem: &'a Problem, operands: &'a Operands, host: &'a dyn Host) -> Self {
        Self { problem, operands, host }
    }

    /// For a back end that runs nothing.
    #[cfg(test)]
    pub(crate) fn unread(problem: &'a Problem, operands: &'a Operands, host: &'a dyn Host) -> Self {
        Self { problem, operands, host }
    }

    /// What to compute.
    pub fn problem(self) -> &'a Problem {
        self.problem
    }

    /// The program that called.
    pub fn host(self) -> &'a dyn Host {
        self.host
    }

    /// The tensors, for a plan that was made for this very problem.
    #[inline]
    pub fn operands_of(self, planned: &Problem) -> Result<&'a Operands> {
        require(planned == self.problem, "the plan is for another problem")?;
        Ok(self.operands)
    }
}
