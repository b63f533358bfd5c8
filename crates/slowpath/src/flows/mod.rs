//! One core's connections, from ESTABLISHED to the last ACK: the fast path, and the policy that each
//! of its flows needs from round trip to round trip.
//!
//! Nothing here reaches the rest of the slow path, which may be on another thread. That gives
//! [`Order`]s, and gets [`Report`]s.

mod closing;
mod control;
mod orders;
mod outage;
mod path_mtu;
mod tenancy;
mod timeouts;

use std::collections::VecDeque;
use std::time::Duration;

use arrayvec::ArrayVec;
use tasio_fastpath::{BURST, FastPath, FlowEvents, FlowId, FrameSink, Instant, Medium, PerFlow};
use tasio_queues::{Change, ClientId, Congestion, End};
use tasio_wire::{FlowGroup, FourTuple, Mac, Seq};

pub(crate) use closing::{Ending, State};
pub(crate) use orders::{Asker, Order, Report};
pub(crate) use tenancy::Luggage;

use crate::congestion::Controller;
use crate::outbox::Outbox;
use crate::tcp::{RttEstimate, TcbId, keyed_hash};
use crate::timers::Timers;
use crate::{Bells, Config};
use path_mtu::PathMtu;
use timeouts::{Alarm, Timer};

/// A storm of timers must not keep frames waiting.
pub(crate) const TIMERS_PER_TURN: usize = 256;

/// Names a flow on whichever core it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FlowKey {
    pub(crate) tcb: TcbId,
    /// A flow on the loopback has none, and stays on the first core.
    pub(crate) group: Option<FlowGroup>,
}

/// The little that is needed to pass on a flow's news, kept apart so that it stays in cache.
#[derive(Clone, Copy)]
struct Tag {
    tcb: TcbId,
    group: Option<FlowGroup>,
    /// A client that is known to hold the socket. The slow path sees to the others' watches.
    holder: Option<ClientId>,
}

struct Connection {
    tuple: FourTuple,
    port: Medium,
    remote_mac: Mac,
    state: State,
    /// Once the program has closed it: SND.UNA at the last look, and the most that was then left to send.
    orphan: Option<(Seq, u32)>,
    rtt: RttEstimate,
    congestion: Controller,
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
}

pub(crate) struct Flows {
    pub(crate) fast: FastPath,
    pub(crate) now: Instant,
    /// Segments with no flow, which go out ahead of the flows'.
    pub(crate) outbox: Outbox,
    pub(crate) reports: VecDeque<(TcbId, Report)>,
    default_congestion: Congestion,
    control_interval: Option<Duration>,
    tags: PerFlow<Tag>,
    connections: PerFlow<Connection>,
    by_tcb: Vec<Option<(FlowId, Option<FlowGroup>)>>,
    timers: Timers<Timer, { Alarm::ALL.len() }>,
}

impl Flows {
    pub(crate) fn new(config: &Config) -> Self {
        Self {
            fast: FastPath::new(config.mac, keyed_hash(&config.secret, "timestamps")),
            now: Instant::default(),
            outbox: Outbox::default(),
            reports: VecDeque::new(),
            default_congestion: config.congestion,
            control_interval: config.control_interval,
            tags: PerFlow::default(),
            connections: PerFlow::default(),
            by_tcb: Vec::new(),
            timers: Timers::new(),
        }
    }

    fn connection(&mut self, flow: FlowId) -> &mut Connection {
        &mut self.connections[flow]
    }

    /// The service's end: it reads what the program writes, and its peer is the program's endpoint.
    #[inline]
    fn end(&self, flow: FlowId) -> &End {
        self.fast.end(flow).expect("a flow's timers and name go when it does")
    }

    fn report(&mut self, flow: FlowId, report: Report) {
        self.reports.push_back((self.tags[flow].tcb, report));
    }

