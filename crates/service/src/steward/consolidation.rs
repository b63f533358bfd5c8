//! Keeps a background job off the CPUs that the service needs, and lets it have the rest.
//!
//! It sets the affinity of each of the job's threads. A cpuset would need that controller, and one that
//! was inherited cannot be put back while the cgroup has members.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open};
use tasio_slowpath::Allotment;

use super::Enforcer;
use crate::config::Background;
use crate::{Error, cpus};

/// A thread that is born during a pass can inherit the old CPUs, and is caught by the next.
const MOST_PASSES: usize = 4;

/// The CPUs that a thread had, and those that it was given.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Placement {
    found: Vec<usize>,
    given: Vec<usize>,
}

pub(super) struct Consolidation {
    job: Background,
    /// Tells when a process has ended, after which its id may be another's.
    pidfd: Option<OwnedFd>,
    /// The service's CPUs, in the order in which it takes them.
    cpus: Vec<usize>,
    placed: HashMap<Pid, Placement>,
    /// Every placement that has been made, for telling what a new thread has inherited.
    history: HashSet<Placement>,
    has_warned: bool,
}

fn ids_in(file: impl AsRef<Path>) -> Vec<Pid> {
    let text = fs::read_to_string(file).unwrap_or_default();
    text.split_whitespace().filter_map(|word| Pid::from_raw(word.parse().ok()?)).collect()
}

fn entries(directory: impl AsRef<Path>) -> impl Iterator<Item = fs::DirEntry> {
    fs::read_dir(directory).into_iter().flatten().flatten()
}

fn threads_of(process: Pid) -> Vec<Pid> {
    let tasks = entries(format!("/proc/{}/task", process.as_raw_pid()));
    tasks.filter_map(|task| Pid::from_raw(task.file_name().to_str()?.parse().ok()?)).collect()
}

/// A process and its descendants. The list of each one's children is an option that not every kernel has.
fn family(root: Pid) -> Vec<Pid> {
    let mut children = HashMap::<Pid, Vec<Pid>>::new();
    let parentage = |process: fs::DirEntry| {
        let child = Pid::from_raw(process.file_name().to_str()?.parse().ok()?)?;
        let stat = fs::read(process.path().join("stat")).ok()?;
        let parent =
            String::from_utf8_lossy(&stat).rsplit_once(')')?.1.split_whitespace().nth(1)?.parse().ok()?;
        Some((Pid::from_raw(parent)?, child))
    };
    entries("/proc")
        .filter_map(parentage)
        .for_each(|(parent, child)| children.entry(parent).or_default().push(child));
    let (mut family, mut next) = (vec![root], 0);
    while let Some(parent) = family.get(next) {
        family.extend(children.remove(parent).unwrap_or_default());
        next += 1;
    }
    family
}

/// The threads in a cgroup of either version, and in those below it.
fn members(cgroup: &Path) -> Vec<Pid> {
    let below = entries(cgroup).filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    let own = ["cgroup.threads", "tasks"].into_iter().flat_map(|list| ids_in(cgroup.join(list)));
    own.chain(below.flat_map(|entry| members(&entry.path()))).collect()
}

impl Consolidation {
    pub(super) fn new(job: &Background, cpus: &[usize]) -> Result<Self, Error> {
        let pidfd = match job {
            Background::Process(pid) => {
                let action = format!("give CPUs to process {}", pid.as_raw_pid());
                let pidfd = pidfd_open(*pid, PidfdFlags::empty()).map_err(|error| {
                    Error::new(&action, error, "give `background` a running process's id")
                })?;
                cpus::allowed(Some(*pid))
                    .and_then(|found| cpus::confine(Some(*pid), &found))
                    .map_err(|error| Error::new(action, error, "run as its user, or with CAP_SYS_NICE"))?;
                Some(pidfd)
            }
            Background::Cgroup(path) if path.join("cgroup.procs").exists() => None,
            Background::Cgroup(path) => {
                let action = format!("give CPUs to {}", path.display());
                return Err(Error::new(
                    action,
                    "there is no such cgroup",
                    "create it, or see /proc/PID/cgroup for a job's",
                ));
            }
        };
        let (placed, history) = Default::default();
        Ok(Self { job: job.clone(), pidfd, cpus: cpus.into(), placed, history, has_warned: false })
    }

    fn threads(&self) -> HashSet<Pid> {
        let has_ended =
            |pidfd| poll(&mut [PollFd::new(pidfd, PollFlags::IN)], Some(&Timespec::default())) == Ok(1);
        let mut threads: HashSet<_> = match &self.job {
            _ if self.pidfd.as_ref().is_some_and(has_ended) => HashSet::new(),
            Background::Process(pid) => family(*pid).into_iter().flat_map(threads_of).collect(),
            Background::Cgroup(path) => members(path).into_iter().collect(),
        };
        threads_of(getpid()).iter().for_each(|own| _ = threads.remove(own));
        threads
    }

    /// What a thread would have without us. One that has changed its own CPUs meant to.
    fn found(&self, thread: Pid, now: &[usize]) -> Vec<usize> {
        let is_ours = |placement: &&Placement| placement.given == now;
        let placement = match self.placed.get(&thread) {
            Some(placement) => Some(placement).filter(is_ours),
            None => self.history.iter().filter(is_ours).max_by_key(|placement| placement.found.len()),
        };
        placement.map_or(now, |placement| &placement.found).into()
    }

    /// Gives a thread the CPUs that `choose` makes of those that it had. Says whether that changed anything.
    fn place(&mut self, thread: Pid, choose: impl Fn(&[usize]) -> Vec<usize>) -> Result<bool, Errno> {
        let now = cpus::allowed(Some(thread))?;
        let found = self.found(thread, &now);
        let wanted = choose(&found);
        if wanted != now {
            cpus::confine(Some(thread), &wanted)?;
        }
        let placement = Placement { found, given: cpus::allowed(Some(thread))? };
        let has_changed = placement.given != now;
        self.history.insert(placement.clone());
        self.placed.insert(thread, placement);
        Ok(has_changed)
    }

    fn place_all(&mut self, choose: impl Fn(&[usize]) -> Vec<usize>) {
        for _ in 0..MOST_PASSES {
            let (threads, mut has_changed) = (self.threads(), false);
            let departed: Vec<_> =
                self.placed.keys().copied().filter(|thread| !threads.contains(thread)).collect();
            for thread in departed {
                let _ = self.place(thread, <[usize]>::to_vec);
                self.placed.remove(&thread);
            }
            for thread in threads {
                match self.place(thread, &choose) {
                    Ok(changed) => has_changed |= changed,
                    Err(Errno::SRCH) => {}
                    Err(_) if std::mem::replace(&mut self.has_warned, true) => {}
                    Err(error) => tracing::warn!(
                        "cannot move thread {} of the background job: {error} (run as its user or with \
                         CAP_SYS_NICE, and leave it a CPU in its cpuset)",
                        thread.as_raw_pid()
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
