//! Loads `stand_in.cpp` in the place of CUDA's libraries, and makes calls on its devices.

use std::cell::Cell;
use std::env;
use std::ffi::c_void;
use std::ops::Range;
use std::process::Command;
use std::ptr::{self, NonNull};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use libloading::Library;
use naiad::backend::{Host, Operands};
use naiad::problem::{Operand, Problem};
use naiad::registry::{self, Device};
use naiad::{Error, Result};
use serde_json::Value;

/// The variable that may hold a `-D` option for the stand-in.
pub const DEFINITION: &str = "STAND_IN_DEFINITION";
pub const AMPERE: u8 = 14;
pub const TOO_OLD: u8 = 15;

/// The loader answers a request for a name with a library that is loaded under it already, so these
/// are what cudarc finds, even on a machine with a GPU.
static DRIVER: LazyLock<Library> = LazyLock::new(|| {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let folder = folder.path();
    // SAFETY: every test waits for this before it does anything else.
    unsafe { env::set_var("NAIAD_CACHE_DIR", "/dev/null/no-cache") };
    let [driver, compiler] = ["libcuda.so", "libnvrtc.so"].map(|name| {
        let built = Command::new("c++")
            .args(["-std=c++20", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-o"])
            .arg(folder.join(name))
            .arg(format!("-Wl,-soname,{name}"))
            .args(env::var(DEFINITION))
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/driver/stand_in.cpp"))
            .status();
        assert!(built.unwrap().success());
        // SAFETY: the library has just been built from the file above.
        unsafe { Library::new(folder.join(name)) }.unwrap()
    });
    std::mem::forget(compiler);
    driver
});

/// Calls one of the functions with which the stand-in is steered.
macro_rules! steer {
    ($name:literal($($argument:expr => $type:ty),*) -> $result:ty) => {
        // SAFETY: the signature is that of `stand_in.cpp`.
        unsafe { DRIVER.get::<extern "C" fn($($type),*) -> $result>($name).unwrap()($($argument),*) }
    };
}

#[derive(Debug, Default, Clone, Copy)]
#[repr(C)]
pub struct Counts {
    pub loaded: usize,
    pub launches: usize,
    pub overlapped: usize,
    pub tensor_maps: usize,
    pub waits: usize,
}

/// A stream, as the stand-in reads it, and the host that serves it. No address is ever read.
#[repr(C)]
pub struct Stream {
    pub is_capturing: Cell<bool>,
    workspace: Cell<[usize; 2]>,
    pub memory_bytes: usize,
    pub ordinal: u8,
    pub upcoming: Vec<Problem>,
}

impl Stream {
    /// On a Hopper that no other test uses.
    pub fn on_new_device() -> Self {
        static NEXT: AtomicU8 = AtomicU8::new(0);
        Self::on(NEXT.fetch_add(1, Relaxed))
    }

    pub fn on(ordinal: u8) -> Self {
        LazyLock::force(&DRIVER);
        let (is_capturing, workspace) = Default::default();
        Self { is_capturing, workspace, memory_bytes: usize::MAX, ordinal, upcoming: Vec::new() }
    }

    pub fn call(&self, problem: &Problem, tune: bool) -> Result<()> {
        let mut operands = Operands::default();
        for operand in [Operand::Input, Operand::Weight, Operand::Output] {
            operands[operand] = ptr::without_provenance_mut(((operand as usize + 1) << 36) + 48);
        }
        // SAFETY: the stand-in runs nothing.
        unsafe { registry::run(Device::Cuda(self.ordinal), problem, &operands, self, tune) }
    }

    pub fn counts(&self) -> Counts {
        let mut counts = Counts::default();
        steer!("stand_in_counts"(self.ordinal.into() => i32, &mut counts => *mut Counts) -> ());
        counts
    }

    /// Makes the loading of kernels fail.
    pub fn exhaust_device(&self, on: bool) {
        steer!("stand_in_exhaust"(self.ordinal.into() => i32, on => bool) -> ());
    }

    pub fn make_current(&self) {
        steer!("stand_in_select"(self.ordinal.into() => i32) -> ());
    }
}

impl Host for Stream {
    fn stream(&self) -> *mut c_void {
        ptr::from_ref(self).cast_mut().cast()
    }

    fn workspace(&self, bytes: usize) -> Result<NonNull<u8>> {
        const START: usize = 1 << 44;
        if bytes > self.memory_bytes {
            return Err(Error::OutOfMemory { bytes });
        }
        self.workspace.set([START, START + bytes]);
        Ok(NonNull::without_provenance(START.try_into().unwrap()))
    }

    fn threads(&self) -> usize {
        1
    }

    fn parallel_for(&self, count: usize, body: &(dyn Fn(Range<usize>) + Sync)) {
        body(0..count);
    }

    fn upcoming(&self) -> Vec<Problem> {
        self.upcoming.clone()
    }
}

/// The thread's device (-1 for none, less if contexts are stacked) and its capture mode.
pub fn thread_state() -> (i32, i32) {
    let device = steer!("stand_in_selected"() -> i32);
    (device, steer!("stand_in_capture_mode"() -> i32))
}

pub fn control(request: Value) -> Value {
    serde_json::from_str(&registry::control(&request.to_string()).unwrap()).unwrap()
}
