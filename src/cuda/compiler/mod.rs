//! NVRTC, which turns a kernel's source into a cubin and needs no GPU.

mod locate;
mod output;

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::PathBuf;
use std::ptr;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use cudarc::nvrtc::sys::{self, nvrtcProgram, nvrtcResult};

pub use output::Compiled;

use super::driver::Version;
use super::program::Kernel;
use super::sources::FILES;
use crate::report::report;
use crate::store::{Key, Shelf, Store};
use crate::{Error, Result, waiting};

/// The first with C++20 and with conversions that saturate. No build of PyTorch has 12.0.
const OLDEST: Version = Version { major: 12, minor: 1 };
const FIRST_WITH_MINIMAL: Version = Version { major: 12, minor: 4 };
const FIRST_WITH_OWN_CACHE: Version = Version { major: 12, minor: 9 };

static COMPILES: AtomicUsize = AtomicUsize::new(0);

/// How many kernels this process has compiled.
pub fn compiles() -> usize {
    COMPILES.load(Relaxed)
}

/// The process's NVRTC. Any number of threads may compile at once.
#[derive(Debug)]
pub struct Compiler {
    /// Its release.
    pub version: Version,
    /// The library's file.
    pub path: String,
    /// The digest of the compiler and of every header.
    digest: Key,
}

impl Compiler {
    /// Loads NVRTC: from `NAIAD_NVRTC_DIR`, from beside libtorch, or from the loader's path.
    pub fn get() -> Result<&'static Self> {
        static LOADED: LazyLock<Result<Compiler>> = LazyLock::new(Compiler::load);
        LOADED.as_ref().map_err(Error::clone)
    }

    fn load() -> Result<Self> {
        let missing = || {
            Error::Cuda(
                "NVRTC (libnvrtc.so.12 or .13) was not found. It comes with the CUDA builds of \
                 PyTorch: install one, or set NAIAD_NVRTC_DIR to a folder that has it"
                    .into(),
            )
        };
        locate::preload();
        let mut version = Version { major: 0, minor: 0 };
        // SAFETY: cudarc is asked for the library only if it is there, and for the function too.
        let path: PathBuf = unsafe {
            let library = sys::is_culib_present().then(|| sys::culib()).ok_or_else(missing)?;
            let function = library.get::<*const c_void>("nvrtcVersion").map_err(|_| missing())?;
            check(sys::nvrtcVersion(&mut version.major, &mut version.minor))?;
            locate::file_of(*function).unwrap_or_default()
        };
        // Patch releases report the same version.
        let build = format!("{version} {}", path.metadata().map_or(0, |facts| facts.len()));
        let path = path.display().to_string();
        // cudarc panics at a missing function. All that Naiad calls are in this release.
        if version < OLDEST {
            return Err(Error::Cuda(format!(
                "{path} is NVRTC {version}, and Naiad needs {OLDEST} or later. Put a folder with a \
                 newer libnvrtc.so first in LD_LIBRARY_PATH"
            )));
        }
        let headers = FILES.iter().flat_map(|&(name, text)| [name, text]);
        Ok(Self { version, path, digest: Key::new(headers.chain([build.as_str()])) })
    }

    /// Compiles for an architecture such as `sm_90a`. An error holds the compiler's log.
    pub fn compile(&self, kernel: &Kernel, architecture: &str) -> Result<Compiled> {
        let began = Instant::now();
        let compiled = Program::new(kernel)?.compile(&self.options(architecture));
        let name = &kernel.name;
        let compiled = compiled.map_err(|error| {
            let version = self.version;
            Error::Compile(format!("NVRTC {version} failed on {name} for {architecture}: {error}"))
        })?;
        COMPILES.fetch_add(1, Relaxed);
        waiting::note(began.elapsed());
        report!(
            Info,
            "compiled {name} for {architecture} in {:.2?}: {} registers{}",
            began.elapsed(),
            compiled.registers(),
            compiled.flaw().map_or(String::new(), |flaw| format!(", {}", flaw.text)),
        );
        Ok(compiled)
    }

    /// As [`Compiler::compile`], unless the store has the result.
    pub(crate) fn fetch(&self, kernel: &Kernel, arch: &str, store: &Store) -> Result<Compiled> {
        let key = self.key(kernel, arch);
        if let Some(found) = store.read(Shelf::Kernels, &key).and_then(|it| Compiled::decode(&it)) {
            return Ok(found);
        }
        let compiled = self.compile(kernel, arch)?;
        store.offer(Shelf::Kernels, &key, &compiled.encode());
        Ok(compiled)
    }

    fn key(&self, kernel: &Kernel, architecture: &str) -> Key {
        let options = self.options(architecture).join(" ");
        Key::new([self.digest.as_str(), &options, &kernel.name, &kernel.source])
    }

    fn options(&self, architecture: &str) -> Vec<String> {
        let mut options = vec![format!("--gpu-architecture={architecture}")];
        options.extend(["-std=c++20", "-default-device", "--ptxas-options=-v"].map(String::from));
        // NVRTC parses one source at a time, and this leaves it fewer built-in declarations to read.
        options.extend((self.version >= FIRST_WITH_MINIMAL).then(|| "--minimal".into()));
        // That cache starts the driver, and keeps a second copy of everything.
        options.extend((self.version >= FIRST_WITH_OWN_CACHE).then(|| "--no-cache".into()));
        options
    }
}

