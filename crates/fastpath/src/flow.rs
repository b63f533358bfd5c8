//! A flow's state: the two cache lines that every segment touches, and the rest.

use std::net::Ipv4Addr;
use std::time::Duration;

use tasio_queues::{Cursor, End};
use tasio_wire::{FourTuple, IpEndpoint, Mac, Seq};

use crate::autotune::DrainMeter;
use crate::pacer::Pacer;
use crate::reassembly::Reassembly;
use crate::recovery::Recovery;
use crate::schedule::Schedule;
use crate::{CongestionSignal, FastPath, Instant, Medium, SegmentCounters};

/// Names an installed flow. It may name another once that one is removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FlowId(pub(crate) u32);

impl FlowId {
    /// A small number, for tables with an entry per flow.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// What a handshake settled.
#[derive(Clone, Debug)]
pub struct FlowSetup {
    /// The connection's name.
    pub tuple: FourTuple,
    /// Which way its frames go.
    pub medium: Medium,
    /// The next hop.
    pub remote_mac: Mac,
    /// The service's end of the connection, whose streams are still empty of received data.
    pub end: End,
    /// The sequence number of the first byte to send.
    pub send_next: Seq,
    /// The sequence number of the first byte to receive.
    pub receive_next: Seq,
    /// The peer's window, in bytes.
    pub send_window: u32,
    /// The window that the handshake offered the peer, in bytes.
    pub receive_window: u32,
    /// The shift of the peer's windows.
    pub send_scale: u8,
    /// The shift of ours.
    pub receive_scale: u8,
    /// The largest payload beside the timestamps option.
    pub mss: u16,
    /// The peer's latest timestamp, if the option is in use.
    pub timestamp: Option<u32>,
    /// Whether the peer takes SACK blocks.
    pub sack: bool,
    /// Whether both ends use ECN.
    pub ecn: bool,
}

bitflags::bitflags! {
    /// What has happened to a flow since the slow path last heard of it.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct FlowEvents: u16 {
        /// The client has something new to read.
        const READABLE = 1;
        /// The client waited for room to write, and has it.
        const WRITABLE = 1 << 1;
        /// Data is in flight or held up by the peer's window, and no timer runs, or one that has
        /// backed off is to start afresh.
        const NEEDS_TIMER = 1 << 2;
        /// There is [`Feedback`](crate::Feedback) for congestion control.
        const FEEDBACK = 1 << 3;
        /// Our FIN has gone out for the first time.
        const FIN_SENT = 1 << 4;
        /// The peer has acknowledged it.
        const FIN_ACKED = 1 << 5;
        /// The peer's FIN has arrived, and all before it.
        const FIN_RECEIVED = 1 << 6;
        /// Data has arrived that the program will never read.
        const UNWANTED_DATA = 1 << 7;
        /// The client has corrupted the connection's memory.
        const CORRUPT = 1 << 8;
        /// Enough is in flight for a tail-loss probe to help, and its timer does not run.
        const NEEDS_PROBE_TIMER = 1 << 9;
        /// What is new to read may be the end of a message.
        const PUSHED = 1 << 10;
    }

    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(crate) struct Status: u32 {
        // Settled by the handshake.
        const LOOPBACK = 1;
        const IPV6 = 1 << 1;
        const TIMESTAMPS = 1 << 2;
        const SACK = 1 << 3;
        const ECN = 1 << 4;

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
        /// A segment has come since the slow path last asked.
        const HEARD = 1 << 14;
        /// Just as many bytes are acknowledged with an echo as came with a mark (RFC 8257, 3.2).
        const COUNTS_MARKS = 1 << 15;

        /// The FIN has been sent, so `Sender::highest` counts it.
        const FIN_SENT = 1 << 16;
        /// Something has had to be sent again, and nothing has been needlessly since.
        const HAS_REPAIRED = 1 << 17;
        /// In fast recovery, until `Recovery::recover` is acknowledged.
        const RECOVERING = 1 << 18;
        /// The window has been cut, and some of what was sent before that may still be answered.
        const REDUCED = 1 << 19;
        /// One segment is to go whatever the congestion window: a first repair, or a probe.
        const FORCED = 1 << 20;
        const SEND_CWR = 1 << 21;
        const SEND_PROBE = 1 << 22;
        /// Congestion control's limit has held the flow back since it last had feedback.
        const LIMITED = 1 << 23;
        const PACED = 1 << 24;
        const TIMER_RUNS = 1 << 25;
        const WANTS_RTT = 1 << 26;
        const TIMING = 1 << 27;
        /// The timer has run out, and nothing has moved since.
        const BACKED_OFF = 1 << 28;
        /// The scoreboard is in use, or a tail-loss probe awaits its answer.
        const REPAIRING = 1 << 29;
        /// The flow uses tail-loss probes, and their timer does not run.
        const PROBE_TIMER_IDLE = 1 << 30;
        /// The window last advertised was tight, so the peer must hear when the client has read.
        const AWAITS_ROOM = 1 << 31;
    }
}

