//! Makes a call into the library look to signals like a system call.
//!
//! The program's handlers are wrapped. A signal that arrives inside the library is [deferred]: the
//! call winds up, and the handler runs on the way out. So a handler may use sockets or jump away without
//! meeting a held lock, and a signal during a spin is never missed.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicU64, AtomicUsize};
use std::sync::{Mutex, MutexGuard};

use libc::{SA_RESTART, SA_SIGINFO, sigaction, sighandler_t, siginfo_t};
use tasio_client::{Errno, lock};
use tasio_interpose::signal::{Handler, bit};
use tasio_interpose::{Guard, errno, next};

use crate::deferred::{self, Action, FAULTS, bits_of};
use crate::{entry, thread};

struct Slot {
    handler: AtomicUsize,
    flags: AtomicI32,
    mask: AtomicU64,
}

impl Slot {
    fn of(signal: c_int) -> Option<&'static Self> {
        static SLOTS: [Slot; 64] = [const {
            Slot { handler: AtomicUsize::new(0), flags: AtomicI32::new(0), mask: AtomicU64::new(0) }
        }; 64];
        SLOTS.get(usize::try_from(signal).ok()?.checked_sub(1)?)
    }

    fn get(&self) -> Action {
        let handler = self.handler.load(Acquire);
        Action { handler, flags: self.flags.load(Relaxed), mask: self.mask.load(Relaxed) }
    }

    fn set(&self, action: &sigaction) {
        self.mask.store(bits_of(&action.sa_mask), Relaxed);
        self.flags.store(action.sa_flags, Relaxed);
        self.handler.store(action.sa_sigaction, Release);
    }
}

/// Keeps a signal's slot and the kernel's action in step, when several threads change them.
static CHANGING: Mutex<()> = Mutex::new(());

/// Keeps other threads from changing any action, so that a forked child does not find the lock taken.
pub(crate) fn hold_actions() -> MutexGuard<'static, ()> {
    lock(&CHANGING)
}

fn wrapper_address() -> sighandler_t {
    wrapper as Handler as sighandler_t
}

fn is_programs(handler: sighandler_t) -> bool {
    ![libc::SIG_DFL, libc::SIG_IGN, libc::SIG_ERR, wrapper_address()].contains(&handler)
}

/// Gives the kernel's action for a signal, after replacing it if there is a `new` one.
fn exchange_in_kernel(signal: c_int, new: Option<&sigaction>) -> Result<sigaction, Errno> {
    let real = next!(sigaction: fn(c_int, *const sigaction, *mut sigaction) -> c_int);
    // SAFETY: zeros are a `sigaction`, and a new one is either the program's or names the wrapper.
    unsafe {
        let mut old = std::mem::zeroed();
        match real(signal, new.map_or(ptr::null(), ptr::from_ref), &mut old) {
            0 => Ok(old),
            _ => Err(Errno::from_raw_os_error(errno::get())),
        }
    }
}

/// The same, with the wrapper put in and hidden.
fn exchange(signal: c_int, mut new: Option<sigaction>) -> Result<sigaction, Errno> {
    let slot = Slot::of(signal).ok_or(Errno::INVAL)?;
    let before = slot.get();
    if let Some(new) = new.as_mut().filter(|new| is_programs(new.sa_sigaction) && !thread::is_vfork_child()) {
        slot.set(new);
        new.sa_sigaction = wrapper_address();
        new.sa_flags |= SA_SIGINFO;
    }
    let mut old = exchange_in_kernel(signal, new.as_ref())?;
    if old.sa_sigaction == wrapper_address() {
        old.sa_sigaction = before.handler;
        old.sa_flags = old.sa_flags & !SA_SIGINFO | before.flags & SA_SIGINFO;
    }
    Ok(old)
}

/// Runs a change of actions under the lock. A fault's handler that has interrupted the library does without.
fn under_lock<T>(change: impl Fn() -> T) -> T {
    let locked = || {
        let _lock = hold_actions();
        change()
    };
    entry::inside_own_process(locked).unwrap_or_else(|| errno::preserved(&change))
}

/// `sigaction`.
pub(crate) fn set_action(signal: c_int, new: Option<sigaction>) -> Result<sigaction, Errno> {
    under_lock(|| exchange(signal, new))
}

/// Runs `signal` or one of its kin, which reach the kernel without passing our `sigaction`.
pub(crate) fn around_legacy(signal: c_int, real: impl FnOnce() -> sighandler_t) -> sighandler_t {
    let before = Slot::of(signal).map(|slot| slot.get().handler);
    let returned = real();
    wrap_installed(signal);
    before.filter(|_| returned == wrapper_address()).unwrap_or(returned)
}

/// Wraps the handler that the kernel has for a signal, or notes a change of its `SA_RESTART`.
pub(crate) fn wrap_installed(signal: c_int) {
    under_lock(|| {
        let (Some(slot), Ok(action)) = (Slot::of(signal), exchange_in_kernel(signal, None)) else { return };
        if is_programs(action.sa_sigaction) {
            let _ = exchange(signal, Some(action));
        } else if action.sa_sigaction == wrapper_address() {
            slot.flags.store(slot.get().flags & !SA_RESTART | action.sa_flags & SA_RESTART, Relaxed);
        }
    });
}

unsafe extern "C-unwind" fn wrapper(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    let Some(action) = Slot::of(signal).map(Slot::get) else { return };
    // SAFETY: the kernel gave both pointers. The address was installed as a handler, and one that takes a
    // single argument ignores the rest.
    unsafe {
        // A fault would only happen again. The same signal from `kill` or a timer has a code of at most zero.
        let can_wait = || FAULTS & bit(signal) == 0 || (*info).si_code <= 0;
        if !(Guard::is_held() && can_wait() && deferred::push(signal, action, &*info, context.cast())) {
            std::mem::transmute::<usize, Handler>(action.handler)(signal, info, context);
        }
    }
}
