//! One pass of the first thread over the clients, the device and the loopback.

use tasio_fastpath::Medium;
use tasio_queues::capture::FrameDirection;

use crate::Service;
use crate::machine::Wire;

/// Frames of the loopback's size, in a burst that stays in cache.
pub(super) const LOOPBACK_BURST: usize = 32;

/// A handshake or a close takes three trips over the loopback.
const SETTLING_TRIPS: usize = 4;

impl Service {
    /// One pass over everything that is polled. Says whether any of it had work.
    #[inline]
    pub(crate) fn turn(&mut self) -> bool {
        self.tap.refresh();
        let (mut worked, mut received) = (self.hear_threads(), None);
        if !self.paths.is_congested() {
            worked |= self.poll_clients();
            received = Some(self.receive());
        }
        worked |= self.loop_back() | self.transmit() | received.is_some_and(|count| count != 0);
        worked |= self.tell_threads(received);
        while let Some((client, reason)) = self.paths.host.to_evict.pop() {
            self.evict(client, reason);
            worked = true;
        }
        self.paths.host.waiters.ring();
        if self.tap.is_on() {
            self.captures.deliver(&self.paths);
        }
        worked
    }

    #[inline]
    fn receive(&mut self) -> usize {
        let Some(device) = &mut self.device else { return 0 };
        device.receive(&mut |frames| {
            self.tap.note(frames, FrameDirection::In);
            self.paths.handle_frames(frames, Medium::Wire);
        })
    }

    #[inline]
    pub(super) fn transmit(&mut self) -> bool {
        let Some(device) = self.device.as_deref_mut() else {
            return self.threads.as_mut().is_some_and(|threads| threads.relay(None, 0));
        };
        self.paths.host.apply_steering(device);
        // This thread's frames and the relayed ones take turns at going first, in case the device is full.
        let mut sent = false;
        for is_own in [self.sends.is_multiple_of(2), !self.sends.is_multiple_of(2)] {
            sent |= if is_own {
                self.paths.wants_to_transmit(Medium::Wire)
                    && 0 != if self.tap.is_on() {
                        self.paths.poll_transmit(Medium::Wire, &mut self.tap.before(device))
                    } else {
                        self.paths.poll_transmit(Medium::Wire, &mut Wire(device))
                    }
            } else {
                self.threads.as_mut().is_some_and(|threads| threads.relay(Some(device), self.sends / 2))
            };
        }
        self.sends = self.sends.wrapping_add(sent.into());
        device.flush();
        sent
    }

    #[inline]
    fn loop_back(&mut self) -> bool {
        if !self.paths.wants_to_transmit(Medium::Loopback) {
            return false;
        }
        self.paths.poll_transmit(Medium::Loopback, &mut self.loopback);
        let mut frames = [[].as_slice(); LOOPBACK_BURST];
        let count = frames.iter_mut().zip(self.loopback.iter()).map(|(slot, frame)| *slot = frame).count();
        self.tap.note(&frames[..count], FrameDirection::Loopback);
        self.paths.handle_frames(&frames[..count], Medium::Loopback);
        self.loopback.clear();
        true
    }

    /// Lets what a request has started take effect on this host.
    pub(crate) fn settle(&mut self) {
        (0..SETTLING_TRIPS).all(|_| self.loop_back());
        self.transmit();
        self.paths.host.waiters.ring();
    }
}
