//! Lists a program's calls without running them, and compiles their kernels in other processes.
//! NVRTC parses one source at a time, so processes scale better than threads.

use std::cell::RefCell;

use serde_json::json;

use super::devices::Device;
use super::plans::Forecast;
use super::shapes::RecordedShape;
use crate::backend::{Invocation, Sizes};
use crate::cuda::compiler::Compiler;
use crate::cuda::families::{self, Config};
use crate::cuda::plan_as;
use crate::cuda::program::Gpu;
use crate::problem::Problem;
use crate::store::Store;
use crate::{Error, Result};

/// What a dry run writes a line for.
#[derive(Debug, Clone, Copy)]
pub enum Listing {
    /// Each call that could be tuned, as a recording has it.
    Tunable,
    /// Each call that would wait for the compiler, as a [`Forecast`].
    Uncompiled,
}

thread_local! {
    /// While there is one, this thread's calls are listed in it and compute nothing.
    static DRY_RUN: RefCell<Option<(Listing, String)>> = const { RefCell::new(None) };
}

/// Starts or ends a dry run. Gives the lines of the one before.
pub fn set(listing: Option<Listing>) -> Option<String> {
    DRY_RUN.replace(listing.map(|listing| (listing, String::new()))).map(|(_, lines)| lines)
}

#[inline]
pub fn is_on() -> bool {
    DRY_RUN.try_with(|run| run.borrow().is_some()).unwrap_or(false)
}

#[cold]
pub fn list(device: Device, call: Invocation) -> Result<()> {
    DRY_RUN.with_borrow_mut(|run| {
        let (Some((listing, lines)), problem) = (run, call.problem()) else { return Ok(()) };
        let line = match listing {
            Listing::Tunable => problem
                .is_tunable()
                .then(|| json!(RecordedShape::new(device.into(), problem, Sizes::Fixed))),
            Listing::Uncompiled => device.registry_for(call)?.forecast(problem).map(|it| json!(it)),
        };
        lines.extend(line.map(|line| format!("{line}\n")));
        Ok(())
    })
}

/// Puts the kernels of one candidate of a recorded shape in the cache, with no need of the GPU.
pub fn compile_candidate(line: &str, candidate: usize, gpu: &Gpu) -> Result<()> {
    let RecordedShape { problem, sizes, .. } = RecordedShape::parse(line)?;
    let configs = families::candidates(&problem, sizes, &plan_as::planned(*gpu)?);
    configs.get(candidate).map_or(Ok(()), |config| compile(&problem, config, sizes, gpu).map(drop))
}

/// The same for the kernels that a forecast's call will ask for. Its errors are left to that call.
pub fn compile_forecast(line: &str, gpu: &Gpu) -> Result<()> {
    let Forecast::<Config> { problem, sizes, configs } = serde_json::from_str(line)
        .map_err(|error| Error::Request(format!("not an uncompiled call: {error}")))?;
    configs.iter().find(|config| matches!(compile(&problem, config, sizes, gpu), Ok(true)));
    Ok(())
}

/// Says whether the code is sound.
fn compile(problem: &Problem, config: &Config, sizes: Sizes, gpu: &Gpu) -> Result<bool> {
    let mut is_sound = true;
    for launch in families::program(problem, config, sizes, &plan_as::planned(*gpu)?)?.launches {
        let compiled = Compiler::get()?.fetch(&launch.kernel, gpu, &Store::shared())?;
        is_sound &= !compiled.flaw().is_some_and(|flaw| flaw.is_grave);
    }
    Ok(is_sound)
}
