//! Keeps a background job off the CPUs that the service needs, and lets it have the rest.
//!
//! It sets the affinity of each of the job's threads. A cpuset would need that controller, and one that
//! was inherited cannot be put back while the cgroup has members.

use std::collections::{HashMap, HashSet};

use rustix::io::Errno;
use tasio_slowpath::Allotment;

use super::Enforcer;
use super::job::{Job, Thread};
use crate::config::Background;
use crate::{Error, cpus};

/// A thread that is born during a pass can inherit the old CPUs, and is caught by the next.
const MAX_PASSES: usize = 4;

/// The CPUs that a thread had, and those that it was given.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Placement {
    found: Vec<usize>,
    given: Vec<usize>,
}

pub(super) struct Consolidation {
    job: Job,
    /// The service's CPUs, in the order in which it takes them.
    cpus: Vec<usize>,
    threads: HashSet<Thread>,
    placed: HashMap<Thread, Placement>,
    /// The placements of this round and of the last, for telling what a new thread has inherited.
    recent: [HashSet<Placement>; 2],
    has_warned: bool,
}

impl Consolidation {
    pub(super) fn new(job: &Background, cpus: &[usize]) -> Result<Self, Error> {
        Ok(Self {
            job: Job::find(job)?,
            cpus: cpus.into(),
            threads: HashSet::new(),
            placed: HashMap::new(),
            recent: Default::default(),
            has_warned: false,
        })
    }

    /// What a thread would have without us. One that has changed its own CPUs meant to.
    fn found(&self, thread: Thread, now: &[usize]) -> Vec<usize> {
        let is_ours = |placement: &&Placement| placement.given == now;
        let placement = match self.placed.get(&thread) {
            Some(placement) => Some(placement).filter(is_ours),
            None => self.recent.iter().flatten().filter(is_ours).max_by_key(|it| it.found.len()),
        };
        let is_inherited = self.placed.contains_key(&thread) || !self.brought_along(thread, now);
        placement.filter(|_| is_inherited).map_or(now, |placement| &placement.found).into()
    }

    /// Whether a new thread's CPUs are those of a parent outside the job, and so none of our doing.
    fn brought_along(&self, thread: Thread, now: &[usize]) -> bool {
        let outside = thread.parent().filter(|parent| !self.threads.contains(parent));
        outside.is_some_and(|parent| cpus::allowed(Some(parent.id)).is_ok_and(|cpus| cpus == now))
    }

    /// Gives a thread the CPUs that `choose` makes of those that it had. Returns true if that changed anything.
    fn place(&mut self, thread: Thread, choose: impl Fn(&[usize]) -> Vec<usize>) -> Result<bool, Errno> {
        let now = cpus::allowed(Some(thread.id))?;
        let found = self.found(thread, &now);
        let wanted = choose(&found);
        if wanted != now {
            cpus::confine(Some(thread.id), &wanted)?;
        }
        let placement = Placement { found, given: cpus::allowed(Some(thread.id))? };
        let has_changed = placement.given != now;
        self.recent[0].insert(placement.clone());
        self.placed.insert(thread, placement);
        Ok(has_changed)
    }

    fn place_all(&mut self, choose: impl Fn(&[usize]) -> Vec<usize>) {
        self.recent = [HashSet::new(), std::mem::take(&mut self.recent[0])];
        for _ in 0..MAX_PASSES {
            self.threads = self.job.threads();
            let mut has_changed = false;
            let departed: Vec<_> =
                self.placed.keys().copied().filter(|thread| !self.threads.contains(thread)).collect();
            for thread in departed {
                if thread.is_running() {
                    let _ = self.place(thread, <[usize]>::to_vec);
                }
                self.placed.remove(&thread);
            }
            for thread in self.threads.clone() {
                match self.place(thread, &choose) {
                    Ok(changed) => has_changed |= changed,
                    Err(Errno::SRCH) => {}
                    Err(_) if std::mem::replace(&mut self.has_warned, true) => {}
                    Err(error) => tracing::warn!(
                        "cannot move thread {} of the background job: {error} (run as its user or with \
                         CAP_SYS_NICE, and leave it a CPU in its cpuset)",
                        thread.id.as_raw_pid()
                    ),
                }
            }
            if !has_changed {
                return;
            }
        }
    }
}

impl Enforcer for Consolidation {
    fn enforce(&mut self, allotment: Allotment) {
        let (needed, spare) = self.cpus.split_at(self.cpus.len().min(allotment.cores.into()));
        let (needed, spare) = (needed.to_vec(), spare.to_vec());
        self.place_all(|found| {
            let mut cpus: Vec<_> =
                found.iter().chain(&spare).copied().filter(|cpu| !needed.contains(cpu)).collect();
            cpus.sort_unstable();
            cpus.dedup();
            // A thread must have some CPU. It shares the one that was taken last.
            if cpus.is_empty() { needed.last().copied().into_iter().collect() } else { cpus }
        });
    }
}

impl Drop for Consolidation {
    fn drop(&mut self) {
        self.place_all(<[usize]>::to_vec);
    }
}
