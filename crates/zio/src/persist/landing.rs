//! Originals in the log.
//!
//! Whatever lands there is written to the disk, appended or not. So the log is on offer only while appends come.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use tasio_persist::{Lease, Log};

use crate::content::{Piece, Source, copy_bytes};
use crate::original::{self, Original};
use crate::policy::{self, Cost};
use crate::sockets::soon;
use crate::{Range, raw};

/// For how many milliseconds after an append the log is on offer.
const OFFER: u64 = 10_000;
/// The least room that is taken for the runs of a connection, which may be as short as one segment.
const ROOM_FOR_RUNS: usize = 256 << 10;

static OFFERED_UNTIL: AtomicU64 = AtomicU64::new(0);
static LOG: Mutex<Weak<Log>> = Mutex::new(Weak::new());
/// The original that the last run went into, and where that run ended.
static LAST_RUN: Mutex<(Weak<Original>, usize)> = Mutex::new((Weak::new(), 0));

pub(super) fn offer(log: &Arc<Log>) {
    if let Some(mut offered) = soon(&LOG) {
        *offered = Arc::downgrade(log);
        OFFERED_UNTIL.store(raw::now() + OFFER, Relaxed);
    }
}

pub(super) fn withdraw() {
    OFFERED_UNTIL.store(0, Relaxed);
}

#[inline]
fn is_on_offer() -> bool {
    matches!(OFFERED_UNTIL.load(Relaxed), until @ 1.. if raw::now() < until)
}

/// Room in the log for `len` bytes, if it is on offer and has that much.
#[inline]
pub(crate) fn lease(len: usize) -> Option<Lease> {
    let log = is_on_offer().then(|| soon(&LOG)?.upgrade())??;
    Lease::take(&log, len)
}

/// Copies a run of one of tasio's connections into the log, if that is on offer. The service must not map a
/// client's file, so this is the one copy that such input needs.
///
/// # Safety
/// The run is readable.
#[inline]
pub(crate) unsafe fn copy_into_log(run: &Range) -> Option<Piece> {
    if !is_on_offer() {
        return None;
    }
    let continued = || {
        let (original, address) = soon(&LAST_RUN).and_then(|last| Some((last.0.upgrade()?, last.1)))?;
        original.claim_rest(address, run.len()).then_some((original, address))
    };
    let fresh = || {
        let lease =
            (original::held() <= policy::MOST_HELD).then(|| lease(run.len().max(ROOM_FOR_RUNS)))??;
        Some(Original::in_log(lease))
    };
    let (original, address) = continued().or_else(fresh)?;
    // SAFETY: the caller's promise, and the room is ours.
    unsafe { copy_bytes(address, run.start, run.len()) };
    policy::charge(Cost::Copy(run.len()));
    original.offer_rest(address + run.len());
    if let Some(mut last) = soon(&LAST_RUN) {
        *last = (Arc::downgrade(&original), address + run.len());
    }
    Some(Piece { source: Source::Original(original), address, len: run.len() })
}