/// A translation unit, in a loaded NVRTC.
struct Program(nvrtcProgram);

impl Program {
    fn new(kernel: &Kernel) -> Result<Self> {
        let unit = CStrings::new([kernel.source.as_str(), &format!("{}.cu", kernel.name)])?;
        let names = CStrings::new(FILES.iter().map(|(name, _)| *name))?;
        let texts = CStrings::new(FILES.iter().map(|(_, text)| *text))?;
        let mut program = ptr::null_mut();
        // SAFETY: the strings outlive the call, which copies them, and the lists are equally long.
        check(unsafe {
            sys::nvrtcCreateProgram(
                &mut program,
                unit.pointers[0],
                unit.pointers[1],
                FILES.len() as c_int,
                texts.pointers.as_ptr(),
                names.pointers.as_ptr(),
            )
        })?;
        Ok(Self(program))
    }

    fn compile(&self, options: &[String]) -> Result<Compiled> {
        let options = CStrings::new(options.iter().map(String::as_str))?;
        let count = options.pointers.len() as c_int;
        // SAFETY: the program is live, and the options outlive the call.
        let status = unsafe { sys::nvrtcCompileProgram(self.0, count, options.pointers.as_ptr()) };
        let log = self.read(sys::nvrtcGetProgramLogSize, sys::nvrtcGetProgramLog)?;
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
        check(status).map_err(|error| Error::Compile(format!("{error}\n{log}")))?;
        let cubin = self.read(sys::nvrtcGetCUBINSize, sys::nvrtcGetCUBIN)?;
        Ok(Compiled { cubin, log: log.into() })
    }

    fn read(
        &self,
        measure: unsafe fn(nvrtcProgram, *mut usize) -> nvrtcResult,
        copy: unsafe fn(nvrtcProgram, *mut c_char) -> nvrtcResult,
    ) -> Result<Vec<u8>> {
        let mut length = 0;
        // SAFETY: the program is live, and the buffer has the length that NVRTC asked for.
        unsafe {
            check(measure(self.0, &mut length))?;
            let mut bytes = vec![0u8; length];
            check(copy(self.0, bytes.as_mut_ptr().cast()))?;
            Ok(bytes)
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is live, and is not used again.
        unsafe { sys::nvrtcDestroyProgram(&mut self.0) };
    }
}

/// An array of C strings.
struct CStrings {
    pointers: Vec<*const c_char>,
    _owned: Vec<CString>,
}

impl CStrings {
    fn new<'a>(texts: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        let owned: Result<Vec<_>, _> = texts.into_iter().map(CString::new).collect();
        let owned = owned.map_err(|error| Error::Compile(error.to_string()))?;
        Ok(Self { pointers: owned.iter().map(|text| text.as_ptr()).collect(), _owned: owned })
    }
}

fn check(status: nvrtcResult) -> Result<()> {
    if status == nvrtcResult::NVRTC_SUCCESS {
        return Ok(());
    }
    // SAFETY: NVRTC has just answered, and gives a static string for any status.
    let name = unsafe { CStr::from_ptr(sys::nvrtcGetErrorString(status)) };
    Err(Error::Compile(name.to_string_lossy().into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_covers_source_options_compiler_and_architecture() {
        let key = |minor, headers: &str, source: &str, architecture| {
            let version = Version { major: 12, minor };
            let compiler = Compiler { version, path: String::new(), digest: Key::new([headers]) };
            compiler.key(&Kernel { name: "kernel".into(), source: source.into() }, architecture)
        };
        let original = key(8, "a", "b", "sm_80");
        assert_eq!(original, key(8, "a", "b", "sm_80"));
        assert_ne!(original, key(9, "a", "b", "sm_80"));
        assert_ne!(original, key(8, "other", "b", "sm_80"));
        assert_ne!(original, key(8, "a", "other", "sm_80"));
        assert_ne!(original, key(8, "a", "b", "sm_89"));
    }

    #[test]
    fn a_log_gives_registers_and_flaws_and_survives_the_cache() {
        let log = |spills: usize, note: &str| Compiled {
            cubin: vec![0x7f, 0, 1],
            log: format!(
                "{note}\n    8 bytes stack frame, {spills} bytes spill stores, 4 bytes spill loads\n\
                 ptxas info    : Used 168 registers, used 1 barriers\n"
            ),
        };
        assert_eq!((log(0, "").registers(), log(0, "").flaw()), (168, None));
        let flaw = |spills, note| log(spills, note).flaw().map(|it| (it.text, it.is_grave));
        assert_eq!(flaw(36, ""), Some(("spills 36 bytes".into(), false)));
        assert_eq!(flaw(3464, ""), Some(("spills 3464 bytes".into(), true)));
        assert_eq!(flaw(0, "ptxas info: (C7510) "), Some(("ptxas info: (C7510)".into(), true)));
        assert_eq!(Compiled::decode(&log(0, "").encode()), Some(log(0, "")));
    }
}
