//! Freezing a kernel socket: it stays established, and a filter keeps every segment from it.
//!
//! This needs no `TCP_REPAIR`, under which the program's own calls would fail. The program can make any call here block,
//! so they are all made on its user's thread.

use std::net::{Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt as rustix_sockopt};
use serde::{Deserialize, Serialize};
use tasio_nic::{Injector, SequenceReader, SocketPlace};
use tasio_queues::system::monotonic_time;
use tasio_queues::{Congestion, SpliceMemory};
use tasio_wire::{FourTuple, Headers, Mac};

use super::guardian::{self, Entry};
use super::obstacle::Obstacle;
use super::sockopt::{self, TcpInfo};

/// The kernel counts a socket's times in ticks of at most this length.
const KERNEL_TICK: Duration = Duration::from_millis(10);

/// The bits of the traffic class that are not ECN's.
const DSCP: u32 = 0xfc;

/// What all freezing and thawing uses.
pub(super) struct Tools {
    pub(super) filter: OwnedFd,
    pub(super) reader: SequenceReader,
    pub(super) injector: Injector,
}

/// A client's socket, for as long as the service holds it.
pub(super) struct Held {
    pub(super) socket: OwnedFd,
    pub(super) memory: Arc<SpliceMemory>,
    /// The memory's file, for the guardian.
    pub(super) file: OwnedFd,
}

/// A connection as it was frozen.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Snapshot {
    /// The addresses are in the socket's own family.
    pub(super) local: SocketAddr,
    pub(super) remote: SocketAddr,
    pub(super) interface: u32,
    /// The hardware addresses of that, and of the next hop.
    pub(super) macs: [[u8; 6]; 2],
    pub(super) send_next: u32,
    pub(super) receive_next: u32,
    pub(super) bytes_received: u64,
    pub(super) send_window: u32,
    pub(super) receive_window: u32,
    pub(super) send_scale: u8,
    pub(super) receive_scale: u8,
    /// The largest payload beside the timestamps option.
    pub(super) mss: u16,
    pub(super) sack: bool,
    pub(super) ecn: bool,
    /// How far its timestamps are ahead of the monotonic clock at most, if it has any.
    timestamp_offset: Option<u32>,
    pub(super) rtt: Option<Duration>,
    /// Whether the program had set `SO_LINGER` to zero.
    pub(super) was_abortive: bool,
    /// Whether its holders could do anything that the service can.
    pub(super) is_trusted: bool,
}

#[expect(clippy::cast_possible_truncation, reason = "timestamps wrap")]
fn monotonic_millis() -> u32 {
    monotonic_time().as_millis() as u32
}

impl Snapshot {
    pub(super) fn tuple(&self) -> FourTuple {
        FourTuple::new(self.local, self.remote)
    }

    /// The addresses of a segment for the peer.
    pub(super) fn outgoing(&self) -> Headers {
        let [local_mac, remote_mac] = self.macs.map(Mac);
        Headers { local_mac, remote_mac, tuple: self.tuple(), ..Headers::default() }
    }

    /// Those of one from the peer, as it would emit them.
    pub(super) fn incoming(&self) -> Headers {
        let [remote_mac, local_mac] = self.macs.map(Mac);
        Headers { local_mac, remote_mac, tuple: self.tuple().reversed(), ..Headers::default() }
    }

    /// A timestamp that is no older than any that the kernel has sent.
    pub(super) fn timestamp(&self) -> Option<u32> {
        self.timestamp_offset.map(|offset| monotonic_millis().wrapping_add(offset))
    }
}

/// What the first thread knows of a connection that is to be frozen.
#[derive(Clone, Copy)]
pub(super) struct Conditions {
    pub(super) cookie: u64,
    pub(super) tuple: FourTuple,
    pub(super) interface: u32,
    pub(super) macs: [Mac; 2],
    pub(super) is_trusted: bool,
    /// Whether its route would choose its address.
    pub(super) has_preferred_source: bool,
    pub(super) firewall_changed_at: Option<Instant>,
}

/// A connection that has been frozen.
pub(super) struct Frozen {
    pub(super) snapshot: Snapshot,
    /// The congestion control that its program has chosen.
    pub(super) congestion: Option<Congestion>,
    /// The kernel starts to probe the peer after this long, and would never hear the answer.
    pub(super) keepalive: Option<Duration>,
}

/// Why a socket has not been frozen.
pub(super) enum Refused {
    /// The kernel has yet to deliver what it was given.
    NotYet,
    For(Obstacle),
}

