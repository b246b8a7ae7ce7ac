//! From a problem to a running plan, on any device. `docs/tuning.md` describes how one is chosen.

mod choices;
mod control;
mod devices;
mod exchange;
mod keys;
mod plans;
mod shapes;
mod summary;
#[cfg(test)]
mod tests;
mod tuner;
mod validate;

use std::sync::LazyLock;

pub use control::control;
pub use devices::Device;

use self::shapes::Shape;
use crate::backend::{Host, Operands};
use crate::problem::{DType, MAX_ALIGNMENT, Problem};
use crate::{Error, Result};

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
    let tune = (tune || *AUTOTUNE) && problem.is_tunable();
    // SAFETY: the caller vouches for the call.
    unsafe { device.registry()?.run(call, tune) }
}

/// Memory that stands in for a problem's tensors. It should hold random values: zeros run faster.
#[derive(Debug, Clone, Copy)]
pub struct Arena {
    /// Where it is.
    pub device: Device,
    /// The type of its values.
    pub dtype: DType,
    /// Its first byte.
    pub start: *mut u8,
    /// Its length.
    pub bytes: usize,
}

/// Tunes the shape on one line of a recording, unless it has a stored choice.
///
/// # Safety
/// `arena` must be live memory that may be overwritten, and `host` must serve its device.
pub unsafe fn tune_recorded(line: &str, arena: Arena, host: &dyn Host) -> Result<()> {
    let shape = Shape::parse(line)?;
    let (operands, bytes) = shape.lay_out(arena.start);
    let (device, dtype) = (shape.device, shape.problem.numerics().dtype);
    let is_aligned = arena.start.addr().is_multiple_of(MAX_ALIGNMENT);
    if (device, dtype) != (arena.device.into(), arena.dtype) || bytes > arena.bytes || !is_aligned {
        return Err(Error::Argument {
            argument: "arena",
            expected: format!("{bytes} aligned bytes of {dtype:?} on {device:?}"),
            actual: format!("{arena:?}"),
        });
    }
    let call = Call { problem: &shape.problem, operands: &operands, host };
    // SAFETY: the problem is valid, and its tensors lie apart within the arena.
    unsafe { arena.device.registry()?.tune(call, shape.sizes) }
}

/// A problem, with what it takes to run it.
#[derive(Clone, Copy)]
struct Call<'a> {
    problem: &'a Problem,
    operands: &'a Operands,
    host: &'a dyn Host,
}
