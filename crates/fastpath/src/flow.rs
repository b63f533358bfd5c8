//! A flow's state: the two cache lines that every segment touches, and the rest.

use std::net::Ipv4Addr;
use std::time::Duration;

use tasio_queues::Cursor;
use tasio_wire::{FourTuple, IpEndpoint, Mac, Seq};

use crate::autotune::DrainMeter;
use crate::pacer::Pacer;
use crate::reassembly::Reassembly;
use crate::recovery_state::Recovery;
use crate::{CongestionSignal, Instant, Medium, SocketBuffers};

/// Names an installed flow. It may name another once that one is removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FlowId(pub u32);

impl FlowId {
    /// A small number, for tables with an entry per flow.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// What a handshake settled, or where the kernel had got to.
#[derive(Clone)]
pub struct FlowSetup {
    /// The connection's addresses and ports.
    pub tuple: FourTuple,
    /// Which way its frames go.
    pub medium: Medium,
    /// The next hop.
    pub remote_mac: Mac,
    /// Where its bytes are. It is still empty of received data.
    pub buffers: SocketBuffers,
    /// The sequence number of the first byte to send.
    pub send_next: Seq,
    /// The sequence number of the first byte to receive.
    pub receive_next: Seq,
    /// The peer's window, in bytes.
    pub send_window: u32,
    /// The window that the handshake offered the peer, in bytes.
    pub receive_window: u32,
    /// The window scale of the peer's advertisements.
    pub send_scale: u8,
    /// The window scale of our advertisements.
    pub receive_scale: u8,
    /// The largest payload beside the timestamps option.
    pub mss: u16,
    /// The peer's latest timestamp, if the option is in use. Zero stands for one that is not known, as on Linux.
    pub timestamp: Option<u32>,
    /// Whether the peer takes SACK blocks.
    pub sack: bool,
    /// Whether both ends use ECN.
    pub ecn: bool,
    /// How far its timestamps are ahead of the [fast path's](crate::FastPath::timestamp).
    pub timestamp_offset: u32,
    /// Whether it raises [`FlowEvents::BULK`].
    pub avoids_bulk: bool,
}

bitflags::bitflags! {
    /// What has happened to a flow since [`poll_events`](crate::FastPath::poll_events) last returned it.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct FlowEvents: u16 {
        /// The client has something new to read.
        const READABLE = 1;
        /// The client waited for room to write, and has it.
        const WRITABLE = 1 << 1;
        /// The retransmission timer must start, or restart after a back-off: data is in flight, or the peer's window
        /// blocks it.
        const NEEDS_TIMER = 1 << 2;
        /// There is [`Feedback`](crate::Feedback) for congestion control.
        const FEEDBACK = 1 << 3;
        /// Our FIN has gone out for the first time.
        const FIN_SENT = 1 << 4;
        /// The peer has acknowledged our FIN.
        const FIN_ACKED = 1 << 5;
        /// The peer's FIN has arrived, and all before it. On a connection that was taken over, it is not acknowledged.
        const FIN_RECEIVED = 1 << 6;
        /// Data has arrived that the program will never read.
        const UNWANTED_DATA = 1 << 7;
        /// The client has corrupted the connection's memory.
        const CORRUPT = 1 << 8;
        /// Enough is in flight for a tail-loss probe to help, and its timer does not run.
        const NEEDS_PROBE_TIMER = 1 << 9;
        /// The new data may end a message: it had PSH set, or filled a gap.
        const PUSHED = 1 << 10;
        /// Its messages have come to be too long for the fast path to win.
        const BULK = 1 << 11;
    }

    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(crate) struct Status: u32 {
        // Settled by the handshake.
        const LOOPBACK = 1;
        const IPV6 = 1 << 1;
        const TIMESTAMPS = 1 << 2;
        const SACK = 1 << 3;
        const ECN = 1 << 4;
        const AVOIDS_BULK = 1 << 7;

        // Which of the schedule's queues the flow is in.
        const READY = 1 << 5;
        const ACK_DELAYED = 1 << 6;

        /// The next segment cannot wait for data to carry it.
        const ACK_NOW = 1 << 8;
        /// An ACK has gone out since the flow joined the queue of delayed ones.
        const ACKED_SINCE = 1 << 9;
        /// A congestion mark is echoed until the peer answers it or, with `COUNTS_MARKS`, once.
        const ECHO_CONGESTION = 1 << 10;
        const HAS_GAPS = 1 << 11;
        const FIN_RECEIVED = 1 << 12;
        const NO_READER = 1 << 13;
        /// An acceptable ACK has come since [`take_ack_seen`](crate::FastPath::take_ack_seen) was last called.
        const ACK_SEEN = 1 << 14;
        /// Just as many bytes are acknowledged with an echo as came with a mark (RFC 8257, 3.2).
        const COUNTS_MARKS = 1 << 15;

        /// The FIN has been sent, so `Sender::highest` counts it.
        const FIN_SENT = 1 << 16;
        /// A segment has been retransmitted, and no retransmission has since proved spurious.
        const HAS_RETRANSMITTED = 1 << 17;
        /// In fast recovery, until `Recovery::recover` is acknowledged.
        const RECOVERING = 1 << 18;
        /// The congestion window has been reduced, and segments sent before that are still in flight.
        const REDUCED = 1 << 19;
        /// One segment may exceed the congestion window: a fast retransmission, or a tail-loss probe.
        const FORCED = 1 << 20;
        const SEND_CWR = 1 << 21;
        const SEND_PROBE = 1 << 22;
        /// Congestion control's limit has held the flow back since it last had feedback.
        const LIMITED = 1 << 23;
        const PACED = 1 << 24;
        const TIMER_RUNS = 1 << 25;
        const WANTS_RTT = 1 << 26;
        const TIMING = 1 << 27;
        /// The retransmission timer has expired, and nothing has been acknowledged since.
        const BACKED_OFF = 1 << 28;
        /// The scoreboard is in use, or a tail-loss probe awaits its answer.
        const RETRANSMITTING = 1 << 29;
        /// The flow uses tail-loss probes, and their timer does not run.
        const PROBE_TIMER_IDLE = 1 << 30;
        /// The receive buffer was over half full at the last advertisement, so a window update is due once the client
        /// has read.
        const AWAITS_ROOM = 1 << 31;
    }
}

