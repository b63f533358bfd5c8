//! Socket options. The kernel's socket checks and keeps each. For the service, those that matter are mirrored.

use std::ffi::c_int;
use std::mem::offset_of;

use libc::{IPPROTO_TCP, SOL_SOCKET};
use tasio_client::kernel::option as kernel_option;
use tasio_client::options::{Support, is_harmless_to_splice, is_read_at_freeze, read_setting};
use tasio_client::{Connection, Direction, Errno, Fallback, Splice};
use tasio_queues::control::ConnectionInfo;
use tasio_queues::{Congestion, SocketOption};
use zerocopy::IntoBytes;

use crate::address::OutParameter;
use crate::client::CLIENT;
use crate::dispatch::Stream;
use crate::kernel::borrow;
use crate::object::Kind;
use crate::outcome::{Outcome, Stop};
use crate::table;
use crate::takeover::{self, Switching};

/// Linux's number for TCP's CLOSED state.
const TCP_CLOSE: u8 = 7;

/// Refuses an option that would leave a program waiting for something that never comes.
pub(crate) fn check_set(level: c_int, name: c_int) -> Outcome<usize> {
    let awaited = [libc::SO_ZEROCOPY, libc::SO_TIMESTAMPING];
    Err(if level == SOL_SOCKET && awaited.contains(&name) { Errno::NOPROTOOPT.into() } else { Stop::Pass })
}

/// Whether the option is one of the two timeouts. A negative one means no wait, and reads back as no limit.
pub(crate) fn is_timeout(level: c_int, name: c_int) -> bool {
    level == SOL_SOCKET && [libc::SO_RCVTIMEO, libc::SO_SNDTIMEO].contains(&name)
}

/// Gives a spliced connection back for an option that only the kernel carries out.
pub(crate) fn before_set_spliced(fd: c_int, level: c_int, name: c_int, is_negative_timeout: bool) {
    if is_negative_timeout
        || !is_harmless_to_splice(level, name)
        || is_on_device(fd) && is_read_at_freeze(level, name)
    {
        takeover::give_back(&Switching::lock(), fd);
    }
}

/// Gives a spliced connection back for the one option that a frozen socket does not have as the program set it.
pub(crate) fn before_get_spliced(fd: c_int, level: c_int, name: c_int) {
    if (level, name) == (SOL_SOCKET, libc::SO_LINGER) && is_on_device(fd) {
        takeover::give_back(&Switching::lock(), fd);
    }
}

fn is_on_device(fd: c_int) -> bool {
    table::get(fd).is_some_and(|object| object.splice().is_some_and(Splice::is_on_device))
}

/// Follows a `setsockopt` that the kernel has accepted.
pub(crate) fn after_set(fd: c_int, level: c_int, name: c_int, is_negative_timeout: bool) {
    let name = match (level, name) {
        (SOL_SOCKET, libc::SO_RCVBUFFORCE) => libc::SO_RCVBUF,
        (SOL_SOCKET, libc::SO_SNDBUFFORCE) => libc::SO_SNDBUF,
        _ => name,
    };
    let Some(object) = table::get(fd) else { return };
    let option = tasio_client::OptionName::of(level, name);
    let support = if is_negative_timeout { Support::Unsupported } else { Support::of(level, name) };
    match (&object.kind, support) {
        (Kind::Kernel(_) | Kind::Spliced(_), Support::Unsupported)
            if is_negative_timeout || !is_harmless_to_splice(level, name) =>
        {
            takeover::forbid(&Switching::lock(), fd, Fallback::SocketOption(option))
        }
        // Another thread may have taken it over again since it was given back.
        (Kind::Spliced(_), _) if !is_harmless_to_splice(level, name) => {
            _ = takeover::give_back(&Switching::lock(), fd)
        }
        (Kind::Spliced(spliced), _) if is_timeout(level, name) => spliced.splice.refresh_settings(),
        (Kind::Kernel(_) | Kind::Spliced(_), _) => {}
        (kind, Support::Mirrored(setting)) => mirror(kind, setting, read_setting(borrow(fd), setting)),
        (Kind::Unconnected(socket), Support::Unsupported) => socket.note_unsupported_option(option),
        (Kind::Listening { listening, .. }, Support::Unsupported) => {
            listening.note_unsupported_option(option)
        }
        _ => {}
    }
}

fn mirror(kind: &Kind, setting: SocketOption, value: Option<u64>) {
    match kind {
        Kind::Unconnected(socket) => socket.options.set(setting, value),
        Kind::Stream(connection) => connection.set_option(setting, value),
        Kind::Listening { listening, .. } => listening.set_option(setting, value),
        _ => {}
    }
}

/// The longest name that `TCP_CONGESTION` takes or gives.
pub(crate) const NAME_LEN: usize = 16;

/// Follows a `TCP_CONGESTION` whose name the kernel has read. It is true if the service has that algorithm, and then
/// the call succeeds even if the kernel lacks it.
pub(crate) fn set_congestion(fd: c_int, name: &[u8], accepted: bool) -> bool {
    let ours = Congestion::ALL.into_iter().find(|known| known.name().as_bytes() == name);
    match table::get(fd).as_deref().map(|object| &object.kind) {
        Some(Kind::Stream(_)) if ours.is_none() => {}
        // Unless the service opens connections, the kernel's answer stands.
        _ if CLIENT.session().is_none() => return accepted,
        Some(kind) if ours.is_some() || accepted => {
            mirror(kind, SocketOption::Congestion, ours.map(|ours| ours as u64))
        }
        _ => {}
    }
    ours.is_some()
}

