//! Finds the threads of a background job.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open};

use crate::config::Background;
use crate::{Error, cpus};

/// One thread. Its id alone may come to name another.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Thread {
    pub(super) id: Pid,
    born: u64,
}

/// Fields of `/proc/ID/stat`, numbered as in proc(5).
const PARENT: usize = 4;
const START_TIME: usize = 22;

fn stat_field<T: std::str::FromStr>(id: Pid, field: usize) -> Option<T> {
    let stat = fs::read(format!("/proc/{}/stat", id.as_raw_pid())).ok()?;
    String::from_utf8_lossy(&stat).rsplit_once(')')?.1.split_whitespace().nth(field - 3)?.parse().ok()
}

impl Thread {
    pub(super) fn with_id(id: Pid) -> Option<Self> {
        Some(Self { id, born: stat_field(id, START_TIME)? })
    }

    pub(super) fn is_running(self) -> bool {
        Self::with_id(self.id) == Some(self)
    }

    /// The parent of its process.
    pub(super) fn parent(self) -> Option<Self> {
        Self::with_id(Pid::from_raw(stat_field(self.id, PARENT)?)?)
    }
}

pub(super) struct Job {
    name: Background,
    /// Tells when a process has ended, after which its id may be another's.
    pidfd: Option<OwnedFd>,
}

impl Job {
    pub(super) fn find(job: &Background) -> Result<Self, Error> {
        let pidfd = match job {
            Background::Process(pid) => {
                let action = format!("give CPUs to process {}", pid.as_raw_pid());
                let pidfd = pidfd_open(*pid, PidfdFlags::empty()).map_err(|error| {
                    Error::new(&action, error, "give `background` a running process's id")
                })?;
                let moved = cpus::allowed(Some(*pid)).and_then(|found| cpus::confine(Some(*pid), &found));
                moved.map_err(|error| Error::new(action, error, "run as its user, or with CAP_SYS_NICE"))?;
                Some(pidfd)
            }
            Background::Cgroup(path) if path.join("cgroup.procs").exists() => None,
            Background::Cgroup(path) => {
                let action = format!("give CPUs to {}", path.display());
                let remedy = "create it, or see /proc/PID/cgroup for a job's";
                return Err(Error::new(action, "there is no such cgroup", remedy));
            }
        };
        Ok(Self { name: job.clone(), pidfd })
    }

    /// Those that it has now, less the service's own.
    pub(super) fn threads(&self) -> HashSet<Thread> {
        let has_ended =
            |pidfd| poll(&mut [PollFd::new(pidfd, PollFlags::IN)], Some(&Timespec::default())) == Ok(1);
        let ids = match &self.name {
            _ if self.pidfd.as_ref().is_some_and(has_ended) => Vec::new(),
            Background::Process(pid) => family(*pid).into_iter().flat_map(threads_of).collect(),
            Background::Cgroup(path) => members(path),
        };
        let own = threads_of(getpid());
        ids.into_iter().filter(|id| !own.contains(id)).filter_map(Thread::with_id).collect()
    }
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
        Some((Pid::from_raw(stat_field(child, PARENT)?)?, child))
    };
    entries("/proc")
        .filter_map(parentage)
        .for_each(|(parent, child)| children.entry(parent).or_default().push(child));
    let mut family = vec![root];
    let mut next = 0;
    while let Some(parent) = family.get(next) {
        family.extend(children.remove(parent).unwrap_or_default());
        next += 1;
    }
    family
}

/// The threads in a cgroup of either version, and in those below it.
fn members(cgroup: &Path) -> Vec<Pid> {
    let below = entries(cgroup).filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    let lists = ["cgroup.threads", "tasks"].map(|list| fs::read_to_string(cgroup.join(list)));
    let words = lists.iter().flatten().flat_map(|list| list.split_whitespace());
    let own = words.filter_map(|word| Pid::from_raw(word.parse().ok()?));
    own.chain(below.flat_map(|entry| members(&entry.path()))).collect()
}