/// The receiving half.
pub(crate) struct Receiver {
    /// Where the byte `next` goes.
    pub(crate) cursor: Cursor,
    /// RCV.NXT.
    pub(crate) next: Seq,
    /// The right edge of the window, RCV.NXT + RCV.WND. It never moves back.
    pub(crate) edge: Seq,
    /// The acknowledgment number that we last sent.
    pub(crate) acknowledged: Seq,
    /// TS.Recent.
    pub(crate) timestamp: u32,
}

/// The sending half.
#[derive(Default)]
pub(crate) struct Sender {
    /// Where the byte `unacknowledged` is.
    pub(crate) oldest: Cursor,
    /// Where the first byte never sent is.
    pub(crate) next: Cursor,
    /// SND.UNA.
    pub(crate) unacknowledged: Seq,
    /// SND.MAX: the first sequence number that has never been sent.
    pub(crate) highest: Seq,
    /// SND.WND and SND.WL1.
    pub(crate) window: u32,
    pub(crate) window_seq: Seq,
    pub(crate) congestion_window: u32,
    /// Bytes acknowledged that congestion control has not heard of.
    pub(crate) unreported: u32,
    /// In milliseconds: when the oldest byte in flight began its wait, or, with none in flight,
    /// when the peer was last heard.
    pub(crate) progress_at: u32,
    pub(crate) duplicate_acks: u16,
    pub(crate) mss: u16,
}

#[repr(align(64))]
pub(crate) struct Flow {
    pub(crate) buffers: SocketBuffers,
    pub(crate) receiver: Receiver,
    pub(crate) sender: Sender,
    /// The local address, then the remote one. An IPv6 flow's addresses are in [`ColdState`].
    addresses: [Ipv4Addr; 2],
    ports: [u16; 2],
    pub(crate) remote_mac: Mac,
    pub(crate) status: Status,
    pub(crate) events: FlowEvents,
    pub(crate) send_scale: u8,
    pub(crate) receive_scale: u8,
    /// How many duplicate ACKs to send, for segments that came out of order or twice.
    pub(crate) duplicate_acks_owed: u8,
    /// The segments that its messages have not paid for.
    pub(crate) bulk_debt: u8,
    pub(crate) timestamp_offset: u32,
}

