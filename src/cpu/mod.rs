//! The CPU back end. `docs/cpu.md` describes its design.

mod blocks;
mod call;
mod config;
mod conv;
mod fusion;
mod kernels;
mod matmul;
mod simd;
mod sums;
mod tasks;
mod workers;

use std::time::{Duration, Instant};

pub use config::{CpuConfig, Method};
pub use simd::InstructionSet;

use self::call::CpuCall;
use self::fusion::FusedStages;
use self::kernels::{Float, Kernels};
use self::workers::Workers;
use crate::Result;
use crate::backend::{Backend, Host, Invocation, Operands, Sizes};
use crate::problem::{DType, Problem};
use crate::report::report;

/// Timing repeats a plan for about this long, within [`TIMED_RUNS`].
const TIMING_BUDGET: Duration = Duration::from_millis(20);
const TIMED_RUNS: std::ops::RangeInclusive<usize> = 2..=20;

/// Runs problems on the processor, on the host's threads.
#[derive(Debug)]
pub struct CpuBackend {
    instructions: InstructionSet,
    identity: String,
}

/// A problem and a configuration that suits it. Nothing is compiled, and tasks are cut on each call,
/// since the number of threads may have changed.
#[derive(Debug)]
pub struct CpuPlan {
    problem: Problem,
    config: CpuConfig,
    stages: FusedStages,
}

impl CpuBackend {
    /// On the fastest instructions that the processor has, or those that `NAIAD_CPU_ISA` names.
    pub fn new() -> Self {
        let available = InstructionSet::available();
        let wanted = std::env::var("NAIAD_CPU_ISA").unwrap_or_default();
        let named = available.iter().find(|set| set.name().eq_ignore_ascii_case(&wanted));
        if named.is_none() && !wanted.is_empty() {
            let names: Vec<_> = available.iter().map(|set| set.name()).collect();
            report!(
                Warning,
                "ignoring NAIAD_CPU_ISA={wanted}: this processor has {}",
                names.join(", ")
            );
        }
        Self::on(*named.unwrap_or(&available[0]))
    }

    /// One back end for each instruction set that the processor has.
    pub fn all() -> Vec<Self> {
        InstructionSet::available().into_iter().map(Self::on).collect()
    }

    fn on(instructions: InstructionSet) -> Self {
        let identity = format!("cpu {} {}", std::env::consts::ARCH, instructions.name());
        Self { instructions, identity }
    }

    fn lanes(&self, problem: &Problem) -> usize {
        match problem.numerics().dtype {
            DType::Float64 => Kernels::double().lanes,
            dtype => Kernels::single(self.instructions, dtype).lanes,
        }
    }
}

impl Default for CpuBackend {
    fn default() -> Self {
        Self::new()
    }
}

impl Backend for CpuBackend {
    type Config = CpuConfig;
    type Plan = CpuPlan;

    fn identity(&self) -> &str {
        &self.identity
    }

    fn candidates(&self, problem: &Problem, _: Sizes) -> Vec<CpuConfig> {
        config::candidates(problem, self.lanes(problem))
    }

    fn build(&self, problem: &Problem, config: &CpuConfig, _: Sizes) -> Result<CpuPlan> {
        config.check(problem)?;
        Ok(CpuPlan { problem: *problem, config: *config, stages: FusedStages::new(problem) })
    }

    fn run(&self, plan: &CpuPlan, call: Invocation) -> Result<()> {
        let (operands, host) = (call.operands_of(&plan.problem)?, call.host());
        // SAFETY: the processor has `self.instructions`, and the operands are the problem's.
        unsafe {
            match plan.problem.numerics().dtype {
                DType::Float64 => plan.run(Kernels::double(), operands, host),
                dtype => plan.run(Kernels::single(self.instructions, dtype), operands, host),
            }
        }
    }

    fn can_time(&self, _: Invocation) -> bool {
        true
    }

    fn time(&self, plan: &CpuPlan, call: Invocation) -> Result<Duration> {
        let (began, mut fastest) = (Instant::now(), Duration::MAX);
        for runs in 1..=*TIMED_RUNS.end() {
            let start = Instant::now();
            self.run(plan, call)?;
            fastest = fastest.min(start.elapsed());
            if TIMED_RUNS.contains(&runs) && began.elapsed() > TIMING_BUDGET {
                break;
            }
        }
        Ok(fastest)
    }
}

impl CpuPlan {
    /// # Safety
    /// As for [`Invocation::new`], with kernels for the problem's type that the processor can run.
    unsafe fn run<R: Float>(
        &self,
        kernels: &'static Kernels<R>,
        operands: &Operands,
        host: &dyn Host,
    ) -> Result<()> {
        let call = CpuCall { kernels, config: self.config, stages: &self.stages, operands };
        // SAFETY: `build` checked the configuration, and the caller vouches for the rest.
        unsafe {
            match &self.problem {
                Problem::Conv(problem) => conv::run(problem, &call, host)?,
                Problem::Matmul(problem) => matmul::run(problem, &call, host)?,
                _ => {}
            }
            let Some(pass) = &self.stages.last else { return Ok(()) };
            pass.run(kernels, operands, Workers::new(host, pass.work()))
        }
    }
}
