//! Joins the operators to libtorch, through the C++ shim in `csrc/`.

mod exports;
#[cfg_attr(not(feature = "tch"), allow(dead_code, reason = "some of it serves only `tch_calls`"))]
mod ffi;
mod host;
mod interception;
#[cfg(all(feature = "tch", libtorch_cuda))]
mod keep_cuda;
mod libtorch;
mod replay;
mod signature;
#[cfg(feature = "tch")]
pub(crate) mod tch_calls;
mod values;

use self::values::torch_error;
use crate::Result;

/// Sends a request to the routing of whichever copy of Naiad has registered the operators.
#[cfg(feature = "tch")]
pub(crate) fn request_routing(request: serde_json::Value) -> Result<String> {
    register()?;
    let answer = ffi::request_routing(&request.to_string());
    ffi::forget_exception();
    answer.map_err(torch_error)
}

/// Registers the operators with libtorch, unless this copy of Naiad or another has done so.
pub fn register() -> Result<()> {
    ffi::register_operators().map_err(torch_error)
}
