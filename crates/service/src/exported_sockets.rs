//! Whether a socket that has left the library's sight is still open anywhere.
//!
//! An epoll set does not keep its members open, and forgets each when the last reference to it goes,
//! whether that was in a process or in flight on a Unix socket. An unconnected TCP socket is always
//! ready. So polling a set of them lists exactly those that are still open.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Instant;

use rustix::buffer::spare_capacity;
use rustix::event::{Timespec, epoll};
use rustix::io::Errno;

/// A poll costs as much as its set is large, so the sockets are spread over several.
const SETS: usize = 32;

/// A poll of a set larger than this is trusted for a multiple of the time that it took, so that
/// polling takes at most a tenth of the service's time. A close is then only noticed later.
const SMALL: usize = 64;
const TRUSTED_FOR: u32 = 320;

struct Set {
    epoll: OwnedFd,
    /// The members at the last poll, and those added since.
    open: foldhash::HashSet<u64>,
    trusted_until: Instant,
}

#[derive(Default)]
pub(crate) struct ExportedSockets {
    sets: [Option<Set>; SETS],
    events: Vec<epoll::Event>,
}

fn set_of(cookie: u64) -> usize {
    usize::from(cookie.to_le_bytes()[0]) % SETS
}

impl Set {
    fn poll(&mut self, events: &mut Vec<epoll::Event>) -> Result<(), Errno> {
        let began = Instant::now();
        let mut room = self.open.len() + 1;
        loop {
            events.clear();
            events.reserve(room);
            epoll::wait(&self.epoll, spare_capacity(events), Some(&Timespec::default()))?;
            // A member's holder can hide it from one poll and show it to the next, so only room to
            // spare proves that nobody else's has been crowded out.
            if events.len() < events.capacity() {
                break;
            }
            room = 2 * events.len();
        }
        self.open.clear();
        self.open.extend(events.iter().map(|event| event.data.u64()));
        if self.open.len() > SMALL {
            self.trusted_until = began + began.elapsed() * TRUSTED_FOR;
        }
        Ok(())
    }
}

impl ExportedSockets {
    pub(crate) fn follow(&mut self, socket: BorrowedFd<'_>, cookie: u64) -> Result<(), Errno> {
        let set = match &mut self.sets[set_of(cookie)] {
            Some(set) => set,
            vacant => {
                let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
                vacant.insert(Set { epoll, open: Default::default(), trusted_until: Instant::now() })
            }
        };
        match epoll::add(&set.epoll, socket, epoll::EventData::new_u64(cookie), epoll::EventFlags::OUT) {
            Ok(()) | Err(Errno::EXIST) => _ = set.open.insert(cookie),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    pub(crate) fn is_open(&mut self, cookie: u64) -> bool {
        let Some(set) = &mut self.sets[set_of(cookie)] else { return false };
        if Instant::now() >= set.trusted_until && set.poll(&mut self.events).is_err() {
            return true;
        }
        let is_open = set.open.contains(&cookie);
        if set.open.is_empty() {
            self.sets[set_of(cookie)] = None;
        }
        is_open
    }
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixDatagram;

    use rustix::net::{AddressFamily, SocketFlags, SocketType};
    use tasio_control as control;
    use tasio_queues::control::Request;

    use super::*;

    fn unconnected_socket() -> OwnedFd {
        let socket =
            rustix::net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)
                .unwrap();
        rustix::net::bind(&socket, &SocketAddr::from(([127, 0, 0, 1], 0))).unwrap();
        socket
    }

    #[test]
    fn a_socket_is_open_while_it_is_in_flight() {
        let mut exported = ExportedSockets::default();
        let socket = unconnected_socket();
        let (here, there) = UnixDatagram::pair().unwrap();
        exported.follow(socket.as_fd(), 7).unwrap();
        control::send(here.as_fd(), &Request::Sync, &[socket.as_fd()]).unwrap();
        drop(socket);
        assert!(exported.is_open(7));
        drop(control::receive::<Request>(there.as_fd()).unwrap());
        assert!(!exported.is_open(7));
    }

    #[test]
    fn sockets_that_hide_and_come_back_crowd_out_no_other() {
        let (mut exported, cookies) = (ExportedSockets::default(), (0..20).map(|index| index * SETS as u64));
        let sockets: Vec<_> = cookies.clone().map(|_| unconnected_socket()).collect();
        for (socket, cookie) in sockets.iter().zip(cookies) {
            exported.follow(socket.as_fd(), cookie).unwrap();
        }
        sockets[1..].iter().for_each(|socket| rustix::net::listen(socket, 1).unwrap());
        exported.events = Vec::new();
        assert!(exported.is_open(0) && !exported.is_open(SETS as u64));
        sockets[1..]
            .iter()
            .for_each(|socket| rustix::net::shutdown(socket, rustix::net::Shutdown::Read).unwrap());
        for _ in 0..20 {
            exported.events = Vec::new();
            assert!(exported.is_open(0));
        }
    }
}
