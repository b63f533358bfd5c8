//! One receive queue.

use std::sync::Arc;

use tasio_dpdk_sys::{self as sys, FrameView};

use super::buffers::OwnedMbuf;
use super::port::Port;
use crate::{BURST, DeviceCounters};

/// An Ethernet frame with a VLAN tag. Anything longer in one buffer was not segmented by its sender, and may be
/// truncated.
const MAX_FRAME: u32 = 1518;

/// The longest useful frame in a chain of buffers: its Ethernet header and one IP packet.
const MAX_GATHERED: u32 = 14 + 40 + 0xffff;

pub(super) struct RxQueue {
    /// The burst that has been taken from the port, and not yet handed on.
    buffers: Vec<OwnedMbuf>,
    views: [FrameView; BURST],
    /// Copies of the burst's frames that came in chains of buffers, as a virtual peer's unsegmented frames do.
    gathered: Vec<u8>,
    queue: u16,
    /// Last, as it must outlive the buffers.
    port: Arc<Port>,
}

// SAFETY: the views point into the buffers, which are `Send`.
unsafe impl Send for RxQueue {}

impl RxQueue {
    /// A queue must have only one.
    pub(super) fn new(port: Arc<Port>, queue: u16) -> Self {
        let views = [FrameView { data: std::ptr::null(), len: 0 }; BURST];
        Self { buffers: Vec::with_capacity(BURST), views, gathered: Vec::new(), queue, port }
    }

    /// Whether there are frames for [`Self::receive`]. DPDK can only tell by receiving them, so they are kept here.
    #[inline]
    pub(super) fn has_frames(&mut self) -> bool {
        if self.buffers.is_empty()
            && let Some(_guard) = self.port.begin_burst()
        {
            let (buffers, views) = (self.buffers.as_mut_ptr().cast(), self.views.as_mut_ptr());
            let max = BURST.try_into().unwrap_or(0);
            // SAFETY: the queue is ours alone, both arrays have room for a burst, and a `OwnedMbuf` is its pointer.
            unsafe {
                let count = sys::tasio_receive(self.port.id, self.queue, buffers, views, max);
                self.buffers.set_len(count.into());
            }
        }
        !self.buffers.is_empty()
    }

    #[inline]
    pub(super) fn receive(
        &mut self,
        handle: &mut dyn FnMut(&[&[u8]]),
        counters: &mut DeviceCounters,
    ) -> usize {
        if !self.has_frames() {
            return 0;
        }
        if self.views[..self.buffers.len()].iter().any(|view| view.data.is_null() || view.len > MAX_FRAME) {
            counters.receive_oversized += self.linearize();
        }
        let mut frames = [[].as_slice(); BURST];
        let count = self.buffers.len();
        for (frame, view) in frames.iter_mut().zip(&self.views[..count]) {
            // SAFETY: the view is of a buffer that is freed only below, or of `gathered`.
            *frame = unsafe { std::slice::from_raw_parts(view.data, view.len as usize) };
        }
        if count != 0 {
            handle(&frames[..count]);
        }
        OwnedMbuf::free_all(&mut self.buffers);
        counters.received += count as u64;
        count
    }

    /// Copies chained frames into one piece each, and drops those that are too long. Returns how many it dropped.
    #[cold]
    fn linearize(&mut self) -> u64 {
        let taken = self.buffers.len();
        let mut next = 0;
        let mut kept = 0;
        self.buffers.retain(|_| {
            let view = self.views[next];
            let fits = view.len <= if view.data.is_null() { MAX_GATHERED } else { MAX_FRAME };
            self.views[kept] = view;
            next += 1;
            kept += usize::from(fits);
            fits
        });
        let is_chained = |view: &FrameView| view.data.is_null();
        let needed =
            self.views[..kept].iter().filter(|view| is_chained(view)).map(|view| view.len as usize).sum();
        self.gathered.resize(self.gathered.len().max(needed), 0);
        let mut rest = self.gathered.as_mut_slice();
        for (view, buffer) in self.views.iter_mut().zip(&self.buffers).filter(|(view, _)| is_chained(view)) {
            let copy;
            (copy, rest) = rest.split_at_mut(view.len as usize);
            // SAFETY: the buffer is ours, and `copy` has the length that is given.
            unsafe { sys::tasio_buffer_gather(buffer.as_ptr(), copy.as_mut_ptr(), view.len) };
            view.data = copy.as_ptr();
        }
        (taken - kept) as u64
    }
}
