//! Thawing a kernel socket: `TCP_REPAIR` connects it again, at the place that its connection has reached.
//!
//! In that mode a socket can be bound to any port, also one that another user listens on, and its program holds it
//! throughout. So until it has its own port for good, it is tied to an interface that does not exist. Only the service
//! can undo that.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::io::{Errno, ioctl_fionread};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, Shutdown, sockopt as rustix_sockopt};
use tasio_dataplane::LastState;
use tasio_nic::{Injector, Steering};
use tasio_queues::{Custody, Shut};
use tasio_wire::{Flags, Headers, Seq, Timestamps};

use super::freeze::{Held, Snapshot, addresses, scratch_socket, source_for, wildcard_for};
use super::guardian::{self, Entry};
use super::sockopt::{self, Opt, TcpInfo};
use crate::kernel_socket::network_namespace;

/// The thawed socket takes these for bytes in flight, at numbers that the peer is past. Their made-up ACK gives it a
/// round-trip time, without which its first retransmission would wait for seconds.
pub(super) const PADDING: u32 = 2;

const NO_INTERFACE: u32 = i32::MAX.cast_unsigned();
const RECEIVE_QUEUE: u32 = 1;
const SEND_QUEUE: u32 = 2;
const TIMESTAMPS_LEN: u32 = 12;

/// The fast path's timestamps may be two ahead of the snapshot's, and the lowest bit must be cleared: it would ask
/// for microseconds.
const TIMESTAMP_MARGIN: u32 = 3;

/// Any socket's buffer takes this many bytes.
const ALWAYS_FITS: usize = 1024;

/// How often a program may keep its socket from leaving the repair mode, by listening on it.
const ATTEMPTS: usize = 1024;

/// What came of a thaw.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Thawed {
    Working,
    Reset(Errno),
}

/// Makes the listener that takes a connection's stray frames while its socket is unconnected. No other frame can reach it.
pub(super) fn open_black_hole(steering: &mut Steering) -> io::Result<OwnedFd> {
    let both_families = scratch_socket(AddressFamily::INET6)
        .and_then(|socket| rustix_sockopt::set_ipv6_v6only(&socket, false).map(|()| socket));
    let listener = both_families.or_else(|_| scratch_socket(AddressFamily::INET))?;
    sockopt::BOUND_INTERFACE.set(listener.as_fd(), NO_INTERFACE)?;
    sockopt::ATTACH_BPF.set(listener.as_fd(), steering.freezing_filter().as_raw_fd().cast_unsigned())?;
    net::listen(&listener, 0)?;
    steering
        .absorb_with(listener.as_fd(), network_namespace(listener.as_fd()).ok_or(Errno::PERM)?.0.as_fd())?;
    Ok(listener)
}

/// Gives the kernel all of these bytes, whatever the size of its buffer.
fn queue(socket: BorrowedFd<'_>, [size, forced_size]: [Opt; 2], mut bytes: &[u8]) -> Result<(), Errno> {
    let wanted = u32::try_from(bytes.len()).map_err(|_| Errno::NOBUFS)?;
    let mut send_all = || {
        while !bytes.is_empty() {
            bytes = &bytes
                [net::send(socket, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL | SendFlags::EOR)?..];
        }
        Ok(())
    };
    if wanted as usize <= ALWAYS_FITS && send_all().is_ok() {
        return Ok(());
    }
    let before = size.int(socket)?;
    let locks = sockopt::BUFFER_LOCKS.int(socket)?;
    let low_water = sockopt::UNSENT_LOW_WATER.int(socket)?;
    // The kernel doubles the size that it is given.
    forced_size.set(socket, before / 2 + 4 * tasio_queues::Ring::CAPACITY)?;
    sockopt::UNSENT_LOW_WATER.set(socket, u32::MAX)?;
    let outcome = send_all();
    sockopt::UNSENT_LOW_WATER.set(socket, low_water)?;
    forced_size.set(socket, before / 2)?;
    sockopt::BUFFER_LOCKS.set(socket, locks)?;
    outcome
}

fn queue_to_send(socket: BorrowedFd<'_>, bytes: &[u8]) -> Result<(), Errno> {
    queue(socket, [sockopt::SEND_BUFFER, sockopt::SEND_BUFFER_FORCED], bytes)
}

