//! Putting zIO's signal handlers in place, and hiding them from the program.
//!
//! The wrapper replaces a handler on its way to libc. So it runs when that handler would, even if the socket
//! library defers the signal. The catcher is installed only once there is something to lose, which may be
//! inside any other library. So it goes straight to the kernel, and is taken out for each of the program's calls.

use std::ffi::c_int;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

use libc::{SIG_DFL, SIG_IGN};
use tasio_interpose::borrows_memory;
use tasio_interpose::signal::bit;

use super::action::{Action, CRASHES, FAULTS, IS_WITHDRAWN, SIGNALS, TERMINATING, index, is_active, members};
use super::handlers::{CATCHER, HANDLERS, WRAPPER};
use crate::sys::{SpinLock, pages};

/// The default actions that the catcher has replaced. The program can still read their flags and masks.
static DEFAULTS: SpinLock<[Action; SIGNALS]> = SpinLock::new([Action::DEFAULT; SIGNALS]);
/// The program's calls that are under way for each signal. The last to end puts the catcher back.
static CALLS: [AtomicU32; SIGNALS] = [const { AtomicU32::new(0) }; SIGNALS];
/// The signals whose default action is caught.
static CAUGHT: AtomicU64 = AtomicU64::new(0);
/// The signals that have had the wrapper.
static WRAPPED: AtomicU64 = AtomicU64::new(0);

/// What to install for `handler`: the wrapper, if that needs one.
///
/// The kernel restores the default action as it runs a one-shot handler, which may then raise the signal.
pub(crate) fn wrap(signal: c_int, handler: usize, is_one_shot: bool) -> usize {
    const SIG_HOLD: usize = 2;
    let concerned = if is_one_shot { TERMINATING } else { CRASHES };
    let special = [SIG_DFL, SIG_IGN, SIG_HOLD, libc::SIG_ERR, WRAPPER as usize, CATCHER as usize];
    if concerned & bit(signal) == 0 || special.contains(&handler) || !is_active() || borrows_memory() {
        return handler;
    }
    if WRAPPED.fetch_or(bit(signal), SeqCst) & bit(libc::SIGSEGV) == 0 && signal == libc::SIGSEGV {
        pages::set_thread_record_apart();
    }
    HANDLERS[index(signal)].store(handler, SeqCst);
    WRAPPER as usize
}

/// Gives a function that replaces the wrapper with the handler that it calls now, for the old action that a
/// coming call returns.
pub(crate) fn unwrapping(signal: c_int) -> impl Fn(usize) -> usize {
    let before = HANDLERS.get(index(signal)).map_or(SIG_DFL, |handler| handler.load(SeqCst));
    move |handler| if handler == WRAPPER as usize { before } else { handler }
}

fn install_for(signal: c_int, default: &mut Action) {
    let is_wanted = CAUGHT.load(SeqCst) & bit(signal) != 0 && CALLS[index(signal)].load(SeqCst) == 0;
    let Some(mut action) = is_wanted.then(|| Action::of(signal)).flatten() else { return };
    if action.handler == SIG_DFL {
        *default = action;
        Action::catching(CATCHER as usize).install(signal);
    } else if WRAPPED.load(SeqCst) & bit(signal) == 0 {
        // This handler was installed without libc. One that has replaced the wrapper may call it, so is not wrapped.
        let handler = wrap(signal, action.handler, false);
        if handler != action.handler {
            action.handler = handler;
            action.install(signal);
        }
    }
}

fn uninstall(signal: c_int, default: &Action) {
    if Action::of(signal).is_some_and(|action| action.handler == CATCHER as usize) {
        default.install(signal);
    }
}

fn install_all(signals: u64) {
    if signals != 0 && !borrows_memory() {
        DEFAULTS.with(|all| members(signals).for_each(|signal| install_for(signal, &mut all[index(signal)])));
    }
}

/// Catches the default action of each of `signals`, from now on.
pub(crate) fn catch(mut signals: u64) {
    if !is_active() {
        return;
    }
    // Only a fault can end a namespace's first process. A handler for the rest would interrupt its calls.
    if rustix::process::getpid().is_init() {
        signals &= FAULTS;
    }
    CAUGHT.fetch_or(signals, SeqCst);
    install_all(signals);
}

/// Makes a call that reads or changes the disposition of `signal`, with the catcher out of its sight.
pub(crate) fn around_change<R>(signal: c_int, call: impl FnOnce() -> R) -> R {
    if TERMINATING & bit(signal) == 0 {
        return call();
    }
    let calls = &CALLS[index(signal)];
    calls.fetch_add(1, SeqCst);
    if CAUGHT.load(SeqCst) & bit(signal) != 0 {
        DEFAULTS.with(|all| uninstall(signal, &all[index(signal)]));
    }
    let result = call();
    // A child's counts start from zero, though its thread may be inside a call.
    let _ = calls.fetch_update(SeqCst, SeqCst, |calls| calls.checked_sub(1));
    install_all(CAUGHT.load(SeqCst) & bit(signal));
    result
}

/// Stops making system calls for signals, before a seccomp filter that might kill for them.
pub(crate) fn withdraw() {
    IS_WITHDRAWN.store(true, SeqCst);
    let caught = CAUGHT.swap(0, SeqCst);
    if caught != 0 {
        DEFAULTS.with(|all| members(caught).for_each(|signal| uninstall(signal, &all[index(signal)])));
    }
}

pub(super) fn forget_calls_in_child() {
    for calls in CALLS.iter().filter(|calls| calls.load(SeqCst) != 0) {
        calls.store(0, SeqCst);
    }
}
