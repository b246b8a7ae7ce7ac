//! Checks the operators' arguments, and turns them into the engine's problems.
//!
//! A call takes two steps. `check` refuses bad input and chooses the result's layout; the shim
//! allocates the result; `job` then describes the work. Errors name arguments as the schemas do, and
//! the shim adds the operator's name.

pub mod backward;
pub mod conv;
pub mod epilogue_grad;
pub mod matmul;
#[cfg(test)]
mod tests;
mod view;

use std::fmt::Display;

use crate::backend::Operands;
use crate::bridge::ffi::{DeviceKind, Settings, TensorView, Work};
use crate::problem::{Activation, DType, Numerics, Operand, Problem};
use crate::registry::{Arena, Device};
use crate::{Error, Result};

/// The largest size, stride, padding, dilation or number of rows.
const MAX_SIZE: i64 = i32::MAX as i64;
/// A tensor has at most 2 to this power of elements, so that no offset or byte count overflows.
const MAX_ELEMENTS_LOG2: u32 = 40;

/// A checked call, ready for the registry.
pub struct Job {
    pub device: Device,
    pub problem: Problem,
    pub operands: Operands,
}

impl Job {
    /// The work of `problem` on `tensors`, the first of which gives the device.
    fn new(problem: Problem, tensors: &[(Operand, &TensorView)]) -> Self {
        let mut operands = Operands::default();
        for &(operand, tensor) in tensors {
            operands[operand] = tensor.data as *mut _;
        }
        Self { device: device_of(tensors[0].1), problem, operands }
    }
}

/// The memory of a contiguous tensor of one dimension.
pub fn arena(view: &TensorView) -> Result<Arena> {
    let dtype = view::Named { name: "arena", view }.dtype()?;
    let ([elements], [1]) = (view.sizes, view.strides) else {
        return Err(refusal("arena", "strides [1]", format_args!("{:?}", view.strides)));
    };
    let bytes = view.capacity.min(dtype.bytes().saturating_mul(*elements as usize));
    Ok(Arena { device: device_of(view), dtype, start: view.data as *mut u8, bytes })
}

fn device_of(tensor: &TensorView) -> Device {
    match tensor.device {
        DeviceKind::Cuda => Device::Cuda(tensor.device_index as u8),
        _ => Device::Cpu,
    }
}

#[cold]
fn refusal(argument: &'static str, expected: impl Display, actual: impl Display) -> Error {
    Error::Argument { argument, expected: expected.to_string(), actual: actual.to_string() }
}

fn parse_activation(name: &[u8]) -> Result<Activation> {
    Activation::ALL.into_iter().find(|known| known.name().as_bytes() == name).ok_or_else(|| {
        let names = Activation::ALL.map(Activation::name).join(", ");
        let name = String::from_utf8_lossy(name);
        refusal("activation", format_args!("one of {names}"), format_args!("{name:?}"))
    })
}

fn numerics(dtype: DType, settings: &Settings) -> Numerics {
    Numerics { dtype, tf32: settings.tf32, deterministic: settings.deterministic }
}

/// Refuses a shape that is past the limits. A size of 0 excuses none of the others.
fn check_limits(argument: &'static str, whose: &str, shape: &[i64]) -> Result<()> {
    let elements = shape.iter().try_fold(1i64, |elements, &size| {
        (0..=MAX_SIZE).contains(&size).then(|| elements.saturating_mul(size.max(1)))
    });
    if elements.is_some_and(|elements| elements <= 1 << MAX_ELEMENTS_LOG2) {
        return Ok(());
    }
    let expected =
        format!("{whose} with sizes from 0 to 2^31 - 1 and at most 2^{MAX_ELEMENTS_LOG2} elements");
    Err(refusal(argument, expected, format_args!("{shape:?}")))
}

/// What is left to do for a result of this shape, made from these two tensors.
fn work(result: &[i64], factors: [&TensorView; 2]) -> Work {
    if result.contains(&0) || factors[0].device == DeviceKind::Meta {
        Work::Nothing
    } else if factors.iter().any(|factor| factor.sizes.contains(&0)) {
        Work::EmptySum
    } else {
        Work::Kernel
    }
}