impl From<Errno> for Refused {
    fn from(error: Errno) -> Self {
        Self::For(match error {
            Errno::PERM | Errno::ACCESS => Obstacle::NoPrivilege,
            Errno::NOMEM | Errno::NOBUFS | Errno::MFILE | Errno::NFILE => Obstacle::OutOfResources,
            _ => Obstacle::Unsettled,
        })
    }
}

fn require(holds: bool, obstacle: Obstacle) -> Result<(), Refused> {
    if holds { Ok(()) } else { Err(Refused::For(obstacle)) }
}

pub(super) fn scratch_socket(family: AddressFamily) -> Result<OwnedFd, Errno> {
    net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)
}

/// Checks that this process could thaw a socket.
pub fn rehearse() -> std::io::Result<()> {
    let socket = scratch_socket(AddressFamily::INET)?;
    Ok(sockopt::REPAIR.set(socket.as_fd(), 1)?)
}

/// The address that the kernel would send from to `remote`, if it can send there now from `local`.
pub(super) fn source_for(mut local: SocketAddr, remote: SocketAddr) -> Option<std::net::IpAddr> {
    local.set_port(0);
    let family = if local.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let probe = net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None).ok()?;
    if local.is_ipv6() {
        rustix_sockopt::set_ipv6_v6only(&probe, false).ok()?;
    }
    net::bind(&probe, &local).and_then(|()| net::connect(&probe, &remote)).ok()?;
    Some(UdpSocket::from(probe).local_addr().ok()?.ip())
}

/// The wildcard address with an IPv6 socket's port, if the kernel would then choose its address.
pub(super) fn wildcard_for(local: SocketAddr, remote: SocketAddr) -> Option<SocketAddr> {
    let any = SocketAddr::new(Ipv6Addr::UNSPECIFIED.into(), local.port());
    (source_for(any, remote) == Some(local.ip())).then_some(any)
}

pub(super) fn addresses(socket: BorrowedFd<'_>) -> Result<(SocketAddr, SocketAddr), Errno> {
    Ok((net::getsockname(socket)?.try_into()?, net::getpeername(socket)?.ok_or(Errno::NOTCONN)?.try_into()?))
}

/// The socket's state, if the kernel has nothing left to do for it.
fn settled(socket: BorrowedFd<'_>) -> Result<TcpInfo, Refused> {
    let info: TcpInfo = sockopt::INFO.get(socket)?;
    let mut events = [PollFd::new(&socket, PollFlags::PRI | PollFlags::RDHUP)];
    require(
        info.state == TcpInfo::ESTABLISHED && poll(&mut events, Some(&Timespec::default()))? == 0,
        Obstacle::Unsettled,
    )?;
    // Under a narrower window the kernel may be showing less than the MSS that was agreed.
    if sockopt::unacknowledged(socket)? != 0 || info.send_window <= 2 * (info.send_mss + 1) {
        return Err(Refused::NotYet);
    }
    Ok(info)
}

/// Whether the firewall has let the connection through both ways since it last changed. A thaw counts as sending, and
/// shows by its [padding](super::thaw::PADDING).
fn has_passed_firewall(info: &TcpInfo, changed_at: Option<Instant>) -> bool {
    let is_only_thawed = info.bytes_sent == 0 && info.bytes_acked > 1;
    let last_sent = Duration::from_millis(info.last_data_sent.into()) + KERNEL_TICK;
    changed_at.is_none_or(|then| last_sent < then.elapsed() && !is_only_thawed)
}

/// Checks the options that the service would not carry out, or could not restore. Gives the chosen congestion control.
fn check_options(
    socket: BorrowedFd<'_>,
    local: SocketAddr,
    info: &TcpInfo,
) -> Result<Option<Congestion>, Refused> {
    let class = if local.ip().to_canonical().is_ipv4() { sockopt::TOS_V4 } else { sockopt::TOS_V6 };
    let is_plain = sockopt::MARK.int(socket)? == 0
        && sockopt::BOUND_INTERFACE.int(socket)? == 0
        && class.int(socket)? & DSCP == 0
        && rustix_sockopt::socket_linger(socket)?.is_none_or(|time| time.is_zero())
        && info.options & TcpInfo::MICROSECOND_TIMESTAMPS == 0;
    require(is_plain, Obstacle::SocketOption)?;
    let scratch = scratch_socket(rustix_sockopt::socket_domain(socket)?)?;
    let is_usual = |option: sockopt::Opt| option.int(socket) == option.int(scratch.as_fd());
    require(
        [sockopt::TTL, sockopt::MIN_TTL, sockopt::MIN_HOPS].into_iter().all(is_usual),
        Obstacle::SocketOption,
    )?;
    require(net::bind(&scratch, &local) != Err(Errno::ACCESS), Obstacle::NoPrivilege)?;
    let name: [u8; 16] = sockopt::CONGESTION.get(socket)?;
    if Ok(name) == sockopt::CONGESTION.get(scratch.as_fd()) {
        return Ok(None);
    }
    let is_named = |known: &Congestion| name.split(|&byte| byte == 0).next() == Some(known.name().as_bytes());
    Congestion::ALL.into_iter().find(is_named).map(Some).ok_or(Refused::For(Obstacle::SocketOption))
}

