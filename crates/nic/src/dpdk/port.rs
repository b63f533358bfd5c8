//! A DPDK port, from its set-up to its closing: what all of its queues share.

use std::ffi::{CStr, c_int};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tasio_dpdk_sys::{self as sys, Capabilities, PortConfig};
use tasio_wire::{FlowGroup, Mac, Offloads};

use super::buffers::{LONG_ROOM, MbufPool, RECEIVE_SLOTS, SEND_SLOTS, mebibytes_needed, pool_sizes};
use super::carrier::LinkState;
use super::memif::{self, BurstLock, WriteLock};
use super::offloads::{self, SAMPLE_MSS};
use super::spec::{DeviceSpec, DriverKind};
use super::{check, eal, log};
use crate::Error;
use crate::interface::Interface;

const MTU: usize = 1500;

const USUAL_KEY_LEN: u8 = 40;

/// `net_tap`'s TSO takes only an MSS whose frames fit in its MTU, with the Ethernet header and timestamps.
const TAP_MSS: u16 = 1500 - 66;

/// The wait before a port is closed, for the last frames to leave and for a peer that polls slowly to take them.
const CLOSE_DELAY: Duration = Duration::from_millis(10);

pub(super) struct Port {
    pub(super) id: u16,
    pub(super) driver: DriverKind,
    pub(super) queues: u16,
    pub(super) mac: Mac,
    pub(super) mtu: usize,
    pub(super) interface: Option<Interface>,
    pub(super) capabilities: Capabilities,
    pub(super) offloads: Offloads,
    pub(super) has_interrupts: bool,
    pub(super) receive_capacity: usize,
    pub(super) carrier: Arc<LinkState>,
    /// Whether it uses our RSS key, and its redirection table has an entry for each flow group.
    can_steer: bool,
    pub(super) pool: MbufPool,
    /// The larger buffers, for TSO.
    pub(super) long_pool: Option<MbufPool>,
    key: Vec<u8>,
    socket_file: Option<PathBuf>,
}

/// mlx5 restarts all traffic whenever its redirection table is written, and the other two pass the table on to the NICs
/// beneath them, which may be mlx5's.
fn steers_without_loss(driver: &str) -> bool {
    !["mlx5", "netvsc", "bonding"].iter().any(|name| driver.contains(name))
}

/// Permits receive and transmit bursts for as long as it is held.
pub(super) struct BurstGuard {
    _lock: Option<BurstLock>,
}

impl Port {
    pub(super) fn open(spec: &DeviceSpec) -> Result<Self, Error> {
        let (interface, room) = (spec.interface()?, spec.room()?);
        let refuse = |result| spec.refuse(log::explain(result), "check its arguments, or give fewer --cores");
        eal::prepare(spec)?;
        memif::remove_stale_socket(spec);
        // A memif server listens as soon as it exists, and would turn a client away until it has started.
        let mut write_lock =
            (spec.driver == DriverKind::Memif).then(WriteLock::install).transpose().map_err(refuse)?;
        let opened =
            Self::attach(spec, interface, room).map(|mut port| (port.start(spec, write_lock.as_mut()), port));
        // A port that failed to start is closed when it is dropped, which needs the lock.
        drop(write_lock);
        let (started, port) = opened?;
        started.map(|()| port).map_err(refuse)
    }

    fn attach(spec: &DeviceSpec, interface: Option<Interface>, room: u16) -> Result<Self, Error> {
        let id = eal::attach(spec)?;
        let mut capabilities = Capabilities::default();
        let mut mac = [0; 3];
        // SAFETY: the port exists. If it does not answer, it has no queues and will not start.
        let node = unsafe {
            sys::tasio_port_capabilities(id, &mut capabilities);
            sys::rte_eth_macaddr_get(id, &mut mac);
            sys::rte_eth_dev_socket_id(id)
        };
        let queues = if spec.queues <= capabilities.queues { spec.queues } else { 1 };
        let [standard, long] = pool_sizes(queues, room);
        let pool = |size| {
            let remedy = format!("it needs {} MiB, in huge pages or not", mebibytes_needed(spec));
            MbufPool::new(size, node).map_err(|cause| spec.refuse(cause, remedy))
        };
        let key_len = if capabilities.key_len == 0 { USUAL_KEY_LEN } else { capabilities.key_len };
        Ok(Self {
            id,
            driver: spec.driver,
            queues,
            mac: Mac(std::array::from_fn(|i| mac[i / 2].to_ne_bytes()[i % 2])),
            mtu: interface.as_ref().map_or(MTU, |interface| interface.mtu.min(MTU)),
            interface,
            capabilities,
            offloads: Offloads::default(),
            has_interrupts: false,
            receive_capacity: 0,
            carrier: Arc::default(),
            can_steer: false,
            pool: pool(standard)?,
            long_pool: (capabilities.tcp_checksum && capabilities.tso).then(|| pool(long)).transpose()?,
            key: FlowGroup::RSS_KEY.into_iter().cycle().take(key_len.into()).collect(),
            socket_file: memif::socket_file(spec),
        })
    }

