//! Socket options: which of them tasio carries out, and reading those from a kernel socket.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;

use libc::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, SOL_SOCKET};
use tasio_queues::stats::OptionName;
use tasio_queues::{SocketOption, SocketOptions};
use zerocopy::IntoBytes;

use crate::kernel;

const MIRRORED: [(c_int, c_int, SocketOption); 18] = [
    (IPPROTO_TCP, libc::TCP_NODELAY, SocketOption::NoDelay),
    (IPPROTO_TCP, libc::TCP_CORK, SocketOption::Cork),
    (IPPROTO_TCP, libc::TCP_KEEPIDLE, SocketOption::KeepIdle),
    (IPPROTO_TCP, libc::TCP_KEEPINTVL, SocketOption::KeepInterval),
    (IPPROTO_TCP, libc::TCP_KEEPCNT, SocketOption::KeepCount),
    (IPPROTO_TCP, libc::TCP_USER_TIMEOUT, SocketOption::UserTimeout),
    (IPPROTO_TCP, libc::TCP_DEFER_ACCEPT, SocketOption::DeferAccept),
    (SOL_SOCKET, libc::SO_KEEPALIVE, SocketOption::KeepAlive),
    (SOL_SOCKET, libc::SO_RCVLOWAT, SocketOption::ReceiveLowWater),
    (SOL_SOCKET, libc::SO_RCVTIMEO, SocketOption::ReceiveTimeout),
    (SOL_SOCKET, libc::SO_SNDTIMEO, SocketOption::SendTimeout),
    (SOL_SOCKET, libc::SO_RCVBUF, SocketOption::ReceiveBuffer),
    (SOL_SOCKET, libc::SO_SNDBUF, SocketOption::SendBuffer),
    (SOL_SOCKET, libc::SO_LINGER, SocketOption::Linger),
    (SOL_SOCKET, libc::SO_REUSEADDR, SocketOption::ReuseAddress),
    (SOL_SOCKET, libc::SO_REUSEPORT, SocketOption::ReusePort),
    (SOL_SOCKET, libc::SO_OOBINLINE, SocketOption::UrgentInline),
    (IPPROTO_IPV6, libc::IPV6_V6ONLY, SocketOption::Ipv6Only),
];

/// Hints, and options about `bind`. No program can tell from its bytes that they are not followed.
const HARMLESS: [(c_int, c_int); 22] = [
    (IPPROTO_TCP, libc::TCP_QUICKACK),
    (IPPROTO_TCP, libc::TCP_FASTOPEN),
    (IPPROTO_TCP, libc::TCP_FASTOPEN_CONNECT),
    (IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT),
    (IPPROTO_TCP, libc::TCP_SYNCNT),
    (IPPROTO_TCP, libc::TCP_LINGER2),
    (IPPROTO_TCP, libc::TCP_WINDOW_CLAMP),
    (IPPROTO_TCP, libc::TCP_THIN_LINEAR_TIMEOUTS),
    (SOL_SOCKET, libc::SO_DEBUG),
    (SOL_SOCKET, libc::SO_BROADCAST),
    (SOL_SOCKET, libc::SO_PRIORITY),
    (SOL_SOCKET, libc::SO_BUSY_POLL),
    (SOL_SOCKET, libc::SO_INCOMING_CPU),
    (IPPROTO_IP, libc::IP_TOS),
    (IPPROTO_IP, libc::IP_FREEBIND),
    (IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT),
    (IPPROTO_IP, libc::IP_RECVERR),
    (IPPROTO_IP, libc::IP_MTU_DISCOVER),
    (IPPROTO_IP, libc::IP_MULTICAST_ALL),
    (IPPROTO_IPV6, libc::IPV6_TCLASS),
    (IPPROTO_IPV6, libc::IPV6_FREEBIND),
    (IPPROTO_IPV6, libc::IPV6_MULTICAST_ALL),
];

/// What tasio does about a socket option.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Support {
    /// It keeps a copy, and carries it out.
    Mirrored(SocketOption),
    /// It ignores it, and no program can tell.
    Harmless,
    /// It leaves the socket to the kernel, if that has yet to connect.
    Unsupported,
}

impl Support {
    /// What tasio does about the option with this level and name.
    pub fn of(level: c_int, name: c_int) -> Self {
        match MIRRORED.iter().find(|entry| (entry.0, entry.1) == (level, name)) {
            Some(&(_, _, setting)) => Self::Mirrored(setting),
            None if HARMLESS.contains(&(level, name)) => Self::Harmless,
            None => Self::Unsupported,
        }
    }
}

