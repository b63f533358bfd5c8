//! Originals that are chunks of arenas.
//!
//! zIO maps each arena again for itself, since the client unmaps it when it has no more use for it, and
//! the fault handler, which drops originals, cannot call into another library.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use tasio_queues::{Arena, ArenaView, Pin};

use crate::engine;
use crate::guard::Guard;
use crate::spans::{Original, Piece, original};
use crate::sys::try_lock_briefly;

/// How many chunks that are being received into are remembered.
const RECENT: usize = 128;

struct ArenaTable {
    arenas: Vec<(ArenaView, Weak<Arena>)>,
    /// By their place in their arena, so that the parts of a message share one original.
    recent: [Weak<Original>; RECENT],
}

impl ArenaTable {
    const fn new() -> Self {
        Self { arenas: Vec::new(), recent: [const { Weak::new() }; RECENT] }
    }
}

static KNOWN: Mutex<ArenaTable> = Mutex::new(ArenaTable::new());

/// Whether a socket or an arena has been shared with another process.
static HAS_SHARED: AtomicBool = AtomicBool::new(false);

/// Gives up this process's pins, if other processes may go on using their arenas. That takes filling the spans,
/// since other threads may read them until the end.
pub(crate) fn unpin_at_exit() {
    let is_mapped = |(_, arena): &(_, Weak<Arena>)| arena.strong_count() != 0;
    let has_arenas = || try_lock_briefly(&KNOWN).is_some_and(|known| known.arenas.iter().any(is_mapped));
    let is_shared = HAS_SHARED.load(Relaxed);
    if let Some(_guard) = Guard::enter().filter(|_| is_shared && has_arenas()) {
        std::mem::forget(engine::Pause::begin());
    }
}

/// The pins that a child finds in its memory are its parent's.
pub(crate) fn forget_in_child() {
    original::GENERATION.fetch_add(1, Relaxed);
    if let Some(mut known) = try_lock_briefly(&KNOWN) {
        *known = ArenaTable::new();
    }
}

/// Notes that another process is about to share one of the arenas.
pub(crate) extern "C" fn note_sharing() {
    HAS_SHARED.store(true, Relaxed);
}

/// zIO's own mapping of an arena.
///
/// # Safety
/// The client's own mapping is still there.
unsafe fn arena(view: ArenaView) -> Option<Arc<Arena>> {
    let mut known = try_lock_briefly(&KNOWN)?;
    let found =
        known.arenas.iter().filter(|(other, _)| *other == view).find_map(|(_, arena)| arena.upgrade());
    found.or_else(|| {
        // SAFETY: the caller's promise.
        let arena = Arc::new(unsafe { Arena::map_again(view) }?);
        known.arenas.retain(|(_, arena)| arena.strong_count() != 0);
        known.arenas.push((view, Arc::downgrade(&arena)));
        Some(arena)
    })
}

/// The `len` bytes at `offset` of an arena, where they lie, if their chunk can be pinned.
///
/// # Safety
/// The client has that arena mapped, and is reading those bytes from a stream.
pub(super) unsafe fn borrow(view: ArenaView, offset: u32, len: usize) -> Option<Piece> {
    let piece = |original: Arc<Original>| {
        let address = original.address_of(view, offset)?;
        original.address_of(view, offset.checked_add(u32::try_from(len - 1).ok()?)?)?;
        Some(Piece::in_original(original, address, len))
    };
    let slot = Some(offset as usize / Pin::LEN % RECENT).filter(|_| Pin::can_pin(offset) && len != 0)?;
    let recent = try_lock_briefly(&KNOWN)?.recent[slot].upgrade();
    recent.and_then(piece).or_else(|| {
        // SAFETY: the caller's promise.
        let arena = original::may_borrow(Pin::LEN).then(|| unsafe { arena(view) })??;
        let original = Original::in_chunk(Pin::share(&arena, offset)?);
        try_lock_briefly(&KNOWN)?.recent[slot] = Arc::downgrade(&original);
        piece(original)
    })
}
