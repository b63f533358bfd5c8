//! Stands in for a queue where the device has only one: frames come from the thread that has the device, and go back to it.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use arrayvec::ArrayVec;
use tasio_dataplane::Frames;
use tasio_fastpath::{BURST, FrameQueue};
use tasio_nic::{DeviceCounters, Queue};
use tasio_wire::{ETHERNET_HEADER_LEN, FrameSink};

use crate::channel::{Channel, ThreadWaker};

/// A list of received frames grows for as long as it cannot be sent, so a few are enough.
const INBOUND_DEPTH: usize = 4;
const OUTBOUND_DEPTH: usize = 32;

struct Channels {
    inbound: Channel<Frames>,
    outbound: Channel<FrameQueue>,
}

/// A shard's end.
pub(super) struct Relay {
    channels: Arc<Channels>,
    /// The received frames, after so many that have been taken.
    reading: Option<(Frames, usize)>,
    filling: Option<FrameQueue>,
}

/// The device's end.
pub(super) struct RelayPort {
    channels: Arc<Channels>,
    filling: Frames,
    /// The frames for which the device had no room, after so many that have gone.
    stuck: Option<(FrameQueue, usize)>,
}

pub(super) fn pair(mtu: usize, shard: &Arc<ThreadWaker>, device: &Arc<ThreadWaker>) -> (Relay, RelayPort) {
    let channels = Arc::new(Channels {
        inbound: Channel::new(INBOUND_DEPTH, device, shard, Frames::default),
        outbound: Channel::new(OUTBOUND_DEPTH, shard, device, || {
            FrameQueue::new(BURST, ETHERNET_HEADER_LEN + mtu)
        }),
    });
    let relay = Relay { channels: channels.clone(), reading: None, filling: None };
    (relay, RelayPort { channels, filling: Frames::default(), stuck: None })
}

impl FrameSink for Relay {
    fn next_frame(&mut self) -> Option<&mut [u8]> {
        if self.filling.as_mut().is_none_or(|frames| frames.next_frame().is_none()) {
            self.flush();
            self.filling =
                self.channels.outbound.has_room().then(|| self.channels.outbound.take_empty()).flatten();
        }
        self.filling.as_mut()?.next_frame()
    }

    fn commit(&mut self, len: usize) {
        if let Some(frames) = &mut self.filling {
            frames.commit(len);
        }
    }
}

impl Queue for Relay {
    fn receive(&mut self, handle: &mut dyn FnMut(&[&[u8]])) -> usize {
        let next = self.reading.take().or_else(|| Some((self.channels.inbound.receive()?, 0)));
        let Some((mut frames, taken)) = next else { return 0 };
        let burst: ArrayVec<_, BURST> = frames.iter_from(taken).take(BURST).collect();
        handle(&burst);
        let count = burst.len();
        drop(burst);
        if frames.iter_from(taken + count).next().is_some() {
            self.reading = Some((frames, taken + count));
        } else {
            frames.clear();
            self.channels.inbound.give_back(frames);
        }
        count
    }

    fn flush(&mut self) {
        match self.filling.take() {
            Some(frames) if frames.is_empty() => self.channels.outbound.give_back(frames),
            Some(frames) => self.channels.outbound.send(frames),
            None => {}
        }
    }

    /// The channels wake the shard's thread.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    fn prepare_to_sleep(&mut self) -> bool {
        self.flush();
        self.reading.is_none() && self.channels.inbound.is_empty()
    }

    fn handle_readable(&mut self) {}

    fn counters(&self) -> DeviceCounters {
        DeviceCounters::default()
    }
}

impl RelayPort {
    /// Keeps a received frame for the shard. Returns false if there was no room.
    #[inline]
    pub(super) fn push(&mut self, frame: &[u8]) -> bool {
        self.filling.push(frame)
    }

    /// Sends the shard the frames that have been kept, if it has room. Returns true if they went.
    #[inline]
    pub(super) fn flush(&mut self) -> bool {
        !self.filling.is_empty()
            && self.channels.inbound.send_with(|empty| std::mem::swap(empty, &mut self.filling))
    }

    /// Whether there are frames to pass on, in either direction, for which there may be room.
    pub(super) fn has_work(&self) -> bool {
        self.stuck.is_none() && !self.channels.outbound.is_empty()
            || !self.filling.is_empty() && self.channels.inbound.has_room()
    }

    /// Whether no frame is on its way in either direction.
    pub(super) fn is_drained(&self) -> bool {
        self.filling.is_empty() && self.channels.inbound.is_unused() && self.channels.outbound.is_unused()
    }

    /// Gives the device up to a burst of the shard's frames, and returns their number.
    #[inline]
    pub(super) fn forward(&mut self, device: &mut dyn Queue) -> usize {
        let next = self.stuck.take().or_else(|| Some((self.channels.outbound.receive()?, 0)));
        let Some((mut frames, gone)) = next else { return 0 };
        let mut sent = 0;
        let is_done = frames.iter().skip(gone).all(|frame| {
            let Some(buffer) = device.next_frame() else { return false };
            buffer[..frame.len()].copy_from_slice(frame);
            device.commit(frame.len());
            sent += 1;
            true
        });
        if is_done {
            frames.clear();
            self.channels.outbound.give_back(frames);
        } else {
            self.stuck = Some((frames, gone + sent));
        }
        sent
    }
}
