//! Where a thread copies the frames that some capture may want.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::SystemTime;

use crossbeam_queue::SegQueue;
use tasio_nic::Queue;
use tasio_queues::capture::{Filter, FrameDirection};
use tasio_wire::{FourTuple, FrameSink, peek_tuple};

/// Frames are missed while this many wait for the first thread.
const MAX_WAITING: usize = 8192;

pub(super) struct Copied {
    pub(super) time: SystemTime,
    pub(super) direction: FrameDirection,
    pub(super) names: Option<FourTuple>,
    pub(super) frame: Box<[u8]>,
}

/// What all the taps share.
#[derive(Default)]
pub(super) struct TapShared {
    /// A tap only ever tries this lock.
    filters: Mutex<Vec<Filter>>,
    version: AtomicU32,
    pub(super) copies: SegQueue<Copied>,
    pub(super) missed: AtomicU64,
}

impl TapShared {
    pub(super) fn post(&self, filters: Vec<Filter>) {
        *self.filters.lock().unwrap_or_else(PoisonError::into_inner) = filters;
        self.version.fetch_add(1, Release);
    }
}

pub(super) fn passes(filter: &Filter, names: Option<FourTuple>) -> bool {
    let mut ends = names.iter().flat_map(|names| [names.local, names.remote]);
    filter.port.is_none_or(|port| ends.clone().any(|end| end.port == port))
        && filter.host.is_none_or(|host| ends.any(|end| end.ip == host.into()))
}

/// One thread's.
pub(crate) struct Tap {
    taps: Arc<TapShared>,
    version: u32,
    filters: Vec<Filter>,
    /// An outgoing frame is made here, since a device's buffer cannot be read back.
    outgoing: Vec<u8>,
}

impl Tap {
    pub(super) fn new(taps: Arc<TapShared>) -> Self {
        Self { taps, version: 0, filters: Vec::new(), outgoing: Vec::new() }
    }

    /// Learns of the captures that have started or ended.
    #[inline]
    pub(crate) fn refresh(&mut self) {
        let version = self.taps.version.load(Acquire);
        if version != self.version
            && let Ok(filters) = self.taps.filters.try_lock()
        {
            (self.version, self.filters) = (version, filters.clone());
        }
    }

    #[inline]
    pub(crate) fn is_on(&self) -> bool {
        !self.filters.is_empty()
    }

    #[inline]
    pub(crate) fn note(&self, frames: &[&[u8]], direction: FrameDirection) {
        if self.is_on() {
            frames.iter().for_each(|frame| self.copy(frame, direction));
        }
    }

    #[cold]
    fn copy(&self, frame: &[u8], direction: FrameDirection) {
        let names = peek_tuple(frame);
        if !self.filters.iter().any(|filter| passes(filter, names)) {
            return;
        }
        if self.taps.copies.len() < MAX_WAITING {
            self.taps.copies.push(Copied { time: SystemTime::now(), direction, names, frame: frame.into() });
        } else {
            self.taps.missed.fetch_add(1, Relaxed);
        }
    }

    /// Lets `send` write frames to a queue, and copies them on the way.
    #[inline]
    pub(crate) fn send<T>(
        &mut self,
        device: &mut dyn Queue,
        send: impl FnOnce(&mut dyn FrameSink) -> T,
    ) -> T {
        if self.is_on() { send(&mut Tapped { tap: self, device }) } else { send(device) }
    }
}

/// It offers none of the device's offloads, so what is captured is what goes on the wire.
struct Tapped<'a> {
    tap: &'a mut Tap,
    device: &'a mut dyn Queue,
}

impl FrameSink for Tapped<'_> {
    fn next_frame(&mut self) -> Option<&mut [u8]> {
        self.tap.outgoing.resize(self.device.next_frame()?.len(), 0);
        Some(&mut self.tap.outgoing)
    }

    fn commit(&mut self, len: usize) {
        if let Some(buffer) = self.device.next_frame() {
            buffer[..len].copy_from_slice(&self.tap.outgoing[..len]);
            self.device.commit(len);
            self.tap.copy(&self.tap.outgoing[..len], FrameDirection::Out);
        }
    }
}
