//! The part of the system's DPDK that tasio uses. Without the feature `dpdk` it is empty, and needs no DPDK.
//!
//! DPDK's packet path is inline functions, and its structures change between releases. So only the C files
//! here look inside them, and what Rust sees is the same for every release. A `c_int` result is negative on
//! failure, and is then an `errno` negated unless its description says otherwise.
#![cfg(feature = "dpdk")]

use std::ffi::{c_char, c_int, c_uint, c_void};

/// `struct rte_mbuf`: a frame's buffer.
#[repr(C)]
pub struct Mbuf([u8; 0]);

/// `struct rte_mempool`: a pool of buffers.
#[repr(C)]
pub struct Mempool([u8; 0]);

/// Stands for any NUMA node.
pub const ANY_NODE: c_int = -1;

/// What a port's driver offers.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Capabilities {
    /// The most pairs of a receive queue and a send queue.
    pub queues: u16,
    /// Whether it can choose a queue by a hash of TCP's addresses and ports.
    pub rss: bool,
    /// Whether it can compute an IPv4 header's checksum.
    pub ip_checksum: bool,
    /// Whether it can finish TCP's checksum.
    pub tcp_checksum: bool,
    /// Whether it has TCP segmentation offload.
    pub tso: bool,
}

/// How a port is set up. It also gets each offload of [`Capabilities`] that it has.
#[repr(C)]
pub struct PortConfig {
    /// Whether it is to spread connections over its queues.
    pub hashes: bool,
    /// Whether the receive queues are to have interrupts.
    pub interrupts: bool,
    /// The number of pairs of queues.
    pub queues: u16,
    /// The length of a receive queue.
    pub receive_slots: u16,
    /// The length of a send queue.
    pub send_slots: u16,
}

/// Where a received frame is.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct FrameView {
    /// Its first byte, or null if it is in several pieces.
    pub data: *const u8,
    /// Its length.
    pub len: u32,
}

/// Takes a piece of DPDK's log, and returns its length. The first argument means nothing.
pub type LogWriter = unsafe extern "C" fn(*mut c_void, *const c_char, usize) -> isize;

#[expect(missing_docs, reason = "DPDK's own manual describes these")]
unsafe extern "C" {
    pub fn rte_eal_init(count: c_int, arguments: *mut *mut c_char) -> c_int;
    pub fn rte_eal_hotplug_add(bus: *const c_char, name: *const c_char, arguments: *const c_char) -> c_int;
    pub fn rte_thread_unregister();
    pub fn rte_mempool_free(pool: *mut Mempool);
    pub fn rte_pktmbuf_free_bulk(buffers: *mut *mut Mbuf, count: c_uint);
    pub fn rte_eth_dev_socket_id(port: u16) -> c_int;
    pub fn rte_eth_macaddr_get(port: u16, mac: *mut [u16; 3]) -> c_int;
    pub fn rte_eth_allmulticast_enable(port: u16) -> c_int;
    pub fn rte_eth_dev_start(port: u16) -> c_int;
    pub fn rte_eth_dev_stop(port: u16) -> c_int;
    pub fn rte_eth_dev_close(port: u16) -> c_int;
    pub fn rte_eth_dev_rx_intr_enable(port: u16, queue: u16) -> c_int;
    pub fn rte_eth_dev_rx_intr_disable(port: u16, queue: u16) -> c_int;
}

// eal.c
unsafe extern "C" {
    /// Sends DPDK's log to `write`, from whichever thread logs.
    pub fn tasio_log_to(write: LogWriter) -> c_int;
    /// The calling thread's `rte_errno`.
    pub safe fn tasio_errno() -> c_int;
    /// Gives the calling thread its own cache in each pool. False if it has them already, or cannot.
    pub fn tasio_register_thread() -> bool;
    /// Has DPDK's interrupt thread call `call` whenever `fd` is readable, for ever.
    pub fn tasio_call_when_readable(fd: c_int, call: extern "C" fn(*mut c_void)) -> c_int;
    /// Takes an interrupt from a set that was given to [`tasio_queue_interrupt_into`], without blocking.
    pub fn tasio_clear_interrupt(epoll: c_int);
    /// The first port of the device with this name.
    pub fn tasio_find_port(device: *const c_char) -> c_int;
}

// port.c
unsafe extern "C" {
    /// Asks the driver what it offers.
    pub fn tasio_port_capabilities(port: u16, capabilities: &mut Capabilities) -> c_int;
    /// Sets up a stopped port that receives into `pool`, and writes back the lengths that its queues got.
    pub fn tasio_port_configure(port: u16, config: &mut PortConfig, pool: *mut Mempool) -> c_int;
    /// Whether the link is up. A driver that cannot tell says that it is.
    pub fn tasio_port_is_up(port: u16) -> bool;
    /// How many frames the port has lost on the way in.
    pub fn tasio_port_missed(port: u16) -> u64;
    /// Adds a receive queue's interrupt to an epoll set.
    pub fn tasio_queue_interrupt_into(port: u16, queue: u16, epoll: c_int) -> c_int;
}

// frames.c
unsafe extern "C" {
    /// A pool of `count` buffers of `room` bytes, of which a thread keeps about `cache`. Null on failure.
    pub fn tasio_pool_create(
        name: *const c_char,
        count: u32,
        cache: u32,
        room: u16,
        node: c_int,
    ) -> *mut Mempool;
    /// An empty buffer and the address of its room, or null if the pool has none left.
    pub fn tasio_buffer_take(pool: *mut Mempool, data: &mut *mut u8) -> *mut Mbuf;
    /// Sets how much of a buffer's room its frame fills.
    pub fn tasio_buffer_set_len(buffer: *mut Mbuf, len: u16);
    /// Sets the offload flags of a TCP frame with no IP options: the checksum, and TSO if the payload is longer than
    /// `mss`. False if the driver will not take the frame.
    pub fn tasio_buffer_offload(
        buffer: *mut Mbuf,
        port: u16,
        queue: u16,
        mss: u16,
        ip_checksum: bool,
    ) -> bool;
    /// Copies the first `len` bytes of a frame that is in several pieces.
    pub fn tasio_buffer_gather(buffer: *const Mbuf, target: *mut u8, len: u32);
    /// Takes up to `max` frames, and returns how many.
    pub fn tasio_receive(
        port: u16,
        queue: u16,
        buffers: *mut *mut Mbuf,
        views: *mut FrameView,
        max: u16,
    ) -> u16;
    /// Offers frames to the port, and returns how many it took from the front. It frees those once they are sent.
    pub fn tasio_send(port: u16, queue: u16, buffers: *mut *mut Mbuf, count: u16) -> u16;
}
