//! What the client asks of the kernel's own TCP sockets.

use std::ffi::c_int;
use std::io::{IoSlice, IoSliceMut};
use std::mem::{MaybeUninit, offset_of};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use libc::tcp_info;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, ioctl_fionread, retry_on_intr};
use rustix::net::{self, RecvAncillaryBuffer, RecvFlags, SendAncillaryBuffer, SendFlags};
use rustix::process::{self, Pid, PidfdFlags, PidfdGetfdFlags};
use smallvec::SmallVec;
use zerocopy::IntoBytes;

use crate::Readiness;

fn checked(result: c_int) -> Result<(), Errno> {
    match result {
        -1 => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::INVAL)),
        _ => Ok(()),
    }
}

/// Reads a socket option into `value`, and gives its length.
pub fn option(socket: BorrowedFd<'_>, level: c_int, name: c_int, value: &mut [u8]) -> Result<usize, Errno> {
    let mut len = libc::socklen_t::try_from(value.len()).unwrap_or(0);
    let start = value.as_mut_ptr().cast();
    // SAFETY: the kernel writes at most `len` bytes.
    checked(unsafe { libc::getsockopt(socket.as_raw_fd(), level, name, start, &raw mut len) })?;
    Ok(len as usize)
}

pub(crate) fn int_option(socket: BorrowedFd<'_>, level: c_int, name: c_int) -> Option<c_int> {
    let mut value: c_int = 0;
    option(socket, level, name, value.as_mut_bytes()).ok().map(|_| value)
}

pub(crate) fn set_int_option(socket: BorrowedFd<'_>, level: c_int, name: c_int, value: c_int) {
    // SAFETY: the kernel reads one `int`.
    unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const value).cast(), 4) };
}

/// How many of the bytes written to a socket its peer has not acknowledged.
pub fn unacknowledged(socket: impl AsFd) -> u32 {
    let mut count = 0u32;
    // SAFETY: this request writes one `int`, or nothing if it fails.
    unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &raw mut count) };
    count
}

/// How many bytes wait to be read.
pub(crate) fn unread(socket: BorrowedFd<'_>) -> u64 {
    ioctl_fionread(socket).unwrap_or(0)
}

/// A socket's `TCP_INFO`. It is zeros where the kernel does not say.
pub(crate) struct TcpInfo([u32; size_of::<tcp_info>() / 4]);

impl TcpInfo {
    pub(crate) const ESTABLISHED: u8 = 1;

    pub(crate) fn of(socket: BorrowedFd<'_>) -> Self {
        let mut info = Self([0; _]);
        let _ = option(socket, libc::SOL_TCP, libc::TCP_INFO, info.0.as_mut_bytes());
        info
    }

    fn long(&self, offset: usize) -> u64 {
        zerocopy::transmute!([self.0[offset / 4], self.0[offset / 4 + 1]])
    }

    pub(crate) fn state(&self) -> u8 {
        self.0.as_bytes()[0]
    }

    pub(crate) fn is_established(&self) -> bool {
        self.state() == Self::ESTABLISHED
    }

    pub(crate) fn mss(&self) -> u32 {
        self.0[offset_of!(tcp_info, tcpi_snd_mss) / 4]
    }

    /// Whether the peer has room for no more than a few segments, as when its program has stopped reading.
    pub(crate) fn is_window_narrow(&self) -> bool {
        self.0[offset_of!(tcp_info, tcpi_snd_wnd) / 4] <= 2 * (self.mss() + 1)
    }

    /// It counts a FIN too.
    pub(crate) fn bytes_received(&self) -> u64 {
        self.long(offset_of!(tcp_info, tcpi_bytes_received))
    }

    fn bytes_acked(&self) -> u64 {
        self.long(offset_of!(tcp_info, tcpi_bytes_acked))
    }
}

/// How many bytes congestion control and the peer allow in flight, or zero if the kernel does not say.
pub fn window(socket: impl AsFd) -> u32 {
    let info = TcpInfo::of(socket.as_fd());
    let congestion_window = info.0[offset_of!(tcp_info, tcpi_snd_cwnd) / 4];
    congestion_window.saturating_mul(info.mss()).min(info.0[offset_of!(tcp_info, tcpi_snd_wnd) / 4])
}

/// Which end of its connection a socket is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opener {
    /// It came from `accept`.
    Passive,
    /// It called `connect`. The kernel counts its SYN among the acknowledged bytes.
    Active,
}

/// How many bytes all of a socket's holders have read and written.
pub(crate) struct Totals {
    pub(crate) read: u64,
    pub(crate) written: u64,
    /// Those of the written that have not been acknowledged.
    pub(crate) queued: u32,
    pub(crate) info: TcpInfo,
}

impl Totals {
    /// Asks an established socket. Bytes may arrive between the questions, which are then asked again.
    pub(crate) fn of(socket: BorrowedFd<'_>, opener: Opener) -> Option<Self> {
        let mut info = TcpInfo::of(socket);
        for _ in 0..4 {
            let (unread, queued) = (unread(socket), unacknowledged(socket));
            let before = std::mem::replace(&mut info, TcpInfo::of(socket));
            if !info.is_established() {
                break;
            }
            if (before.bytes_received(), before.bytes_acked()) == (info.bytes_received(), info.bytes_acked())
            {
                let read = info.bytes_received().checked_sub(unread)?;
                let written = (info.bytes_acked() + u64::from(queued)).wrapping_sub(opener as u64);
                return Some(Self { read, written, queued, info });
            }
        }
        None
    }
}

