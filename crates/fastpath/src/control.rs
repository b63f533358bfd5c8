//! What the slow path and the clients can ask of the fast path.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use tasio_queues::{Change, End};
use tasio_wire::{FourTuple, Mac, Seq};

use crate::flow::{Active, Status};
use crate::table::Name;
use crate::{FastPath, FlowId, Instant, SharedRate};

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
    /// Those of them that were acknowledged while the limit was holding the flow back.
    pub limited: u32,
    /// Those of them that were acknowledged with a congestion mark's echo.
    pub marked: u32,
    /// Whether the last loss or timeout has turned out to be none.
    pub undone: bool,
    /// A reason, after that, to slow down. There is one at most in a window of data.
    pub signal: Option<CongestionSignal>,
    /// Bytes in flight now.
    pub in_flight: u32,
    /// A round-trip time, if one was asked for and has been measured.
    pub rtt: Option<Duration>,
}

/// Where a flow stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlowInfo {
    /// SND.UNA.
    pub unacknowledged: Seq,
    /// The sequence numbers sent and not acknowledged.
    pub outstanding: u32,
    /// The number that a reset must carry.
    pub send_next: Seq,
    /// RCV.NXT.
    pub receive_next: Seq,
    /// RCV.WND.
    pub receive_window: u32,
    /// Whether data or a FIN is unacknowledged, and the peer's window is shut.
    pub window_shut: bool,
    /// How long the oldest byte in flight has waited or, with none in flight, the peer been silent.
    pub stalled: Duration,
    /// The same, or less if the oldest byte's first repair or probe went later.
    pub unanswered: Duration,
    /// The peer's latest timestamp, if the option is in use.
    pub timestamp: Option<u32>,
    /// The most bytes that congestion control lets be in flight.
    pub congestion_window: u32,
    /// The largest payload.
    pub mss: u16,
    /// The largest that the handshake allowed.
    pub full_mss: u16,
    /// How many segments have been sent again.
    pub retransmissions: u32,
}

impl FastPath {
    /// The service's end of a flow's connection.
    #[inline]
    pub fn end(&self, id: FlowId) -> Option<&End> {
        self.flows.get(id).map(|flow| &flow.end)
    }

    /// The flow of that name.
    #[inline]
    pub fn find(&self, tuple: &FourTuple) -> Option<FlowId> {
        self.index.get(&Name(*tuple)).copied()
    }

