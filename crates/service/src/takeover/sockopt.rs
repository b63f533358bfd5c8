//! The calls on a TCP socket that freezing and thawing need, and rustix lacks.

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use libc::{IPPROTO_IP, IPPROTO_IPV6, SOL_SOCKET, SOL_TCP};
use rustix::io::Errno;
use tasio_queues::Handover;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// An option's level and name.
#[derive(Clone, Copy)]
pub(super) struct Opt(c_int, c_int);

pub(super) const ATTACH_BPF: Opt = Opt(SOL_SOCKET, 50);
pub(super) const BOUND_INTERFACE: Opt = Opt(SOL_SOCKET, libc::SO_BINDTOIFINDEX);
pub(super) const BUFFER_LOCKS: Opt = Opt(SOL_SOCKET, 72);
pub(super) const CONGESTION: Opt = Opt(SOL_TCP, libc::TCP_CONGESTION);
pub(super) const DETACH_FILTER: Opt = Opt(SOL_SOCKET, libc::SO_DETACH_FILTER);
pub(super) const FAST_OPEN: Opt = Opt(SOL_TCP, libc::TCP_FASTOPEN_CONNECT);
pub(super) const INFO: Opt = Opt(SOL_TCP, libc::TCP_INFO);
pub(super) const MARK: Opt = Opt(SOL_SOCKET, libc::SO_MARK);
pub(super) const MAX_SEGMENT: Opt = Opt(SOL_TCP, libc::TCP_MAXSEG);
pub(super) const MIN_HOPS: Opt = Opt(IPPROTO_IPV6, libc::IPV6_MINHOPCOUNT);
pub(super) const MIN_TTL: Opt = Opt(IPPROTO_IP, libc::IP_MINTTL);
pub(super) const QUEUE_SEQ: Opt = Opt(SOL_TCP, libc::TCP_QUEUE_SEQ);
pub(super) const RECEIVE_BUFFER: Opt = Opt(SOL_SOCKET, libc::SO_RCVBUF);
pub(super) const RECEIVE_BUFFER_FORCED: Opt = Opt(SOL_SOCKET, libc::SO_RCVBUFFORCE);
pub(super) const RECEIVE_LOW_WATER: Opt = Opt(SOL_SOCKET, libc::SO_RCVLOWAT);
pub(super) const REPAIR: Opt = Opt(SOL_TCP, libc::TCP_REPAIR);
pub(super) const REPAIR_OPTIONS: Opt = Opt(SOL_TCP, libc::TCP_REPAIR_OPTIONS);
pub(super) const REPAIR_QUEUE: Opt = Opt(SOL_TCP, libc::TCP_REPAIR_QUEUE);
pub(super) const REPAIR_WINDOW: Opt = Opt(SOL_TCP, libc::TCP_REPAIR_WINDOW);
pub(super) const REUSE_ADDRESS: Opt = Opt(SOL_SOCKET, libc::SO_REUSEADDR);
pub(super) const SEND_BUFFER: Opt = Opt(SOL_SOCKET, libc::SO_SNDBUF);
pub(super) const SEND_BUFFER_FORCED: Opt = Opt(SOL_SOCKET, libc::SO_SNDBUFFORCE);
pub(super) const TIMESTAMP: Opt = Opt(SOL_TCP, libc::TCP_TIMESTAMP);
pub(super) const TOS_V4: Opt = Opt(IPPROTO_IP, libc::IP_TOS);
pub(super) const TOS_V6: Opt = Opt(IPPROTO_IPV6, libc::IPV6_TCLASS);
pub(super) const TTL: Opt = Opt(IPPROTO_IP, libc::IP_TTL);
pub(super) const UNSENT_LOW_WATER: Opt = Opt(SOL_TCP, libc::TCP_NOTSENT_LOWAT);

fn checked(result: c_int) -> Result<(), Errno> {
    if result == -1 {
        Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
    } else {
        Ok(())
    }
}

