//! A DPDK port, from its set-up to its closing: what all of its queues share.

use std::ffi::c_int;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tasio_dpdk_sys::{self as sys, Abilities, Layout};
use tasio_wire::{FlowGroup, Mac, Offloads};

use super::buffers::{Pool, Shape};
use super::carrier::Carrier;
use super::memif::{self, Gate, Pass};
use super::spec::{Driver, Spec};
use super::{check, eal, log};
use crate::interface::Interface;
use crate::{BURST, Error};

const MTU: usize = 1500;

const RECEIVE_SLOTS: u16 = 1024;
const SEND_SLOTS: u16 = 512;

const USUAL_KEY_LEN: u8 = 40;

/// The longest frame that a port is asked to cut: eleven segments. It is under the 16 KiB that one
/// descriptor of an Intel NIC holds.
const LONG_ROOM: u16 = 16_128;

/// `net_tap` cuts only segments whose frames fit in its MTU, with the Ethernet header and timestamps.
const TAP_MSS: u16 = 1500 - 66;

/// What DPDK takes for itself, and for the queues.
const OVERHEAD_MEBIBYTES: usize = 64;

/// Long enough for the last frames to leave, and for a peer that is backing off to take them.
const FAREWELL: Duration = Duration::from_millis(10);

pub(super) struct Port {
    pub(super) id: u16,
    pub(super) driver: Driver,
    pub(super) queues: u16,
    pub(super) mac: Mac,
    pub(super) mtu: usize,
    pub(super) interface: Option<Interface>,
    pub(super) abilities: Abilities,
    pub(super) has_interrupts: bool,
    pub(super) receive_capacity: usize,
    pub(super) carrier: Arc<Carrier>,
    /// Whether its hash is ours, and its table has a place for each flow group.
    can_steer: bool,
    pub(super) pool: Pool,
    /// For segments that the port cuts.
    pub(super) long_pool: Option<Pool>,
    key: Vec<u8>,
    socket_file: Option<PathBuf>,
}

/// Leave to make a burst, for as long as it is held.
pub(super) struct Entry {
    _pass: Option<Pass>,
}

/// The pools of a port with this many queues. Neither runs dry while every queue is full.
fn shapes(queues: u16, room: u16) -> [Shape; 2] {
    let in_use = |slots: u16| u32::from(queues) * (u32::from(slots) + 4 * u32::try_from(BURST).unwrap_or(0));
    let threads = u32::from(queues) + 2;
    [
        Shape { room, in_use: in_use(RECEIVE_SLOTS + SEND_SLOTS), cached: 256, threads },
        Shape { room: LONG_ROOM, in_use: in_use(SEND_SLOTS), cached: 32, threads },
    ]
}

/// The most memory that opening this device takes.
pub(super) fn mebibytes_needed(spec: &Spec) -> usize {
    let pools: usize = shapes(spec.queues, spec.room().unwrap_or(0)).map(Shape::bytes).iter().sum();
    (OVERHEAD_MEBIBYTES + (pools >> 20)).next_multiple_of(32)
}

impl Port {
    pub(super) fn open(spec: &Spec) -> Result<Self, Error> {
        let (interface, room) = (spec.interface()?, spec.room()?);
        let refuse = |result| spec.refuse(log::explain(result), "check its arguments, or give fewer --cores");
        eal::prepare(spec)?;
        memif::remove_stale_socket(spec);
        // A memif server listens as soon as it exists, and would turn a client away until it has started.
        let mut gate = (spec.driver == Driver::Memif).then(Gate::install).transpose().map_err(refuse)?;
        let opened =
            Self::attach(spec, interface, room).map(|mut port| (port.start(spec, gate.as_mut()), port));
        // A port that fails is closed, which takes the gate.
        drop(gate);
        let (started, port) = opened?;
        started.map(|()| port).map_err(refuse)
    }

    fn attach(spec: &Spec, interface: Option<Interface>, room: u16) -> Result<Self, Error> {
        let (id, mut abilities, mut mac) = (eal::attach(spec)?, Abilities::default(), [0; 3]);
        // SAFETY: the port exists. If it does not answer, it has no queues and will not start.
        let node = unsafe {
            sys::tasio_port_abilities(id, &mut abilities);
            sys::rte_eth_macaddr_get(id, &mut mac);
            sys::rte_eth_dev_socket_id(id)
        };
        let queues = if spec.queues <= abilities.queues { spec.queues } else { 1 };
        let [usual, long] = shapes(queues, room);
        let pool = |shape| {
            let remedy = format!("it needs {} MiB, in huge pages or not", mebibytes_needed(spec));
            Pool::new(shape, node).map_err(|cause| spec.refuse(cause, remedy))
        };
        let key_len = if abilities.key_len == 0 { USUAL_KEY_LEN } else { abilities.key_len };
        Ok(Self {
            id,
            driver: spec.driver,
            queues,
            mac: Mac(std::array::from_fn(|i| mac[i / 2].to_ne_bytes()[i % 2])),
            mtu: interface.as_ref().map_or(MTU, |interface| interface.mtu.min(MTU)),
            interface,
            abilities,
            has_interrupts: false,
            receive_capacity: 0,
            carrier: Arc::default(),
            can_steer: false,
            pool: pool(usual)?,
            long_pool: (abilities.sums_tcp && abilities.cuts_tcp).then(|| pool(long)).transpose()?,
            key: FlowGroup::RSS_KEY.into_iter().cycle().take(key_len.into()).collect(),
            socket_file: memif::socket_file(spec),
        })
    }

