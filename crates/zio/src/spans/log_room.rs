//! Room for originals in the log of `--persist`.
//!
//! Whatever is put there is written to the disk, appended or not. So the log is on offer only while appends come.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use tasio_persist::{Lease, Log};

use crate::sys::{raw, try_lock_briefly};

/// For how many milliseconds after an append the log is on offer.
const OFFER: u64 = 10_000;

static OFFERED_UNTIL: AtomicU64 = AtomicU64::new(0);
static LOG: Mutex<Weak<Log>> = Mutex::new(Weak::new());

pub(crate) fn offer(log: &Arc<Log>) {
    if let Some(mut offered) = try_lock_briefly(&LOG) {
        *offered = Arc::downgrade(log);
        OFFERED_UNTIL.store(raw::now() + OFFER, Relaxed);
    }
}

pub(crate) fn withdraw() {
    OFFERED_UNTIL.store(0, Relaxed);
}

#[inline]
pub(crate) fn is_on_offer() -> bool {
    matches!(OFFERED_UNTIL.load(Relaxed), until @ 1.. if raw::now() < until)
}

/// Room in the log for `len` bytes, if it is on offer and has that much.
#[inline]
pub(crate) fn lease(len: usize) -> Option<Lease> {
    let log = is_on_offer().then(|| try_lock_briefly(&LOG)?.upgrade())??;
    Lease::take(&log, len)
}
