//! The CUDA driver, loaded on first use. Every call that can fail returns an error.

use std::ffi::{CStr, c_int};
use std::fmt::{self, Display};
use std::ptr;
use std::sync::LazyLock;
use std::time::Duration;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use super::program::Gpu;
use crate::{Error, Result};

const OLDEST_DRIVER: Version = Version { major: 12, minor: 0 };
const OLDEST_CAPABILITY: u32 = 80;

/// Calls a function of the driver, which must have been loaded, and names it if it fails.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::cuda::driver::check(
            stringify!($function),
            cudarc::driver::sys::$function($($argument),*),
        )
    };
}
pub(super) use call;

#[inline]
pub(super) fn check(function: &str, status: CUresult) -> Result<()> {
    match status {
        CUresult::CUDA_SUCCESS => Ok(()),
        _ => Err(failure(function, status)),
    }
}

#[cold]
fn failure(function: &str, status: CUresult) -> Error {
    let mut name = c"an unknown error".as_ptr();
    let mut known = ptr::null();
    // SAFETY: the driver has just answered. It gives a static string, or null.
    let name = unsafe {
        if sys::cuGetErrorName(status, &mut known) == CUresult::CUDA_SUCCESS {
            name = known;
        }
        CStr::from_ptr(name)
    };
    Error::Cuda(format!("{function} failed with {}", name.to_string_lossy()))
}

/// A release of CUDA.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    /// A driver runs code from compilers up to its own major version.
    pub major: c_int,
    /// The release within it.
    pub minor: c_int,
}

impl Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}", self.major, self.minor)
    }
}

/// Starts the driver, and gives the latest CUDA that it supports.
pub fn version() -> Result<Version> {
    static STARTED: LazyLock<Result<Version>> = LazyLock::new(start);
    STARTED.clone()
}

fn start() -> Result<Version> {
    let fix = "Install an NVIDIA driver for CUDA 12 or later (in a container, pass the GPU in), \
               or use tensors on the CPU";
    let unusable = |reason: String| Error::Cuda(format!("{reason}. {fix}"));
    // SAFETY: loading the driver runs only its own initialisers.
    if !unsafe { sys::is_culib_present() } {
        return Err(unusable("the NVIDIA driver's libcuda.so.1 was not found".into()));
    }
    let mut number = 0;
    // SAFETY: the library is there, and every driver has these functions.
    unsafe { call!(cuInit(0)).and_then(|()| call!(cuDriverGetVersion(&mut number))) }
        .map_err(|error| unusable(format!("the NVIDIA driver did not start: {error}")))?;
    let version = Version { major: number / 1000, minor: number % 1000 / 10 };
    // cudarc panics at a missing function. All that Naiad calls are in this release.
    if version < OLDEST_DRIVER {
        return Err(unusable(format!("the NVIDIA driver supports only CUDA {version}")));
    }
    Ok(version)
}

/// The number of visible GPUs.
pub fn device_count() -> Result<u8> {
    version()?;
    let mut count = 0;
    // SAFETY: the driver has started.
    unsafe { call!(cuDeviceGetCount(&mut count)) }?;
    Ok(u8::try_from(count).unwrap_or(u8::MAX))
}

/// A GPU that Naiad can run on. Describing one takes none of its memory.
#[derive(Debug)]
pub(super) struct Device {
    handle: sys::CUdevice,
    pub name: String,
    pub gpu: Gpu,
    pub l2_bytes: usize,
}

