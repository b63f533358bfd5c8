//! Socket options. The kernel's socket checks and keeps each; those that matter are mirrored.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;

use libc::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, SOL_SOCKET};
use rustix::fs::{OFlags, fcntl_getfl};
use tasio_client::Errno;
use tasio_queues::control::ConnectionInfo;
use tasio_queues::{Congestion, SocketOption, SocketOptions};
use zerocopy::IntoBytes;

use crate::address::Wanted;
use crate::door::{Outcome, Stop};
use crate::object::{Kind, Stream};
use crate::{kernel, table};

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

fn mirrored(level: c_int, name: c_int) -> Option<SocketOption> {
    MIRRORED.iter().find(|entry| (entry.0, entry.1) == (level, name)).map(|entry| entry.2)
}

/// A mirrored option's value as the kernel has it, after its own rounding and doubling.
fn read(fd: c_int, level: c_int, name: c_int, setting: SocketOption) -> Option<u64> {
    let mut value = [0i64; 2];
    kernel::option(fd, level, name, value.as_mut_bytes()).ok()?;
    let [first, second]: [c_int; 2] = zerocopy::transmute!(value[0]);
    match setting {
        SocketOption::ReceiveTimeout | SocketOption::SendTimeout => {
            value[0].checked_mul(1_000_000)?.checked_add(value[1])?.try_into().ok()
        }
        SocketOption::Linger => (first != 0).then(|| second.cast_unsigned().into()),
        _ => first.try_into().ok(),
    }
}

/// The options of a listener that came from elsewhere. Whether its buffers were set cannot be told.
pub(crate) fn read_inheritable(fd: c_int) -> SocketOptions {
    let options = SocketOptions::default();
    for (level, name, setting) in MIRRORED
        .into_iter()
        .filter(|entry| ![SocketOption::SendBuffer, SocketOption::ReceiveBuffer].contains(&entry.2))
    {
        options.set(setting, read(fd, level, name, setting));
    }
    options
}

/// Whether the socket has `O_ASYNC`, whose signals only the kernel can send.
pub(crate) fn signals_io(fd: c_int) -> bool {
    fcntl_getfl(kernel::borrow(fd)).is_ok_and(|flags| flags.contains(OFlags::ASYNC))
}

/// Refuses an option that would leave a program waiting for something that never comes.
pub(crate) fn check_set(level: c_int, name: c_int) -> Outcome<usize> {
    let awaited = [libc::SO_ZEROCOPY, libc::SO_TIMESTAMPING];
    Err(if level == SOL_SOCKET && awaited.contains(&name) { Errno::NOPROTOOPT.into() } else { Stop::Pass })
}

/// Follows a `setsockopt` that the kernel has accepted.
pub(crate) fn after_set(fd: c_int, level: c_int, name: c_int) {
    let name = match (level, name) {
        (SOL_SOCKET, libc::SO_RCVBUFFORCE) => libc::SO_RCVBUF,
        (SOL_SOCKET, libc::SO_SNDBUFFORCE) => libc::SO_SNDBUF,
        _ => name,
    };
    let Some(object) = table::get(fd) else { return };
    let change = mirrored(level, name).map(|setting| (setting, read(fd, level, name, setting)));
    match (&object.kind, change) {
        (_, Some((setting, value))) => mirror(&object.kind, setting, value),
        (Kind::Fresh(fresh), None) if !HARMLESS.contains(&(level, name)) => fresh.barred.store(true, Relaxed),
        (Kind::Listening(listening), None) if !HARMLESS.contains(&(level, name)) => listening.bar(),
        _ => {}
    }
}

fn mirror(kind: &Kind, setting: SocketOption, value: Option<u64>) {
    match kind {
        Kind::Fresh(fresh) => fresh.options.set(setting, value),
        Kind::Stream(stream) if !stream.connection.is_lost() => {
            stream.connection.endpoint().options.set(setting, value);
            stream.connection.apply(setting);
        }
        Kind::Listening(listening) => {
            listening.options.set(setting, value);
            listening.known().inspect(|listener| listener.accept_queue().options.set(setting, value));
        }
        _ => {}
    }
}

/// The longest name that `TCP_CONGESTION` takes or gives.
pub(crate) const NAME_LEN: usize = 16;

/// Follows a `TCP_CONGESTION` whose name the kernel has read, and says whether that is one of the
/// service's. The kernel need not have it too.
pub(crate) fn set_congestion(fd: c_int, name: &[u8], accepted: bool) -> bool {
    let ours = Congestion::ALL.into_iter().find(|known| known.name().as_bytes() == name);
    match table::get(fd).as_deref().map(|object| &object.kind) {
        Some(Kind::Stream(stream)) if ours.is_none() && !stream.connection.is_spliced() => {}
        Some(kind) if ours.is_some() || accepted => {
            mirror(kind, SocketOption::Congestion, ours.map(|ours| ours as u64))
        }
        _ => {}
    }
    ours.is_some()
}

