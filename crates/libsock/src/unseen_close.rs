//! Spliced connections whose numbers the program has closed without libc, by an inline system call or through a ring.
//!
//! That closes only the placeholder, and the kernel tells nobody. Asking costs a system call, so the library asks:
//! - at every call on the number, until a thread makes so many that this would slow it down;
//! - about a thread's last connection, before the thread sleeps, or reads or accepts anything else, in the kernel;
//! - about a few connections in turn, while the process waits or is busy with others;
//! - at every call, once the process is known to make calls that the library cannot see.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};

use rustix::net::sockopt::socket_cookie;
use tasio_client::{Errno, coarse_now};

use crate::client::CLIENT;
use crate::kernel::borrow;
use crate::object::{Kind, Spliced};
use crate::table::{self, Tag};
use crate::takeover::Switching;
use crate::{entry, thread};

/// The milliseconds between two turns, and how many connections each looks at in a process that has never been caught.
const TURN_GAP: u64 = 100;
const CONNECTIONS_PER_TURN: usize = 32;

/// How many calls a thread checks for each millisecond, which takes under 1% of its time, and how many such checks it
/// can save up.
const CHECKS_PER_MILLISECOND: u64 = 16;
const SAVED_CHECKS: u64 = 16 << 10;

static TURN_AT: AtomicU64 = AtomicU64::new(0);
static NEXT_NUMBER: AtomicI32 = AtomicI32::new(0);
static HAS_HAPPENED: AtomicBool = AtomicBool::new(false);

/// Notes that the program has closed a connection unseen.
pub(crate) fn note() {
    HAS_HAPPENED.store(true, Relaxed);
    // It may have closed others too.
    TURN_AT.store(0, Relaxed);
}

/// Whether the process is known to make calls that the library cannot see.
#[inline(always)]
fn is_likely() -> bool {
    HAS_HAPPENED.load(Relaxed) || CLIENT.has_hidden_io()
}

/// Whether this call on a spliced connection should begin with a [`check`].
#[inline(always)]
pub(crate) fn is_due() -> bool {
    let earned = coarse_now() * CHECKS_PER_MILLISECOND + SAVED_CHECKS;
    thread::with(|thread| {
        let spent = thread.spent_checks.get();
        if spent < earned {
            thread.spent_checks.set(spent.max(earned - SAVED_CHECKS) + 1);
        }
        spent < earned || is_likely()
    })
}

/// Ends the entry for a spliced connection's number, if that no longer has its placeholder.
#[cold]
pub(crate) fn check(fd: c_int) {
    let Some(object) = table::get(fd).filter(|_| !CLIENT.is_sandboxed()) else { return };
    let Kind::Spliced(Spliced { splice, placeholder_cookie }) = &object.kind else { return };
    let is_closed = || match socket_cookie(borrow(fd)) {
        Ok(cookie) => cookie != *placeholder_cookie,
        Err(error) => error == Errno::BADF || error == Errno::NOTSOCK,
    };
    // A give-back changes the file first and the entry afterwards. A thread that has unshared its descriptors may never
    // have had this connection.
    if is_closed()
        && let Some(_switching) = Switching::try_lock()
        && is_closed()
        && socket_cookie(splice.socket()) == Ok(splice.cookie())
    {
        note();
        table::clear_if(fd, &object);
    }
}

/// Notes the connection that this thread's call is using, and so has borrowed from the table.
#[inline(always)]
pub(crate) fn while_using<R>(fd: c_int, call: impl FnOnce() -> R) -> R {
    thread::with(|thread| thread.connection.set(fd + 1));
    let result = call();
    thread::with(|thread| thread.connection.set(-(fd + 1)));
    result
}

/// Precedes a call that may sleep in the kernel, where the library has no turns.
#[inline(always)]
pub(crate) fn check_last_used() {
    let last = thread::with(|thread| thread.connection.get());
    if last < 0 {
        thread::with(|thread| thread.connection.set(0));
        entry::inside_own_process(|| {
            check(-last - 1);
            take_turn();
        });
    }
}

/// Looks at the next few connections, if it is time to. The caller has no epoll set locked.
pub(crate) fn take_turn() {
    let now = coarse_now();
    if now.wrapping_sub(TURN_AT.load(Relaxed)) < TURN_GAP {
        return;
    }
    TURN_AT.store(now, Relaxed);
    let first = NEXT_NUMBER.load(Relaxed).min(table::end());
    let borrowed = thread::with(|thread| thread.connection.get()) - 1;
    let most = if is_likely() { usize::MAX } else { CONNECTIONS_PER_TURN };
    let numbers = (first..table::end()).chain(0..first);
    for fd in numbers.filter(|&fd| table::tag(fd) == Some(Tag::Spliced) && fd != borrowed).take(most) {
        check(fd);
        NEXT_NUMBER.store(fd + 1, Relaxed);
    }
}
