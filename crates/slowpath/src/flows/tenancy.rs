//! A connection's coming and going: after its handshake, and from one core to another.

use std::time::Duration;

use tasio_fastpath::{DetachedFlow, FlowId, FlowSetup, Instant};

use super::{Alarm, Connection, FlowKey, Flows, PathMtu, State, Tag, Timer};
use crate::congestion::Controller;
use crate::cores::Groups;
use crate::tcp::RttEstimate;

/// All that there is of a connection while it is on no core.
pub(crate) struct Luggage {
    flow: DetachedFlow,
    tag: Tag,
    connection: Connection,
    alarms: [Option<Instant>; Alarm::ALL.len()],
}

impl Flows {
    /// Takes over a connection whose handshake took `sample`, on a route of this MTU.
    pub(crate) fn install(
        &mut self,
        key: FlowKey,
        setup: FlowSetup,
        sample: Option<Duration>,
        mtu: u16,
    ) -> FlowId {
        let mut rtt = RttEstimate::default();
        sample.into_iter().for_each(|sample| rtt.update(sample, self.now));
        let path = rtt.path(setup.mss, self.control_interval, self.now);
        let connection = Connection {
            tuple: setup.tuple,
            port: setup.medium,
            remote_mac: setup.remote_mac,
            state: State::Established,
            orphan: None,
            rtt,
            congestion: Controller::new(self.chosen_congestion(&setup.end), &path),
            path_mtu: PathMtu::new(mtu),
            timeouts: (0, setup.send_next),
            retransmitted: 0,
            tail_probes: (0, setup.send_next),
            unanswered_probes: 0,
            idle_since: None,
        };
        let flow = self.fast.install(setup, self.now);
        self.register(flow, Tag { tcb: key.tcb, group: key.group, holder: None }, connection);
        self.control(flow, |_, _| ());
        self.handle_keepalive_timer(flow);
        flow
    }

    fn register(&mut self, flow: FlowId, tag: Tag, connection: Connection) {
        self.tags.insert(flow, tag);
        self.connections.insert(flow, connection);
        self.by_tcb.resize(self.by_tcb.len().max(tag.tcb.index() + 1), None);
        self.by_tcb[tag.tcb.index()] = Some((flow, tag.group));
    }

    pub(crate) fn pack(&mut self, flow: FlowId) -> Luggage {
        let parts = (self.fast.detach(flow), self.tags.remove(flow), self.connections.remove(flow));
        let (Some(detached), Some(tag), Some(connection)) = parts else {
            unreachable!("a flow has all three")
        };
        self.by_tcb[tag.tcb.index()] = None;
        let alarms = Alarm::ALL.map(|alarm| self.timers.take(Timer(flow, alarm)));
        Luggage { flow: detached, tag, connection, alarms }
    }

    pub(crate) fn pack_groups(&mut self, groups: Groups) -> Vec<Luggage> {
        let is_leaving = |tag: &Tag| tag.group.is_some_and(|group| groups.contains(group));
        let flows = Vec::from_iter(self.tags.iter().filter(|(_, tag)| is_leaving(tag)).map(|(flow, _)| flow));
        flows.into_iter().map(|flow| self.pack(flow)).collect()
    }

    pub(crate) fn unpack(&mut self, luggage: Luggage) {
        let flow = self.fast.attach(luggage.flow);
        self.register(flow, luggage.tag, luggage.connection);
        for (alarm, due) in Alarm::ALL.into_iter().zip(luggage.alarms) {
            due.into_iter().for_each(|due| self.timers.set(Timer(flow, alarm), due));
        }
    }
}
