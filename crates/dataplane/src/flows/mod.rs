//! One shard's connections, from ESTABLISHED to the last ACK: the fast path, and the timers and congestion
//! control that each of its flows needs.

mod closing;
mod commands;
mod control;
mod giving_back;
mod install;
mod kicks;
mod path_mtu;
mod timeouts;

use std::collections::VecDeque;
use std::time::Duration;

use arrayvec::ArrayVec;
use foldhash::HashMap;
use tasio_fastpath::{
    BURST, FastPath, FlowEvents, FlowId, Instant, Medium, PerFlow, SegmentCounters, SocketBuffers,
};
use tasio_queues::{Change, ClientId, Congestion, Cursor, End, SpliceMemory};
use tasio_wire::{FourTuple, FrameSink, Mac, Seq};

pub use closing::TcpState;
pub(crate) use install::MigratedFlow;
pub use install::NewFlow;

use crate::congestion::CongestionControl;
use crate::notifier::{Marked, Notifier};
use crate::orders::{Report, TcbId};
use crate::outbox::Outbox;
use crate::rtt::RttEstimate;
use crate::timers::{TIMERS_PER_PASS, TimerName, Timers};

/// The settings that all of a service's shards share.
#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    /// The device's hardware address.
    pub mac: Mac,
    /// A secret that is added to the clock in timestamps.
    pub timestamp_offset: u32,
    /// The congestion control of a socket that chooses none.
    pub congestion: Congestion,
    /// How often a rate is set anew. Without it, every two of the flow's round trips.
    pub control_interval: Option<Duration>,
}

/// What some flows have carried since the start.
#[derive(Clone, Default)]
pub struct FlowCounters {
    /// The fast path's counters.
    pub segments: SegmentCounters,
    /// The kicks that have come straight from clients.
    pub kicks: u64,
    /// The frames that were dropped because too many were waiting for another thread.
    pub overflows: u64,
}

impl FlowCounters {
    /// Adds another shard's.
    pub fn add(&mut self, other: &Self) {
        self.segments.add(&other.segments);
        self.kicks += other.kicks;
        self.overflows += other.overflows;
    }
}

