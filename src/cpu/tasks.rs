//! Deals a call's tasks out to its threads.
//!
//! Each thread starts on a stretch of its own, as in PyTorch's loops. Its cache then holds what
//! neighbouring tasks share, and what the operator before left there.

use std::sync::atomic::{AtomicUsize, Ordering};

/// Two cache lines, as processors fetch them in pairs.
#[repr(align(128))]
struct Queue {
    next: AtomicUsize,
    end: usize,
}

/// One for each thread.
pub struct TaskQueues(Vec<Queue>);

impl TaskQueues {
    pub fn new(tasks: usize, threads: usize) -> Self {
        let start = |thread: usize| (thread * tasks).div_ceil(threads);
        let queue = |thread| Queue { next: start(thread).into(), end: start(thread + 1) };
        Self((0..threads).map(queue).collect())
    }

    /// The thread's own, and then those that the others have not begun.
    pub fn tasks(&self, thread: usize) -> Tasks<'_> {
        Tasks { queues: &self.0, thread, emptied: 0 }
    }
}

/// One thread's view of the queues. Each task goes to one thread.
pub struct Tasks<'a> {
    queues: &'a [Queue],
    thread: usize,
    emptied: usize,
}

impl Iterator for Tasks<'_> {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        while self.emptied < self.queues.len() {
            let Queue { next, end } =
                &self.queues[(self.thread + self.emptied) % self.queues.len()];
            // Reading first spares an empty queue's line a write from every thread.
            if next.load(Ordering::Relaxed) < *end
                && let task = next.fetch_add(1, Ordering::Relaxed)
                && task < *end
            {
                return Some(task);
            }
            self.emptied += 1;
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_takes_its_own_stretch_and_then_what_is_left() {
        let queues = TaskQueues::new(8, 3);
        assert_eq!(queues.tasks(0).next(), Some(0));
        assert_eq!(Vec::from_iter(queues.tasks(1)), [3, 4, 5, 6, 7, 1, 2]);
        assert_eq!(queues.tasks(2).next(), None);
    }

    #[test]
    fn racing_threads_take_each_task_once() {
        let queues = &TaskQueues::new(100_003, 7);
        let mut taken: Vec<_> = std::thread::scope(|scope| {
            let take = |thread| scope.spawn(move || Vec::from_iter(queues.tasks(thread)));
            let threads: Vec<_> = (0..7).map(take).collect();
            threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
        });
        taken.sort_unstable();
        assert!(taken.into_iter().eq(0..100_003));
    }
}