/// Joins what is unread in the kernel and in the ring, and says how far that goes beyond the ring's end.
///
/// A segment can have been past the filter's place as that was attached. The kernel then has `late` bytes that belong in
/// the ring, which may have them too. The program has read them from one or the other, never both.
fn join(mut in_kernel: Vec<u8>, late: u32, consumed: u64, in_ring: &[u8]) -> (Vec<u8>, u32) {
    let ring_end = u32::try_from(consumed.saturating_add(in_ring.len() as u64)).unwrap_or(u32::MAX);
    let beyond_ring = late.saturating_sub(ring_end);
    if consumed == 0 {
        in_kernel.extend(in_ring.get(late as usize..).unwrap_or_default());
        return (in_kernel, beyond_ring);
    }
    ([in_ring, &in_kernel[in_kernel.len().saturating_sub(beyond_ring as usize)..]].concat(), beyond_ring)
}

/// Connects a socket in the repair mode, which sends nothing.
fn reconnect(
    socket: BorrowedFd<'_>,
    snapshot: &Snapshot,
    [received, sent]: [Seq; 2],
    reuse: u32,
) -> Result<(), Errno> {
    let &Snapshot { local, remote, .. } = snapshot;
    // An IPv6 socket that is tied to no real interface can only be bound to the wildcard address.
    let wildcard = (local.is_ipv6() && !snapshot.is_trusted).then(|| wildcard_for(local, remote)).flatten();
    if local.is_ipv4() || wildcard.is_some() {
        sockopt::BOUND_INTERFACE.set(socket, NO_INTERFACE)?;
    }
    sockopt::REPAIR.set(socket, 1)?;
    net::connect_unspec(socket)?;
    let _ = rustix_sockopt::socket_error(socket);
    for (queue, seq) in [(RECEIVE_QUEUE, received), (SEND_QUEUE, sent)] {
        sockopt::REPAIR_QUEUE.set(socket, queue)?;
        sockopt::QUEUE_SEQ.set(socket, seq.0)?;
    }
    match net::bind(socket, &wildcard.unwrap_or(local)) {
        // A socket that has once been bound to a port keeps it.
        Ok(()) | Err(Errno::INVAL) => {}
        Err(error) => return Err(error),
    }
    // This ends the right to any port.
    sockopt::REUSE_ADDRESS.set(socket, reuse)?;
    if SocketAddr::try_from(net::getsockname(socket)?)?.port() != local.port() {
        return Err(Errno::ADDRINUSE);
    }
    sockopt::BOUND_INTERFACE.set(socket, 0)?;
    let _ = sockopt::FAST_OPEN.set(socket, 0);
    // The kernel sizes its segments as it connects, before it can be told the options.
    let timestamp = snapshot.timestamp();
    let mss = u32::from(snapshot.mss) + timestamp.map_or(0, |_| TIMESTAMPS_LEN);
    sockopt::MAX_SEGMENT.set(socket, mss)?;
    net::connect(socket, &remote)?;
    sockopt::MAX_SEGMENT.set(socket, 0)?;
    // Each option has its number in a TCP header.
    let scales = u32::from(snapshot.send_scale) | u32::from(snapshot.receive_scale) << 16;
    let options =
        [Some([2, mss]), Some([3, scales]), snapshot.sack.then_some([4, 0]), timestamp.map(|_| [8, 0])];
    sockopt::REPAIR_OPTIONS.set_bytes(socket, Vec::from_iter(options.into_iter().flatten()).as_slice())?;
    snapshot
        .timestamp()
        .map_or(Ok(()), |now| sockopt::TIMESTAMP.set(socket, now.wrapping_add(TIMESTAMP_MARGIN) & !1))
}

fn frame_of(headers: Headers) -> Vec<u8> {
    let mut frame = vec![0; headers.size()];
    headers.emit(&mut frame, 0);
    frame
}

