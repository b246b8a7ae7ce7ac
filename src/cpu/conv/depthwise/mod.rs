//! Channels-last depthwise layers. A pixel's channels already lie as the lanes of vectors, so
//! images are read in place.

mod bands;
mod classes;
mod correlate;
mod tables;
mod weight_grad;

use crate::Result;
use crate::cpu::call::CpuCall;
use crate::cpu::kernels::Float;
use crate::cpu::workers::Workers;
use crate::problem::{ConvPass, ConvProblem};

/// Gives whether the results are right. It leaves out padding, so they are not if that might have
/// met a weight or a gradient that is NaN or infinite.
///
/// # Safety
/// As for [`super::run`].
pub unsafe fn run<R: Float>(
    problem: &ConvProblem,
    call: &CpuCall<R>,
    workers: Workers,
) -> Result<bool> {
    // SAFETY: the caller vouches for the call.
    unsafe {
        match problem.pass {
            ConvPass::WeightGrad => weight_grad::run(problem, call, workers),
            _ => correlate::run(problem, call, workers),
        }
    }
}