impl Device {
    pub fn new(ordinal: u8) -> Result<Self> {
        version()?;
        let (mut handle, mut name) = (0, [0u8; 256]);
        // SAFETY: the driver has started, and the name's buffer is as long as is said.
        unsafe {
            call!(cuDeviceGet(&mut handle, ordinal.into()))?;
            call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int, handle))?;
        }
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy();
        let read = |attribute| {
            let mut value = 0;
            // SAFETY: the handle is the driver's.
            unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, handle)) }?;
            Ok(value as usize)
        };
        let major = read(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = read(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let gpu = Gpu {
            capability: (10 * major + minor) as u32,
            multiprocessors: read(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: read(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
        };
        if gpu.capability < OLDEST_CAPABILITY {
            return Err(Error::Cuda(format!(
                "{name} has compute capability {major}.{minor}, and Naiad needs 8.0 (Ampere) or \
                 later. Use a newer GPU, or tensors on the CPU"
            )));
        }
        let l2_bytes = read(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?;
        Ok(Self { handle, name: name.into(), gpu, l2_bytes })
    }

    /// The context that libtorch uses too. It is never released.
    pub fn primary_context(&self) -> Result<Context> {
        let mut context = ptr::null_mut();
        // SAFETY: the handle is the driver's.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut context, self.handle)) }?;
        Ok(Context(context))
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Context(sys::CUcontext);

// SAFETY: a context may be current in any number of threads.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// Makes the context current, on a thread that may have another or none.
    #[inline]
    pub fn enter(self) -> Result<Current> {
        let mut current = ptr::null_mut();
        // SAFETY: the context is retained for good.
        unsafe {
            call!(cuCtxGetCurrent(&mut current))?;
            if current != self.0 {
                call!(cuCtxPushCurrent_v2(self.0))?;
            }
        }
        Ok(Current { replaced: (current != self.0).then_some(current) })
    }
}

/// Proof that a context is current. Dropping it leaves the thread as it was found.
pub(super) struct Current {
    replaced: Option<sys::CUcontext>,
}

impl Current {
    /// Whether launches on the stream go into a graph. If the driver cannot say, they may.
    #[inline]
    pub fn is_capturing(&self, stream: sys::CUstream) -> bool {
        use sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE as NONE;
        let mut status = NONE;
        // SAFETY: hosts give live streams.
        let outcome = unsafe { sys::cuStreamIsCapturing(stream, &mut status) };
        outcome != CUresult::CUDA_SUCCESS || status != NONE
    }

    /// Lets this thread load code and wait for its own events while any thread captures a graph.
    pub fn relax(&self) -> Result<Relaxed> {
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: this changes only a setting of the thread.
        unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) }?;
        Ok(Relaxed(mode))
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        if self.replaced.is_some() {
            let mut popped = ptr::null_mut();
            // SAFETY: `enter` pushed a context on this thread, which a pointer cannot leave.
            unsafe { sys::cuCtxPopCurrent_v2(&mut popped) };
        }
    }
}

/// Restores the thread's capture mode when dropped.
pub(super) struct Relaxed(sys::CUstreamCaptureMode);

impl Drop for Relaxed {
    fn drop(&mut self) {
        // SAFETY: this changes only a setting of the thread.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut self.0) };
    }
}

/// A point in a stream, with the GPU's time there.
pub(super) struct Event(sys::CUevent);

impl Event {
    pub fn new(_: &Current) -> Result<Self> {
        let mut event = ptr::null_mut();
        // SAFETY: a context is current.
        unsafe { call!(cuEventCreate(&mut event, 0)) }?;
        Ok(Self(event))
    }

    pub fn record(&self, stream: sys::CUstream) -> Result<()> {
        // SAFETY: the event is live, and hosts give live streams.
        unsafe { call!(cuEventRecord(self.0, stream)) }
    }

    /// Waits for this event, and gives the time since an earlier one.
    pub fn wait_since(&self, start: &Self) -> Result<Duration> {
        type Elapsed = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> CUresult;
        let mut milliseconds = 0.0;
        // SAFETY: both events are live, and the signature is that of `cuda.h`. cudarc declares only
        // the function's second version, which drivers before CUDA 12.8 lack.
        unsafe {
            call!(cuEventSynchronize(self.0))?;
            let elapsed = sys::culib().get::<Elapsed>("cuEventElapsedTime");
            let elapsed = elapsed.map_err(|error| Error::Cuda(error.to_string()))?;
            check("cuEventElapsedTime", elapsed(&mut milliseconds, start.0, self.0))?;
        }
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is live. One that is still queued is freed when it is reached.
        unsafe { sys::cuEventDestroy_v2(self.0) };
    }
}