impl Opt {
    /// Its value. What the kernel does not fill is zero.
    pub(super) fn get<T: FromBytes>(self, socket: BorrowedFd<'_>) -> Result<T, Errno> {
        let mut value = T::new_zeroed();
        let mut len = size_of::<T>().try_into().map_err(|_| Errno::INVAL)?;
        // SAFETY: the kernel writes at most `len` bytes, and any bytes are a `T`.
        checked(unsafe {
            libc::getsockopt(socket.as_raw_fd(), self.0, self.1, (&raw mut value).cast(), &raw mut len)
        })?;
        Ok(value)
    }

    pub(super) fn int(self, socket: BorrowedFd<'_>) -> Result<u32, Errno> {
        self.get(socket)
    }

    pub(super) fn set(self, socket: BorrowedFd<'_>, value: u32) -> Result<(), Errno> {
        self.set_bytes(socket, &value)
    }

    pub(super) fn set_bytes(
        self,
        socket: BorrowedFd<'_>,
        value: &(impl IntoBytes + Immutable + ?Sized),
    ) -> Result<(), Errno> {
        let bytes = value.as_bytes();
        let len = bytes.len().try_into().map_err(|_| Errno::INVAL)?;
        // SAFETY: the kernel reads `len` bytes, and none of these options holds an address.
        checked(unsafe { libc::setsockopt(socket.as_raw_fd(), self.0, self.1, bytes.as_ptr().cast(), len) })
    }
}

/// `struct tcp_info`. Times are in milliseconds, but for `rtt`.
#[derive(FromBytes)]
#[repr(C)]
pub(super) struct TcpInfo {
    pub(super) state: u8,
    _recovery: [u8; 4],
    pub(super) options: u8,
    scales: u8,
    _flags: u8,
    _timeouts: [u32; 2],
    pub(super) send_mss: u32,
    _segments: [u32; 6],
    pub(super) last_data_sent: u32,
    _times_and_sizes: [u32; 5],
    pub(super) rtt: u32,
    _congestion: [u32; 12],
    pub(super) bytes_acked: u64,
    pub(super) bytes_received: u64,
    _rates: [u64; 8],
    pub(super) bytes_sent: u64,
    _reordering: [u32; 5],
    pub(super) send_window: u32,
    /// It is zero before Linux 6.2.
    pub(super) receive_window: u32,
}

const _: () =
    assert!(std::mem::offset_of!(TcpInfo, send_window) == std::mem::offset_of!(libc::tcp_info, tcpi_snd_wnd));

impl TcpInfo {
    pub(super) const ESTABLISHED: u8 = 1;
    pub(super) const CLOSE_WAIT: u8 = 8;

    pub(super) const TIMESTAMPS: u8 = 1;
    pub(super) const SACK: u8 = 2;
    pub(super) const ECN: u8 = 8;
    pub(super) const MICROSECOND_TIMESTAMPS: u8 = 64;

    /// The window scales of the peer's advertisements and of ours. They are C's bit fields.
    pub(super) fn scales(&self) -> [u8; 2] {
        let [low, high] = [self.scales & 0xf, self.scales >> 4];
        if cfg!(target_endian = "little") { [low, high] } else { [high, low] }
    }
}

/// How many of the bytes written to a socket its peer has not acknowledged.
pub(super) fn unacknowledged(socket: BorrowedFd<'_>) -> Result<u32, Errno> {
    let mut count = 0_u32;
    // SAFETY: this request writes one `int`.
    checked(unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut count) }).map(|()| count)
}

/// Shows the socket's other holders that the service has it, until the service closes it or dies.
pub(super) fn show_holding(socket: BorrowedFd<'_>) -> Result<(), Errno> {
    let l_type = libc::F_RDLCK.try_into().map_err(|_| Errno::INVAL)?;
    let lock = libc::flock { l_type, l_whence: 0, l_start: Handover::LOCKED_BYTE, l_len: 1, l_pid: 0 };
    // SAFETY: this command reads one `flock`.
    checked(unsafe { libc::fcntl(socket.as_raw_fd(), libc::F_SETLK, &raw const lock) })
}
