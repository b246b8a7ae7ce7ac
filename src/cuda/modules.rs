//! The kernels that are loaded on a GPU.

use std::ffi::{CString, c_int};
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use cudarc::driver::sys::{self, CUfunction_attribute as Attribute};
use foldhash::HashMap;
use parking_lot::Mutex;

use super::compiler::{Compiled, Compiler};
use super::driver::{self, Context, Current, call};
use super::program::{Grid, Kernel};
use crate::backend::Flaw;
use crate::store::Store;
use crate::{Error, Result};

/// When more kernels than this belong to no plan, the older half of them is unloaded.
const MAX_IDLE: usize = 512;
const MAX_PORTABLE_CLUSTER: usize = 8;

static LOADED: AtomicUsize = AtomicUsize::new(0);

/// How many kernels this process holds on its GPUs.
pub fn loaded_kernels() -> usize {
    LOADED.load(Relaxed)
}

/// One loaded kernel. Only [`Modules::trim`] unloads it.
#[derive(Debug)]
pub(super) struct Module {
    handle: sys::CUmodule,
    pub function: sys::CUfunction,
    pub flaw: Option<Flaw>,
    is_pinned: AtomicBool,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}

impl Module {
    fn load(current: &Current, name: &str, compiled: &Compiled, grid: Grid) -> Result<Self> {
        let _relaxed = current.relax()?;
        let name = CString::new(name).map_err(|error| Error::Compile(error.to_string()))?;
        let (mut handle, mut function) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: a context is current, and the cubin is NVRTC's, or has passed its checksum.
        unsafe { call!(cuModuleLoadData(&mut handle, compiled.cubin.as_ptr().cast())) }?;
        // SAFETY: the module has just been loaded, and nothing has been launched from it.
        let mut prepare = || unsafe {
            call!(cuModuleGetFunction(&mut function, handle, name.as_ptr()))?;
            let shared = Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            call!(cuFuncSetAttribute(function, shared, grid.shared_bytes as c_int))?;
            if grid.cluster > MAX_PORTABLE_CLUSTER {
                let large = Attribute::CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED;
                call!(cuFuncSetAttribute(function, large, 1))?;
            }
            Ok(())
        };
        if let Err(error) = prepare() {
            // SAFETY: as above.
            unsafe { sys::cuModuleUnload(handle) };
            return Err(error);
        }
        LOADED.fetch_add(1, Relaxed);
        Ok(Self { handle, function, flaw: compiled.flaw(), is_pinned: AtomicBool::new(false) })
    }

    /// Keeps the kernel loaded for good: a graph refers to it, and may be replayed at any time.
    pub fn pin(&self) {
        self.is_pinned.store(true, Relaxed);
    }
}

/// Filled by the first thread that wants the kernel, while any others wait.
type Slot = Arc<OnceLock<Result<Arc<Module>>>>;

/// One GPU's kernels, each compiled and loaded once however many plans and threads want it.
#[derive(Debug)]
pub(super) struct Modules {
    architecture: String,
    store: Arc<Store>,
    /// Each with the time when it was last asked for.
    slots: Mutex<HashMap<Kernel, (Slot, Instant)>>,
    is_releasing: AtomicBool,
}

impl Modules {
    pub fn new(architecture: String, store: Arc<Store>) -> Self {
        Self { architecture, store, slots: Mutex::default(), is_releasing: AtomicBool::new(false) }
    }

    /// The grid's shared memory and cluster are part of a kernel's source, so any grid of it serves.
    pub fn get(&self, context: Context, kernel: &Kernel, grid: Grid) -> Result<Arc<Module>> {
        let slot = {
            let mut slots = self.slots.lock();
            let now = Instant::now();
            let (slot, used) =
                slots.entry(kernel.clone()).or_insert_with(|| (Slot::default(), now));
            *used = now;
            slot.clone()
        };
        let module = slot.get_or_init(|| self.load(context, kernel, grid).map(Arc::new)).clone();
        if module.is_err() {
            // The cause may pass, as a lack of memory does.
            self.slots.lock().retain(|_, (other, _)| !Arc::ptr_eq(other, &slot));
        }
        module
    }

    /// Whether a kernel is loaded, or a thread is at work on it.
    pub fn has(&self, kernel: &Kernel) -> bool {
        self.slots.lock().contains_key(kernel)
    }

    fn load(&self, context: Context, kernel: &Kernel, grid: Grid) -> Result<Module> {
        let (compiler, driver) = (Compiler::get()?, driver::version()?);
        if compiler.version.major > driver.major {
            return Err(Error::Cuda(format!(
                "{} is NVRTC {}, whose code a driver for CUDA {driver} cannot run. Update the \
                 driver, or put a folder with an older libnvrtc.so first in LD_LIBRARY_PATH",
                compiler.path, compiler.version
            )));
        }
        let compiled = compiler.fetch(kernel, &self.architecture, &self.store)?;
        Module::load(&context.enter()?, &kernel.name, &compiled, grid)
    }

    /// Makes the next trim unload every idle kernel.
    pub fn release(&self) {
        self.is_releasing.store(true, Relaxed);
    }

    /// Unloads idle kernels if there are too many. That waits for the GPU, so it must not be done
    /// during a capture.
    pub fn trim(&self, current: &Current) -> Result<()> {
        let retired = self.take_surplus();
        if retired.is_empty() {
            return Ok(());
        }
        let _relaxed = current.relax()?;
        // SAFETY: no plan or graph can launch these again, and the wait outlasts earlier launches.
        unsafe {
            call!(cuCtxSynchronize())?;
            for module in retired {
                call!(cuModuleUnload(module.handle))?;
                LOADED.fetch_sub(1, Relaxed);
            }
        }
        Ok(())
    }

    fn take_surplus(&self) -> Vec<Arc<Module>> {
        // A slot is shared only under the lock, and a module only by whoever shares its slot.
        fn if_idle(slot: &mut Slot) -> Option<&Arc<Module>> {
            let module = Arc::get_mut(slot)?.get_mut()?.as_mut().ok()?;
            let is_pinned = *Arc::get_mut(module)?.is_pinned.get_mut();
            (!is_pinned).then_some(module)
        }
        let mut slots = self.slots.lock();
        let idle = slots.values_mut().filter_map(|(slot, used)| if_idle(slot).map(|_| *used));
        let mut times: Vec<_> = idle.collect();
        let mut retired = Vec::new();
        let limit = if self.is_releasing.swap(false, Relaxed) { 0 } else { MAX_IDLE };
        if times.len() > limit {
            times.sort_unstable();
            let newest_retired = times[times.len() - limit / 2 - 1];
            slots.retain(|_, (slot, used)| {
                let surplus = if_idle(slot).filter(|_| *used <= newest_retired);
                retired.extend(surplus.cloned());
                surplus.is_none()
            });
        }
        retired
    }
}