const _: () = assert!(size_of::<Option<Flow>>() == 128);

/// The part of a flow's state that an in-order segment never touches.
#[derive(Default)]
pub(crate) struct ColdState {
    pub(crate) tuple: FourTuple,
    pub(crate) reassembly: Reassembly,
    pub(crate) pacer: Pacer,
    /// When pacing next lets the flow send, if it is queued for that.
    pub(crate) pacing_timer: Option<Instant>,
    pub(crate) recovery: Recovery,
    /// The end of the segment that is being timed, and when it was sent.
    pub(crate) timed: (Seq, Instant),
    pub(crate) rtt: Option<Duration>,
    /// SND.UNA at the last feedback.
    pub(crate) reported: Seq,
    pub(crate) report_at: Option<Instant>,
    pub(crate) marked: u32,
    pub(crate) signal: Option<CongestionSignal>,
    pub(crate) undone: bool,
    /// With `COUNTS_MARKS`, the marked bytes that the next echo stands for.
    pub(crate) marks_to_echo: u32,
    /// The largest payload that the handshake allowed.
    pub(crate) full_mss: u16,
    pub(crate) retransmissions: u32,
    /// No challenge ACK is sent before this time.
    pub(crate) next_challenge_at: Instant,
    pub(crate) receive_meter: DrainMeter,
    pub(crate) send_meter: DrainMeter,
}

impl Flow {
    pub(crate) fn new(setup: FlowSetup, now: Instant) -> Self {
        let mut status = Status::empty();
        status.set(Status::LOOPBACK, setup.medium == Medium::Loopback);
        status.set(Status::IPV6, !setup.tuple.remote.ip.is_v4());
        status.set(Status::TIMESTAMPS, setup.timestamp.is_some());
        status.set(Status::SACK, setup.sack);
        status.set(Status::ECN, setup.ecn);
        status.set(Status::AVOIDS_BULK, setup.avoids_bulk);
        status.set(Status::PROBE_TIMER_IDLE, setup.sack && setup.medium == Medium::Wire);
        let ends = [setup.tuple.local, setup.tuple.remote];
        Self {
            buffers: setup.buffers,
            receiver: Receiver {
                cursor: Cursor::default(),
                next: setup.receive_next,
                edge: setup.receive_next + setup.receive_window,
                acknowledged: setup.receive_next,
                timestamp: setup.timestamp.unwrap_or(0),
            },
            sender: Sender {
                unacknowledged: setup.send_next,
                highest: setup.send_next,
                window: setup.send_window,
                window_seq: setup.receive_next - 1,
                congestion_window: setup.mss.into(),
                progress_at: now.millis(),
                mss: setup.mss,
                ..Sender::default()
            },
            addresses: ends.map(|end| end.ip.v4().unwrap_or(Ipv4Addr::UNSPECIFIED)),
            ports: ends.map(|end| end.port),
            remote_mac: setup.remote_mac,
            status,
            events: FlowEvents::empty(),
            send_scale: setup.send_scale,
            receive_scale: setup.receive_scale,
            duplicate_acks_owed: 0,
            bulk_debt: 0,
            timestamp_offset: setup.timestamp_offset,
        }
    }

    #[inline]
    pub(crate) fn medium(&self) -> Medium {
        if self.has(Status::LOOPBACK) { Medium::Loopback } else { Medium::Wire }
    }

    #[inline]
    pub(crate) fn tuple(&self, cold: &ColdState) -> FourTuple {
        if self.has(Status::IPV6) {
            return cold.tuple;
        }
        let end = |index: usize| IpEndpoint { ip: self.addresses[index].into(), port: self.ports[index] };
        FourTuple { local: end(0), remote: end(1) }
    }

    /// Whether all of these flags are set.
    #[inline]
    pub(crate) fn has(&self, flags: Status) -> bool {
        self.status.contains(flags)
    }

    /// The sequence numbers sent and not acknowledged.
    #[inline]
    pub(crate) fn outstanding(&self) -> u32 {
        self.sender.highest - self.sender.unacknowledged
    }

    /// Clears a flag, and returns whether it was set.
    #[inline]
    pub(crate) fn take(&mut self, flag: Status) -> bool {
        let was = self.status.intersects(flag);
        self.status.remove(flag);
        was
    }
}