/// Frees the pages of the stream that `end` writes, unless more has been written since it stood at `stood`.
pub fn shed_if_at(end: &End, stood: Cursor) {
    if end.outgoing().staged() == stood {
        end.outgoing().free_idle_chunk(ClientId::MAX);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum TimerKind {
    /// Data or a window probe has had no answer.
    Retransmit,
    /// Time to see whether ACKs have stopped, well before a retransmission timeout.
    TailProbe,
    Keepalive,
    /// An orphan's FIN-WAIT-2 is over.
    Expire,
    /// A connection that was closed abruptly has had its chance to send.
    Reset,
    /// Time to see whether a connection that its program has closed is getting anywhere.
    Orphan,
    /// Time to see whether a flow that was taken over should go back.
    Review,
}

impl TimerKind {
    const ALL: [Self; 7] = [
        Self::Retransmit,
        Self::TailProbe,
        Self::Keepalive,
        Self::Expire,
        Self::Reset,
        Self::Orphan,
        Self::Review,
    ];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Timer(FlowId, TimerKind);

impl TimerName<{ TimerKind::ALL.len() }> for Timer {
    fn place(self) -> Option<(usize, usize)> {
        Some((self.0.index(), self.1 as usize))
    }
}

#[derive(Default)]
struct PathMtu {
    /// The route's MTU, which bounds any later increase: no router would report our own interface's.
    route: u16,
    /// When small segments were first seen to get through.
    small_since: Option<Instant>,
    /// Whether segments are small because large ones went unanswered, and when large ones were last tried again.
    suspected: bool,
    retried: Option<Instant>,
    /// The first number sent since then, until it is acknowledged, and the size that had worked.
    trial: Option<(Seq, u16)>,
}

/// What it takes to notify a flow's client. It is kept apart from [`Connection`] so that it stays in cache.
#[derive(Clone, Copy)]
struct Tag {
    tcb: TcbId,
    /// A client that is known to hold the socket. The slow path sees to the others' watches.
    holder: Option<ClientId>,
}

struct Connection {
    tuple: FourTuple,
    medium: Medium,
    remote_mac: Mac,
    state: TcpState,
    /// Once the program has closed it: SND.UNA at the last check, and the most bytes that were then left to send.
    orphan: Option<(Seq, u32)>,
    rtt: RttEstimate,
    congestion: CongestionControl,
    path_mtu: PathMtu,
    /// How often in a row the timer has run out, and SND.UNA when it last did.
    timeouts: (u8, Seq),
    /// How many of those timeouts sent data again, rather than probing a shut window.
    retransmitted: u8,
    /// Like `timeouts`, for the timer of tail-loss probes.
    tail_probes: (u8, Seq),
    /// Window probes sent since the peer was last heard.
    unanswered_probes: u8,
    /// When the timer last stopped, with nothing to send.
    idle_since: Option<Instant>,
    /// Whether it goes back to the kernel unless it trades small messages both ways.
    avoids_bulk: bool,
}

#[derive(Default)]
pub(crate) struct Flows {
    pub(crate) fast: FastPath,
    pub(crate) now: Instant,
    /// Segments with no flow, which go out ahead of the flows'.
    pub(crate) outbox: Outbox,
    pub(crate) reports: VecDeque<(TcbId, Report)>,
    pub(crate) settings: Settings,
    tags: PerFlow<Tag>,
    connections: PerFlow<Connection>,
    by_tcb: HashMap<TcbId, FlowId>,
    /// The number of its kick set in each client's context.
    kick_set: u8,
    kicks: u64,
    timers: Timers<Timer, { TimerKind::ALL.len() }>,
}

impl Flows {
    pub(crate) fn new(settings: Settings, kick_set: u8) -> Self {
        Self {
            fast: FastPath::new(settings.mac, settings.timestamp_offset),
            settings,
            kick_set,
            ..Self::default()
        }
    }

    pub(crate) fn counters(&self) -> FlowCounters {
        FlowCounters { segments: self.fast.counters().clone(), kicks: self.kicks, overflows: 0 }
    }

    fn connection(&mut self, flow: FlowId) -> &mut Connection {
        &mut self.connections[flow]
    }

    #[inline]
    fn buffers(&self, flow: FlowId) -> &SocketBuffers {
        self.fast.buffers(flow).expect("a flow's timers and name go when it does")
    }

    /// The service's end of a connection that it has opened: it reads what the program writes, and its peer is the
    /// program's endpoint.
    #[inline]
    fn end(&self, flow: FlowId) -> Option<&End> {
        if let SocketBuffers::Streams(end) = self.buffers(flow) { Some(end) } else { None }
    }

    fn report(&mut self, flow: FlowId, report: Report) {
        self.reports.push_back((self.tags[flow].tcb, report));
    }

    /// The flow that a connection has here.
    #[inline]
    pub(crate) fn find(&self, tcb: TcbId) -> Option<FlowId> {
        self.by_tcb.get(&tcb).copied()
    }

    pub(crate) fn timers(&self) -> usize {
        self.timers.count()
    }

    #[inline]
    pub(crate) fn handle_time(&mut self, now: Instant, notifier: &mut impl Notifier) {
        let now = now.max(self.now);
        self.now = now;
        self.fast.handle_time(now);
        self.handle_flow_events(notifier);
        for _ in 0..TIMERS_PER_PASS {
            let Some(timer) = self.timers.pop_due(now) else { break };
            if let Some(Timer(next, _)) = self.timers.peek() {
                self.fast.prefetch_progress(next);
                self.connections.prefetch(next);
            }
            self.handle_timer(timer);
        }
    }

    pub(crate) fn poll_deadline(&self) -> Option<Instant> {
        self.timers.next().into_iter().chain(self.fast.poll_deadline()).min()
    }

    /// Handles up to a burst of frames, and gives back those that need more than the fast path.
    #[inline]
    pub(crate) fn handle_burst<'a>(
        &mut self,
        frames: &[&'a [u8]],
        medium: Medium,
        notifier: &mut impl Notifier,
    ) -> ArrayVec<&'a [u8], BURST> {
        let exceptions = self.fast.handle_burst(frames, medium, self.now);
        self.handle_flow_events(notifier);
        exceptions
    }

    #[inline]
    pub(crate) fn poll_transmit(
        &mut self,
        medium: Medium,
        sink: &mut (impl FrameSink + ?Sized),
        notifier: &mut impl Notifier,
    ) -> usize {
        let sent = self.outbox.drain(medium, sink) + self.fast.poll_transmit(medium, sink, self.now);
        self.handle_flow_events(notifier);
        sent
    }

    #[inline]
    pub(crate) fn wants_to_transmit(&self, medium: Medium) -> bool {
        !self.outbox.is_empty(medium) || self.fast.wants_to_transmit(medium)
    }

    #[inline]
    pub(crate) fn handle_flow_events(&mut self, notifier: &mut impl Notifier) {
        const FOR_CLIENT: FlowEvents =
            FlowEvents::READABLE.union(FlowEvents::WRITABLE).union(FlowEvents::PUSHED);
        while let Some((flow, events)) = self.fast.poll_events() {
            if let Some(soon) = self.fast.peek_events(6) {
                self.tags.prefetch(soon);
            }
            let mut change = Change::empty();
            change.set(Change::READABLE, events.contains(FlowEvents::READABLE));
            // A FIN wakes every waiter on Linux too, whatever it waits for.
            change.set(Change::WRITABLE, events.intersects(FlowEvents::WRITABLE | FlowEvents::FIN_RECEIVED));
            if !change.is_empty() {
                self.signal(flow, change, events.contains(FlowEvents::PUSHED), notifier);
            }
            if !FOR_CLIENT.contains(events) {
                self.handle_control_events(flow, events);
            }
        }
    }

    #[inline]
    fn signal(&mut self, flow: FlowId, change: Change, is_pushed: bool, notifier: &mut impl Notifier) {
        let holder = self.tags[flow].holder;
        let mut has_others = false;
        let mark = |watch| {
            let marked = holder.map_or(Marked::Refused, |holder| notifier.mark(holder, watch, change));
            has_others |= marked == Marked::Refused;
            marked == Marked::Asleep
        };
        match self.buffers(flow) {
            SocketBuffers::Streams(end) if change == Change::READABLE && !is_pushed => {
                end.peer().signal_partial(|| end.outgoing().readable(), mark)
            }
            SocketBuffers::Streams(end) => end.peer().signal(change, mark),
            SocketBuffers::Rings(memory) => memory.end(SpliceMemory::CLIENT).signal(change, mark),
        }
        if has_others {
            self.report(flow, Report::Changed(change));
        }
    }

    fn handle_control_events(&mut self, flow: FlowId, events: FlowEvents) {
        if events.contains(FlowEvents::CORRUPT) {
            self.report(flow, Report::Corrupt);
        }
        if events.intersects(FlowEvents::CORRUPT | FlowEvents::UNWANTED_DATA) {
            return self.reset(flow, rustix::io::Errno::CONNRESET);
        }
        if events.contains(FlowEvents::NEEDS_TIMER) {
            self.start_retransmit_timer(flow);
        }
        if events.contains(FlowEvents::FEEDBACK) {
            self.handle_feedback(flow);
        }
        if events.contains(FlowEvents::NEEDS_PROBE_TIMER) {
            self.wait(flow, TimerKind::TailProbe, self.probe_timeout(flow));
        }
        if self.buffers(flow).is_taken_over() {
            self.handle_taken_over_events(flow, events);
        } else if events.intersects(FlowEvents::FIN_SENT | FlowEvents::FIN_ACKED | FlowEvents::FIN_RECEIVED) {
            self.handle_fins(flow, events);
        }
    }
}
