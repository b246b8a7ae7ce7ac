//! The functions that the C++ shim calls.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::ffi::{self, Frame, RawFormula, RawValue, Registration};
use super::host::TorchHost;
use super::interception::AtenCall;
use super::libtorch::Libtorch;
use super::replay::{Journal, KernelCall};
use super::values::{self, Reference};
use crate::backend::Invocation;
use crate::ops::{self, Backward, Framework, Location, Named, Operator, refusal};
use crate::registry::{self, Arena};
use crate::report::report;
use crate::routing::{self, Mode};
use crate::{Error, Result};

pub fn registrations() -> Vec<Registration> {
    let registration = |operator: &Operator| {
        let mask = |names: &[&str]| {
            let arguments = operator.arguments().iter().rev();
            arguments.fold(0, |mask, name| mask << 1 | u32::from(names.contains(name)))
        };
        Registration {
            schema: format!("triton::{}", operator.schema),
            name: format!("triton::{}", operator.reported_as.unwrap_or(operator.name())),
            biases: mask(Operator::BIASES),
            unused: mask(operator.unused),
            autocast: operator.uncast.map_or(0, |names| !mask(names)),
        }
    };
    ops::operators().map(registration).collect()
}

/// # Safety
/// The arguments' tensors must be live. Unless it `differentiates`, the frame must be a kernel's.
pub unsafe fn perform(
    frame: &Frame,
    index: usize,
    differentiates: bool,
    arguments: &[RawValue],
) -> Result<Vec<usize>> {
    for_the_shim(|| {
        let invoke = |journal: Option<&RefCell<Journal>>| {
            let operator = ops::operators().nth(index).expect("it has been registered");
            // SAFETY: passed on to the caller.
            let read = unsafe { values::read_all(frame, arguments) }?;
            let call = Some((operator, &read[..]));
            let framework = Libtorch { frame, call, may_tune: true, journal };
            operator.invoke(&framework, &read, differentiates)
        };
        if differentiates {
            return invoke(None).map(values::give);
        }
        let framework = Libtorch::without_call(frame);
        let head = KernelCall::head(framework.precision()?, index as i64);
        // SAFETY: passed on to the caller.
        let call = unsafe { KernelCall::of_raw(&[head], frame, arguments) }?;
        let allocate = |sizes: &[i64], dtype, channels_last| {
            let tensor = Reference::allocate(frame, sizes, dtype, channels_last)?;
            let address = tensor.address();
            Ok((tensor, address))
        };
        match call.replay(&framework, allocate)? {
            Some(results) => {
                Ok(results.into_iter().map(|it| it.map_or(0, Reference::give)).collect())
            }
            None => call.record(|journal| invoke(Some(journal))).map(values::give),
        }
    })
}

/// # Safety
/// Each tensor must carry a reference.
pub unsafe fn gradients(
    frame: &Frame,
    formula: &RawFormula,
    grads: Vec<usize>,
    saved: Vec<usize>,
    needs: u32,
) -> Result<Vec<usize>> {
    for_the_shim(|| {
        // SAFETY: passed on to the caller.
        let [grads, saved] = [grads, saved].map(|tensors| unsafe { values::take(frame, tensors) });
        let backward = Backward { grads: grads?, saved: saved?, needs };
        formula.0(&Libtorch::without_call(frame), backward).map(values::give)
    })
}

/// Tunes one line of a recording, on tensors that are cut from `arena`.
///
/// # Safety
/// `arena` must be a live tensor that may be overwritten, and the frame a kernel's on its device.
pub unsafe fn tune(frame: &Frame, arena: usize, shape: &[u8]) -> Result<()> {
    for_the_shim(|| {
        // SAFETY: passed on to the caller.
        let tensor = unsafe { Reference::share(arena) };
        let tensor = tensor.ok_or_else(|| refusal("arena", "a tensor", "none"))?.describe(frame)?;
        let dtype = Named { name: "arena", place: 0, tensor: &tensor }.check_type()?;
        let (&[elements], [1], Location::Memory(device)) =
            (&tensor.sizes[..], &tensor.strides[..], tensor.location)
        else {
            return Err(refusal("arena", "strides [1]", format_args!("{:?}", &tensor.strides[..])));
        };
        let bytes = tensor.capacity.min(dtype.bytes().saturating_mul(elements as usize));
        let arena = Arena { device, dtype, start: tensor.data as *mut u8, bytes };
        let (problem, operands, sizes) =
            registry::place_recorded(&String::from_utf8_lossy(shape), arena)?;
        let host = TorchHost::new(frame, &Vec::new)?;
        // SAFETY: the problem's tensors lie apart within the arena, for which the caller vouches.
        registry::tune(device, unsafe { Invocation::new(&problem, &operands, &host) }, sizes)
    })
}

pub fn control(request: &str) -> Result<String> {
    for_the_shim(|| registry::control(request))
}

pub fn routing(request: &str) -> Result<String> {
    for_the_shim(|| routing::answer(request, install))
}

fn install() -> Result<()> {
    ffi::intercept_aten().map_err(values::torch_error)
}

pub fn follow_environment() {
    let mode = Mode::of_environment();
    match for_the_shim(|| if mode == Mode::Off { Ok(()) } else { install() }) {
        Ok(()) => mode.select(),
        Err(error) => report!(Warning, "ignoring NAIAD_ENABLE: {error}"),
    }
}

pub fn is_enabled() -> bool {
    routing::mode() != Mode::Off
}

pub fn aten_index(name: &str) -> Result<usize> {
    let mut operators = (0..).map_while(ops::aten_operator);
    let index = operators.position(|aten| aten.operator.name() == name);
    index.ok_or_else(|| Error::Internal(format!("aten::{name} is not known")))
}

/// Gives Naiad's results, or none if it has had PyTorch's kernel run.
///
/// # Safety
/// As for [`AtenCall::new`].
pub unsafe fn intercept(frame: &Frame, index: usize, arguments: &[RawValue]) -> Result<Vec<usize>> {
    for_the_shim(|| {
        let operator = ops::aten_operator(index).expect("it has been looked up");
        // SAFETY: passed on to the caller.
        let call = unsafe { AtenCall::new(frame, (index, operator), arguments) }?;
        routing::route(&call)?;
        Ok(values::give(call.results.take()))
    })
}

/// Turns a panic, which would abort the process at the bridge, into an error. Where libtorch's own
/// exception caused the failure, leaves that for the shim to raise again.
fn for_the_shim<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    let outcome = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied());
        Err(Error::Internal(text.unwrap_or("a panic with no message").into()))
    });
    if !matches!(outcome, Ok(_) | Err(Error::Torch(_) | Error::OutOfMemory { .. })) {
        ffi::forget_exception();
    }
    outcome
}
