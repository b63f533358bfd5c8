//! Which container a process is in.
//!
//! A container is a network namespace other than the service's and pid 1's, or a pid namespace below the service's, or
//! both. Only a process that may trace another can ask for its pid namespace. Anyone can see that it is nested, and which mount it has
//! first, and no two mount namespaces share a mount.

use std::collections::HashMap;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufRead, BufReader};
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::{Rc, Weak};
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tasio_control::discovery::namespace_of;
use tasio_slowpath::{Account, Charge, Resource};

use crate::kernel_socket;

/// The cookie of its network namespace, and the id of its first mount if its pid namespace is nested.
type Key = (u64, Option<u64>);

pub(crate) struct Container {
    /// No other container has this number now, and it is not zero. It stays the same while no process there is attached.
    pub(crate) id: u64,
    /// The open list of its mounts keeps their ids from being given to another container's.
    _mounts: Option<(File, Charge)>,
}

pub(crate) struct Containers {
    own_network: u64,
    /// Whether `/proc` has the service's own pid namespace.
    pub(crate) has_proc: bool,
    known: HashMap<Key, Weak<Container>>,
    hasher: RandomState,
    /// How many processes could not be examined.
    unknown: u64,
}

/// The list of a process's mounts and the id of the first, if its pid namespace is nested.
fn nested_mounts(pid: u32) -> io::Result<Option<(File, u64)>> {
    let status = fs::read(format!("/proc/{pid}/status"))?;
    let pids = status.split(|&byte| byte == b'\n').find_map(|line| line.strip_prefix(b"NSpid:\t"));
    if !pids.is_some_and(|pids| pids.contains(&b'\t')) {
        return Ok(None);
    }
    let mounts = File::open(format!("/proc/{pid}/mountinfo"))?;
    let first = BufReader::with_capacity(32, &mounts).split(b' ').next().transpose()?;
    let id = first.and_then(|id| str::from_utf8(&id).ok()?.parse().ok());
    Ok(Some((mounts, id.ok_or(io::ErrorKind::NotFound)?)))
}

/// Whether a process is in the network namespace of pid 1. That is the host's, wherever the service has been put.
fn is_on_first_network(pid: u32) -> bool {
    let [first, own] =
        [1, pid].map(|pid| rustix::fs::stat(format!("/proc/{pid}/net/dev")).map(|file| file.st_ino));
    first.is_ok() && first == own
}

/// Whether the process that has connected this socket is known to have exited, so that its pid may be another's.
fn has_exited(socket: BorrowedFd<'_>) -> bool {
    match kernel_socket::peer_process(socket) {
        Ok(process) => poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&Timespec::default())) != Ok(0),
        // The option came with Linux 6.5.
        Err(error) => error.raw_os_error() != Some(libc::ENOPROTOOPT),
    }
}

impl Containers {
    pub(crate) fn new(own_network: u64) -> Self {
        let own_pid = std::process::id().to_string();
        let has_proc = fs::read_link("/proc/self").is_ok_and(|pid| pid.as_os_str() == &*own_pid);
        Self { own_network, has_proc, known: HashMap::new(), hasher: RandomState::new(), unknown: 0 }
    }

    /// The container of the process that has connected this socket, which is in that process's network namespace. A
    /// process that cannot be examined is given one of its own. `account` pays for a new container.
    pub(crate) fn of(
        &mut self,
        socket: impl AsFd,
        pid: Option<u32>,
        account: impl FnOnce() -> Arc<Account>,
    ) -> Option<Rc<Container>> {
        let pid = pid.filter(|_| self.has_proc);
        let mounts = match pid.map(nested_mounts) {
            None => None,
            Some(Ok(mounts)) if !has_exited(socket.as_fd()) => mounts,
            Some(_) => {
                self.unknown += 1;
                return Some(Rc::new(Container { id: 2 * self.unknown, _mounts: None }));
            }
        };
        let key = (namespace_of(socket.as_fd()), mounts.as_ref().map(|&(_, id)| id));
        if mounts.is_none() && (key.0 == self.own_network || pid.is_some_and(is_on_first_network)) {
            return None;
        }
        Some(self.known.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let _mounts = mounts.map(|(file, _)| (file, account().overdraw(Resource::Descriptors, 1)));
            let container = Rc::new(Container { id: self.hasher.hash_one(key) | 1, _mounts });
            self.known.retain(|_, container| container.strong_count() != 0);
            self.known.insert(key, Rc::downgrade(&container));
            container
        }))
    }
}

/// How a process's user namespace numbers users.
#[derive(Default)]
pub(crate) struct UserMap(Option<String>);

impl UserMap {
    /// That of this process, or else the service's own.
    pub(crate) fn of(pid: Option<u32>) -> Self {
        Self(pid.and_then(|pid| fs::read_to_string(format!("/proc/{pid}/uid_map")).ok()))
    }

    /// The service's number for a user. One that the namespace has no number for is nobody who could attach.
    pub(crate) fn translate(&self, user: u32) -> u32 {
        let Some(map) = &self.0 else { return user };
        let numbers = Vec::<u32>::from_iter(map.split_whitespace().flat_map(str::parse));
        let translate = |&[inside, outside, count]: &[u32; 3]| {
            outside.checked_add(user.checked_sub(inside).filter(|&offset| offset < count)?)
        };
        numbers.as_chunks().0.iter().find_map(translate).unwrap_or(u32::MAX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_are_translated_by_the_range_that_has_them() {
        let rootless =
            UserMap(Some("         0       1000          1\n         1     100000      65536\n".into()));
        assert_eq!(
            [0, 1, 65_536, 65_537].map(|user| rootless.translate(user)),
            [1000, 100_000, 165_535, u32::MAX]
        );
        assert_eq!(UserMap::default().translate(7), 7);
    }
}
