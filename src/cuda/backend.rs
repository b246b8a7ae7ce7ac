//! A GPU, or the part of one that a green context has, as the registry sees it.

use std::sync::Arc;
use std::time::Duration;

use super::driver::{self, CudaPlan, PhysicalGpu, flush_kernel};
use super::families::{self, Config};
use super::modules::Modules;
use super::plan_as;
use super::program::{Gpu, Launch, Program};
use crate::backend::{Backend, Flaw, Sizes};
use crate::invocation::Invocation;
use crate::problem::Problem;
use crate::store::Store;
use crate::{Result, parallel};

/// Compiles, loads and launches the families' programs on one GPU.
#[derive(Debug, Clone)]
pub struct CudaBackend {
    /// What plans are made for.
    gpu: Gpu,
    identity: String,
    modules: Arc<Modules>,
}

impl CudaBackend {
    /// Starts the driver. An error says what is missing or too old, and how to mend that.
    pub fn new(ordinal: u8) -> Result<Self> {
        let device = PhysicalGpu::new(ordinal)?;
        Ok(Self::on(plan_as::planned(device.gpu)?, Arc::new(Modules::new(device, Store::shared()))))
    }

    /// The same GPU with the same kernels, planning for only some of its multiprocessors.
    pub fn part(&self, multiprocessors: usize) -> Self {
        Self::on(Gpu { multiprocessors, ..self.gpu }, self.modules.clone())
    }

    fn on(gpu: Gpu, modules: Arc<Modules>) -> Self {
        let name = &modules.device.name;
        let identity = format!("{name}, {}, {} SMs", gpu.architecture(), gpu.multiprocessors);
        Self { gpu, identity, modules }
    }

    /// What the families know of this GPU.
    pub fn gpu(&self) -> Gpu {
        self.gpu
    }

    pub(crate) fn device(&self) -> &PhysicalGpu {
        &self.modules.device
    }

    /// How many multiprocessors to plan for on the call's stream.
    pub fn multiprocessors_for(&self, call: Invocation) -> Result<usize> {
        let all = self.modules.device.multiprocessors_for(call)?.min(self.gpu.multiprocessors);
        // Clusters are pairs.
        Ok(all.saturating_sub(call.host().carve_out().next_multiple_of(2)).max(all.min(2)))
    }

    /// Compiles and loads a problem's program, which may be meant for a smaller or older GPU.
    pub fn load(&self, problem: &Problem, mut program: Program) -> Result<CudaPlan> {
        for Launch { grid, .. } in &mut program.launches {
            grid.shared_bytes =
                plan_as::claimed_bytes(grid.shared_bytes, self.gpu, self.device().gpu);
        }
        let launches = &program.launches;
        let fetch = |launch: &Launch| self.modules.get(&launch.kernel, launch.grid);
        let missing = launches.iter().filter(|launch| !self.modules.has(&launch.kernel)).count();
        let modules: Result<_> = match missing {
            0 | 1 => launches.iter().map(fetch).collect(),
            _ => parallel::map(launches, fetch).into_iter().collect(),
        };
        CudaPlan::new(&self.modules.device, problem, program, modules?)
    }
}

impl Backend for CudaBackend {
    type Config = Config;
    type Plan = CudaPlan;

    const COMPILES: bool = true;

    fn identity(&self) -> &str {
        &self.identity
    }

    fn hardware(&self) -> Option<serde_json::Value> {
        Some(serde_json::json!(self.gpu))
    }

    fn candidates(&self, problem: &Problem, sizes: Sizes) -> Vec<Config> {
        families::candidates(problem, sizes, &self.gpu)
    }

    fn check(&self, problem: &Problem, config: &Config, sizes: Sizes) -> Option<Result<()>> {
        Some(families::program(problem, config, sizes, &self.gpu).map(drop))
    }

    fn build(&self, problem: &Problem, config: &Config, sizes: Sizes) -> Result<CudaPlan> {
        self.load(problem, families::program(problem, config, sizes, &self.gpu)?)
    }

    fn must_compile(&self, problem: &Problem, config: &Config, sizes: Sizes) -> bool {
        let is_missing = |launch: &Launch| !self.modules.is_compiled(&launch.kernel);
        let program = families::program(problem, config, sizes, &self.gpu);
        program.is_ok_and(|program| program.launches.iter().any(is_missing))
    }

    fn flaw(&self, plan: &CudaPlan) -> Option<Flaw> {
        plan.flaw()
    }

    fn run(&self, plan: &CudaPlan, call: Invocation) -> Result<()> {
        plan.run(&self.modules.device, call, || self.modules.trim())
    }

    fn release(&self) {
        self.modules.release();
    }

    fn can_time(&self, call: Invocation) -> bool {
        !self.modules.device.is_capturing(call)
    }

    fn time(&self, plan: &CudaPlan, call: Invocation) -> Result<Duration> {
        let (kernel, grid) = flush_kernel(&self.gpu);
        let flush = self.modules.get(&kernel, grid)?;
        driver::time(&self.modules.device, plan, call, (&flush, grid))
    }
}