    /// Starts loading those of these flows that are here.
    #[inline]
    pub(crate) fn prefetch(&self, keys: &[FlowKey]) {
        let flows = keys.iter().filter_map(|key| *self.by_tcb.get(key.tcb.index())?);
        flows.for_each(|(flow, _)| self.fast.prefetch_flow(flow));
    }

    pub(crate) fn timers(&self) -> usize {
        self.timers.len()
    }

    #[inline]
    pub(crate) fn handle_time(&mut self, now: Instant, bells: &mut impl Bells) {
        self.now = now;
        self.fast.handle_time(now);
        self.handle_notices(bells);
        for _ in 0..TIMERS_PER_TURN {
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
        port: Medium,
        bells: &mut impl Bells,
    ) -> ArrayVec<&'a [u8], BURST> {
        let exceptions = self.fast.handle_burst(frames, port, self.now);
        self.handle_notices(bells);
        exceptions
    }

    #[inline]
    pub(crate) fn poll_transmit(
        &mut self,
        port: Medium,
        sink: &mut impl FrameSink,
        bells: &mut impl Bells,
    ) -> usize {
        let sent = self.outbox.drain(port, sink) + self.fast.poll_transmit(port, sink, self.now);
        self.handle_notices(bells);
        sent
    }

    #[inline]
    pub(crate) fn wants_to_transmit(&self, port: Medium) -> bool {
        !self.outbox.is_empty(port) || self.fast.wants_to_transmit(port)
    }

    #[inline]
    pub(crate) fn handle_notices(&mut self, bells: &mut impl Bells) {
        const FOR_CLIENT: FlowEvents =
            FlowEvents::READABLE.union(FlowEvents::WRITABLE).union(FlowEvents::PUSHED);
        while let Some((flow, notices)) = self.fast.poll_events() {
            self.fast.peek_events(6).inspect(|&soon| self.tags.prefetch(soon));
            let mut change = Change::empty();
            change.set(Change::READABLE, notices.contains(FlowEvents::READABLE));
            // A FIN wakes every waiter on Linux too, whatever it waits for.
            change.set(Change::WRITABLE, notices.intersects(FlowEvents::WRITABLE | FlowEvents::FIN_RECEIVED));
            if !change.is_empty() {
                self.signal(flow, change, notices.contains(FlowEvents::PUSHED), bells);
            }
            if !FOR_CLIENT.contains(notices) {
                self.handle_flow_notices(flow, notices);
            }
        }
    }

    #[inline]
    fn signal(&mut self, flow: FlowId, change: Change, is_pushed: bool, bells: &mut impl Bells) {
        let (holder, mut has_others) = (self.tags[flow].holder, false);
        let mark = |watch| {
            let was_asleep = holder.and_then(|holder| bells.mark(holder, watch, change));
            has_others |= was_asleep.is_none();
            was_asleep == Some(true)
        };
        let end = self.end(flow);
        if change == Change::READABLE && !is_pushed {
            end.peer().signal_partial(|| end.outgoing().readable(), mark);
        } else {
            end.peer().signal(change, mark);
        }
        if has_others {
            self.report(flow, Report::Changed(change));
        }
    }

    fn handle_flow_notices(&mut self, flow: FlowId, notices: FlowEvents) {
        if notices.contains(FlowEvents::CORRUPT) {
            self.report(flow, Report::Corrupt);
        }
        if notices.intersects(FlowEvents::CORRUPT | FlowEvents::UNWANTED_DATA) {
            return self.reset(flow, rustix::io::Errno::CONNRESET);
        }
        if notices.contains(FlowEvents::NEEDS_TIMER) {
            self.start_retransmit_timer(flow);
        }
        if notices.contains(FlowEvents::FEEDBACK) {
            self.handle_feedback(flow);
        }
        if notices.contains(FlowEvents::NEEDS_PROBE_TIMER) {
            self.start_probe_timer(flow);
        }
        if notices.intersects(FlowEvents::FIN_SENT | FlowEvents::FIN_ACKED | FlowEvents::FIN_RECEIVED) {
            self.handle_fins(flow, notices);
        }
    }
}
