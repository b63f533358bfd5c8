//! A DPDK port, from its set-up to its closing: what all of its queues share.

use std::ffi::c_int;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tasio_dpdk_sys::{self as sys, Capabilities, PortConfig};
use tasio_wire::{Mac, Offloads};

use super::buffers::{LONG_ROOM, MbufPool, RECEIVE_SLOTS, SEND_SLOTS, mebibytes_needed, pool_sizes};
use super::carrier::LinkState;
use super::memif::{self, BurstLock, WriteLock};
use super::offloads::{self, SAMPLE_MSS};
use super::spec::{DeviceSpec, DriverKind};
use super::{check, eal, log};
use crate::Error;
use crate::interface::Interface;

const MTU: usize = 1500;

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
    pub(super) carrier: Arc<LinkState>,
    pub(super) pool: MbufPool,
    /// The larger buffers, for TSO.
    pub(super) long_pool: Option<MbufPool>,
    socket_file: Option<PathBuf>,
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
        let queues = spec.queues.min(capabilities.queues).max(1);
        let [standard, long] = pool_sizes(queues, room);
        let pool = |size| {
            let remedy = format!("it needs {} MiB, in huge pages or not", mebibytes_needed(spec));
            MbufPool::new(size, node).map_err(|cause| spec.refuse(cause, remedy))
        };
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
            carrier: Arc::default(),
            pool: pool(standard)?,
            long_pool: (capabilities.tcp_checksum && capabilities.tso).then(|| pool(long)).transpose()?,
            socket_file: memif::socket_file(spec),
        })
    }

    fn start(&mut self, spec: &DeviceSpec, write_lock: Option<&mut WriteLock>) -> Result<(), c_int> {
        if let Some(write_lock) = write_lock {
            self.configure(false)?;
            return write_lock.start_port(spec, self.id, self.carrier.clone());
        }
        let mut start = |interrupts| {
            self.configure(interrupts)?;
            // SAFETY: nothing else uses the port yet.
            check(unsafe { sys::rte_eth_dev_start(self.id) })
        };
        // A driver does not say whether it has interrupts, but may refuse to start with them.
        start(spec.may_have_interrupts()).or_else(|_| start(false))?;
        // Neighbour discovery is multicast. A driver that refuses this has no filter of its own.
        // SAFETY: as above.
        unsafe { sys::rte_eth_allmulticast_enable(self.id) };
        self.offloads = offloads::confirm(self.claimed_offloads(), |frame| self.accepts(frame));
        self.poll_link();
        Ok(())
    }

    fn configure(&mut self, interrupts: bool) -> Result<(), c_int> {
        let mut config = PortConfig {
            hashes: self.capabilities.rss && self.queues > 1,
            interrupts,
            queues: self.queues,
            receive_slots: RECEIVE_SLOTS,
            send_slots: SEND_SLOTS,
        };
        log::clear();
        // SAFETY: the port is stopped, and the pool lasts until it is closed.
        check(unsafe { sys::tasio_port_configure(self.id, &mut config, self.pool.as_ptr()) })?;
        self.has_interrupts = interrupts;
        Ok(())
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

    /// Only the first queue's thread calls this and `missed`.
    pub(super) fn poll_link(&self) {
        if self.driver != DriverKind::Memif {
            // SAFETY: the port is open, and DPDK allows this beside bursts.
            self.carrier.set(unsafe { sys::tasio_port_is_up(self.id) });
        }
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
