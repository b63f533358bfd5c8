//! Putting zIO's signal handlers in place, and hiding them from the program.
//!
//! The wrapper replaces a handler on its way to libc. So it runs when that handler would, even if the socket
//! library defers the signal. The catcher is installed only once there is something to lose, which may be
//! inside any other library. So it goes straight to the kernel, and is taken out for each of the program's calls.

use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};

use libc::{SIG_DFL, SIG_IGN};
use tasio_interpose::borrows_memory;

use super::{Handler, catcher, wrapper};
use crate::raw;
use crate::spin_lock::SpinLock;

/// The length of a table that is indexed by signal.
const SIGNALS: usize = 65;

/// The set of one signal, as the kernel lays sets out. It is empty for a number that is no signal.
pub(super) const fn bit(signal: c_int) -> u64 {
    if matches!(signal, 1..=64) { 1 << (signal - 1) } else { 0 }
}

/// The signals that an instruction raises, and raises again if their handler returns.
pub(super) const FAULTS: u64 = bit(libc::SIGSEGV) | bit(libc::SIGBUS) | bit(libc::SIGILL) | bit(libc::SIGFPE);
/// The signals whose handlers may be reporting a crash.
const CRASHES: u64 = FAULTS | bit(libc::SIGTRAP) | bit(libc::SIGABRT) | bit(libc::SIGSYS);
/// The signals whose default action dumps core.
pub(crate) const DUMPING: u64 = CRASHES | bit(libc::SIGQUIT) | bit(libc::SIGXCPU) | bit(libc::SIGXFSZ);
const STOPPING: u64 = bit(libc::SIGSTOP) | bit(libc::SIGTSTP) | bit(libc::SIGTTIN) | bit(libc::SIGTTOU);
const IGNORED: u64 = bit(libc::SIGCHLD) | bit(libc::SIGCONT) | bit(libc::SIGURG) | bit(libc::SIGWINCH);
/// The signals that a program can catch, and whose default action ends the process.
pub(crate) const TERMINATING: u64 = !(STOPPING | IGNORED | bit(libc::SIGKILL) | raw::LIBC_SIGNALS);

/// The kernel's `struct sigaction`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Action {
    handler: usize,
    flags: u64,
    restorer: usize,
    mask: u64,
}

/// The default actions that the catcher has replaced. The program can still read their flags and masks.
static DEFAULTS: SpinLock<[Action; SIGNALS]> = SpinLock::new([Action::DEFAULT; SIGNALS]);
/// The handler that each signal's wrapper calls.
static HANDLERS: [AtomicUsize; SIGNALS] = [const { AtomicUsize::new(0) }; SIGNALS];
/// The program's calls that are under way for each signal. The last to end puts the catcher back.
static CALLS: [AtomicU32; SIGNALS] = [const { AtomicU32::new(0) }; SIGNALS];
/// The signals whose default action is caught.
static CAUGHT: AtomicU64 = AtomicU64::new(0);
/// The signals that have had the wrapper.
static WRAPPED: AtomicU64 = AtomicU64::new(0);
static IS_WITHDRAWN: AtomicBool = AtomicBool::new(false);

fn index(signal: c_int) -> usize {
    signal.cast_unsigned() as usize
}

fn members(set: u64) -> impl Iterator<Item = c_int> {
    (1..=64).filter(move |&signal| set & bit(signal) != 0)
}

fn address_of(handler: Handler) -> usize {
    handler as usize
}

impl Action {
    const DEFAULT: Self = Self { handler: SIG_DFL, flags: 0, restorer: 0, mask: 0 };

    fn catching() -> Self {
        #[cfg(target_arch = "x86_64")]
        let (flag, restorer) = {
            #[unsafe(naked)]
            extern "C" fn restorer() {
                std::arch::naked_asm!("mov rax, {}", "syscall", const libc::SYS_rt_sigreturn);
            }
            (linux_raw_sys::general::SA_RESTORER, restorer as extern "C" fn() as usize)
        };
        #[cfg(not(target_arch = "x86_64"))]
        let (flag, restorer) = (0, 0);
        let flags = (libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_RESTART).cast_unsigned() | flag;
        Self { handler: address_of(catcher), flags: flags.into(), restorer, mask: !raw::LIBC_SIGNALS }
    }

    fn of(signal: c_int) -> Option<Self> {
        let mut action = Self::DEFAULT;
        let arguments = [index(signal), 0, (&raw mut action).expose_provenance(), size_of::<u64>()];
        // SAFETY: the call only fills in such a structure.
        unsafe { raw::syscall(libc::SYS_rt_sigaction, &arguments) }.ok().map(|_| action)
    }