    fn start(&mut self, spec: &DeviceSpec, write_lock: Option<&mut WriteLock>) -> Result<(), c_int> {
        if let Some(write_lock) = write_lock {
            self.configure(spec, false)?;
            return write_lock.start_port(spec, self.id, self.carrier.clone());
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
        let table_len = usize::from(self.capabilities.table_len);
        // SAFETY: the port exists, and its driver's name is a C string that lasts for ever.
        let driver = unsafe { CStr::from_ptr(sys::tasio_port_driver(self.id)) }.to_string_lossy();
        self.offloads = offloads::confirm(self.claimed_offloads(), |frame| self.accepts(frame));
        self.can_steer = has_key
            && steers_without_loss(&driver)
            && table_len >= FlowGroup::COUNT
            && table_len.is_power_of_two();
        // Every group starts on the first core.
        self.steer(&[0; FlowGroup::COUNT]);
        self.poll_link();
        Ok(())
    }

    fn configure(&mut self, spec: &DeviceSpec, interrupts: bool) -> Result<(), c_int> {
        let mut config = PortConfig {
            key: if self.hashes() { self.key.as_mut_ptr() } else { std::ptr::null_mut() },
            key_len: self.key_len(),
            interrupts,
            queues: self.queues,
            receive_slots: RECEIVE_SLOTS,
            send_slots: SEND_SLOTS,
        };
        log::clear();
        // SAFETY: the port is stopped, and the key and the pool last until it is closed.
        check(unsafe { sys::tasio_port_configure(self.id, &mut config, self.pool.as_ptr()) })?;
        self.has_interrupts = interrupts;
        self.receive_capacity = spec.backlog().unwrap_or(config.receive_slots.into());
        Ok(())
    }

    fn hashes(&self) -> bool {
        self.capabilities.rss && self.queues > 1
    }

    fn key_len(&self) -> u8 {
        self.key.len().try_into().unwrap_or(0)
    }

    /// Whether the driver would take this frame to finish. Nothing is sent.
    fn accepts(&self, frame: &[u8]) -> bool {
        // SAFETY: the buffer is freed before this returns.
        let Some(mut buffer) = (unsafe { self.pool.take() }) else { return false };
        buffer.bytes()[..frame.len()].copy_from_slice(frame);
        let buffer = buffer.finish(frame.len());
        // SAFETY: the port has started, nothing else uses it yet, and the frame has whole headers.
        unsafe {
            sys::tasio_buffer_offload(buffer.as_ptr(), self.id, 0, SAMPLE_MSS, self.capabilities.ip_checksum)
        }
    }

    fn claimed_offloads(&self) -> Offloads {
        let longest = if self.long_pool.is_some() { LONG_ROOM } else { 0 };
        Offloads {
            checksum_v4: self.capabilities.tcp_checksum,
            checksum_v6: self.capabilities.tcp_checksum,
            longest_v4: longest,
            // `net_tap` segments only IPv4, and does not refuse IPv6 beforehand.
            longest_v6: if self.driver == DriverKind::Tap { 0 } else { longest },
            largest_mss: if self.driver == DriverKind::Tap { TAP_MSS } else { u16::MAX },
        }
    }

    /// Returns `None` for a memif that has no peer, or whose lock the interrupt thread holds.
    #[inline]
    pub(super) fn begin_burst(&self) -> Option<BurstGuard> {
        eal::register_thread();
        if self.driver != DriverKind::Memif {
            return Some(BurstGuard { _lock: None });
        }
        let lock = memif::try_read_lock()?;
        self.carrier.get().map(|_| BurstGuard { _lock: Some(lock) })
    }

    /// Only the first queue's thread calls this, `steer` and `missed`.
    pub(super) fn poll_link(&self) {
        if self.driver != DriverKind::Memif {
            // SAFETY: the port is open, and DPDK allows this beside bursts.
            self.carrier.set(unsafe { sys::tasio_port_speed(self.id) });
        }
    }

    /// A longer table is indexed by more bits of the hash, so it repeats the groups.
    pub(super) fn steer(&self, queues: &[u8; FlowGroup::COUNT]) -> bool {
        if !self.can_steer || queues.iter().any(|&queue| u16::from(queue) >= self.queues) {
            return false;
        }
        let len = self.capabilities.table_len;
        let mut table = Vec::from_iter(queues.iter().map(|&queue| u16::from(queue)).cycle().take(len.into()));
        // SAFETY: the table has that length, a multiple of 128, and DPDK allows this beside bursts.
        unsafe { sys::tasio_port_exchange_table(self.id, table.as_mut_ptr(), len, true) == 0 }
    }

    /// How many frames the port has lost on the way in. A memif loses none.
    pub(super) fn missed(&self) -> u64 {
        // SAFETY: the port is open, and DPDK allows this beside bursts.
        if self.driver == DriverKind::Memif { 0 } else { unsafe { sys::tasio_port_missed(self.id) } }
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        std::thread::sleep(CLOSE_DELAY);
        if self.driver == DriverKind::Memif {
            let _ = self.socket_file.as_ref().map(std::fs::remove_file);
            return memif::stop_port(self.id);
        }
        let _lock = eal::lock();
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

    #[test]
    fn a_table_whose_change_restarts_traffic_is_left_alone() {
        assert_eq!(
            ["mlx5_pci", "mlx5_auxiliary", "net_netvsc", "net_ice"].map(steers_without_loss),
            [false, false, false, true]
        );
    }

    /// `net_null` keeps a key and a table as a NIC does, and hashes nothing.
    #[test]
    fn the_driver_is_given_our_key_and_each_table() {
        let port = Port::open(&DeviceSpec::new("net_null0,no-rx=1", 3)).unwrap();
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
