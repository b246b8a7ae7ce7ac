//! The three passes of a convolution.

mod correlate;
mod depthwise;
mod dots;
mod geometry;
mod lanes;
mod prologue;
mod series;
mod weight_grad;
mod window;

use self::correlate::Edges;
use super::call::CpuCall;
use super::config::{CpuConfig, Method};
use super::kernels::Float;
use super::workers::Workers;
use crate::Result;
use crate::backend::Host;
use crate::problem::{ConvPass, ConvProblem};

/// Moving a pixel takes as long as about this many multiply-adds.
const CHANNELS_FOR_A_READ: usize = 4;
/// How a data gradient leaves out all padding. A tile may have a table of taps for each position.
const TRIMMED: CpuConfig = CpuConfig::new(Method::Channels, 256, 128, 288);
const MAX_TRIMMED_TAPS: usize = 1024;
/// How a depthwise layer multiplies its padding.
const STAGED_DEPTHWISE: CpuConfig = CpuConfig::new(Method::Groups, 1024, 128, 640);

/// # Safety
/// The call's operands must be laid out as the problem says, and its configuration must suit it.
pub unsafe fn run<R: Float>(
    problem: &ConvProblem,
    call: &CpuCall<R>,
    host: &dyn Host,
) -> Result<()> {
    let pairs = (problem.in_channels * problem.out_channels).max(CHANNELS_FOR_A_READ);
    let sizes = [problem.batch, problem.groups, pairs, problem.output_pixels(), problem.taps()];
    let workers = Workers::new(host, sizes.iter().map(|&size| size as f64).product());
    // SAFETY: the caller vouches for the call.
    unsafe {
        if call.config.method == Method::Dots {
            return dots::run(problem, call, workers);
        }
        let is_done = match (call.config.method, problem.pass) {
            (Method::Depthwise, _) => depthwise::run(problem, call, workers)?,
            (_, ConvPass::WeightGrad) => return weight_grad::run(problem, call, workers),
            _ => correlate::run(problem, call, workers, Edges::Quickest)?,
        };
        if is_done {
            return Ok(());
        }
        // A factor is NaN or infinite, so it matters which zeros it meets.
        let staged = CpuCall { config: STAGED_DEPTHWISE, ..*call };
        match problem.pass {
            ConvPass::WeightGrad => weight_grad::run(problem, &staged, workers),
            ConvPass::Forward if call.config.method == Method::Depthwise => {
                correlate::run(problem, &staged, workers, Edges::Padded).map(drop)
            }
            ConvPass::Forward => correlate::run(problem, call, workers, Edges::Padded).map(drop),
            _ if problem.taps() > MAX_TRIMMED_TAPS => dots::run(problem, call, workers),
            _ => {
                let call = CpuCall { config: TRIMMED, ..*call };
                correlate::run(problem, &call, workers, Edges::Trimmed).map(drop)
            }
        }
    }
}
