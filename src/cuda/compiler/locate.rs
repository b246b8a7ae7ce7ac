//! Finds NVRTC on a machine that has no CUDA toolkit.

use std::ffi::{CStr, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs, mem};

use libloading::Library;

/// Where libtorch's packages keep NVRTC, from its `lib` folder: the archive, the wheels for CUDA 13
/// and for CUDA 12, and conda.
const BESIDE_LIBTORCH: [&str; 4] =
    [".", "../../nvidia/cu13/lib", "../../nvidia/cuda_nvrtc/lib", "../../../.."];

/// Loads the NVRTC that came with libtorch, for good. cudarc searches by name alone, and the dynamic
/// loader then answers with this copy.
pub fn preload() {
    let chosen = env::var_os("NAIAD_NVRTC_DIR").map(PathBuf::from);
    let configured = env::var_os("LIBTORCH").map(|root| Path::new(&root).join("lib"));
    let libtorch = loaded_libtorch().into_iter().chain(configured);
    let beside = libtorch.flat_map(|lib| BESIDE_LIBTORCH.map(|folder| lib.join(folder)));
    for folder in chosen.into_iter().chain(beside) {
        // NVRTC opens its second half by name too.
        if load(&folder, "libnvrtc.so.") {
            load(&folder, "libnvrtc-builtins.so.");
            return;
        }
    }
}

/// The file that a function was loaded from.
pub fn file_of(function: *const c_void) -> Option<PathBuf> {
    // SAFETY: `Dl_info` is plain pointers. On success its name is a string that the loader owns.
    let name = unsafe {
        let mut info: libc::Dl_info = mem::zeroed();
        (libc::dladdr(function, &mut info) != 0).then(|| CStr::from_ptr(info.dli_fname))?
    };
    fs::canonicalize(OsStr::from_bytes(name.to_bytes())).ok()
}

fn loaded_libtorch() -> Option<PathBuf> {
    let maps = fs::read("/proc/self/maps").ok()?;
    let line =
        maps.split(|&byte| byte == b'\n').find(|line| line.ends_with(b"/libtorch_cpu.so"))?;
    let path = &line[line.iter().position(|&byte| byte == b'/')?..];
    Some(Path::new(OsStr::from_bytes(path)).parent()?.into())
}

/// Loads the latest version of a library in a folder, if there is one.
fn load(folder: &Path, prefix: &str) -> bool {
    let files = fs::read_dir(folder).into_iter().flatten().flatten();
    let versions = files.filter(|file| file.file_name().as_bytes().starts_with(prefix.as_bytes()));
    let Some(path) = versions.map(|file| file.path()).max() else { return false };
    // SAFETY: loading NVRTC runs only its own initialisers.
    unsafe { Library::new(path) }.map(mem::forget).is_ok()
}
