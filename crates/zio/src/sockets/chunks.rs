//! Originals that are chunks of arenas.
//!
//! zIO maps each arena again for itself, since the client unmaps it when it has no more use for it, and
//! the fault handler, which drops originals, cannot call into another library.

use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use tasio_queues::{Arena, ArenaView, Pin};

use crate::content::{Content, Piece, Source};
use crate::guard::Guard;
use crate::hints::SpanMap;
use crate::original::{self, Original};
use crate::{engine, policy};

/// How many chunks that are being received into are remembered.
const RECENT: usize = 128;

struct Known {
    arenas: Vec<(ArenaView, Weak<Arena>)>,
    /// By their place in their arena, so that the parts of a message share one original.
    recent: [Weak<Original>; RECENT],
}

impl Known {
    const fn new() -> Self {
        Self { arenas: Vec::new(), recent: [const { Weak::new() }; RECENT] }
    }
}

static KNOWN: Mutex<Known> = Mutex::new(Known::new());

/// How often a socket or an arena has been shared with another process.
static SHARINGS: AtomicU32 = AtomicU32::new(0);

/// How many forks lie between the first process and this one.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// A pin, which only the process that made it gives up.
#[derive(Debug)]
pub(crate) struct Chunk {
    pub(crate) pin: ManuallyDrop<Pin>,
    generation: u32,
}

fn original_in(pin: Pin) -> (Arc<Original>, usize) {
    Original::in_chunk(Chunk { pin: ManuallyDrop::new(pin), generation: GENERATION.load(Relaxed) })
}

impl Drop for Chunk {
    /// A child has one only if a signal handler has forked in the middle of a call.
    fn drop(&mut self) {
        if self.generation == GENERATION.load(Relaxed) && SpanMap::get().is_some_and(SpanMap::is_owned) {
            // SAFETY: this is the only drop, and the last use.
            unsafe { ManuallyDrop::drop(&mut self.pin) };
        }
    }
}

/// Pins would outlast the process, and other processes may go on using their arenas. The spans are
/// filled and not dropped, since other threads may read them until the end.
pub(crate) fn unpin_at_exit() {
    let has_arenas =
        || soon(&KNOWN).is_some_and(|known| known.arenas.iter().any(|(_, it)| it.strong_count() != 0));
    let is_shared = SHARINGS.load(Relaxed) != 0;
    if let Some(_guard) = Guard::enter().filter(|_| is_shared && has_arenas()) {
        std::mem::forget(engine::Pause::begin());
    }
}

/// The lock is never slept on, since its holder may be a thread that a fork has left behind.
pub(crate) fn soon<T>(lock: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    (0..100).find_map(|_| lock.try_lock().inspect_err(|_| std::hint::spin_loop()).ok())
}

/// The pins that a child finds in its memory are its parent's.
pub(crate) fn forget_in_child() {
    GENERATION.fetch_add(1, Relaxed);
    soon(&KNOWN).into_iter().for_each(|mut known| *known = Known::new());
}

/// Another process is about to have an arena too.
pub(crate) extern "C" fn end_privacy() {
    SHARINGS.fetch_add(1, Relaxed);
}

pub(super) fn sharings() -> u32 {
    SHARINGS.load(Relaxed)
}

/// # Safety
/// The client's own mapping is still there.
pub(super) unsafe fn arena(view: ArenaView) -> Option<Arc<Arena>> {
    let mut known = soon(&KNOWN)?;
    let found =
        known.arenas.iter().filter(|(other, _)| *other == view).find_map(|(_, arena)| arena.upgrade());
    found.or_else(|| {
        // SAFETY: the caller's promise.
        let arena = Arc::new(unsafe { Arena::map_again(view) }?);
        policy::charge(policy::Cost::Mapping);
        known.arenas.retain(|(_, arena)| arena.strong_count() != 0);
        known.arenas.push((view, Arc::downgrade(&arena)));
        Some(arena)
    })
}

fn has_room(len: usize) -> bool {
    original::held() + len.next_multiple_of(Pin::LEN) <= policy::MOST_HELD
        && SpanMap::get().is_some_and(SpanMap::is_owned)
}

/// The `len` bytes at `offset` of an arena, where they lie, if their chunk can be pinned.
///
/// # Safety
/// The client has that arena mapped, and is reading those bytes from a stream.
pub(super) unsafe fn borrow(view: ArenaView, offset: u32, len: usize) -> Option<Piece> {
    let piece = |original: Arc<Original>| {
        let address = original.address_of(view, offset)?;
        original.address_of(view, offset.checked_add(u32::try_from(len - 1).ok()?)?)?;
        Some(Piece { source: Source::Original(original), address, len })
    };
    let slot = Some(offset as usize / Pin::LEN % RECENT).filter(|_| Pin::can_pin(offset) && len != 0)?;
    let recent = soon(&KNOWN)?.recent[slot].upgrade();
    recent.and_then(piece).or_else(|| {
        // SAFETY: the caller's promise.
        let arena = has_room(len).then(|| unsafe { arena(view) })??;
        let (original, _) = original_in(Pin::share(&arena, offset)?);
        soon(&KNOWN)?.recent[slot] = Arc::downgrade(&original);
        piece(original)
    })
}

/// Room for `len` bytes in spare chunks, which the caller fills before anyone else sees them.
pub(super) fn take(arena: &Arc<Arena>, len: usize) -> Option<Content> {
    let piece = |start: usize| {
        let (original, address) = original_in(Pin::take(arena)?);
        Some(Piece { source: Source::Original(original), address, len: Pin::LEN.min(len - start) })
    };
    has_room(len).then(|| (0..len).step_by(Pin::LEN).map(piece).collect())?
}
