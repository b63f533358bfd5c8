//! Software steering, for a device with one queue. The first worker has the device, and divides its frames among the shards
//! by their hash.
//!
//! A shard on that worker uses the device directly. Any other has a `relay`, which drops frames when it is full, as a NIC's
//! queue would. So a slow worker holds up no other's flows.

use arrayvec::ArrayVec;
use tasio_dataplane::QueueId;
use tasio_nic::{BURST, Queue};
use tasio_queues::ones;
use tasio_wire::FlowGroup;

use super::relay::RelayPort;

/// What steering has cost.
#[derive(Clone, Copy, Default)]
pub(crate) struct SteeringCounters {
    /// The frames that have gone through a relay, in either direction.
    pub(crate) relayed: u64,
    /// Those that found it full.
    pub(crate) overflows: u64,
}

struct Route {
    port: RelayPort,
    /// Whether the shard is on this thread, and nothing is left in its relay that could be overtaken.
    is_direct: bool,
    /// A bit for each frame of the burst in hand that is the shard's.
    frames: u64,
}

pub(super) struct Steering {
    pub(super) device: Box<dyn Queue>,
    routes: Vec<Route>,
    /// The route of each flow group.
    table: [u8; FlowGroup::COUNT],
    pub(super) counters: SteeringCounters,
}

impl Steering {
    pub(super) fn new(device: Box<dyn Queue>, ports: Vec<RelayPort>) -> Self {
        let table = std::array::from_fn(|group| (group % ports.len()).try_into().unwrap_or(0));
        let routes = ports.into_iter().map(|port| Route { port, is_direct: false, frames: 0 }).collect();
        Self { device, routes, table, counters: SteeringCounters::default() }
    }

    /// The device, if this shard of the caller's may use it directly.
    #[inline]
    pub(super) fn device_for(&mut self, queue: QueueId) -> Option<&mut (dyn Queue + 'static)> {
        let route = &mut self.routes[queue.index()];
        route.is_direct = route.is_direct || route.port.is_drained();
        route.is_direct.then_some(&mut *self.device)
    }

    /// A shard is leaving this thread, or can take no frames for now.
    pub(super) fn use_relay(&mut self, queue: QueueId) {
        self.routes[queue.index()].is_direct = false;
    }

    /// Takes a burst of frames, and returns their number. `handle` is given those of each shard that uses the device directly.
    #[inline]
    pub(super) fn receive(&mut self, mut handle: impl FnMut(QueueId, &[&[u8]])) -> usize {
        self.device.receive(&mut |frames| {
            for (position, frame) in frames.iter().enumerate() {
                let group = FlowGroup::of_frame(frame).unwrap_or_default();
                let route = &mut self.routes[usize::from(self.table[group.index()])];
                if route.is_direct {
                    route.frames |= 1 << position;
                } else {
                    self.counters.relayed += 1;
                    self.counters.overflows += u64::from(!route.port.push(frame));
                }
            }
            for (queue, route) in (0..).zip(&mut self.routes) {
                if route.frames == 0 {
                    route.port.flush();
                } else {
                    let own =
                        ones(std::mem::take(&mut route.frames)).map(|position| frames[position as usize]);
                    handle(QueueId(queue), &ArrayVec::<_, BURST>::from_iter(own));
                }
            }
        })
    }

    /// Passes on what waits in one relay, in both directions. Returns true if anything went.
    #[inline]
    pub(super) fn relay(&mut self, queue: usize) -> bool {
        let route = &mut self.routes[queue];
        if route.is_direct {
            return false;
        }
        let sent = route.port.forward(&mut *self.device);
        self.counters.relayed += sent as u64;
        route.port.flush() || sent != 0
    }

    /// Arranges to be woken for work. Returns false if there is some already.
    pub(super) fn announce_sleep(&mut self) -> bool {
        !self.routes.iter().any(|route| route.port.has_work()) && self.device.prepare_to_sleep()
    }
}