    fn start(&mut self, spec: &Spec, gate: Option<&mut Gate>) -> Result<(), c_int> {
        if let Some(gate) = gate {
            self.configure(spec, false)?;
            return gate.admit(spec, self.id, self.carrier.clone());
        }
        let mut start = |interrupts| {
            self.configure(spec, interrupts)?;
            // SAFETY: nothing else uses the port yet.
            check(unsafe { sys::rte_eth_dev_start(self.id) })
        };
        // A driver does not say whether it has interrupts, but may refuse to start with them.
        start(spec.may_have_interrupts()).or_else(|_| start(false))?;
        // SAFETY: as above, and the key has the length that is given.
        let has_key = unsafe {
            // Neighbour discovery is multicast. A driver that refuses this has no filter of its own.
            sys::rte_eth_allmulticast_enable(self.id);
            self.hashes() && sys::tasio_port_has_key(self.id, self.key.as_ptr(), self.key_len())
        };
        let table_len = usize::from(self.abilities.table_len);
        self.can_steer = has_key && table_len >= FlowGroup::COUNT && table_len.is_power_of_two();
        // Every group starts on the first core.
        self.steer(&[0; FlowGroup::COUNT]);
        self.look_at_link();
        Ok(())
    }

    fn configure(&mut self, spec: &Spec, interrupts: bool) -> Result<(), c_int> {
        let mut layout = Layout {
            key: if self.hashes() { self.key.as_mut_ptr() } else { std::ptr::null_mut() },
            key_len: self.key_len(),
            interrupts,
            queues: self.queues,
            receive_slots: RECEIVE_SLOTS,
            send_slots: SEND_SLOTS,
        };
        log::clear();
        // SAFETY: the port is stopped, and the key and the pool last until it is closed.
        check(unsafe { sys::tasio_port_configure(self.id, &mut layout, self.pool.as_ptr()) })?;
        self.has_interrupts = interrupts;
        self.receive_capacity = spec.backlog().unwrap_or(layout.receive_slots.into());
        Ok(())
    }

    fn hashes(&self) -> bool {
        self.abilities.hashes_tcp && self.queues > 1
    }

    fn key_len(&self) -> u8 {
        self.key.len().try_into().unwrap_or(0)
    }

    pub(super) fn offloads(&self) -> Offloads {
        let longest = if self.long_pool.is_some() { LONG_ROOM } else { 0 };
        Offloads {
            checksum: self.abilities.sums_tcp,
            longest_v4: longest,
            // DPDK has one flag for both families, and `net_tap` means IPv4 by it.
            longest_v6: if self.driver == Driver::Tap { 0 } else { longest },
            largest_mss: if self.driver == Driver::Tap { TAP_MSS } else { u16::MAX },
        }
    }

    /// A memif refuses while it has no peer, and for a moment now and then.
    #[inline]
    pub(super) fn enter(&self) -> Option<Entry> {
        eal::adopt_thread();
        if self.driver != Driver::Memif {
            return Some(Entry { _pass: None });
        }
        let pass = memif::try_pass()?;
        self.carrier.get().map(|_| Entry { _pass: Some(pass) })
    }

    /// Only the first queue's thread calls this, `steer` and `missed`.
    pub(super) fn look_at_link(&self) {
        if self.driver != Driver::Memif {
            // SAFETY: the port is open, and DPDK allows this beside bursts.
            self.carrier.note(unsafe { sys::tasio_port_speed(self.id) });
        }
    }

    /// A longer table is indexed by more bits of the hash, so it repeats the groups.
    pub(super) fn steer(&self, queues: &[u8; FlowGroup::COUNT]) -> bool {
        if !self.can_steer || queues.iter().any(|&queue| u16::from(queue) >= self.queues) {
            return false;
        }
        let len = self.abilities.table_len;
        let mut table = Vec::from_iter(queues.iter().map(|&queue| u16::from(queue)).cycle().take(len.into()));
        // SAFETY: the table has that length, a multiple of 128, and DPDK allows this beside bursts.
        unsafe { sys::tasio_port_exchange_table(self.id, table.as_mut_ptr(), len, true) == 0 }
    }

    /// How many frames the port has lost on the way in. A memif loses none.
    pub(super) fn missed(&self) -> u64 {
        // SAFETY: the port is open, and DPDK allows this beside bursts.
        if self.driver == Driver::Memif { 0 } else { unsafe { sys::tasio_port_missed(self.id) } }
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        std::thread::sleep(FAREWELL);
        if self.driver == Driver::Memif {
            let _ = self.socket_file.as_ref().map(std::fs::remove_file);
            return memif::dismiss(self.id);
        }
        let _alone = eal::lock();
        // SAFETY: every queue has gone, since each holds the port.
        unsafe {
            sys::rte_eth_dev_stop(self.id);
            sys::rte_eth_dev_close(self.id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `net_null` keeps a key and a table as a NIC does, and hashes nothing.
    #[test]
    fn the_driver_is_given_our_key_and_each_table() {
        let port = Port::open(&Spec::new("net_null0,no-rx=1", 3)).unwrap();
        let held = || {
            let mut table = [u16::MAX; FlowGroup::COUNT];
            // SAFETY: that is the length of this driver's table.
            assert_eq!(unsafe { sys::tasio_port_exchange_table(port.id, table.as_mut_ptr(), 128, false) }, 0);
            table
        };
        assert_eq!(port.key, FlowGroup::RSS_KEY.repeat(20));
        assert_eq!(held(), [0; FlowGroup::COUNT]);

        let wanted = std::array::from_fn(|group| (group / 50).try_into().unwrap());
        assert!(port.steer(&wanted));
        assert!(!port.steer(&[3; FlowGroup::COUNT]), "there is no fourth queue");
        assert_eq!(held(), wanted.map(u16::from));
    }
}
