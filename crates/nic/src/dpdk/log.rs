//! DPDK's log, which is shown only where it explains a failure.

use std::ffi::{c_char, c_int, c_void};
use std::sync::{Mutex, MutexGuard, PoisonError};

use tasio_dpdk_sys as sys;

/// Only the start of the log is kept. The first lines give the cause, and later ones repeat it from the callers.
const KEPT_BYTES: usize = 4096;
const SHOWN_LINES: usize = 2;

static TEXT: Mutex<Vec<u8>> = Mutex::new(Vec::new());

fn text() -> MutexGuard<'static, Vec<u8>> {
    TEXT.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn capture() {
    unsafe extern "C" fn write(_: *mut c_void, bytes: *const c_char, len: usize) -> isize {
        let mut text = text();
        if text.len() < KEPT_BYTES {
            // SAFETY: the C library passes `len` bytes.
            text.extend(unsafe { std::slice::from_raw_parts(bytes.cast::<u8>(), len) });
        }
        len.cast_signed()
    }
    // SAFETY: this may precede DPDK's start, and `write` is safe on any thread.
    unsafe { sys::tasio_log_to(write) };
}

/// Empties the captured log.
pub(super) fn clear() {
    text().clear();
}

/// Why a call gave this result, which is an `errno` negated.
pub(super) fn explain(result: c_int) -> String {
    let text = std::mem::take(&mut *text());
    let text = String::from_utf8_lossy(&text);
    let lines = text.lines().map(|line| line.trim().trim_end_matches('.')).filter(|line| !line.is_empty());
    match Vec::from_iter(lines.take(SHOWN_LINES)) {
        lines if lines.is_empty() => std::io::Error::from_raw_os_error(-result).to_string(),
        lines => format!("DPDK says \"{}\"", lines.join("; ")),
    }
}
