//! Joins the engine to libtorch, through the C++ shim in `csrc/`.

mod exports;
pub(crate) mod ffi;
mod host;

use std::ffi::c_void;

use crate::{Error, Result};
use ffi::{Value, ValueKind};

/// Registers the operators with libtorch, unless this copy of Naiad or another has done so.
pub fn register() -> Result<()> {
    ffi::register_operators().map_err(torch_error)
}

/// An argument of [`call`].
#[derive(Debug, Clone, Copy)]
pub enum Argument<'a> {
    /// An optional argument that is left out.
    None,
    /// An `at::Tensor*`, which is what `tch::Tensor::as_ptr` gives. Borrowed.
    Tensor(*const c_void),
    /// An `int` or `SymInt`.
    Int(i64),
    /// An `int[]` or `SymInt[]`.
    Ints(&'a [i64]),
    /// A `str`.
    Text(&'a str),
}

/// Calls the operator `name`, such as `triton::linear`, through libtorch's dispatcher.
///
/// The result is an `at::Tensor*` from `new`, for `tch::Tensor::from_ptr` to own.
///
/// # Safety
/// Each [`Argument::Tensor`] must point to a live `at::Tensor`.
pub unsafe fn call<const N: usize>(name: &str, arguments: [Argument; N]) -> Result<*mut c_void> {
    let none = Value { kind: ValueKind::None, tensor: 0, integer: 0, integers: &[], text: "" };
    let values = arguments.map(|argument| match argument {
        Argument::None => Value { ..none },
        Argument::Tensor(at) => Value { kind: ValueKind::Tensor, tensor: at as usize, ..none },
        Argument::Int(integer) => Value { kind: ValueKind::Int, integer, ..none },
        Argument::Ints(integers) => Value { kind: ValueKind::Ints, integers, ..none },
        Argument::Text(text) => Value { kind: ValueKind::Text, text, ..none },
    });
    // SAFETY: the caller vouches for the tensors, and the dispatcher checks the values' types.
    let result = unsafe { ffi::call_operator(name, &values) };
    result.map(|tensor| tensor as *mut c_void).map_err(torch_error)
}

fn torch_error(exception: cxx::Exception) -> Error {
    Error::Torch(exception.what().into())
}