/// Whether a connection can stay spliced once this option has been set.
pub fn is_harmless_to_splice(level: c_int, name: c_int) -> bool {
    match Support::of(level, name) {
        // The size of a ring comes from the kernel's buffer, which must be able to take its bytes back.
        Support::Mirrored(setting) => {
            ![SocketOption::ReceiveLowWater, SocketOption::SendBuffer].contains(&setting)
        }
        Support::Harmless => true,
        Support::Unsupported => (level, name) == (IPPROTO_TCP, libc::TCP_CONGESTION),
    }
}

/// Whether the service must return a connection's socket before this option is set, since it has acted on the old value.
pub fn is_read_at_freeze(level: c_int, name: c_int) -> bool {
    const UNREAD: [(c_int, c_int); 5] = [
        (IPPROTO_TCP, libc::TCP_NODELAY),
        (IPPROTO_TCP, libc::TCP_CORK),
        (IPPROTO_TCP, libc::TCP_QUICKACK),
        (SOL_SOCKET, libc::SO_RCVTIMEO),
        (SOL_SOCKET, libc::SO_SNDTIMEO),
    ];
    !UNREAD.contains(&(level, name))
}

/// An option of a kernel connection that changes what its calls give. It may have that from its listener, or from another
/// process.
pub(crate) fn unfit_for_splice(socket: BorrowedFd<'_>) -> Option<OptionName> {
    const SO_PEEK_OFF: c_int = 42;
    const SO_MAX_PACING_RATE: c_int = 47;
    const USUAL: [(c_int, c_int, c_int); 8] = [
        (SOL_SOCKET, libc::SO_RCVLOWAT, 1),
        (SOL_SOCKET, SO_PEEK_OFF, -1),
        (SOL_SOCKET, SO_MAX_PACING_RATE, -1),
        (SOL_SOCKET, libc::SO_ZEROCOPY, 0),
        (SOL_SOCKET, libc::SO_TIMESTAMP, 0),
        (SOL_SOCKET, libc::SO_TIMESTAMPNS, 0),
        (SOL_SOCKET, libc::SO_TIMESTAMPING, 0),
        (IPPROTO_TCP, libc::TCP_INQ, 0),
    ];
    let is_usual =
        |(level, name, usual)| kernel::int_option(socket, level, name).is_none_or(|value| value == usual);
    // These two give the length of what is attached.
    let is_attached =
        |level, name, room: &mut [u8]| kernel::option(socket, level, name, room).is_ok_and(|len| len != 0);
    let attached =
        |level, name, room: &mut [u8]| is_attached(level, name, room).then(|| OptionName::of(level, name));
    let unusual = USUAL.into_iter().find(|&option| !is_usual(option));
    unusual
        .map(|(level, name, _)| OptionName::of(level, name))
        .or_else(|| attached(IPPROTO_TCP, libc::TCP_ULP, &mut [0; 16]))
        .or_else(|| attached(SOL_SOCKET, libc::SO_GET_FILTER, &mut []))
}

/// A mirrored option's value as the kernel has it, after its own rounding and doubling.
pub fn read_setting(socket: BorrowedFd<'_>, setting: SocketOption) -> Option<u64> {
    let &(level, name, _) = MIRRORED.iter().find(|entry| entry.2 == setting)?;
    let mut value = [0i64; 2];
    kernel::option(socket, level, name, value.as_mut_bytes()).ok()?;
    let [first, second]: [c_int; 2] = zerocopy::transmute!(value[0]);
    match setting {
        SocketOption::ReceiveTimeout | SocketOption::SendTimeout => {
            value[0].checked_mul(1_000_000)?.checked_add(value[1])?.try_into().ok()
        }
        SocketOption::Linger => (first != 0).then(|| second.cast_unsigned().into()),
        _ => first.try_into().ok(),
    }
}

/// The options of a listener that came from elsewhere. The kernel does not tell whether its buffers' sizes were set.
pub(crate) fn read_inheritable(socket: BorrowedFd<'_>) -> SocketOptions {
    let options = SocketOptions::default();
    for (_, _, setting) in MIRRORED {
        if ![SocketOption::SendBuffer, SocketOption::ReceiveBuffer].contains(&setting) {
            options.set(setting, read_setting(socket, setting));
        }
    }
    options
}
