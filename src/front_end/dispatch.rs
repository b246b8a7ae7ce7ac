//! Calls an operator through libtorch's dispatcher, with `tch`'s tensors.

use tch::Tensor;

use crate::{Result, bridge};

/// An argument of [`call`].
#[derive(Clone, Copy)]
pub enum Argument<'a> {
    Tensor(Option<&'a Tensor>),
    Int(i64),
    Ints(&'a [i64]),
    Text(&'a str),
}

impl<'a> From<&'a Tensor> for Argument<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self::Tensor(Some(tensor))
    }
}

impl<'a> From<Option<&'a Tensor>> for Argument<'a> {
    fn from(tensor: Option<&'a Tensor>) -> Self {
        Self::Tensor(tensor)
    }
}

/// Calls the operator `name` with every argument of its schema, in order.
pub fn call<const N: usize>(name: &str, arguments: [Argument; N]) -> Result<Tensor> {
    let arguments = arguments.map(|argument| match argument {
        Argument::Tensor(Some(tensor)) => bridge::Argument::Tensor(tensor.as_ptr().cast()),
        Argument::Tensor(None) => bridge::Argument::None,
        Argument::Int(integer) => bridge::Argument::Int(integer),
        Argument::Ints(integers) => bridge::Argument::Ints(integers),
        Argument::Text(text) => bridge::Argument::Text(text),
    });
    // SAFETY: a `Tensor` owns an `at::Tensor`, and each is borrowed for the whole call.
    let result = unsafe { bridge::call(name, arguments) }?;
    // SAFETY: this `at::Tensor` is from `new` and has no other owner. `Tensor` will `delete` it.
    Ok(unsafe { Tensor::from_ptr(result.cast()) })
}
