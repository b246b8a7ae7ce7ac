//! Loads `stand_in.cpp` in the place of CUDA's libraries, and makes calls on its devices.

use std::cell::Cell;
use std::ffi::{OsStr, c_void};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::ptr::{self, NonNull};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::{env, fs, thread};

use libloading::Library;
use naiad::backend::{Host, Invocation, Operands};
use naiad::problem::{Operand, Problem};
use naiad::registry::{self, Device};
use naiad::{Error, Result};
use serde_json::Value;

/// The variable that may hold a `-D` option for the stand-in.
pub const DEFINITION: &str = "STAND_IN_DEFINITION";
/// The variable that marks a process of [`in_new_process`].
const CHILD: &str = "STAND_IN_CHILD";
pub const AMPERE: u8 = 14;
pub const TOO_OLD: u8 = 15;
/// Of capabilities 12.1 and 13.0, which the compiler does not know.
pub const TOO_NEW: [u8; 2] = [30, 31];

/// The stand-in, built once for each text and option.
pub static LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| {
    let (source, definition) = (include_str!("stand_in.cpp"), env::var(DEFINITION).ok());
    let digest = BuildHasherDefault::<DefaultHasher>::new().hash_one((source, &definition));
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("driver-{digest:016x}"));
    let library = folder.join("libnvrtc.so.13");
    if !library.exists() {
        fs::create_dir_all(&folder).unwrap();
        let unfinished = tempfile::NamedTempFile::new_in(&folder).unwrap().into_temp_path();
        let built = Command::new("c++")
            .args(["-std=c++20", "-shared", "-fPIC", "-Wl,-Bsymbolic,-soname,libcuda.so.1", "-o"])
            .arg(&unfinished)
            .args(definition)
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/driver/stand_in.cpp"))
            .status();
        assert!(built.unwrap().success());
        unfinished.persist(&library).unwrap();
    }
    library
});

/// The loader answers a request for a name with a library that is loaded under it already, so this
/// is the driver that Naiad finds, even on a machine with a GPU.
static DRIVER: LazyLock<Library> = LazyLock::new(|| {
    if !is_child() {
        // SAFETY: every test waits for this before it does anything else.
        unsafe {
            env::set_var("NAIAD_CACHE_DIR", "/dev/null/no-cache");
            env::set_var("NAIAD_NVRTC_DIR", LIBRARY.parent().unwrap());
        }
    }
    // SAFETY: the library has been built from `stand_in.cpp`.
    unsafe { Library::new(&*LIBRARY) }.unwrap()
});

pub fn is_child() -> bool {
    env::var_os(CHILD).is_some()
}

/// Libraries and settings are read once in a process, so this runs the present test again with
/// other `variables`.
pub fn in_new_process(variables: &[(&str, &dyn AsRef<OsStr>)]) {
    LazyLock::force(&DRIVER);
    let output = Command::new(env::current_exe().unwrap())
        .args([thread::current().name().unwrap(), "--exact"])
        .env(CHILD, "1")
        .envs(variables.iter().map(|(name, value)| (name, value.as_ref())))
        .output();
    let Output { status, stdout, .. } = output.unwrap();
    let report = String::from_utf8(stdout).unwrap();
    assert!(status.success() && report.contains("ok. 1 passed"), "{status}: {report}");
}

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
    pub ordinal: u8,
    /// Whether it was made in the device's green context.
    pub is_green: bool,
    /// Whether the host gives the null stream in its place.
    pub is_null: bool,
    pub memory_bytes: usize,
    pub carve_out: usize,
    pub upcoming: Vec<Problem>,
}

impl Stream {
    /// On a Hopper that no other test uses.
    pub fn on_new_device() -> Self {
        static NEXT: AtomicU8 = AtomicU8::new(0);
        let mut hoppers = (0..AMPERE).chain(TOO_OLD + 1..TOO_NEW[0]);
        Self::on(hoppers.nth(NEXT.fetch_add(1, Relaxed).into()).unwrap())
    }

    pub fn on(ordinal: u8) -> Self {
        LazyLock::force(&DRIVER);
        let (is_capturing, workspace, is_green, is_null, upcoming) = Default::default();
        let memory_bytes = usize::MAX;
        Self {
            is_capturing,
            workspace,
            ordinal,
            is_green,
            is_null,
            memory_bytes,
            carve_out: 0,
            upcoming,
        }
    }

    pub fn call(&self, problem: &Problem, tune: bool) -> Result<()> {
        let mut operands = Operands::default();
        for operand in [Operand::Input, Operand::Weight, Operand::Output] {
            operands[operand] = ptr::without_provenance_mut(((operand.index() + 1) << 36) + 48);
        }
        // SAFETY: the stand-in runs nothing.
        let call = unsafe { Invocation::new(problem, &operands, self) };
        registry::run(Device::Cuda(self.ordinal), call, tune)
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

    /// Destroys the device's green context, and makes another with the same handle.
    pub fn make_green_context(&self, multiprocessors: i32) {
        steer!("stand_in_make_green"(self.ordinal.into() => i32, multiprocessors => i32) -> ());
    }

    pub fn make_green_context_current(&self) {
        steer!("stand_in_select_green"(self.ordinal.into() => i32) -> ());
    }

    /// Makes `cuStreamGetCtx` refuse the streams of green contexts, as it did at first.
    pub fn hide_green_streams(&self) {
        steer!("stand_in_hide_green_streams"(self.ordinal.into() => i32) -> ());
    }

    pub fn green_launches(&self) -> usize {
        steer!("stand_in_green_launches"(self.ordinal.into() => i32) -> usize)
    }

    /// The blocks of the green context's latest launch.
    pub fn green_grid(&self) -> usize {
        steer!("stand_in_green_grid"(self.ordinal.into() => i32) -> usize)
    }

    /// Passes time on the device, as a kernel of another library would.
    pub fn occupy(&self, microseconds: f64) {
        steer!("stand_in_occupy"(self.ordinal.into() => i32, microseconds / 1e3 => f64) -> ());
    }

    /// While it lags, the device reaches no event.
    pub fn lag(&self, on: bool) {
        steer!("stand_in_lag"(self.ordinal.into() => i32, on => bool) -> ());
    }

    pub fn make_current(&self) {
        steer!("stand_in_select"(self.ordinal.into() => i32) -> ());
    }
}

impl Host for Stream {
    fn stream(&self) -> *mut c_void {
        if self.is_null { ptr::null_mut() } else { ptr::from_ref(self).cast_mut().cast() }
    }

    fn carve_out(&self) -> usize {
        self.carve_out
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

/// While they are held, compiles end only by being cancelled.
pub fn hold_compiles(on: bool) {
    steer!("stand_in_hold_compiles"(on => bool) -> ());
}

pub fn compiles_under_way() -> i32 {
    steer!("stand_in_compiles_under_way"() -> i32)
}

pub fn control(request: Value) -> Value {
    serde_json::from_str(&registry::control(&request.to_string()).unwrap()).unwrap()
}
