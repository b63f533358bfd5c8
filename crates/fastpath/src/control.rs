//! The calls through which timers, congestion control and clients act on a flow.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use tasio_queues::Change;
use tasio_wire::{Mac, Seq};

use crate::entry::FlowEntry;
use crate::flow::Status;
use crate::{FastPath, FlowId, Instant, SharedRate, SocketBuffers};

/// How fast a flow may send. Congestion control sets it, and the fast path enforces it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SendLimit {
    /// The most bytes in flight. One segment is always allowed.
    pub window: u32,
    /// Bytes per second, if the flow is paced.
    pub rate: Option<NonZeroU64>,
}

/// A reason to slow down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CongestionSignal {
    /// The peer has echoed a congestion mark.
    Mark,
    /// A segment was lost.
    Loss,
}

/// What the network has said about a flow since the last report.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Feedback {
    /// Bytes acknowledged.
    pub delivered: u32,
    /// How many of those bytes were acknowledged while the [`SendLimit`] was holding the flow back.
    pub limited: u32,
    /// How many of those bytes were acknowledged with ECE set.
    pub marked: u32,
    /// Whether the last loss or timeout has turned out to be spurious.
    pub undone: bool,
    /// A reason to slow down, which came after any undo. There is at most one in a window of data.
    pub signal: Option<CongestionSignal>,
    /// Bytes in flight now.
    pub in_flight: u32,
    /// A round-trip time, if one was asked for and has been measured.
    pub rtt: Option<Duration>,
}

/// A snapshot of a flow, for its timers and for `TCP_INFO`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlowInfo {
    /// SND.UNA.
    pub unacknowledged: Seq,
    /// The sequence numbers sent and not acknowledged.
    pub outstanding: u32,
    /// The sequence number that a reset must carry.
    pub send_next: Seq,
    /// RCV.NXT.
    pub receive_next: Seq,
    /// SND.WND.
    pub send_window: u32,
    /// RCV.WND.
    pub receive_window: u32,
    /// Whether data or a FIN is unacknowledged, and the peer's window is shut.
    pub window_shut: bool,
    /// How long the oldest byte in flight has waited. With none in flight, how long the peer has been silent.
    pub stalled: Duration,
    /// Like `stalled`, but counted from the oldest byte's first retransmission or probe, if that was later.
    pub unanswered: Duration,
    /// The peer's latest timestamp, if the option is in use.
    pub timestamp: Option<u32>,
    /// The most bytes that congestion control lets be in flight.
    pub congestion_window: u32,
    /// The largest payload.
    pub mss: u16,
    /// The largest payload that the handshake allowed.
    pub full_mss: u16,
    /// How many segments have been sent again.
    pub retransmissions: u32,
}

impl FastPath {
    /// Where a flow's bytes are.
    #[inline]
    pub fn buffers(&self, id: FlowId) -> Option<&SocketBuffers> {
        self.flows.get(id).map(|flow| &flow.buffers)
    }

    /// The client has written (`READABLE`), or has made the room that we asked for (`WRITABLE`).
    /// A kick with no cause sends nothing.
    #[inline]
    pub fn handle_kick(&mut self, id: FlowId, change: Change) {
        self.with(id, |entry| {
            let awaits_room = entry.flow.has(Status::AWAITS_ROOM) && !entry.flow.has(Status::FIN_RECEIVED);
            if change.contains(Change::WRITABLE) && awaits_room && entry.has_receive_room() {
                entry.acknowledge_now();
            }
            entry.make_ready();
        });
    }

    /// Sends an ACK.
    pub fn acknowledge(&mut self, id: FlowId) {
        self.with(id, |entry| entry.acknowledge_now());
    }

    /// Sends a challenge ACK (RFC 5961), unless one has just been sent.
    pub fn challenge(&mut self, id: FlowId, now: Instant) {
        self.with(id, |entry| entry.challenge(now));
    }

    /// Sends a window probe or a keepalive.
    pub fn probe(&mut self, id: FlowId) {
        self.with(id, |entry| {
            entry.flow.status.insert(Status::SEND_PROBE);
            entry.make_ready();
        });
    }

    /// Sends all that is unacknowledged again, as the limit allows.
    pub fn go_back(&mut self, id: FlowId) {
        self.with(id, |entry| entry.go_back());
    }

    /// Like [`Self::go_back`], after a retransmission timeout. [`Feedback::undone`] will say if that was spurious.
    pub fn time_out(&mut self, id: FlowId, now: Instant) {
        self.with(id, |entry| entry.time_out(now));
    }

    /// Records that the retransmission timer has stopped, so that the flow raises `NEEDS_TIMER` when it next needs one.
    pub fn timer_stopped(&mut self, id: FlowId) {
        self.with(id, |entry| entry.flow.status.remove(Status::TIMER_RUNS));
    }

    /// Sends a tail-loss probe (RFC 8985, 7).
    pub fn probe_tail(&mut self, id: FlowId, now: Instant) {
        self.with(id, |entry| entry.probe_tail(now));
    }

    /// Like [`Self::timer_stopped`], for the timer of tail-loss probes.
    pub fn probe_timer_stopped(&mut self, id: FlowId) {
        self.with(id, |entry| entry.flow.status.insert(Status::PROBE_TIMER_IDLE));
    }