/// Reads `TCP_CONGESTION`, if the socket uses one of the service's algorithms. Otherwise the kernel answers.
pub(crate) fn congestion(fd: c_int, wanted: OutParameter) -> Outcome<usize> {
    let number = match &table::get(fd).ok_or(Stop::Pass)?.kind {
        Kind::Unconnected(unconnected) => unconnected.options.get(SocketOption::Congestion),
        Kind::Stream(stream) => stream.endpoint().options.get(SocketOption::Congestion),
        Kind::Listening { listening, .. } => listening.settings.options.get(SocketOption::Congestion),
        _ => None,
    };
    let name = number.and_then(Congestion::from_number).ok_or(Stop::Pass)?.name();
    let mut padded = [0; NAME_LEN];
    padded[..name.len()].copy_from_slice(name.as_bytes());
    Ok(wanted.put_value(&padded)?)
}

/// `getsockopt` on a connection, where the kernel's unconnected socket would give the wrong answer.
pub(crate) fn get(
    connection: &Connection,
    fd: c_int,
    level: c_int,
    name: c_int,
    wanted: OutParameter,
) -> Outcome<usize> {
    let int = |value: u64| wanted.put_value(c_int::try_from(value).unwrap_or(c_int::MAX).as_bytes());
    let info =
        || connection.info().unwrap_or(ConnectionInfo { state: TCP_CLOSE, ..ConnectionInfo::default() });
    wanted.room()?;
    Ok(match (level, name) {
        (SOL_SOCKET, libc::SO_ERROR) => return get_error(Stream::Carried(connection), wanted),
        (IPPROTO_TCP, libc::TCP_MAXSEG) => int(info().mss.into()),
        (IPPROTO_TCP, libc::TCP_INFO) => tcp_info(fd, &info(), wanted),
        _ => {
            let Support::Mirrored(setting) = Support::of(level, name) else { return Err(Stop::Pass) };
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

/// `SO_ERROR`.
pub(crate) fn get_error(stream: Stream<'_>, wanted: OutParameter) -> Outcome<usize> {
    wanted.room()?;
    Ok(wanted.put_value(stream.take_error().map_or(0, Errno::raw_os_error).as_bytes())?)
}

/// Adds the bytes that splices have carried to the kernel's `TCP_INFO`.
pub(crate) fn add_carried(fd: c_int, info: &mut [u8]) {
    let Some(object) = table::get(fd) else { return };
    let Some(candidate) = object.any_candidate() else { return };
    let carried = |direction| {
        candidate.carried(direction) + object.splice().map_or(0, |splice| splice.carried(direction))
    };
    let delivered = carried(Direction::Out)
        - object.splice().map_or(0, |splice| splice.unsent().into()).min(carried(Direction::Out));
    for (offset, bytes) in [
        (offset_of!(libc::tcp_info, tcpi_bytes_received), carried(Direction::In)),
        (offset_of!(libc::tcp_info, tcpi_bytes_acked), delivered),
        (offset_of!(libc::tcp_info, tcpi_bytes_sent), delivered),
    ] {
        if let Some(field) = info.get_mut(offset..).and_then(<[u8]>::first_chunk_mut) {
            *field = u64::from_ne_bytes(*field).wrapping_add(bytes).to_ne_bytes();
        }
    }
}

/// A listener's `TCP_INFO`, which counts the connections that wait in both queues.
pub(crate) fn listener_info(fd: c_int, wanted: OutParameter) -> Outcome<usize> {
    let object = table::get(fd).ok_or(Stop::Pass)?;
    let listener = object.listening().and_then(|listening| listening.known()).ok_or(Stop::Pass)?;
    let mut words = [0u32; 128];
    let len = kernel_option(borrow(fd), IPPROTO_TCP, libc::TCP_INFO, words.as_mut_bytes())?;
    let waiting = &mut words[offset_of!(libc::tcp_info, tcpi_unacked) / 4];
    *waiting = waiting.saturating_add(listener.accept_queue().waiting());
    Ok(wanted.put_value(&words.as_bytes()[..len])?)
}

/// The kernel's `struct tcp_info`, for its length, with our figures put in.
fn tcp_info(fd: c_int, info: &ConnectionInfo, wanted: OutParameter) -> Result<usize, Errno> {
    let mut words = [0u32; 128];
    let len = kernel_option(borrow(fd), IPPROTO_TCP, libc::TCP_INFO, words.as_mut_bytes())?;
    let segments = |bytes: u32| bytes.div_ceil(info.mss.max(1));
    let mut put = |offset: usize, value| words[offset / 4] = value;
    put(offset_of!(libc::tcp_info, tcpi_rto), info.rto);
    put(offset_of!(libc::tcp_info, tcpi_snd_mss), info.mss);
    put(offset_of!(libc::tcp_info, tcpi_rcv_mss), info.mss);
    put(offset_of!(libc::tcp_info, tcpi_advmss), info.mss);
    put(offset_of!(libc::tcp_info, tcpi_unacked), segments(info.in_flight));
    put(offset_of!(libc::tcp_info, tcpi_rtt), info.rtt);
    put(offset_of!(libc::tcp_info, tcpi_rttvar), info.rtt_variation);
    put(offset_of!(libc::tcp_info, tcpi_snd_cwnd), segments(info.congestion_window));
    put(offset_of!(libc::tcp_info, tcpi_total_retrans), info.retransmissions);
    words.as_mut_bytes()[0] = info.state;
    wanted.put_value(&words.as_bytes()[..len])
}