/// The receiving half.
pub(crate) struct Receiver {
    /// Where the byte `next` goes.
    pub(crate) cursor: Cursor,
    /// RCV.NXT.
    pub(crate) next: Seq,
    /// The first number past the window. It never moves back.
    pub(crate) edge: Seq,
    /// The number that we last acknowledged.
    pub(crate) acknowledged: Seq,
    /// TS.Recent.
    pub(crate) timestamp: u32,
}

/// The sending half.
pub(crate) struct Sender {
    /// Where the byte `unacknowledged` is.
    pub(crate) oldest: Cursor,
    /// Where the first byte never sent is.
    pub(crate) next: Cursor,
    /// SND.UNA.
    pub(crate) unacknowledged: Seq,
    /// The first number never sent.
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
    pub(crate) end: End,
    pub(crate) receiver: Receiver,
    pub(crate) sender: Sender,
    /// Ours, then the peer's. An IPv6 flow's addresses are in [`Rare`].
    addresses: [Ipv4Addr; 2],
    ports: [u16; 2],
    pub(crate) remote_mac: Mac,
    pub(crate) status: Status,
    pub(crate) notices: FlowEvents,
    pub(crate) send_scale: u8,
    pub(crate) receive_scale: u8,
    /// For segments out of order, since the peer counts them, and for duplicates.
    pub(crate) duplicate_acks_owed: u8,
}

const _: () = assert!(size_of::<Option<Flow>>() == 128);

/// What an in-order segment never touches.
#[derive(Default)]
pub(crate) struct Rare {
    pub(crate) tuple: FourTuple,
    pub(crate) reassembly: Reassembly,
    pub(crate) pacer: Pacer,
    /// When the schedule gives the flow its next paced turn.
    pub(crate) turn_at: Option<Instant>,
    pub(crate) recovery: Recovery,
    /// The number whose acknowledgment gives a round-trip time, and when it was sent.
    pub(crate) timed: (Seq, Instant),
    pub(crate) rtt: Option<Duration>,
    /// SND.UNA at the last feedback, and when a paced flow's next is due.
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
    /// No bare segment that we refuse is answered before this.
    pub(crate) quiet_until: Instant,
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
        status.set(Status::PROBE_TIMER_IDLE, setup.sack && setup.medium == Medium::Wire);
        let ends = [setup.tuple.local, setup.tuple.remote];
        Self {
            end: setup.end,
            receiver: Receiver {
                cursor: Cursor::default(),
                next: setup.receive_next,
                edge: setup.receive_next + setup.receive_window,
                acknowledged: setup.receive_next,
                timestamp: setup.timestamp.unwrap_or(0),
            },
            sender: Sender {
                oldest: Cursor::default(),
                next: Cursor::default(),
                unacknowledged: setup.send_next,
                highest: setup.send_next,
                window: setup.send_window,
                window_seq: setup.receive_next - 1,
                congestion_window: setup.mss.into(),
                unreported: 0,
                progress_at: now.millis(),
                duplicate_acks: 0,
                mss: setup.mss,
            },
            addresses: ends.map(|end| end.ip.v4().unwrap_or(Ipv4Addr::UNSPECIFIED)),
            ports: ends.map(|end| end.port),
            remote_mac: setup.remote_mac,
            status,
            notices: FlowEvents::empty(),
            send_scale: setup.send_scale,
            receive_scale: setup.receive_scale,
            duplicate_acks_owed: 0,
        }
    }

    #[inline]
    pub(crate) fn medium(&self) -> Medium {
        if self.status.contains(Status::LOOPBACK) { Medium::Loopback } else { Medium::Wire }
    }

    #[inline]
    pub(crate) fn tuple(&self, rare: &Rare) -> FourTuple {
        if self.status.contains(Status::IPV6) {
            return rare.tuple;
        }
        let end = |index: usize| IpEndpoint { ip: self.addresses[index].into(), port: self.ports[index] };
        FourTuple { local: end(0), remote: end(1) }
    }

    /// The sequence numbers sent and not acknowledged.
    #[inline]
    pub(crate) fn outstanding(&self) -> u32 {
        self.sender.highest - self.sender.unacknowledged
    }

    /// Clears a flag, and says whether it was set.
    #[inline]
    pub(crate) fn take(&mut self, flag: Status) -> bool {
        let was = self.status.intersects(flag);
        self.status.remove(flag);
        was
    }
}

/// One flow, with all that working on it needs.
pub(crate) struct Active<'a> {
    pub(crate) id: FlowId,
    pub(crate) flow: &'a mut Flow,
    pub(crate) rare: &'a mut Rare,
    pub(crate) schedule: &'a mut Schedule,
    pub(crate) counters: &'a mut SegmentCounters,
}

impl FastPath {
    #[inline]
    pub(crate) fn activate(&mut self, id: FlowId) -> Option<Active<'_>> {
        Some(Active {
            id,
            flow: self.flows.get_mut(id)?,
            rare: self.rare.get_mut(id.index())?,
            schedule: &mut self.schedule,
            counters: &mut self.counters,
        })
    }
}
