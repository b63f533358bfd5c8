//! Ordinary sockets and epoll. Every call goes through libc, as rustix's would slip past tasio.

use std::ffi::c_int;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::time::Duration;

use anyhow::Result;
use libc::{EPOLL_CTL_ADD, EPOLL_CTL_MOD, EPOLLIN, EPOLLOUT, epoll_event};
use socket2::{SockAddr, Socket, Type};

use super::entry;
use super::network::{Address, BACKLOG, BATCH, Event, Network, Token};

/// Set in the epoll data of a listener.
const LISTENER: u64 = 1 << 32;

pub(super) struct Sockets {
    epoll: OwnedFd,
    ready: Vec<epoll_event>,
    /// By descriptor.
    open: Vec<Option<Socket>>,
}

fn checked(result: impl TryInto<usize>) -> io::Result<usize> {
    result.try_into().map_err(|_| io::Error::last_os_error())
}

pub(super) fn socket_for(address: &Address) -> io::Result<(Socket, SockAddr)> {
    let name = match address {
        Address::Tcp(address) => SockAddr::from(*address),
        Address::Unix(path) => SockAddr::unix(path)?,
    };
    let socket = Socket::new(name.domain(), Type::STREAM.nonblocking(), None)?;
    if !name.is_unix() {
        // Accepted connections inherit it.
        socket.set_tcp_nodelay(true)?;
    }
    Ok((socket, name))
}

impl Sockets {
    pub(super) fn new() -> io::Result<Self> {
        // SAFETY: the call takes no pointer.
        let fd = unsafe { libc::epoll_create1(libc::EPOLL_CLOEXEC) };
        checked(fd)?;
        // SAFETY: the descriptor is new.
        let epoll = unsafe { OwnedFd::from_raw_fd(fd) };
        Ok(Self { epoll, ready: vec![epoll_event { events: 0, u64: 0 }; BATCH], open: Vec::new() })
    }

    fn socket(&self, token: Token) -> &Socket {
        self.open[token].as_ref().expect("a token is not used after it is closed")
    }

    fn control(&self, operation: c_int, token: Token, events: c_int, kind: u64) -> io::Result<()> {
        let mut event = epoll_event { events: events.cast_unsigned(), u64: token as u64 | kind };
        let (epoll, fd) = (self.epoll.as_raw_fd(), self.socket(token).as_raw_fd());
        // SAFETY: the event outlives the call.
        checked(unsafe { libc::epoll_ctl(epoll, operation, fd, &mut event) }).map(drop)
    }

    fn add(&mut self, socket: Socket, kind: u64) -> io::Result<Token> {
        let token = checked(socket.as_raw_fd())?;
        *entry(&mut self.open, token) = Some(socket);
        self.control(EPOLL_CTL_ADD, token, EPOLLIN, kind).map(|()| token)
    }

    fn accept_all(&mut self, listener: Token) -> io::Result<()> {
        loop {
            match self.socket(listener).accept4(libc::SOCK_NONBLOCK) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                accepted => self.add(accepted?.0, 0)?,
            };
        }
    }

    fn poll(&mut self, timeout: Option<Duration>) -> Result<usize> {
        let (epoll, ready, room) = (self.epoll.as_raw_fd(), self.ready.as_mut_ptr(), c_int::try_from(BATCH)?);
        let count = match timeout {
            // SAFETY: there is room for so many events.
            None => checked(unsafe { libc::epoll_wait(epoll, ready, room, -1) }),
            // SAFETY: as above.
            Some(Duration::ZERO) => checked(unsafe { libc::epoll_wait(epoll, ready, room, 0) }),
            Some(timeout) => {
                let time = libc::timespec {
                    tv_sec: timeout.as_secs().try_into()?,
                    tv_nsec: timeout.subsec_nanos().into(),
                };
                // SAFETY: as above, and the time outlives the call. glibc has a wrapper only from 2.35.
                checked(unsafe {
                    libc::syscall(libc::SYS_epoll_pwait2, epoll, ready, room, &time, 0usize, 8usize)
                })
            }
        };
        match count {
            Err(error) if error.kind() == ErrorKind::Interrupted => Ok(0),
            count => Ok(count?),
        }
    }
}

impl Network for Sockets {
    fn listen(&mut self, address: &Address) -> Result<()> {
        let (socket, name) = socket_for(address)?;
        socket.bind(&name)?;
        socket.listen(BACKLOG)?;
        self.add(socket, LISTENER)?;
        Ok(())
    }

    fn connect(&mut self, address: &Address) -> Result<Token> {
        let (socket, name) = socket_for(address)?;
        match socket.connect(&name) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error.into()),
            _ => Ok(self.add(socket, 0)?),
        }
    }

    fn wait(&mut self, timeout: Option<Duration>, events: &mut Vec<Event>) -> Result<()> {
        for index in 0..self.poll(timeout)? {
            let (flags, data) = (self.ready[index].events.cast_signed(), self.ready[index].u64);
            let token = usize::try_from(data & !LISTENER)?;
            if data & LISTENER != 0 {
                self.accept_all(token)?;
            } else {
                events.push(Event { token, readable: flags != EPOLLOUT, writable: flags & EPOLLOUT != 0 });
            }
        }
        Ok(())
    }

    fn read(&mut self, token: Token, room: &mut [u8]) -> io::Result<usize> {
        self.socket(token).read(room)
    }

    fn write(&mut self, token: Token, bytes: &[u8]) -> io::Result<usize> {
        self.socket(token).send(bytes)
    }

    fn want_room(&mut self, token: Token, wanted: bool) -> io::Result<()> {
        self.control(EPOLL_CTL_MOD, token, if wanted { EPOLLIN | EPOLLOUT } else { EPOLLIN }, 0)
    }

    fn close(&mut self, token: Token) {
        self.open[token] = None;
    }
}
