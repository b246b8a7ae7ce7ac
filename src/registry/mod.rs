//! From a problem to a running plan, on any device. `docs/tuning.md` describes how one is chosen.

mod choices;
mod control;
mod exchange;
mod keys;
mod plans;
mod summary;
mod tuner;
mod validate;

use std::sync::{LazyLock, OnceLock};

pub use control::control;

use self::plans::{AnyRegistry, Registry};
use crate::Result;
use crate::backend::{Host, Operands};
use crate::cpu::CpuBackend;
use crate::cuda::CudaBackend;
use crate::problem::Problem;
use crate::store::Store;

/// Where a call's tensors are.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Device {
    /// Main memory.
    Cpu,
    /// The GPU with this ordinal.
    Cuda(u8),
}

/// Each device's registry, made on first use and never dropped: at exit the driver may have gone.
static REGISTRIES: [OnceLock<Box<dyn AnyRegistry>>; 257] = [const { OnceLock::new() }; 257];

static AUTOTUNE: LazyLock<bool> = LazyLock::new(|| {
    let setting = std::env::var("NAIAD_AUTOTUNE").unwrap_or_default().to_ascii_lowercase();
    matches!(setting.trim(), "1" | "true" | "on" | "yes")
});

/// Computes `problem`. With `tune` or `NAIAD_AUTOTUNE=1`, one that has no stored choice is tuned.
///
/// # Safety
/// `operands` must hold tensors on `device` that are laid out as `problem` says, and the results
/// must overlap nothing. `host` must serve the same device.
pub unsafe fn run(
    device: Device,
    problem: &Problem,
    operands: &Operands,
    host: &dyn Host,
    tune: bool,
) -> Result<()> {
    let call = Call { problem, operands, host };
    // SAFETY: the caller vouches for the call.
    unsafe { device.registry()?.run(call, tune || *AUTOTUNE) }
}

/// A problem, with what it takes to run it.
#[derive(Clone, Copy)]
struct Call<'a> {
    problem: &'a Problem,
    operands: &'a Operands,
    host: &'a dyn Host,
}

impl Device {
    fn registry(self) -> Result<&'static dyn AnyRegistry> {
        let slot = match self {
            Self::Cpu => &REGISTRIES[0],
            Self::Cuda(ordinal) => &REGISTRIES[1 + usize::from(ordinal)],
        };
        if let Some(registry) = slot.get() {
            return Ok(registry.as_ref());
        }
        let store = Store::shared();
        let registry: Box<dyn AnyRegistry> = match self {
            Self::Cpu => Box::new(Registry::new(CpuBackend::new(), store)),
            Self::Cuda(ordinal) => Box::new(Registry::new(CudaBackend::new(ordinal)?, store)),
        };
        Ok(slot.get_or_init(|| registry).as_ref())
    }
}

/// The registries of the devices that this process has used.
fn registries_in_use() -> impl Iterator<Item = &'static dyn AnyRegistry> {
    REGISTRIES.iter().filter_map(|slot| Some(slot.get()?.as_ref()))
}
