//! Installs a flow after its handshake, and moves it from one shard to another.

use std::sync::Arc;
use std::time::Duration;

use tasio_fastpath::{DetachedFlow, FlowId, FlowSetup, Instant, SharedRate, SocketBuffers};
use tasio_queues::Congestion;
use tasio_wire::{Flags, Segment};

use super::{Connection, Flows, PathMtu, Tag, TcpState, Timer, TimerKind};
use crate::congestion::CongestionControl;
use crate::orders::TcbId;
use crate::rtt::RttEstimate;

/// A connection whose handshake has just ended, or that the kernel has carried so far.
pub struct NewFlow {
    /// What the handshake agreed.
    pub setup: FlowSetup,
    /// The handshake's round-trip time, if that can be trusted.
    pub rtt: Option<Duration>,
    /// The MTU of its route.
    pub mtu: u16,
    /// Its congestion control, if that is not the service's and no socket option says so.
    pub congestion: Option<Congestion>,
    /// The rate that it shares with its user's other flows.
    pub shared_rate: Option<Arc<SharedRate>>,
}

/// All the state of a flow that is between two shards.
pub(crate) struct MigratedFlow {
    flow: DetachedFlow,
    tag: Tag,
    connection: Connection,
    deadlines: [Option<Instant>; TimerKind::ALL.len()],
}

impl Flows {
    /// Makes a flow, and handles the `segment` that ended its handshake if there was one.
    pub(crate) fn install(&mut self, tcb: TcbId, new: NewFlow, segment: Option<&Segment<'_>>) -> FlowId {
        let NewFlow { setup: setup @ FlowSetup { medium, .. }, mtu, .. } = new;
        let mut rtt = RttEstimate::default();
        if let Some(sample) = new.rtt {
            rtt.update(sample, self.now);
        }
        let path = rtt.path(setup.mss, self.settings.control_interval, self.now);
        let congestion = match &setup.buffers {
            SocketBuffers::Streams(end) => self.chosen_congestion(end),
            SocketBuffers::Rings(_) => new.congestion.unwrap_or(self.settings.congestion),
        };
        let connection = Connection {
            tuple: setup.tuple,
            medium,
            remote_mac: setup.remote_mac,
            state: TcpState::Established,
            orphan: None,
            rtt,
            congestion: CongestionControl::new(congestion, &path),
            path_mtu: PathMtu { route: mtu, ..PathMtu::default() },
            timeouts: (0, setup.send_next),
            retransmitted: 0,
            tail_probes: (0, setup.send_next),
            unanswered_probes: 0,
            idle_since: None,
            avoids_bulk: setup.avoids_bulk,
        };
        // The kernel would have opened it as the program read.
        let is_window_shut = setup.receive_window < 2 * u32::from(setup.mss);
        let flow = self.fast.install(setup, self.now);
        self.register(flow, Tag { tcb, holder: None }, connection);
        self.control(flow, |_, _| ());
        self.handle_keepalive_timer(flow);
        if let Some(rate) = new.shared_rate {
            self.fast.share_rate(flow, rate);
        }
        match segment {
            Some(segment) if segment.headers.flags.contains(Flags::SYN) => self.fast.acknowledge(flow),
            Some(segment) => _ = self.fast.handle_segment(flow, segment, medium, self.now),
            None if is_window_shut => self.fast.acknowledge(flow),
            None => {}
        }
        if self.connection(flow).avoids_bulk {
            self.review(flow);
        }
        flow
    }

    fn register(&mut self, flow: FlowId, tag: Tag, connection: Connection) {
        self.tags.insert(flow, tag);
        self.connections.insert(flow, connection);
        self.by_tcb.insert(tag.tcb, flow);
    }

    pub(crate) fn detach(&mut self, flow: FlowId) -> MigratedFlow {
        let parts = (self.fast.detach(flow), self.tags.remove(flow), self.connections.remove(flow));
        let (Some(detached), Some(tag), Some(connection)) = parts else {
            unreachable!("a flow has all three")
        };
        self.by_tcb.remove(&tag.tcb);
        let deadlines = TimerKind::ALL.map(|kind| self.timers.take(Timer(flow, kind)));
        MigratedFlow { flow: detached, tag, connection, deadlines }
    }

    pub(crate) fn attach(&mut self, migrated: MigratedFlow) {
        let flow = self.fast.attach(migrated.flow);
        self.register(flow, migrated.tag, migrated.connection);
        for (kind, due) in TimerKind::ALL.into_iter().zip(migrated.deadlines) {
            if let Some(due) = due {
                self.timers.set(Timer(flow, kind), due);
            }
        }
        self.invite_kicks(flow);
    }
}
