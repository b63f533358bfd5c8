//! Stands in for a queue where the device has too few: frames go to the first thread, which sends them.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use tasio_fastpath::{BURST, FrameQueue};
use tasio_nic::{Device, DeviceCounters};
use tasio_wire::{ETHERNET_HEADER_LEN, FrameSink, Mac};

use crate::channel::{Channel, ThreadWaker};

/// A worker's end.
pub(super) struct Relay {
    channel: Arc<Channel<FrameQueue>>,
    filling: Option<FrameQueue>,
    mac: Mac,
    mtu: usize,
}

/// The first thread's end.
pub(super) struct RelayReceiver {
    channel: Arc<Channel<FrameQueue>>,
    /// The frames for which the device had no room, after so many that have gone.
    stuck: Option<(FrameQueue, usize)>,
}

pub(super) fn pair(
    device: &dyn Device,
    worker: &Arc<ThreadWaker>,
    first: &Arc<ThreadWaker>,
) -> (Relay, RelayReceiver) {
    let (mac, mtu) = (device.mac(), device.mtu());
    let channel = Arc::new(Channel::new(worker, first, || FrameQueue::new(BURST, ETHERNET_HEADER_LEN + mtu)));
    (Relay { channel: channel.clone(), filling: None, mac, mtu }, RelayReceiver { channel, stuck: None })
}

impl FrameSink for Relay {
    fn next_frame(&mut self) -> Option<&mut [u8]> {
        if self.filling.as_mut().is_none_or(|frames| frames.next_frame().is_none()) {
            self.flush();
            self.filling = self.channel.has_room().then(|| self.channel.take_empty()).flatten();
        }
        self.filling.as_mut()?.next_frame()
    }

    fn commit(&mut self, len: usize) {
        if let Some(frames) = &mut self.filling {
            frames.commit(len);
        }
    }
}

impl Device for Relay {
    fn mac(&self) -> Mac {
        self.mac
    }

    fn mtu(&self) -> usize {
        self.mtu
    }

    fn receive(&mut self, _: &mut dyn FnMut(&[&[u8]])) -> usize {
        0
    }

    fn flush(&mut self) {
        if let Some(frames) = self.filling.take_if(|frames| !frames.is_empty()) {
            self.channel.send(frames);
        }
    }

    /// The worker is woken when there is room again.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    fn prepare_to_sleep(&mut self) -> bool {
        self.flush();
        true
    }

    fn handle_readable(&mut self) {}

    /// All threads' frames leave by one queue, so those that are in it cannot be overtaken.
    fn has_drained(&mut self) -> bool {
        self.channel.in_use() == usize::from(self.filling.is_some())
    }

    fn counters(&self) -> DeviceCounters {
        DeviceCounters::default()
    }
}

impl RelayReceiver {
    /// Whether there are frames that the device has yet to be offered.
    pub(super) fn has_work(&self) -> bool {
        self.stuck.is_none() && !self.channel.is_empty()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.stuck.is_none() && self.channel.is_empty()
    }

    /// Sends up to a burst, and returns true if any went. With no device they are dropped.
    #[inline]
    pub(super) fn forward(&mut self, mut device: Option<&mut (dyn Device + 'static)>) -> bool {
        let next = self.stuck.take().or_else(|| Some((self.channel.receive()?, 0)));
        let Some((mut frames, gone)) = next else { return false };
        let mut send = |frame: &[u8]| {
            let Some(device) = &mut device else { return true };
            let room = device.next_frame().map(|buffer| buffer[..frame.len()].copy_from_slice(frame));
            room.inspect(|()| device.commit(frame.len())).is_some()
        };
        let refused = frames.iter().skip(gone).position(|frame| !send(frame));
        match refused {
            Some(sent) => self.stuck = Some((frames, gone + sent)),
            None => {
                frames.clear();
                self.channel.give_back(frames);
            }
        }
        refused != Some(0)
    }
}
