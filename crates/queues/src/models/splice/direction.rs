//! A ring, the kernel's queue beside it, and the steps that the two ends take.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ops::Range;

use loom::sync::{Mutex, MutexGuard};

use crate::sync::{AtomicU32, Ordering};
use crate::{Change, Extent, Ring, Source, SpliceEnd};

/// One direction of the kernel's connection. Each use of it stands for one system call.
#[derive(Default)]
struct Kernel {
    unread: VecDeque<u32>,
    received: u64,
    /// How many more bytes it will take.
    room: u32,
    has_ended: bool,
}

#[derive(Default)]
pub(super) struct Direction {
    pub(super) ring: Ring,
    /// A copy that races with a write gets a stale or a new value, and must then be thrown away.
    bytes: [AtomicU32; Ring::CAPACITY as usize],
    kernel: Mutex<Kernel>,
    writer: SpliceEnd,
    reader: SpliceEnd,
    /// Whether an end has found the direction given back, so that nobody need look at the ring again.
    is_finished: Cell<bool>,
}

/// Where a reader expects its next bytes.
#[derive(Clone, Copy)]
pub(super) enum Awaited {
    Ring,
    Kernel,
}

/// Where a call has gone to sleep.
pub(super) enum Sleep {
    Never,
    /// On the readers' futex, while it has this value.
    Readers(u32),
    /// On the writers'.
    Writers(u32),
    /// In a `poll` of the kernel's socket.
    Kernel,
}

impl Sleep {
    /// Whether it has been woken. Every other thread must have ended.
    pub(super) fn is_over(&self, direction: &Direction) -> bool {
        match *self {
            Self::Never => true,
            Self::Readers(value) => direction.reader.readers.announce().1 != value,
            Self::Writers(value) => direction.writer.writers.announce().1 != value,
            Self::Kernel => !direction.kernel().unread.is_empty(),
        }
    }
}

impl Direction {
    pub(super) fn new() -> Self {
        Self { kernel: Mutex::new(Kernel { room: u32::MAX, ..Kernel::default() }), ..Self::default() }
    }

