//! Each device's registry, made on first use and never dropped: at exit the driver may have gone.

use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Once, OnceLock};

use super::plans::{AnyRegistry, Registry};
use super::shapes::Recorder;
use crate::Result;
use crate::backend::Backend;
use crate::cpu::CpuBackend;
use crate::cuda::CudaBackend;
use crate::store::Store;

/// Null, or a leaked box. The child of a fork starts afresh, since threads that it lacks may hold
/// the locks of its parent's registry. CUDA does not survive a fork at all.
static CPU: AtomicPtr<Registry<CpuBackend>> = AtomicPtr::new(ptr::null_mut());
static GPUS: [OnceLock<Box<Registry<CudaBackend>>>; 256] = [const { OnceLock::new() }; 256];

/// Where a call's tensors are.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Device {
    /// Main memory.
    Cpu,
    /// The GPU with this ordinal.
    Cuda(u8),
}

impl Device {
    pub(super) fn registry(self) -> Result<&'static dyn AnyRegistry> {
        match self.existing() {
            Some(registry) => Ok(registry),
            None => self.start(),
        }
    }

    fn existing(self) -> Option<&'static dyn AnyRegistry> {
        match self {
            // SAFETY: a pointer that is not null is to a registry that is never dropped.
            Self::Cpu => Some(unsafe { CPU.load(Ordering::Acquire).as_ref() }?),
            Self::Cuda(ordinal) => Some(&**GPUS[usize::from(ordinal)].get()?),
        }
    }

    /// Of threads that start together, one's registry is kept.
    #[cold]
    fn start(self) -> Result<&'static dyn AnyRegistry> {
        if let Self::Cuda(ordinal) = self {
            let registry = self.boxed(CudaBackend::new(ordinal)?);
            return Ok(&**GPUS[usize::from(ordinal)].get_or_init(|| registry));
        }
        extern "C" fn in_child() {
            CPU.store(ptr::null_mut(), Ordering::Relaxed);
        }
        static WATCH_FORKS: Once = Once::new();
        // SAFETY: the handler does only what a signal handler may.
        WATCH_FORKS.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        let new = Box::into_raw(self.boxed(CpuBackend::new()));
        if CPU.compare_exchange(ptr::null_mut(), new, Ordering::AcqRel, Ordering::Acquire).is_err()
        {
            // SAFETY: no other thread has seen the box.
            drop(unsafe { Box::from_raw(new) });
        }
        self.registry()
    }

    fn boxed<B: Backend + 'static>(self, backend: B) -> Box<Registry<B>> {
        Box::new(Registry::new(backend, Store::shared()).recording(self.into(), Recorder::shared()))
    }
}

/// The registries of the devices that this process has used.
pub fn in_use() -> impl Iterator<Item = &'static dyn AnyRegistry> {
    (0..=u8::MAX).map(Device::Cuda).chain([Device::Cpu]).filter_map(Device::existing)
}
