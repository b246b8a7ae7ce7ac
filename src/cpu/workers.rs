//! Runs a call's tasks on the host's threads, each with its own scratch memory.

use super::tasks::{TaskQueues, Tasks};
use crate::backend::Host;
use crate::{Error, Result};

/// Fewer multiply-adds than this take less time than waking a thread.
const WORK_FOR_A_THREAD: f64 = 1e5;
const ALIGNMENT: usize = 64;

/// The threads that one call uses.
#[derive(Clone, Copy)]
pub struct Workers<'a> {
    host: &'a dyn Host,
    pub count: usize,
}

/// A part of a scratch area, as its offset in bytes.
#[derive(Debug, Clone, Copy)]
pub struct ScratchSlot(usize);

/// The parts of a scratch area, before it exists.
#[derive(Debug, Clone, Copy, Default)]
pub struct Layout {
    bytes: usize,
}

impl Layout {
    /// Adds room for `count` values. Kernels index it with 32-bit offsets.
    pub fn reserve<T>(&mut self, count: usize) -> Result<ScratchSlot> {
        let bytes = count.saturating_mul(size_of::<T>());
        u32::try_from(count).map_err(|_| Error::OutOfMemory { bytes })?;
        self.reserve_any::<T>(count)
    }

    /// As [`Layout::reserve`], for values that are indexed like a tensor's.
    pub fn reserve_any<T>(&mut self, count: usize) -> Result<ScratchSlot> {
        let (slot, bytes) = (ScratchSlot(self.bytes), count.saturating_mul(size_of::<T>()));
        let end = self.bytes.saturating_add(bytes).checked_next_multiple_of(ALIGNMENT);
        self.bytes = end.ok_or(Error::OutOfMemory { bytes })?;
        Ok(slot)
    }
}

/// Uninitialised memory with the parts of a [`Layout`].
#[derive(Debug, Clone, Copy)]
pub struct ScratchArea(*mut u8);

// SAFETY: an address alone does nothing. The tasks that share one write disjoint elements.
unsafe impl Sync for ScratchArea {}

impl ScratchArea {
    pub fn get<T>(self, slot: ScratchSlot) -> *mut T {
        self.0.wrapping_add(slot.0).cast()
    }
}

impl<'a> Workers<'a> {
    /// As many of the host's threads as `work` multiply-adds can keep busy.
    pub fn new(host: &'a dyn Host, work: f64) -> Self {
        Self { host, count: host.threads().min((work / WORK_FOR_A_THREAD) as usize).max(1) }
    }

    /// Whether `tasks` of one size would leave the threads idle for under a tenth of the time.
    pub fn are_filled_by(&self, tasks: usize) -> bool {
        10 * tasks >= 9 * tasks.next_multiple_of(self.count)
    }

    /// The most of `tiles` that a task can take, if each of `blocks` needs them all and the threads
    /// are to be filled.
    pub fn share(&self, tiles: usize, blocks: usize) -> usize {
        let shares = (1..=tiles).find(|shares| self.are_filled_by(blocks * shares));
        tiles.div_ceil(shares.unwrap_or(tiles))
    }

    /// Takes the memory for `tasks` tasks. It lasts until the host's next request for workspace.
    pub fn allocate(&self, tasks: usize, own: Layout, shared: Layout) -> Result<Team<'a>> {
        let count = self.count.min(tasks);
        let memory = ScratchArea(self.host.workspace(shared.bytes + count * own.bytes)?.as_ptr());
        let own_memory = ScratchArea(memory.get(ScratchSlot(shared.bytes)));
        Ok(Team { workers: Self { count, ..*self }, tasks, own, own_memory, shared: memory })
    }

    /// As [`Workers::allocate`], for tasks with no scratch of their own. An empty layout asks the
    /// host for nothing, and so leaves earlier memory alive.
    pub fn allocate_shared(&self, shared: Layout) -> Result<ScratchArea> {
        match shared.bytes {
            0 => Ok(ScratchArea(std::ptr::null_mut())),
            bytes => Ok(ScratchArea(self.host.workspace(bytes)?.as_ptr())),
        }
    }

    /// Calls `body` with each index below `count`.
    pub fn for_each(&self, count: usize, body: &(dyn Fn(usize) + Sync)) {
        if self.count.min(count) == 1 {
            (0..count).for_each(body);
        } else {
            self.host.parallel_for(count, &|indices| indices.for_each(body));
        }
    }
}

/// Threads with their memory and tasks.
pub struct Team<'a> {
    workers: Workers<'a>,
    tasks: usize,
    own: Layout,
    own_memory: ScratchArea,
    pub shared: ScratchArea,
}

impl Team<'_> {
    /// Calls `body` once on each thread, with its own scratch and the tasks. Which thread takes a
    /// task varies, so a task's result must not depend on it.
    pub fn run(&self, body: &(dyn Fn(ScratchArea, Tasks) + Sync)) {
        let &Self { tasks, own, own_memory, .. } = self;
        let queues = TaskQueues::new(tasks, self.workers.count);
        self.workers.for_each(self.workers.count, &|thread| {
            let scratch = ScratchArea(own_memory.get(ScratchSlot(thread * own.bytes)));
            body(scratch, queues.tasks(thread));
        });
    }
}