/// The ACK of the padding, as the peer would send it, with the FIN that the peer has not been answered for.
fn made_up_ack(snapshot: &Snapshot, state: &LastState) -> Headers {
    let mut ack = Headers {
        seq: state.receive_next,
        ack: state.unacknowledged,
        flags: if state.has_fin { Flags::ACK | Flags::FIN } else { Flags::ACK },
        window: (state.send_window >> snapshot.send_scale).try_into().unwrap_or(u16::MAX),
        ..snapshot.incoming()
    };
    let rtt = state.rtt.unwrap_or_default().as_millis().try_into().unwrap_or(0);
    let stamps = state.timestamp.filter(|&theirs| theirs != 0).zip(snapshot.timestamp());
    ack.options.timestamps = stamps.map(|(value, now)| Timestamps { value, echo: now.wrapping_sub(rtt) });
    ack
}

impl Held {
    /// Whether the kernel has the address and a route, without which a thaw cannot connect.
    pub(super) fn can_thaw(snapshot: &Snapshot) -> bool {
        source_for(snapshot.local, snapshot.remote).is_some()
    }

    /// Gives the kernel the connection and both rings' bytes, or resets it.
    pub(super) fn thaw(self, injector: &Injector, snapshot: &Snapshot, mut state: LastState) -> Thawed {
        self.note(Entry::Thawing(*snapshot));
        self.memory.handover().set(Custody::Thawing);
        match self.repair(injector, snapshot, &mut state) {
            Ok(()) => self.release(Thawed::Working),
            Err(error) => self.reset(injector, snapshot, state.unacknowledged + state.outstanding, error),
        }
    }

    fn repair(&self, injector: &Injector, snapshot: &Snapshot, state: &mut LastState) -> Result<(), Errno> {
        let socket = self.socket.as_fd();
        let [incoming, outgoing] = [self.memory.receive_buffer(), self.memory.send_buffer()];
        // The program reads the kernel's bytes first, so it must lose the ring's before it loses those.
        let in_ring = incoming.reclaim();
        let written = outgoing.reclaim();
        let unread = self.take_unread(snapshot, state, &in_ring)?;
        let (sent, unsent) = written.split_at(written.len().min(state.outstanding as usize));
        let first_unread = state.receive_next - u32::try_from(unread.len()).map_err(|_| Errno::NOBUFS)?;
        let reuse = sockopt::REUSE_ADDRESS.int(socket)?;
        reconnect(socket, snapshot, [first_unread, state.unacknowledged - PADDING], reuse)?;

        sockopt::REPAIR_QUEUE.set(socket, RECEIVE_QUEUE)?;
        queue(socket, [sockopt::RECEIVE_BUFFER, sockopt::RECEIVE_BUFFER_FORCED], &unread)?;
        let (next, window) = (state.receive_next.0, state.send_window);
        let widest = window.max(snapshot.send_window);
        sockopt::REPAIR_WINDOW.set_bytes(socket, &[next, window, widest, state.receive_window, next])?;
        sockopt::REPAIR_QUEUE.set(socket, SEND_QUEUE)?;
        queue_to_send(socket, &[0; PADDING as usize])?;
        queue_to_send(socket, sent)?;

        sockopt::DETACH_FILTER.set(socket, 0)?;
        // This sends a window probe, whose answer makes up for any ACK that has been lost meanwhile.
        sockopt::REPAIR.set(socket, 0)?;
        sockopt::REUSE_ADDRESS.set(socket, reuse)?;
        if addresses(socket)? != (snapshot.local, snapshot.remote) {
            return Err(Errno::ADDRNOTAVAIL);
        }
        injector.receive(snapshot.interface, &frame_of(made_up_ack(snapshot, state)));
        queue_to_send(socket, unsent)?;
        incoming.mark_resent();
        outgoing.mark_resent();
        rustix_sockopt::set_socket_linger(socket, snapshot.was_abortive.then_some(Duration::ZERO))
    }

