//! Lists a program's calls without running them, and compiles their kernels in other processes.
//! NVRTC parses one source at a time, so processes scale better than threads.

use std::cell::RefCell;
use std::collections::HashSet;

use serde_json::json;

use super::devices::Device;
use super::plans::Forecast;
use super::shapes::RecordedShape;
use crate::backend::{Invocation, Sizes};
use crate::cuda::compiler::Compiler;
use crate::cuda::families::{self, Config};
use crate::cuda::program::{Gpu, Program};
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

struct DryRun {
    listing: Listing,
    lines: String,
    /// Calls share kernels, and each kernel goes to the first line that needs it.
    listed_kernels: HashSet<u64>,
}

thread_local! {
    /// While there is one, this thread's calls are listed in it and compute nothing.
    static DRY_RUN: RefCell<Option<DryRun>> = const { RefCell::new(None) };
}

/// Starts or ends a dry run. Gives the lines of the one before.
pub fn set(listing: Option<Listing>) -> Option<String> {
    let start = |listing| DryRun { listing, lines: String::new(), listed_kernels: HashSet::new() };
    DRY_RUN.replace(listing.map(start)).map(|run| run.lines)
}

#[inline]
pub fn is_on() -> bool {
    DRY_RUN.try_with(|run| run.borrow().is_some()).unwrap_or(false)
}

#[cold]
pub fn list(device: Device, call: Invocation) -> Result<()> {
    DRY_RUN.with_borrow_mut(|run| {
        let (Some(run), problem) = (run, call.problem()) else { return Ok(()) };
        let line = match run.listing {
            Listing::Tunable => problem
                .is_tunable()
                .then(|| json!(RecordedShape::new(device.into(), problem, Sizes::Fixed))),
            Listing::Uncompiled => {
                device.registry_for(call)?.forecast(problem).and_then(|mut it| {
                    it.kernels.retain(|&kernel| run.listed_kernels.insert(kernel));
                    (!it.kernels.is_empty()).then(|| json!(it))
                })
            }
        };
        run.lines.extend(line.map(|line| format!("{line}\n")));
        Ok(())
    })
}

/// Puts the kernels of one candidate of a recorded shape in the cache, with no need of a GPU.
pub fn compile_candidate(line: &str, candidate: usize, gpu: &Gpu) -> Result<()> {
    let RecordedShape { problem, sizes, .. } = RecordedShape::parse(line)?;
    let configs = families::candidates(&problem, sizes, gpu);
    let Some(config) = configs.get(candidate) else { return Ok(()) };
    compile(families::program(&problem, config, sizes, gpu)?, gpu).map(drop)
}

/// The same for the kernels that a forecast's call will ask for. Its errors are left to that call.
pub fn compile_forecast(line: &str, gpu: &Gpu) -> Result<()> {
    let Forecast::<Config> { problem, sizes, configs, kernels } = serde_json::from_str(line)
        .map_err(|error| Error::Request(format!("not an uncompiled call: {error}")))?;
    for (rank, config) in configs.iter().enumerate() {
        let Ok(mut program) = families::program(&problem, config, sizes, gpu) else { continue };
        program.launches.retain(|it| rank > 0 || kernels.contains(&it.kernel.fingerprint()));
        if matches!(compile(program, gpu), Ok(true)) {
            break;
        }
    }
    Ok(())
}

/// Says whether the code is sound.
fn compile(program: Program, gpu: &Gpu) -> Result<bool> {
    let mut is_sound = true;
    for launch in program.launches {
        let compiled = Compiler::get()?.fetch(&launch.kernel, gpu, &Store::shared())?;
        is_sound &= !compiled.flaw().is_some_and(|flaw| flaw.is_grave);
    }
    Ok(is_sound)
}
