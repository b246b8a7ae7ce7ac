//! The requests of the operator `triton::_control`: JSON in, JSON out.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use super::dry_run::{self, Listing};
use super::exchange::Finding;
use super::fitting::Samples;
use super::plans::{FORCED, Forced, LAST};
use super::{Device, devices, exchange, shapes};
use crate::backend::Sizes;
use crate::cuda::program::Gpu;
use crate::store::{Shelf, Store};
use crate::{Error, Result, cuda};

#[derive(Debug, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case", deny_unknown_fields)]
enum Request {
    /// This process's counts.
    Info,
    /// What has been found of the driver, the compiler, the devices and the cache.
    Doctor,
    /// Makes this thread's calls take one candidate, or with `null` choose for themselves again.
    Force {
        candidate: Option<usize>,
        sizes: Option<Sizes>,
    },
    /// The plan of this thread's latest call, and the candidates that it was chosen from.
    Last,
    /// Drops the plans and choices that are held in memory.
    Forget,
    /// The shapes in the text of a recording, for `triton::_tune`.
    ReadShapes {
        text: String,
    },
    /// Makes this thread's calls compute nothing, or ends that and gives a line for each: those
    /// that could be tuned or, with `uncompiled`, those that would wait for the compiler.
    DryRun {
        on: bool,
        #[serde(default)]
        uncompiled: bool,
    },
    /// A GPU as it really is, for `Compile`.
    Hardware {
        ordinal: u8,
    },
    /// Fills the cache with the kernels of a line of a dry run: a tunable one's `candidate`,
    /// or what an uncompiled one waits for.
    Compile {
        hardware: Gpu,
        line: String,
        candidate: Option<usize>,
    },
    /// What the fit needs to know of the text of `NAIAD_TIMINGS`.
    ReadTimings {
        text: String,
    },
    /// The models' cycles for its candidates, under each set of coefficients.
    Estimate {
        text: String,
        sets: Vec<BTreeMap<String, f64>>,
    },
    CacheList,
    CacheClear {
        keep_choices: Option<bool>,
    },
    CacheExport,
    CacheImport {
        text: String,
    },
}

/// Answers a request such as `{"command": "info"}`.
pub fn control(request: &str) -> Result<String> {
    let request = serde_json::from_str(request)
        .map_err(|error| Error::Request(format!("cannot read the request: {error}")))?;
    Ok(answer(request)?.to_string())
}

fn answer(request: Request) -> Result<Value> {
    let store = Store::shared();
    let forget = || devices::in_use().for_each(|registry| registry.forget());
    Ok(match request {
        Request::Info => json!({
            "plans": devices::in_use().map(|registry| registry.plans()).sum::<usize>(),
            "compiles": cuda::compiler::compiles(),
            "disk_hits": store.hits(),
            "trials": devices::in_use().map(|registry| registry.trials()).sum::<usize>(),
            "lost_choices": store.lost(Shelf::Choices),
            "loaded_kernels": cuda::loaded_kernels(),
        }),
        Request::Doctor => doctor(&store),
        Request::Force { candidate, sizes } => {
            let sizes = sizes.unwrap_or(Sizes::Fixed);
            FORCED.set(candidate.map(|candidate| Forced { candidate, sizes }));
            Value::Null
        }
        Request::Last => LAST.with_borrow(|last| json!(last.as_ref().map(|plan| plan.explain()))),
        Request::Forget => {
            forget();
            Value::Null
        }
        Request::ReadShapes { text } => json!(shapes::read(&text)),
        Request::DryRun { on, uncompiled } => {
            let listing = if uncompiled { Listing::Uncompiled } else { Listing::Tunable };
            json!(dry_run::set(on.then_some(listing)))
        }
        Request::Hardware { ordinal } => json!(cuda::CudaBackend::new(ordinal)?.device().gpu),
        Request::Compile { hardware, line, candidate } => {
            json!(match candidate {
                Some(candidate) => dry_run::compile_candidate(&line, candidate, &hardware)?,
                None => dry_run::compile_forecast(&line, &hardware)?,
            })
        }
        Request::ReadTimings { text } => Samples::read(&text)?.describe(),
        Request::Estimate { text, sets } => json!(Samples::read(&text)?.estimate(&sets)?),
        Request::CacheList => exchange::list(&store),
        Request::CacheClear { keep_choices } => {
            let kernels = store.clear(Shelf::Kernels)?;
            let clear = |shelf| if keep_choices == Some(true) { Ok(0) } else { store.clear(shelf) };
            let (choices, verdicts) = (clear(Shelf::Choices)?, clear(Shelf::Verdicts)?);
            forget();
            json!({"kernels": kernels, "choices": choices, "verdicts": verdicts})
        }
        Request::CacheExport => json!(exchange::export(&store)),
        Request::CacheImport { text } => {
            let present: Vec<_> = all_devices().collect();
            let lost = || store.lost(Shelf::Choices) + store.lost(Shelf::Verdicts);
            let lost_before = lost();
            let outcome = exchange::import(&text, |finding| {
                let registry = present.iter().find_map(|it| it.registry_named(finding.device()))?;
                Some(match finding {
                    Finding::Choice(choice) => registry.adopt(choice),
                    Finding::Verdict(verdict) => verdict.save(&store),
                })
            });
            forget();
            match lost() - lost_before {
                0 => json!(outcome?),
                lost => {
                    return Err(Error::Cache(format!(
                        "{lost} choices did not fit in the cache. Raise NAIAD_CACHE_MAX_MB"
                    )));
                }
            }
        }
    })
}

fn all_devices() -> impl Iterator<Item = Device> {
    [Device::Cpu].into_iter().chain(gpus())
}

fn gpus() -> impl Iterator<Item = Device> {
    (0..cuda::driver::device_count().unwrap_or(0)).map(Device::Cuda)
}

/// Each part is an object with its facts, or with an `error` that says how to mend it.
fn doctor(store: &Store) -> Value {
    let facts = |found: Result<Value>| found.unwrap_or_else(|e| json!({"error": e.to_string()}));
    let device = |device: Device| {
        let is_hopper = device.gpu().ok().flatten().map(|backend| backend.gpu().is_hopper());
        facts(device.registry().map(|it| json!({"name": it.identity(), "is_hopper": is_hopper})))
    };
    let driver = cuda::driver::version().map(|version| json!({"version": version.to_string()}));
    let nvrtc = cuda::compiler::Compiler::get()
        .map(|nvrtc| json!({"version": nvrtc.version.to_string(), "path": nvrtc.path}));
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "cpu": device(Device::Cpu),
        "driver": facts(driver),
        "nvrtc": facts(nvrtc),
        "gpus": gpus().map(device).collect::<Vec<_>>(),
        "cache": facts(store.check_writable().map(|()| json!({"path": exchange::folder(store)}))),
    })
}
