//! The engine's host, made of libtorch's stream, allocator and thread pool.

use std::any::Any;
use std::ffi::c_void;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::NonNull;
use std::sync::{Mutex, PoisonError};

use super::ffi::{self, Frame};
use super::values::torch_error;
use crate::backend::Host;
use crate::problem::Problem;
use crate::{Error, Result};

// From libtorch's stable C interface, where 0 is success. `at::parallel_for` is a template, which
// would be serial unless the shim were built with libtorch's own OpenMP.
unsafe extern "C" {
    safe fn torch_get_num_threads(threads: &mut u32) -> i32;
    fn torch_parallel_for(
        begin: i64,
        end: i64,
        grain: i64,
        body: unsafe extern "C" fn(i64, i64, *mut c_void),
        context: *mut c_void,
    ) -> i32;
}

pub struct TorchHost<'a> {
    frame: &'a Frame,
    stream: usize,
    upcoming: &'a dyn Fn() -> Vec<Problem>,
    pub carve_out: usize,
}

impl<'a> TorchHost<'a> {
    /// For the frame of a kernel.
    pub fn new(frame: &'a Frame, upcoming: &'a dyn Fn() -> Vec<Problem>) -> Result<Self> {
        Ok(Self { frame, stream: ffi::stream(frame).map_err(torch_error)?, upcoming, carve_out: 0 })
    }
}

impl Host for TorchHost<'_> {
    fn stream(&self) -> *mut c_void {
        self.stream as *mut c_void
    }

    fn workspace(&self, bytes: usize) -> Result<NonNull<u8>> {
        // libtorch answers a request for nothing with null.
        let block = ffi::workspace(self.frame, bytes.max(1));
        block.ok().and_then(NonNull::new).ok_or(Error::OutOfMemory { bytes })
    }

    fn threads(&self) -> usize {
        let mut threads = 1;
        torch_get_num_threads(&mut threads);
        threads as usize
    }

    fn parallel_for(&self, count: usize, body: &(dyn Fn(Range<usize>) + Sync)) {
        let shared = Loop { body, panic: Mutex::new(None) };
        let context = (&raw const shared).cast_mut().cast();
        // SAFETY: `shared` is `Sync`, and outlives the call, which returns when every range is done.
        let status = unsafe { torch_parallel_for(0, count as i64, 1, Loop::run_range, context) };
        if let Some(panic) = shared.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
            resume_unwind(panic);
        }
        assert_eq!(status, 0, "libtorch's thread pool failed");
    }

    fn carve_out(&self) -> usize {
        self.carve_out
    }

    fn upcoming(&self) -> Vec<Problem> {
        (self.upcoming)()
    }
}

/// A parallel loop. It carries a panic past libtorch's frames, back to the calling thread.
struct Loop<'a> {
    body: &'a (dyn Fn(Range<usize>) + Sync),
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Loop<'_> {
    /// # Safety
    /// `context` must point to a live `Loop`.
    unsafe extern "C" fn run_range(begin: i64, end: i64, context: *mut c_void) {
        // SAFETY: passed on to the caller.
        let this = unsafe { &*context.cast::<Self>() };
        let range = begin as usize..end as usize;
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| (this.body)(range))) {
            *this.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
        }
    }
}
