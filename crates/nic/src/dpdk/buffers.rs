//! DPDK's buffers and their pools.

use std::ffi::{CString, c_int};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicU32, Ordering};

use tasio_dpdk_sys as sys;

use super::log;
use super::spec::DeviceSpec;
use crate::BURST;

pub(super) const RECEIVE_SLOTS: u16 = 1024;
pub(super) const SEND_SLOTS: u16 = 512;

/// The longest frame for TSO: eleven segments. It is under the 16 KiB that one descriptor of an Intel NIC holds.
pub(super) const LONG_ROOM: u16 = 16_128;

/// What DPDK takes for itself, and for the queues.
const OVERHEAD_MEBIBYTES: usize = 64;

/// How many buffers of a pool there are, and how large.
#[derive(Clone, Copy)]
pub(super) struct PoolSize {
    pub(super) room: u16,
    /// How many the queues may hold at once.
    pub(super) in_use: u32,
    /// The size of each thread's cache.
    pub(super) cached: u32,
    pub(super) threads: u32,
}

impl PoolSize {
    /// A thread's cache may grow to twice its size, and what is in it is lost to the others.
    fn count(self) -> u32 {
        self.in_use + self.threads * self.cached * 2
    }

    /// The pool's memory. Each buffer also has an mbuf header, and without huge pages may not cross a page boundary.
    pub(super) fn bytes(self) -> usize {
        self.count() as usize * (usize::from(self.room) + 512).next_multiple_of(4096)
    }
}

/// The pools of a port with this many queues. Neither runs dry while every queue is full.
pub(super) fn pool_sizes(queues: u16, room: u16) -> [PoolSize; 2] {
    let in_use = |slots: u16| u32::from(queues) * (u32::from(slots) + 4 * u32::try_from(BURST).unwrap_or(0));
    let threads = u32::from(queues) + 2;
    [
        PoolSize { room, in_use: in_use(RECEIVE_SLOTS + SEND_SLOTS), cached: 256, threads },
        PoolSize { room: LONG_ROOM, in_use: in_use(SEND_SLOTS), cached: 32, threads },
    ]
}

/// The most memory that opening this device takes.
pub(super) fn mebibytes_needed(spec: &DeviceSpec) -> usize {
    let pools: usize = pool_sizes(spec.queues, spec.room().unwrap_or(0)).map(PoolSize::bytes).iter().sum();
    (OVERHEAD_MEBIBYTES + (pools >> 20)).next_multiple_of(32)
}

pub(super) struct MbufPool {
    raw: NonNull<sys::Mempool>,
    room: u16,
}

// SAFETY: a pool is a ring that any threads may share, and a cache for each thread.
unsafe impl Send for MbufPool {}
// SAFETY: as above.
unsafe impl Sync for MbufPool {}

impl MbufPool {
    /// Makes a pool on this NUMA node, or else on any. DPDK must have started.
    pub(super) fn new(size: PoolSize, node: c_int) -> Result<Self, String> {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let name = CString::new(format!("tasio{}", MADE.fetch_add(1, Ordering::Relaxed))).unwrap_or_default();
        let create = |node| {
            log::clear();
            // SAFETY: DPDK checks the numbers, and copies the name.
            unsafe { sys::tasio_pool_create(name.as_ptr(), size.count(), size.cached, size.room, node) }
        };
        let raw = [node, sys::ANY_NODE].into_iter().find_map(|node| NonNull::new(create(node)));
        Ok(Self { raw: raw.ok_or_else(|| log::explain(-sys::tasio_errno()))?, room: size.room })
    }

    pub(super) fn as_ptr(&self) -> *mut sys::Mempool {
        self.raw.as_ptr()
    }

    /// # Safety
    /// The buffer must be sent or dropped before the pool is dropped.
    #[inline]
    pub(super) unsafe fn take(&self) -> Option<OpenMbuf> {
        let mut data = null_mut();
        // SAFETY: the pool is alive.
        let buffer = NonNull::new(unsafe { sys::tasio_buffer_take(self.as_ptr(), &mut data) })?;
        Some(OpenMbuf { buffer: OwnedMbuf(buffer), data, room: self.room })
    }
}

impl Drop for MbufPool {
    fn drop(&mut self) {
        // SAFETY: its port has stopped, and whoever took a buffer has let go of it.
        unsafe { sys::rte_mempool_free(self.as_ptr()) };
    }
}

/// A buffer that is ours, and goes back to its pool when dropped.
#[repr(transparent)]
pub(super) struct OwnedMbuf(NonNull<sys::Mbuf>);

// SAFETY: a buffer has one owner, and any thread may free it.
unsafe impl Send for OwnedMbuf {}

impl OwnedMbuf {
    pub(super) fn as_ptr(&self) -> *mut sys::Mbuf {
        self.0.as_ptr()
    }

    /// Frees them all in one call.
    #[inline]
    pub(super) fn free_all(buffers: &mut Vec<Self>) {
        let count = buffers.len().try_into().unwrap_or(0);
        // SAFETY: a `OwnedMbuf` is its pointer, and these are forgotten as they are freed.
        unsafe {
            buffers.set_len(0);
            sys::rte_pktmbuf_free_bulk(buffers.as_mut_ptr().cast(), count);
        }
    }
}

impl Drop for OwnedMbuf {
    fn drop(&mut self) {
        // SAFETY: it is ours, and is not used again.
        unsafe { sys::rte_pktmbuf_free_bulk(&mut self.as_ptr(), 1) };
    }
}

/// A buffer in which a frame is being written.
pub(super) struct OpenMbuf {
    buffer: OwnedMbuf,
    data: *mut u8,
    room: u16,
}

// SAFETY: `data` points into the buffer, which is `Send`.
unsafe impl Send for OpenMbuf {}

impl OpenMbuf {
    #[inline]
    pub(super) fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the buffer is ours alone and has this much room, in memory that started as zeros.
        unsafe { std::slice::from_raw_parts_mut(self.data, self.room.into()) }
    }

    /// Sets the frame's length, which makes the buffer ready to send.
    #[inline]
    pub(super) fn finish(self, len: usize) -> OwnedMbuf {
        let len = u16::try_from(len).ok().filter(|&len| len <= self.room).expect("a frame fits its buffer");
        // SAFETY: the buffer is ours, and has that much room.
        unsafe { sys::tasio_buffer_set_len(self.buffer.as_ptr(), len) };
        self.buffer
    }
}