/// `TCP_CONGESTION`, where the program or the service has chosen one of the service's.
pub(crate) fn congestion(fd: c_int, wanted: Wanted) -> Outcome<usize> {
    let number = match &table::get(fd).ok_or(Stop::Pass)?.kind {
        Kind::Fresh(fresh) => fresh.options.get(SocketOption::Congestion),
        Kind::Stream(stream) => stream.connection.endpoint().options.get(SocketOption::Congestion),
        Kind::Listening(listening) => listening.options.get(SocketOption::Congestion),
        Kind::Epoll(_) => None,
    };
    let (name, mut padded) =
        (number.and_then(Congestion::from_number).ok_or(Stop::Pass)?.name(), [0; NAME_LEN]);
    padded[..name.len()].copy_from_slice(name.as_bytes());
    Ok(wanted.put_value(&padded)?)
}

impl Stream {
    /// `getsockopt`, where the kernel's unconnected socket would give the wrong answer.
    pub(crate) fn option(&self, fd: c_int, level: c_int, name: c_int, wanted: Wanted) -> Outcome<usize> {
        let (connection, int) = (&self.connection, |value: u64| {
            wanted.put_value(c_int::try_from(value).unwrap_or(c_int::MAX).as_bytes())
        });
        let info = || connection.info().unwrap_or(ConnectionInfo { state: 7, ..ConnectionInfo::default() });
        wanted.room()?;
        Ok(match (level, name) {
            (SOL_SOCKET, libc::SO_ERROR) => {
                int(connection.take_error().map_or(0, |error| error.raw_os_error().cast_unsigned().into()))
            }
            (IPPROTO_TCP, libc::TCP_MAXSEG) => int(info().mss.into()),
            (IPPROTO_TCP, libc::TCP_INFO) => tcp_info(fd, &info(), wanted),
            _ => {
                let setting = mirrored(level, name).ok_or(Stop::Pass)?;
                match (setting, connection.endpoint().options.get(setting).ok_or(Stop::Pass)?) {
                    (SocketOption::ReceiveTimeout | SocketOption::SendTimeout, micros) => {
                        wanted.put_value([micros / 1_000_000, micros % 1_000_000].as_bytes())
                    }
                    (SocketOption::Linger, seconds) => {
                        wanted.put_value([1, u32::try_from(seconds).unwrap_or(u32::MAX)].as_bytes())
                    }
                    (_, value) => int(value),
                }
            }
        }?)
    }
}

/// A listener's `TCP_INFO`, which counts the connections that wait in both queues.
pub(crate) fn listener_info(fd: c_int, wanted: Wanted) -> Outcome<usize> {
    let object = table::get(fd).ok_or(Stop::Pass)?;
    let Kind::Listening(listening) = &object.kind else { return Err(Stop::Pass) };
    let (listener, mut words) = (listening.known().ok_or(Stop::Pass)?, [0u32; 128]);
    let len = kernel::option(fd, IPPROTO_TCP, libc::TCP_INFO, words.as_mut_bytes())?;
    let waiting = &mut words[std::mem::offset_of!(libc::tcp_info, tcpi_unacked) / 4];
    *waiting = waiting.saturating_add(listener.accept_queue().waiting());
    Ok(wanted.put_value(&words.as_bytes()[..len])?)
}

/// The kernel's `struct tcp_info`, for its length, with our figures put in.
fn tcp_info(fd: c_int, info: &ConnectionInfo, wanted: Wanted) -> Result<usize, Errno> {
    let mut words = [0u32; 128];
    let len = kernel::option(fd, IPPROTO_TCP, libc::TCP_INFO, words.as_mut_bytes())?;
    let segments = |bytes: u32| bytes.div_ceil(info.mss.max(1));
    let mut put = |offset: usize, value| words[offset / 4] = value;
    put(std::mem::offset_of!(libc::tcp_info, tcpi_rto), info.rto);
    put(std::mem::offset_of!(libc::tcp_info, tcpi_snd_mss), info.mss);
    put(std::mem::offset_of!(libc::tcp_info, tcpi_rcv_mss), info.mss);
    put(std::mem::offset_of!(libc::tcp_info, tcpi_advmss), info.mss);
    put(std::mem::offset_of!(libc::tcp_info, tcpi_unacked), segments(info.in_flight));
    put(std::mem::offset_of!(libc::tcp_info, tcpi_rtt), info.rtt);
    put(std::mem::offset_of!(libc::tcp_info, tcpi_rttvar), info.rtt_variation);
    put(std::mem::offset_of!(libc::tcp_info, tcpi_snd_cwnd), segments(info.congestion_window));
    put(std::mem::offset_of!(libc::tcp_info, tcpi_total_retrans), info.retransmissions);
    words.as_mut_bytes()[0] = info.state;
    wanted.put_value(&words.as_bytes()[..len])
}
