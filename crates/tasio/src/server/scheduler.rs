//! ZygOS's shuffle layer: queues of ready tasks, from which any worker may take.
//!
//! A task is idle, ready or busy. It is in a queue exactly while it is ready, and a worker that
//! takes it has it alone until [`Scheduler::finish`]. Nothing here waits or reads a clock, so a
//! simulation can run this same code.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicU8, AtomicUsize};

use crossbeam_deque::{Injector, Steal};
use crossbeam_utils::CachePadded;

/// The task is ready or busy.
const SCHEDULED: u8 = 1;
/// Something has happened to it since it was last taken.
const WOKEN: u8 = 2;

/// One pick in this many starts at another's queue. Otherwise a worker that always had work of its
/// own would never help one that is stuck in a long request.
const PICKS_PER_VISIT: usize = 4;

/// Something that one worker at a time attends to.
pub struct Task<T> {
    state: AtomicU8,
    home: usize,
    /// What it stands for.
    pub value: T,
}

struct Queue<T> {
    ready: Injector<Arc<Task<T>>>,
    /// How many tasks its worker has taken. Only that worker uses it.
    picks: CachePadded<AtomicUsize>,
}

/// A queue for each worker.
pub struct Scheduler<T> {
    queues: Box<[Queue<T>]>,
    made: AtomicUsize,
}

impl<T> Scheduler<T> {
    /// Makes one for at least one worker.
    pub fn new(workers: usize) -> Self {
        let queue = |_| Queue { ready: Injector::new(), picks: CachePadded::default() };
        Self { queues: (0..workers.max(1)).map(queue).collect(), made: AtomicUsize::new(0) }
    }

    /// Makes an idle task. The workers take turns to be a new task's home.
    pub fn task(&self, value: T) -> Arc<Task<T>> {
        let home = self.made.fetch_add(1, Relaxed) % self.queues.len();
        Arc::new(Task { state: AtomicU8::new(0), home, value })
    }

    /// Makes an idle task ready. A busy one becomes ready when it is finished.
    pub fn wake(&self, task: &Arc<Task<T>>) {
        if task.state.fetch_or(SCHEDULED | WOKEN, AcqRel) & SCHEDULED == 0 {
            self.queues[task.home].ready.push(task.clone());
        }
    }

    /// The oldest ready task of this worker's, or else of another's. It is then busy.
    pub fn take(&self, worker: usize) -> Option<Arc<Task<T>>> {
        let count = self.queues.len();
        let picks = &self.queues[worker].picks;
        let pick = picks.load(Relaxed);
        // The victims rotate, so that none is always the last to be helped.
        let others = (0..count).map(|step| (worker + pick / PICKS_PER_VISIT + step) % count);
        let own = (!pick.is_multiple_of(PICKS_PER_VISIT)).then_some(worker);
        let task = own.into_iter().chain(others).find_map(|index| self.pop(index))?;
        picks.store(pick.wrapping_add(1), Relaxed);
        task.state.swap(SCHEDULED, AcqRel);
        Some(task)
    }

    fn pop(&self, index: usize) -> Option<Arc<Task<T>>> {
        let mut steals = std::iter::repeat_with(|| self.queues[index].ready.steal());
        steals.find(|steal| !steal.is_retry()).and_then(Steal::success)
    }

    /// Lets go of a busy task. If it `has_more` to do, or was woken, it goes to the back of its queue.
    pub fn finish(&self, task: Arc<Task<T>>, has_more: bool) {
        if has_more || task.state.compare_exchange(SCHEDULED, 0, AcqRel, Acquire).is_err() {
            self.queues[task.home].ready.push(task);
        }
    }

    /// Whether any task is ready.
    pub fn has_work(&self) -> bool {
        self.queues.iter().any(|queue| !queue.ready.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_that_is_woken_while_busy_waits_for_its_worker_and_then_runs_once() {
        let scheduler = Scheduler::new(2);
        let task = scheduler.task(());
        scheduler.wake(&task);
        let busy = scheduler.take(0).unwrap();
        scheduler.wake(&task);
        scheduler.wake(&task);
        assert!(scheduler.take(1).is_none());
        scheduler.finish(busy, false);
        scheduler.finish(scheduler.take(1).unwrap(), false);
        assert!(!scheduler.has_work());
    }

    #[test]
    fn a_worker_with_endless_work_of_its_own_still_helps_every_other() {
        let scheduler = Scheduler::new(4);
        (0..4).for_each(|home| scheduler.wake(&scheduler.task(home)));
        let mut served = [false; 4];
        for _ in 0..4 * PICKS_PER_VISIT {
            let task = scheduler.take(0).unwrap();
            served[task.value] = true;
            scheduler.finish(task, true);
        }
        assert_eq!(served, [true; 4]);
    }
}