    fn kernel(&self) -> MutexGuard<'_, Kernel> {
        self.kernel.lock().unwrap()
    }

    pub(super) fn set_kernel_room(&self, room: u32) {
        self.kernel().room = room;
    }

    /// Gives how many of the bytes the kernel has taken.
    pub(super) fn send_to_kernel(&self, bytes: impl IntoIterator<Item = u32>) -> u32 {
        let bytes = Vec::from_iter(bytes);
        let mut kernel = self.kernel();
        let count = kernel.room.min(bytes.len().try_into().unwrap());
        kernel.unread.extend(&bytes[..count as usize]);
        kernel.room -= count;
        kernel.received += u64::from(count);
        count
    }

    fn cells(&self, extent: Extent) -> impl Iterator<Item = &AtomicU32> {
        self.bytes.iter().cycle().skip(extent.offset as usize).take(extent.len as usize)
    }

    fn copy(&self, extent: Extent) -> Vec<u32> {
        self.cells(extent).map(|cell| cell.load(Ordering::Relaxed)).collect()
    }

    fn wake_reader(&self) {
        self.reader.signal(Change::READABLE, |_| false);
    }

    fn wake_writer(&self) {
        self.writer.signal(Change::WRITABLE, |_| false);
    }

    /// Writes what there is room for, and gives the first byte that is left.
    pub(super) fn send(&self, bytes: Range<u32>) -> u32 {
        while !self.ring.tail().is_sealed() {
            let Some(lock) = self.ring.try_lock() else {
                self.ring.seal();
                break;
            };
            let tail = self.ring.tail();
            if tail.is_live() {
                let room = lock.reserve(tail, bytes.end - bytes.start);
                for (cell, byte) in self.cells(room).zip(bytes.clone()) {
                    cell.store(byte, Ordering::Relaxed);
                }
                if lock.commit(tail, room).is_some() {
                    self.wake_reader();
                    return bytes.start + room.len();
                }
            } else if !tail.is_sealed() {
                let sent = self.kernel().received;
                if !tail.has_reader_in_kernel() && lock.open(sent, 0, Ring::CAPACITY) {
                    self.wake_reader();
                    continue;
                }
                let count = self.send_to_kernel(bytes.clone());
                self.ring.cancel_reader_in_kernel();
                self.wake_reader();
                return bytes.start + count;
            }
        }
        self.resend();
        bytes.start + if self.ring.held() == 0 { self.send_to_kernel(bytes) } else { 0 }
    }

    fn resend(&self) {
        let is_first = self.ring.reclaim();
        if let Some(mut resend) = self.ring.begin_resend() {
            let count = self.send_to_kernel(self.copy(resend.extent));
            resend.advance(count);
        }
        if is_first {
            self.wake_reader();
            self.wake_writer();
        }
    }

    /// What either end does to give the direction back.
    pub(super) fn take_back(&self) {
        self.ring.seal();
        self.resend();
        self.finish_if_given_back();
    }

    pub(super) fn finish_if_given_back(&self) {
        let is_given_back = self.ring.is_given_back();
        self.is_finished.set(self.is_finished.get() || is_given_back);
    }

    pub(super) fn close(&self) {
        self.take_back();
        let mut kernel = self.kernel();
        kernel.has_ended = true;
        kernel.room = 0;
    }

    fn source(&self) -> Source {
        let source = self.ring.source();
        let Source::Draining(kernel_bytes) = source else { return source };
        let has_all_arrived = self.kernel().received >= kernel_bytes;
        if has_all_arrived && self.kernel().unread.is_empty() && self.ring.set_drained() {
            self.wake_writer();
        }
        self.ring.source()
    }

    /// Reads up to `most` bytes, and does not wait.
    pub(super) fn receive(&self, most: usize) -> Vec<u32> {
        while let Source::Ring(unread) = self.source() {
            let extent = unread.extent.take(most);
            let bytes = self.copy(extent);
            if extent.is_empty() {
                return bytes;
            }
            if self.ring.consume(unread, extent.len()) {
                if self.ring.should_wake_writer() {
                    self.wake_writer();
                }
                return bytes;
            }
        }
        let mut kernel = self.kernel();
        let count = kernel.unread.len().min(most);
        if count != 0 || !kernel.has_ended {
            return kernel.unread.drain(..count).collect();
        }
        let received = kernel.received;
        drop(kernel);
        self.salvage(received, most)
    }

    fn salvage(&self, received: u64, most: usize) -> Vec<u32> {
        loop {
            let (through_kernel, unread) = self.ring.remainder();
            let extent = unread.extent.take(most);
            assert!(extent.is_empty() || through_kernel == received, "the connection would be reset");
            let bytes = self.copy(extent);
            if extent.is_empty() || self.ring.salvage(unread, extent.len()) {
                return bytes;
            }
        }
    }

    /// All that is left, once the other threads have ended. The kernel has room again, unless the writer has closed.
    pub(super) fn receive_all(&self) -> Vec<u32> {
        if self.is_finished.get() {
            return self.kernel().unread.drain(..).collect();
        }
        if self.ring.is_reclaimed() && !self.kernel().has_ended {
            self.set_kernel_room(u32::MAX);
            self.resend();
        }
        // The kernel's first bytes, the ring's, and the kernel's again.
        (0..3).flat_map(|_| self.receive(usize::MAX)).collect()
    }

    pub(super) fn sleep_for_room(&self) -> Sleep {
        let (_, value) = self.writer.writers.announce();
        let must_wait = self.ring.tail().is_live() && !self.ring.is_writable();
        if must_wait { Sleep::Writers(value) } else { Sleep::Never }
    }

    pub(super) fn sleep_for_bytes(&self, awaited: Awaited) -> Sleep {
        if let Awaited::Kernel = awaited {
            return if self.ring.announce_reader_in_kernel() { Sleep::Kernel } else { Sleep::Never };
        }
        let (_, value) = self.reader.readers.announce();
        match self.source() {
            Source::NotYet => Sleep::Readers(value),
            Source::Ring(unread) if unread.extent.is_empty() => Sleep::Readers(value),
            _ => Sleep::Never,
        }
    }
}
