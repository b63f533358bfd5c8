//! Two connections, which are spliced or else go through the fast path in different arenas.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use tasio_rig::Process;

/// The far ends mostly use calls that are too small to be elided.
const SMALL: usize = 8000;
/// A splice takes a value by reference once it has carried it this often.
const SENDS_TO_WARM_UP: usize = 5;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Path {
    FastPath,
    Splice,
}

/// A file that `cargo build --workspace` has made.
pub(crate) fn built(name: &str) -> PathBuf {
    let path = std::env::current_exe().unwrap().parent().unwrap().with_file_name(name);
    path.canonicalize().unwrap_or_else(|_| panic!("{name} is missing: run `cargo build --workspace` first"))
}

pub(crate) fn start_service(path: Path) -> Process {
    let mut command = Command::new(built("tasio"));
    command.arg("serve").args((path == Path::FastPath).then_some("--no-splice"));
    let service = Process::start(command.env_remove("LD_PRELOAD")).unwrap();
    while !service.stderr().contains("ready") {
        assert!(!service.has_exited(), "{}", service.stderr());
        std::thread::sleep(Duration::from_millis(2));
    }
    service
}

struct Link {
    near: TcpStream,
    far: TcpStream,
    /// What has been sent, and not yet read. The far end's small buffer keeps most of it at the near end,
    /// while the program goes on to change or free the memory that it came from.
    unread: VecDeque<u8>,
}

/// Nothing having moved is no error.
fn moved(result: io::Result<usize>) -> io::Result<usize> {
    result.or_else(|error| {
        std::thread::yield_now();
        if error.kind() == ErrorKind::WouldBlock { Ok(0) } else { Err(error) }
    })
}

fn set_option(socket: &TcpStream, name: libc::c_int, value: libc::c_int) {
    // SAFETY: the pointer is to an `int`, whose size is given.
    let set =
        unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, name, (&raw const value).cast(), 4) };
    assert_eq!(set, 0);
}

impl Link {
    fn new(near: TcpStream, far: TcpStream) -> Self {
        [&near, &far]
            .into_iter()
            .for_each(|end| end.set_nonblocking(true).and(end.set_nodelay(true)).unwrap());
        set_option(&far, libc::SO_RCVBUF, 64 << 10);
        Self { near, far, unread: VecDeque::new() }
    }

    fn check_some(&mut self) -> io::Result<usize> {
        let mut bytes = [0; SMALL];
        let count = moved(self.far.read(&mut bytes))?;
        assert!(self.unread.drain(..count).eq(bytes[..count].iter().copied()), "wrong bytes were sent");
        Ok(count)
    }

    fn is_accelerated(&self) -> bool {
        // The descriptor that stands for such a connection is unconnected, and this call bypasses libc.
        rustix::net::getpeername(&self.near).is_err()
    }
}

pub(crate) struct Sockets {
    links: [Link; 2],
    service: Option<Process>,
    path: Path,
    is_mortal: bool,
}

fn connect() -> [Link; 2] {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let pair = || (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0);
    let ((connected, far), (other_far, accepted)) = (pair(), pair());
    [Link::new(accepted, other_far), Link::new(connected, far)]
}

impl Sockets {
    pub(crate) fn new(path: Path, is_mortal: bool) -> Self {
        Self { links: connect(), service: None, path, is_mortal }
    }

    /// Has a service again, and connections through it.
    pub(crate) fn revive(&mut self) {
        if self.is_mortal && self.service.is_none() {
            self.service = Some(start_service(self.path));
        }
        while !self.links.iter().all(Link::is_accelerated) {
            std::thread::sleep(Duration::from_millis(20));
            self.reconnect();
        }
    }

    /// Has `bytes` arrive in `room`, in two parts that meet at `split`.
    pub(crate) fn receive(&mut self, link: usize, bytes: &[u8], room: &mut [u8], split: usize) {
        let (Link { near, far, .. }, mut sent, mut received) = (&mut self.links[link], 0, 0);
        while received < bytes.len() {
            while let count @ 1.. = moved(far.write(&bytes[sent..bytes.len().min(sent + SMALL)])).unwrap() {
                sent += count;
            }
            let end = if received < split { split.min(room.len()) } else { room.len() };
            received += moved(near.read(&mut room[received..end])).unwrap();
        }
    }

    /// Sends `real`, which should hold the same as `shadow`.
    pub(crate) fn send(&mut self, link: usize, mut real: &[u8], shadow: &[u8]) {
        let link = &mut self.links[link];
        shadow.chunks(SMALL).for_each(|part| link.unread.extend(part));
        while !real.is_empty() {
            let parts: [_; 2] = real.split_at(real.len() % 3 * real.len() / 3).into();
            match moved(link.near.write_vectored(&parts.map(IoSlice::new))).unwrap() {
                0 => _ = link.check_some().unwrap(),
                count => real = &real[count..],
            }
        }
    }

    /// How often a value must be sent and read before it goes by reference.
    pub(crate) fn sends_to_warm_up(&self) -> usize {
        if self.path == Path::Splice { SENDS_TO_WARM_UP } else { 0 }
    }

    /// Sends `from` on the first connection, whose far end reads it into `to` in calls that can be elided.
    pub(crate) fn pass(&mut self, mut from: &[u8], mut to: &mut [u8]) {
        self.check_all_sent();
        let Link { near, far, .. } = &mut self.links[0];
        while !to.is_empty() {
            from = &from[moved(near.write(from)).unwrap()..];
            let count = moved(far.read(to)).unwrap();
            to = &mut to[count..];
        }
    }

    /// Sets an option that a splice cannot carry out.
    pub(crate) fn give_back(&self, from_far_end: bool) {
        let Link { near, far, .. } = &self.links[0];
        set_option(if from_far_end { far } else { near }, libc::SO_RCVLOWAT, 1);
    }

    pub(crate) fn check_all_sent(&mut self) {
        for link in &mut self.links {
            while !link.unread.is_empty() {
                // A give-back that the kernel had no room for goes on at the writer's next call.
                moved(link.near.write(&[])).unwrap();
                link.check_some().unwrap();
            }
        }
    }

    /// The listener's arena goes with the old connections.
    pub(crate) fn reconnect(&mut self) {
        self.check_all_sent();
        self.links = connect();
    }

    /// What had arrived by then must still be right. A splice goes on. Otherwise the kernel carries the rest of the case.
    pub(crate) fn kill_service(&mut self) {
        if self.service.take().is_some() && self.path == Path::FastPath {
            self.links.iter_mut().for_each(|link| while link.check_some().is_ok() {});
            self.links = connect();
        }
    }
}