    /// Records that the program will read no more, so that further data raises `UNWANTED_DATA`.
    pub fn refuse_data(&mut self, id: FlowId) {
        self.with(id, |entry| entry.flow.status.insert(Status::NO_READER));
    }

    /// Times the next new segment.
    pub fn measure_rtt(&mut self, id: FlowId) {
        self.with(id, |entry| entry.flow.status.set(Status::WANTS_RTT, !entry.flow.has(Status::TIMING)));
    }

    /// Sets the minimum and smoothed round-trip times, from which RACK computes its reordering window.
    pub fn set_round_trip(&mut self, id: FlowId, min: Duration, smoothed: Duration) {
        self.with(id, |entry| {
            let reordering = &mut entry.cold.recovery.reordering;
            (reordering.min_rtt, reordering.smoothed_rtt) = (min, smoothed);
        });
    }

    /// Asks for feedback with the first ACK from that time on, if the flow's rate is holding it back.
    pub fn report_at(&mut self, id: FlowId, when: Option<Instant>) {
        self.with(id, |entry| entry.cold.report_at = when);
    }

    /// Turns on DCTCP's way of echoing ECN marks, which tells the peer how many bytes were marked.
    pub fn count_marks(&mut self, id: FlowId, counts: bool) {
        self.with(id, |entry| entry.flow.status.set(Status::COUNTS_MARKS, counts));
    }

    /// Sets how fast the flow may send.
    pub fn set_limit(&mut self, id: FlowId, limit: SendLimit) {
        self.with(id, |entry| {
            entry.flow.sender.congestion_window = limit.window;
            entry.publish_send_window();
            entry.cold.pacer.set_rate(limit.rate);
            entry.flow.status.set(Status::PACED, entry.cold.pacer.is_on());
            entry.make_ready();
        });
    }

    /// Paces the flow by a rate that it shares with others.
    pub fn share_rate(&mut self, id: FlowId, rate: Arc<SharedRate>) {
        self.with(id, |entry| {
            entry.cold.pacer.share(rate);
            entry.flow.status.insert(Status::PACED);
        });
    }

    /// The flow's largest payload.
    pub fn mss(&self, id: FlowId) -> u16 {
        self.flows.get(id).map_or(1, |flow| flow.sender.mss)
    }

    /// Lowers the largest payload.
    pub fn limit_mss(&mut self, id: FlowId, mss: u16) {
        self.with(id, |entry| entry.flow.sender.mss = entry.flow.sender.mss.min(mss));
    }

    /// Raises the largest payload to what the handshake allowed.
    pub fn restore_mss(&mut self, id: FlowId) {
        self.with(id, |entry| entry.flow.sender.mss = entry.cold.full_mss);
    }

    /// Changes the next hop.
    pub fn set_remote_mac(&mut self, id: FlowId, mac: Mac) {
        self.with(id, |entry| entry.flow.remote_mac = mac);
    }

    /// Whether the peer has acknowledged anything, old or new, since this was last asked.
    pub fn take_ack_seen(&mut self, id: FlowId) -> bool {
        self.flows.get_mut(id).is_some_and(|flow| flow.take(Status::ACK_SEEN))
    }

    /// What the network has said since this was last asked.
    pub fn take_feedback(&mut self, id: FlowId) -> Feedback {
        let Some(FlowEntry { flow, cold, .. }) = self.entry(id) else { return Feedback::default() };
        flow.status.remove(Status::LIMITED);
        let unacknowledged = flow.sender.unacknowledged;
        Feedback {
            delivered: unacknowledged - std::mem::replace(&mut cold.reported, unacknowledged),
            limited: std::mem::take(&mut flow.sender.unreported),
            marked: std::mem::take(&mut cold.marked),
            undone: std::mem::take(&mut cold.undone),
            signal: cold.signal.take(),
            in_flight: flow.outstanding(),
            rtt: cold.rtt.take(),
        }
    }

    /// A snapshot of the flow.
    pub fn progress(&mut self, id: FlowId, now: Instant) -> Option<FlowInfo> {
        let entry = self.entry(id)?;
        let flow = &*entry.flow;
        let waiting = || entry.unsent().is_ok_and(|(unsent, _)| unsent != 0);
        let stalled = Duration::from_millis(now.millis().wrapping_sub(flow.sender.progress_at).into());
        let rearmed = entry.cold.recovery.rearmed.filter(|&(seq, _)| seq == flow.sender.unacknowledged);
        Some(FlowInfo {
            unacknowledged: flow.sender.unacknowledged,
            outstanding: flow.outstanding(),
            send_next: entry.acceptable_seq(),
            receive_next: flow.receiver.next,
            send_window: flow.sender.window,
            receive_window: flow.receiver.edge - flow.receiver.next,
            window_shut: flow.sender.window == 0 && (waiting() || flow.outstanding() != 0),
            stalled,
            unanswered: rearmed.map_or(stalled, |(_, then)| stalled.min(now - then)),
            timestamp: flow.has(Status::TIMESTAMPS).then_some(flow.receiver.timestamp),
            congestion_window: flow.sender.congestion_window,
            mss: flow.sender.mss,
            full_mss: entry.cold.full_mss,
            retransmissions: entry.cold.retransmissions,
        })
    }
}
