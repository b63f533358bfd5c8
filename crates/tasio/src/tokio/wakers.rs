//! The tasks that wait for one socket.

use std::future::poll_fn;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};

use slab::Slab;
use tasio_client::lock;
use tasio_queues::Change;

/// Where a waker is kept. As in tokio, the `poll_` methods of a direction share one place, and each
/// future has its own.
#[derive(Clone, Copy)]
pub(super) enum WakerSlot {
    Reader,
    Writer,
    Own(usize),
}

#[derive(Default)]
pub(super) struct Wakers {
    slots: Mutex<WakerSlots>,
    is_watched: AtomicBool,
}

#[derive(Default)]
struct WakerSlots {
    reader: Option<Waker>,
    writer: Option<Waker>,
    own: Slab<(Change, Option<Waker>)>,
}

// Waking or dropping a waker can run anything, so neither is done under the lock.
impl Wakers {
    /// Whether a driver is there to wake them.
    #[inline]
    pub(super) fn is_watched(&self) -> bool {
        self.is_watched.load(SeqCst)
    }

    pub(super) fn set_watched(&self, is_watched: bool) {
        self.is_watched.store(is_watched, SeqCst);
    }

    /// Asks to be woken at the next change. The caller must then look at the socket once more.
    #[inline]
    pub(super) fn register(&self, slot: WakerSlot, waker: &Waker) {
        let mut slots = lock(&self.slots);
        let place = match slot {
            WakerSlot::Reader => &mut slots.reader,
            WakerSlot::Writer => &mut slots.writer,
            WakerSlot::Own(key) => &mut slots.own[key].1,
        };
        if !place.as_ref().is_some_and(|known| known.will_wake(waker)) {
            let replaced = place.replace(waker.clone());
            drop((slots, replaced));
        }
    }

    /// Moves the wakers of those who wait for this change into `woken`.
    #[inline]
    pub(super) fn take(&self, change: Change, woken: &mut Vec<Waker>) {
        let mut slots = lock(&self.slots);
        woken.extend(slots.reader.take_if(|_| change.contains(Change::READABLE)));
        woken.extend(slots.writer.take_if(|_| change.contains(Change::WRITABLE)));
        for (_, (awaited, waker)) in &mut slots.own {
            woken.extend(waker.take_if(|_| awaited.intersects(change)));
        }
    }

    /// Runs `poll` to its end, with a slot of its own that is woken by the `awaited` change.
    pub(super) async fn with_own_slot<T>(
        &self,
        awaited: Change,
        mut poll: impl FnMut(WakerSlot, &mut Context<'_>) -> Poll<T>,
    ) -> T {
        let key = lock(&self.slots).own.insert((awaited, None));
        let _slot = OwnSlot(self, key);
        poll_fn(|context| poll(WakerSlot::Own(key), context)).await
    }
}

/// Wakes everyone.
impl Wake for Wakers {
    fn wake(self: Arc<Self>) {
        let mut woken = Vec::new();
        self.take(Change::all(), &mut woken);
        woken.into_iter().for_each(Waker::wake);
    }
}

struct OwnSlot<'a>(&'a Wakers, usize);

impl Drop for OwnSlot<'_> {
    fn drop(&mut self) {
        let removed = lock(&self.0.slots).own.remove(self.1);
        drop(removed);
    }
}