    #[inline]
    fn with(&mut self, id: FlowId, change: impl FnOnce(&mut Active<'_>)) {
        if let Some(mut active) = self.activate(id) {
            change(&mut active);
        }
    }

    /// The client has written (`READABLE`), or has made the room that we asked for (`WRITABLE`).
    /// A kick with no cause sends nothing.
    #[inline]
    pub fn handle_kick(&mut self, id: FlowId, change: Change) {
        self.with(id, |active| {
            let awaits_room =
                active.flow.status & (Status::AWAITS_ROOM | Status::FIN_RECEIVED) == Status::AWAITS_ROOM;
            if change.contains(Change::WRITABLE) && awaits_room && active.is_roomy() {
                active.acknowledge_now();
            }
            active.make_ready();
        });
    }

    /// Sends an ACK.
    pub fn acknowledge(&mut self, id: FlowId) {
        self.with(id, |active| active.acknowledge_now());
    }

    /// Sends an ACK for a doubtful segment, unless one has just gone.
    pub fn challenge(&mut self, id: FlowId, now: Instant) {
        self.with(id, |active| active.challenge(now));
    }

    /// Sends a window probe or a keepalive.
    pub fn probe(&mut self, id: FlowId) {
        self.with(id, |active| {
            active.flow.status.insert(Status::SEND_PROBE);
            active.make_ready();
        });
    }

    /// Sends all that is unacknowledged again, as the limit allows.
    pub fn go_back(&mut self, id: FlowId) {
        self.with(id, |active| active.go_back());
    }

    /// Goes back because the retransmission timer has run out. Feedback says if that was needless.
    pub fn time_out(&mut self, id: FlowId, now: Instant) {
        self.with(id, |active| active.time_out(now));
    }

    /// Says that the flow's timer has stopped, so that it is asked for when it is needed again.
    pub fn timer_stopped(&mut self, id: FlowId) {
        self.with(id, |active| active.flow.status.remove(Status::TIMER_RUNS));
    }

    /// Sends one segment more, to learn whether the last ones were lost.
    pub fn probe_tail(&mut self, id: FlowId, now: Instant) {
        self.with(id, |active| active.probe_tail(now));
    }

    /// Like [`Self::timer_stopped`], for the timer of tail-loss probes.
    pub fn probe_timer_stopped(&mut self, id: FlowId) {
        self.with(id, |active| active.flow.status.insert(Status::PROBE_TIMER_IDLE));
    }

    /// Says that the program will read no more.
    pub fn refuse_data(&mut self, id: FlowId) {
        self.with(id, |active| active.flow.status.insert(Status::NO_READER));
    }

    /// Times the next new segment.
    pub fn measure_rtt(&mut self, id: FlowId) {
        self.with(id, |active| {
            active.flow.status.set(Status::WANTS_RTT, !active.flow.status.contains(Status::TIMING))
        });
    }

    /// Gives the round-trip times by which a late segment is told from a lost one.
    pub fn set_round_trip(&mut self, id: FlowId, least: Duration, smoothed: Duration) {
        self.with(id, |active| {
            let reordering = &mut active.rare.recovery.reordering;
            (reordering.least_rtt, reordering.smoothed_rtt) = (least, smoothed);
        });
    }

    /// Asks for feedback with the first ACK from that time on, if the flow's rate is holding it back.
    pub fn report_at(&mut self, id: FlowId, when: Option<Instant>) {
        self.with(id, |active| active.rare.report_at = when);
    }

    /// Says whether the peer is told how many bytes were marked, as DCTCP needs, or only that some were.
    pub fn count_marks(&mut self, id: FlowId, counts: bool) {
        self.with(id, |active| active.flow.status.set(Status::COUNTS_MARKS, counts));
    }

    /// Sets how fast the flow may send.
    pub fn set_limit(&mut self, id: FlowId, limit: SendLimit) {
        self.with(id, |active| {
            active.flow.sender.congestion_window = limit.window;
            active.show_window();
            active.rare.pacer.set_rate(limit.rate);
            active.flow.status.set(Status::PACED, active.rare.pacer.is_on());
            active.make_ready();
        });
    }

    /// Makes the flow one of those that together keep to `rate`.
    pub fn share_rate(&mut self, id: FlowId, rate: Arc<SharedRate>) {
        self.with(id, |active| {
            active.rare.pacer.share(rate);
            active.flow.status.insert(Status::PACED);
        });
    }

    /// The flow's largest payload.
    pub fn mss(&self, id: FlowId) -> u16 {
        self.flows.get(id).map_or(1, |flow| flow.sender.mss)
    }

    /// Lowers the largest payload.
    pub fn limit_mss(&mut self, id: FlowId, mss: u16) {
        self.with(id, |active| active.flow.sender.mss = active.flow.sender.mss.min(mss));
    }

    /// Raises the largest payload to what the handshake allowed.
    pub fn restore_mss(&mut self, id: FlowId) {
        self.with(id, |active| active.flow.sender.mss = active.rare.full_mss);
    }

    /// Changes the next hop.
    pub fn set_remote_mac(&mut self, id: FlowId, mac: Mac) {
        self.with(id, |active| active.flow.remote_mac = mac);
    }

    /// Whether the peer has acknowledged anything, old or new, since this was last asked.
    pub fn take_ack_seen(&mut self, id: FlowId) -> bool {
        self.flows.get_mut(id).is_some_and(|flow| flow.take(Status::HEARD))
    }

    /// What the network has said since this was last asked.
    pub fn take_feedback(&mut self, id: FlowId) -> Feedback {
        let Some(Active { flow, rare, .. }) = self.activate(id) else { return Feedback::default() };
        flow.status.remove(Status::LIMITED);
        let unacknowledged = flow.sender.unacknowledged;
        Feedback {
            delivered: unacknowledged - std::mem::replace(&mut rare.reported, unacknowledged),
            limited: std::mem::take(&mut flow.sender.unreported),
            marked: std::mem::take(&mut rare.marked),
            undone: std::mem::take(&mut rare.undone),
            signal: rare.signal.take(),
            in_flight: flow.outstanding(),
            rtt: rare.rtt.take(),
        }
    }

    /// Where the flow stands.
    pub fn progress(&mut self, id: FlowId, now: Instant) -> Option<FlowInfo> {
        let active = self.activate(id)?;
        let (flow, waiting) = (&*active.flow, || active.unsent().is_ok_and(|(unsent, _)| unsent != 0));
        let stalled = Duration::from_millis(now.millis().wrapping_sub(flow.sender.progress_at).into());
        let rearmed = active.rare.recovery.rearmed.filter(|&(seq, _)| seq == flow.sender.unacknowledged);
        Some(FlowInfo {
            unacknowledged: flow.sender.unacknowledged,
            outstanding: flow.outstanding(),
            send_next: active.bare_seq(),
            receive_next: flow.receiver.next,
            receive_window: flow.receiver.edge - flow.receiver.next,
            window_shut: flow.sender.window == 0 && (waiting() || flow.outstanding() != 0),
            stalled,
            unanswered: rearmed.map_or(stalled, |(_, then)| stalled.min(now - then)),
            timestamp: flow.status.contains(Status::TIMESTAMPS).then_some(flow.receiver.timestamp),
            congestion_window: flow.sender.congestion_window,
            mss: flow.sender.mss,
            full_mss: active.rare.full_mss,
            retransmissions: active.rare.retransmissions,
        })
    }
}
