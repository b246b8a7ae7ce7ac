//! NVIDIA's tools, which come with the wheels of torch and Triton where there is no toolkit.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use tempfile::TempDir;

/// Python's folders of packages, from the checkout's environment if it has one.
static PACKAGES: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    let own = Path::new(env!("CARGO_MANIFEST_DIR")).join(".venv/bin/python");
    let python = if own.exists() { own } else { "python3".into() };
    let listed =
        Command::new(python).args(["-c", "import sys; print(*sys.path, sep=':')"]).output();
    listed.map_or(Vec::new(), |listed| {
        env::split_paths(String::from_utf8_lossy(&listed.stdout).trim()).collect()
    })
});

fn in_packages(path: &str) -> Option<PathBuf> {
    PACKAGES.iter().map(|folder| folder.join(path)).find(|path| path.exists())
}

/// A program from Triton's wheel, the toolkit's usual place, or else the search path.
pub fn program(name: &str) -> Command {
    let installed = Some(Path::new("/usr/local/cuda/bin").join(name)).filter(|path| path.exists());
    let found = in_packages(&format!("triton/backends/nvidia/bin/{name}")).or(installed);
    Command::new(found.unwrap_or(name.into()))
}

/// Shows Naiad where NVRTC is, and keeps test kernels out of the user's cache for as long as the
/// returned folder lasts. Variables that are set stay as they are.
///
/// # Safety
/// No other thread may be running.
pub unsafe fn prepare_environment() -> TempDir {
    let cache = TempDir::new().expect("a temporary folder");
    let nvrtc = in_packages("nvidia/cu13/lib").or_else(|| in_packages("nvidia/cuda_nvrtc/lib"));
    for (name, path) in [("NAIAD_NVRTC_DIR", nvrtc), ("NAIAD_CACHE_DIR", Some(cache.path().into()))]
    {
        if let (None, Some(path)) = (env::var_os(name), path) {
            // SAFETY: passed on to the caller.
            unsafe { env::set_var(name, path) };
        }
    }
    cache
}
