//! One of the four rings that an AF_XDP socket shares with the kernel.

use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::net::xdp::{XdpRingFlags, XdpRingOffset};

use super::region::Region;

/// Our end of a ring: the producing end (`push`) or the consuming one (`pop`), never both.
///
/// A ring has a slot for every buffer that can pass through it, so it cannot overflow.
pub(super) struct XskRing<T> {
    producer: NonNull<AtomicU32>,
    consumer: NonNull<AtomicU32>,
    flags: NonNull<AtomicU32>,
    slots: NonNull<T>,
    mask: u32,
    /// Our index, which runs ahead of the shared one during a burst.
    position: u32,
    _region: Region,
}

// SAFETY: the pointers are into the region, which moves with them.
unsafe impl<T: Send> Send for XskRing<T> {}

impl<T: Copy> XskRing<T> {
    /// Maps the ring at `page`. `T` must be the kernel's type for its slots, and `len` their number.
    pub(super) fn map(socket: BorrowedFd<'_>, page: u64, at: XdpRingOffset, len: u32) -> io::Result<Self> {
        let header_len = usize::try_from(at.desc).map_err(io::Error::other)?;
        let region = Region::shared(socket, page, header_len + len as usize * size_of::<T>())?;
        Ok(Self {
            producer: region.pointer(at.producer, 1),
            consumer: region.pointer(at.consumer, 1),
            flags: region.pointer(at.flags.ok_or(io::ErrorKind::Unsupported)?, 1),
            slots: region.pointer(at.desc, len as usize),
            mask: len - 1,
            position: 0,
            _region: region,
        })
    }

    fn shared(&self, word: NonNull<AtomicU32>) -> &AtomicU32 {
        // SAFETY: each of the three words was checked to lie in the region, which lives as long as `self`.
        unsafe { word.as_ref() }
    }

    fn next_slot(&mut self) -> NonNull<T> {
        let index = self.position & self.mask;
        self.position = self.position.wrapping_add(1);
        // SAFETY: the index is masked to the number of slots.
        unsafe { self.slots.add(index as usize) }
    }

    /// Whether the kernel will not look at this ring until a system call tells it to.
    pub(super) fn needs_wakeup(&self) -> bool {
        self.shared(self.flags).load(Ordering::Relaxed) & XdpRingFlags::XDP_RING_NEED_WAKEUP.bits() != 0
    }

    pub(super) fn push(&mut self, entry: T) {
        // SAFETY: the slot is in the region, and the kernel has read it, since the ring cannot overflow.
        unsafe { self.next_slot().write(entry) }
    }

    pub(super) fn publish_pushed(&self) {
        self.shared(self.producer).store(self.position, Ordering::Release);
    }

    /// Publishes pushed entries until `most` are published that have not come back through `returned`. Gives how many
    /// published ones the kernel has yet to take.
    pub(super) fn publish_at_most<R>(&self, most: u32, returned: &XskRing<R>) -> u32 {
        let held_back = self.position.wrapping_sub(returned.position).saturating_sub(most);
        self.shared(self.producer).store(self.position.wrapping_sub(held_back), Ordering::Release);
        self.untaken() - held_back
    }

    /// How many pushed entries the kernel has yet to take.
    pub(super) fn untaken(&self) -> u32 {
        self.position.wrapping_sub(self.shared(self.consumer).load(Ordering::Acquire))
    }

    /// How many entries there are to pop.
    pub(super) fn waiting(&self) -> u32 {
        self.shared(self.producer).load(Ordering::Acquire).wrapping_sub(self.position)
    }

    /// Passes each waiting entry to `take`, up to `max` of them, and returns their number.
    pub(super) fn pop(&mut self, max: usize, mut take: impl FnMut(T)) -> usize {
        let count = max.min(self.waiting() as usize);
        for _ in 0..count {
            // SAFETY: the slot is in the region, and the kernel wrote it before it published its index.
            take(unsafe { self.next_slot().read() });
        }
        if count > 0 {
            self.shared(self.consumer).store(self.position, Ordering::Release);
        }
        count
    }
}
