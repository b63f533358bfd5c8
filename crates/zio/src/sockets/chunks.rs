//! Originals that are chunks of arenas.
//!
//! zIO maps each arena again for itself, since the client unmaps it when it has no more use for it, and
//! the fault handler, which drops originals, cannot call into another library.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use tasio_queues::{Arena, ArenaView, Pin};

use crate::content::{Content, Piece, Source};
use crate::original::{self, Original};
use crate::policy;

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

/// How often the process has forked.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// The lock is never slept on, since its holder may be a thread that a fork has left behind.
pub(super) fn soon<T>(lock: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    (0..100).find_map(|_| lock.try_lock().inspect_err(|_| std::hint::spin_loop()).ok())
}

/// The pins that a child finds in its memory are its parent's.
pub(crate) fn forget_in_child() {
    soon(&KNOWN).into_iter().for_each(|mut known| *known = Known::new());
}

/// A child is about to have the arenas too.
pub(crate) fn forget_privacy() {
    FORKS.fetch_add(1, Relaxed);
}

pub(super) fn forks() -> u32 {
    FORKS.load(Relaxed)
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
    let slot = Some(offset as usize / Pin::LEN % RECENT).filter(|_| Pin::is_possible(offset) && len != 0)?;
    let recent = soon(&KNOWN)?.recent[slot].upgrade();
    recent.and_then(piece).or_else(|| {
        // SAFETY: the caller's promise.
        let arena = has_room(len).then(|| unsafe { arena(view) })??;
        let (original, _) = Original::in_chunk(Pin::share(&arena, offset)?);
        soon(&KNOWN)?.recent[slot] = Arc::downgrade(&original);
        piece(original)
    })
}

/// Room for `len` bytes in spare chunks, which the caller fills before anyone else sees them.
pub(super) fn take(arena: &Arc<Arena>, len: usize) -> Option<Content> {
    let piece = |start: usize| {
        let (original, address) = Original::in_chunk(Pin::take(arena)?);
        Some(Piece { source: Source::Original(original), address, len: Pin::LEN.min(len - start) })
    };
    has_room(len).then(|| (0..len).step_by(Pin::LEN).map(piece).collect())?
}