impl Held {
    pub(super) fn note(&self, entry: Entry) {
        guardian::note(self.socket.as_fd(), Some((self.file.as_raw_fd(), entry)));
    }

    /// Freezes the socket, and opens the ring that its program then reads. After an error the socket is as it was.
    pub(super) fn freeze(&self, tools: &Tools, conditions: Conditions) -> Result<Frozen, Refused> {
        let socket = self.socket.as_fd();
        let (local, remote) = addresses(socket)?;
        let is_as_offered = rustix_sockopt::socket_cookie(socket)? == conditions.cookie
            && FourTuple::new(local, remote) == conditions.tuple;
        require(is_as_offered, Obstacle::Unsettled)?;
        require(
            local.is_ipv4()
                || conditions.is_trusted
                || conditions.has_preferred_source && wildcard_for(local, remote).is_some(),
            Obstacle::SecondaryAddress,
        )?;
        let info = settled(socket)?;
        require(source_for(local, remote).is_some(), Obstacle::OtherInterface)?;
        require(has_passed_firewall(&info, conditions.firewall_changed_at), Obstacle::Firewall)?;
        let congestion = check_options(socket, local, &info)?;
        let keepalive = rustix_sockopt::socket_keepalive(socket)?
            .then(|| rustix_sockopt::tcp_keepidle(socket))
            .transpose()?;
        // A delayed ACK would otherwise follow the service's first segments.
        rustix_sockopt::set_tcp_quickack(socket, true)?;
        sockopt::ATTACH_BPF.set(socket, tools.filter.as_raw_fd().cast_unsigned())?;
        let snapshot = self.take_snapshot(tools, conditions, local, remote);
        let snapshot = snapshot.inspect_err(|_| _ = sockopt::DETACH_FILTER.set(socket, 0))?;
        Ok(Frozen { snapshot, congestion, keepalive })
    }

    fn take_snapshot(
        &self,
        tools: &Tools,
        conditions: Conditions,
        local: SocketAddr,
        remote: SocketAddr,
    ) -> Result<Snapshot, Refused> {
        let socket = self.socket.as_fd();
        let numbers =
            tools.reader.read(SocketPlace { namespace: None, local, remote }).ok_or(Errno::NOTCONN)?;
        let info = settled(socket)?;
        // A segment that had passed the filter's place may still have been on its way in.
        let received = numbers.receive_next.wrapping_sub(numbers.first_received);
        if info.bytes_received % (1 << 32) != u64::from(received) {
            return Err(Refused::NotYet);
        }
        let has = |option| info.options & option != 0;
        let [send_scale, receive_scale] = info.scales();
        let buffer = sockopt::RECEIVE_BUFFER.int(socket)?;
        let clock = monotonic_millis();
        // The kernel clears the lowest bit.
        let timestamp_offset = sockopt::TIMESTAMP.int(socket)?.wrapping_sub(clock).wrapping_add(1);
        let offered = if info.receive_window == 0 { buffer / 2 } else { info.receive_window };
        let snapshot = Snapshot {
            local,
            remote,
            interface: conditions.interface,
            macs: conditions.macs.map(|mac| mac.0),
            send_next: numbers.send_next,
            receive_next: numbers.receive_next,
            bytes_received: info.bytes_received,
            send_window: info.send_window,
            receive_window: offered
                .min(u32::from(u16::MAX) << receive_scale)
                .min(tasio_queues::Ring::CAPACITY),
            send_scale,
            receive_scale,
            mss: info.send_mss.try_into().map_err(|_| Errno::INVAL)?,
            sack: has(TcpInfo::SACK),
            ecn: has(TcpInfo::ECN),
            timestamp_offset: has(TcpInfo::TIMESTAMPS).then_some(timestamp_offset),
            rtt: (info.rtt != 0).then(|| Duration::from_micros(info.rtt.into())),
            was_abortive: rustix_sockopt::socket_linger(socket)?.is_some(),
            is_trusted: conditions.is_trusted,
        };

        self.note(Entry::Frozen(snapshot));
        // If nobody is left to thaw it, the socket must not end the connection cleanly at its old place.
        let _ = rustix_sockopt::set_socket_linger(socket, Some(Duration::ZERO));
        self.memory.receive_buffer().open(info.bytes_received, buffer / 2);
        Ok(snapshot)
    }
}