/// What `poll` says of a socket, after waiting for at most `length`.
pub(crate) fn readiness(socket: BorrowedFd<'_>, wanted: Readiness, length: &Timespec) -> Readiness {
    let mut entry =
        [PollFd::from_borrowed_fd(socket, PollFlags::from_bits_retain(wanted.as_poll().cast_unsigned()))];
    let _ = retry_on_intr(|| poll(&mut entry, Some(length)));
    Readiness::from_bits_truncate(entry[0].revents().bits().into())
}

/// Sends what the kernel will take at once, and raises no signal.
pub(crate) fn send<'a>(
    socket: BorrowedFd<'_>,
    parts: impl Iterator<Item = &'a [u8]>,
    flags: SendFlags,
) -> Result<usize, Errno> {
    let parts = SmallVec::<[_; 4]>::from_iter(parts.map(IoSlice::new));
    let flags = flags | SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    net::sendmsg(socket, &parts, &mut SendAncillaryBuffer::default(), flags)
}

/// Receives what has arrived.
pub(crate) fn receive<'a>(
    socket: BorrowedFd<'_>,
    parts: impl Iterator<Item = &'a mut [MaybeUninit<u8>]>,
    flags: RecvFlags,
) -> Result<usize, Errno> {
    // SAFETY: the layouts are equal, and only the kernel touches the result, to write it.
    let as_bytes = |part| unsafe { &mut *(std::ptr::from_mut::<[MaybeUninit<u8>]>(part) as *mut [u8]) };
    let mut parts = SmallVec::<[_; 4]>::from_iter(parts.map(|part| IoSliceMut::new(as_bytes(part))));
    Ok(net::recvmsg(socket, &mut parts, &mut RecvAncillaryBuffer::default(), flags | RecvFlags::DONTWAIT)?
        .bytes)
}

/// A copy of a descriptor of this process or, where the kernel allows that, of another.
pub(crate) fn copy_descriptor(holder: i32, fd: i32) -> Option<OwnedFd> {
    let holder = Pid::from_raw(holder.max(0)).filter(|_| fd >= 0)?;
    if holder == process::getpid() {
        // SAFETY: the number is only duplicated, which fails if it is not open.
        return rustix::io::fcntl_dupfd_cloexec(unsafe { BorrowedFd::borrow_raw(fd) }, 0).ok();
    }
    // Filters such as systemd's kill for `pidfd_getfd`.
    // SAFETY: this request has no further arguments.
    if unsafe { libc::prctl(libc::PR_GET_SECCOMP) } > 0 {
        return None;
    }
    process::pidfd_getfd(process::pidfd_open(holder, PidfdFlags::empty()).ok()?, fd, PidfdGetfdFlags::empty())
        .ok()
}

fn lock_command(
    socket: BorrowedFd<'_>,
    command: c_int,
    kind: c_int,
    start: i64,
    len: i64,
) -> Result<libc::flock, Errno> {
    let l_type = kind.try_into().map_err(|_| Errno::INVAL)?;
    let mut lock = libc::flock { l_type, l_whence: 0, l_start: start, l_len: len, l_pid: 0 };
    // SAFETY: these commands read and write one `flock`.
    checked(unsafe { libc::fcntl(socket.as_raw_fd(), command, &raw mut lock) }).map(|()| lock)
}

/// Locks or unlocks one byte of a socket, on behalf of its open file.
pub(crate) fn set_lock(socket: BorrowedFd<'_>, byte: i64, is_locked: bool) -> Result<(), Errno> {
    let kind = if is_locked { libc::F_RDLCK } else { libc::F_UNLCK };
    lock_command(socket, libc::F_OFD_SETLK, kind, byte, 1).map(drop)
}

/// Any byte in this range that [`set_lock`] has locked.
pub(crate) fn find_lock(socket: BorrowedFd<'_>, bytes: std::ops::Range<i64>) -> Result<Option<i64>, Errno> {
    // The question is asked on behalf of the process, with which the open file's locks conflict.
    let lock = lock_command(socket, libc::F_GETLK, libc::F_WRLCK, bytes.start, bytes.end - bytes.start)?;
    Ok((c_int::from(lock.l_type) != libc::F_UNLCK).then_some(lock.l_start.max(bytes.start)))
}

/// Whether some process, this one included, has a lock of its own on this byte of a socket.
pub(crate) fn is_locked_by_a_process(socket: BorrowedFd<'_>, byte: i64) -> bool {
    lock_command(socket, libc::F_OFD_GETLK, libc::F_WRLCK, byte, 1)
        .is_ok_and(|lock| c_int::from(lock.l_type) != libc::F_UNLCK)
}

/// The process in a Unix socket's `SO_PEERCRED`, if this one can see it.
pub(crate) fn peer_pid(socket: BorrowedFd<'_>) -> Option<Pid> {
    let mut credentials = [0; 3];
    option(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, credentials.as_mut_bytes()).ok()?;
    Pid::from_raw(credentials[0])
}

pub(crate) fn has_loopback_peer(socket: BorrowedFd<'_>) -> bool {
    let peer =
        net::getpeername(socket).ok().flatten().and_then(|peer| std::net::SocketAddr::try_from(peer).ok());
    peer.is_some_and(|peer| peer.ip().to_canonical().is_loopback())
}