    /// Takes the bytes that the program has left in the frozen socket, and joins them to the ring's.
    fn take_unread(
        &self,
        snapshot: &Snapshot,
        state: &mut LastState,
        in_ring: &[u8],
    ) -> Result<Vec<u8>, Errno> {
        let socket = self.socket.as_fd();
        let info: TcpInfo = sockopt::INFO.get(socket)?;
        let has_fin = info.state == TcpInfo::CLOSE_WAIT;
        if info.state != TcpInfo::ESTABLISHED && !has_fin {
            return Err(Errno::CONNABORTED);
        }
        let mut in_kernel = vec![0; ioctl_fionread(socket)?.try_into().map_err(|_| Errno::NOMEM)?];
        // One call takes all that a reading thread has left, so the two cannot interleave.
        let count = match net::recv(socket, &mut in_kernel[..], RecvFlags::DONTWAIT) {
            Err(Errno::AGAIN) => 0,
            received => received?.0,
        };
        in_kernel.truncate(count);
        let late = info.bytes_received.wrapping_sub(snapshot.bytes_received + u64::from(has_fin));
        let late = u32::try_from(late).map_err(|_| Errno::PROTO)?;
        let (unread, beyond_ring) =
            join(in_kernel, late, self.memory.receive_buffer().ring().consumed(), in_ring);
        state.receive_next += beyond_ring;
        state.has_fin |= has_fin;
        Ok(unread)
    }

    /// Ends a connection that cannot be thawed. The peer gets a reset from about `seq`, and the socket can never be used
    /// again.
    pub(super) fn reset(self, injector: &Injector, snapshot: &Snapshot, seq: Seq, error: Errno) -> Thawed {
        let socket = self.socket.as_fd();
        self.memory.seal();
        let _ = sockopt::BOUND_INTERFACE.set(socket, NO_INTERFACE);
        let leave_repair =
            |_| net::connect_unspec(socket).and_then(|()| sockopt::REPAIR.set(socket, 0)).is_ok();
        (0..ATTEMPTS).any(leave_repair);
        injector
            .send(snapshot.interface, &frame_of(Headers { seq, flags: Flags::RST, ..snapshot.outgoing() }));
        self.release(Thawed::Reset(error))
    }

    /// Gives back a socket that has not been frozen, with what its program has written since it was offered.
    pub(super) fn decline(self) -> Thawed {
        let socket = self.socket.as_fd();
        self.note(Entry::Resending);
        self.memory.seal();
        let outgoing = self.memory.send_buffer();
        let written = outgoing.reclaim();
        // Sending on a connection that has failed would take its error from the program.
        if net::getpeername(socket).is_err() {
            return self.release(Thawed::Working);
        }
        match queue_to_send(socket, &written) {
            Ok(()) => {
                outgoing.mark_resent();
                self.release(Thawed::Working)
            }
            Err(error) => self.disconnect(error),
        }
    }

    /// Resets a connection whose socket has not been frozen.
    pub(super) fn disconnect(self, error: Errno) -> Thawed {
        let _ = net::connect_unspec(&self.socket);
        self.release(Thawed::Reset(error))
    }

    /// Tells the program that the socket is its own again, and closes it.
    fn release(self, outcome: Thawed) -> Thawed {
        let socket = self.socket.as_fd();
        let handover = self.memory.handover();
        handover.set(Custody::Returned);
        guardian::note(socket, None);
        for (shut, how) in [(Shut::READ, Shutdown::Read), (Shut::WRITE, Shutdown::Write)] {
            if handover.deferred_shutdown().contains(shut) {
                let _ = net::shutdown(socket, how);
            }
        }
        // Setting these wakes whoever polls the socket, in any process, if it is ready.
        for option in [sockopt::RECEIVE_LOW_WATER, sockopt::UNSENT_LOW_WATER] {
            let _ = option.int(socket).and_then(|value| option.set(socket, value));
        }
        outcome
    }
}

#[cfg(test)]
mod tests {
    use super::join;

    #[test]
    fn bytes_that_the_kernel_took_late_come_once_and_in_order() {
        // The ring starts at the first digit.
        let check = |in_kernel: &str, late, consumed, in_ring: &str, (unread, beyond_ring): (&str, u32)| {
            assert_eq!(
                join(in_kernel.into(), late, consumed, in_ring.as_bytes()),
                (unread.into(), beyond_ring)
            );
        };
        check("ab", 0, 0, "012", ("ab012", 0));
        check("", 0, 1 << 32, "12", ("12", 0));
        check("b01", 2, 0, "012", ("b012", 0));
        check("3", 4, 0, "01", ("3", 2));
        check("", 2, 0, "0123", ("23", 0));
        check("01", 2, 1, "123", ("123", 0));
        check("0123", 4, 1, "1", ("123", 2));
    }
}