    fn install(&self, signal: c_int) {
        let arguments = [index(signal), ptr::from_ref(self).expose_provenance(), 0, size_of::<u64>()];
        // SAFETY: the handler is one of ours, or one that the kernel had for this signal.
        let _ = unsafe { raw::syscall(libc::SYS_rt_sigaction, &arguments) };
    }
}

pub(super) fn handler_of(signal: c_int) -> usize {
    HANDLERS[index(signal)].load(SeqCst)
}

pub(super) fn restore_default(signal: c_int) {
    Action::DEFAULT.install(signal);
}

/// False after [`withdraw`].
pub(crate) fn is_active() -> bool {
    crate::is_active() && !IS_WITHDRAWN.load(SeqCst)
}

/// What to install for `handler`: the wrapper, if that needs one.
///
/// The kernel restores the default action as it runs a one-shot handler, which may then raise the signal.
pub(crate) fn wrap(signal: c_int, handler: usize, is_one_shot: bool) -> usize {
    const SIG_HOLD: usize = 2;
    let concerned = if is_one_shot { TERMINATING } else { CRASHES };
    let special = [SIG_DFL, SIG_IGN, SIG_HOLD, libc::SIG_ERR, address_of(wrapper), address_of(catcher)];
    if concerned & bit(signal) == 0 || special.contains(&handler) || !is_active() || borrows_memory() {
        return handler;
    }
    WRAPPED.fetch_or(bit(signal), SeqCst);
    HANDLERS[index(signal)].store(handler, SeqCst);
    address_of(wrapper)
}

/// Gives a function that hides the wrapper in the result of a call that has yet to be made.
pub(crate) fn unwrapping(signal: c_int) -> impl Fn(usize) -> usize {
    let before = HANDLERS.get(index(signal)).map_or(SIG_DFL, |handler| handler.load(SeqCst));
    move |handler| if handler == address_of(wrapper) { before } else { handler }
}

fn put_in(signal: c_int, default: &mut Action) {
    let is_wanted = CAUGHT.load(SeqCst) & bit(signal) != 0 && CALLS[index(signal)].load(SeqCst) == 0;
    let Some(action) = is_wanted.then(|| Action::of(signal)).flatten() else { return };
    if action.handler == SIG_DFL {
        *default = action;
        Action::catching().install(signal);
    } else if WRAPPED.load(SeqCst) & bit(signal) == 0 {
        // This handler passed no door. One that has replaced the wrapper may call it, and is left alone.
        let handler = wrap(signal, action.handler, false);
        if handler != action.handler {
            Action { handler, ..action }.install(signal);
        }
    }
}

fn take_out(signal: c_int, default: &Action) {
    if Action::of(signal).is_some_and(|action| action.handler == address_of(catcher)) {
        default.install(signal);
    }
}

fn put_in_all(signals: u64) {
    if signals != 0 && !borrows_memory() {
        DEFAULTS.with(|all| members(signals).for_each(|signal| put_in(signal, &mut all[index(signal)])));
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
    put_in_all(signals);
}

/// Makes a call that reads or changes the disposition of `signal`, with the catcher out of its sight.
pub(crate) fn around_change<R>(signal: c_int, call: impl FnOnce() -> R) -> R {
    if TERMINATING & bit(signal) == 0 {
        return call();
    }
    let calls = &CALLS[index(signal)];
    calls.fetch_add(1, SeqCst);
    if CAUGHT.load(SeqCst) & bit(signal) != 0 {
        DEFAULTS.with(|all| take_out(signal, &all[index(signal)]));
    }
    let result = call();
    // A child's counts start from zero, though its thread may be inside a call.
    let _ = calls.fetch_update(SeqCst, SeqCst, |calls| calls.checked_sub(1));
    put_in_all(CAUGHT.load(SeqCst) & bit(signal));
    result
}

/// Stops making system calls for signals, before a seccomp filter that might kill for them.
pub(crate) fn withdraw() {
    IS_WITHDRAWN.store(true, SeqCst);
    let caught = CAUGHT.swap(0, SeqCst);
    if caught != 0 {
        DEFAULTS.with(|all| members(caught).for_each(|signal| take_out(signal, &all[index(signal)])));
    }
}

pub(super) fn forget_calls_in_child() {
    for calls in CALLS.iter().filter(|calls| calls.load(SeqCst) != 0) {
        calls.store(0, SeqCst);
    }
}
