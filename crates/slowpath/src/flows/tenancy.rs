//! A connection's coming and going: after its handshake, and from one core to another.

use std::time::Duration;

use tasio_fastpath::{Detached, FlowId, FlowSetup, Instant};

use super::{Alarm, Connection, FlowKey, Flows, PathMtu, State, Tag, Timer};
use crate::congestion::Controller;
use crate::cores::Groups;
use crate::tcp::RttEstimate;

/// All that there is of a connection while it is on no core.
pub(crate) struct Luggage {
    flow: Detached,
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
            port: setup.port,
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
        let indices = [self.tags.insert(tag), self.connections.insert(connection)];
        assert_eq!(indices, [flow.index(); 2], "slabs that see the same steps give the same keys");
        self.by_tcb.resize(self.by_tcb.len().max(tag.tcb.index() + 1), None);
        self.by_tcb[tag.tcb.index()] = Some((flow, tag.group));
    }

    pub(crate) fn pack(&mut self, flow: FlowId) -> Luggage {
        let tag = self.tags.remove(flow.index());
        self.by_tcb[tag.tcb.index()] = None;
        Luggage {
            flow: self.fast.detach(flow).expect("a tag has a flow"),
            tag,
            connection: self.connections.remove(flow.index()),
            alarms: Alarm::ALL.map(|alarm| self.timers.take(Timer(flow, alarm))),
        }
    }

    pub(crate) fn pack_groups(&mut self, groups: Groups) -> Vec<Luggage> {
        let leaving =
            self.tags.iter().filter(|(_, tag)| tag.group.is_some_and(|group| groups.contains(group)));
        let flows: Vec<_> = leaving.filter_map(|(_, tag)| self.by_tcb[tag.tcb.index()]).collect();
        flows.into_iter().map(|(flow, _)| self.pack(flow)).collect()
    }

    pub(crate) fn unpack(&mut self, luggage: Luggage) {
        let flow = self.fast.attach(luggage.flow);
        self.register(flow, luggage.tag, luggage.connection);
        for (alarm, due) in Alarm::ALL.into_iter().zip(luggage.alarms) {
            due.into_iter().for_each(|due| self.timers.set(Timer(flow, alarm), due));
        }
    }
}
