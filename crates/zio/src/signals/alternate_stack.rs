//! An alternate signal stack for each thread that has none.
//!
//! Without one the kernel cannot run a handler for a stack overflow, and dumps core at once.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use libc::{SS_DISABLE, SS_ONSTACK, stack_t};
use tasio_interpose::syscall;

use super::action::is_active;
use crate::sys::pages;

/// The program's own handlers run here too if they ask for an alternate stack, so it is roomy.
const SIZE: usize = 256 << 10;
/// The most stacks with a guard page. Each is a mapping of its own, and the kernel's limit on mappings bounds the
/// number of threads. Further stacks lie side by side, so that the kernel merges them.
const MAX_GUARDED: usize = 256;
const DISABLED: stack_t = stack_t { ss_sp: ptr::null_mut(), ss_flags: SS_DISABLE, ss_size: 0 };

static MAPPED: AtomicUsize = AtomicUsize::new(0);

tasio_interpose::initial_exec! {
    /// The address of the stack that zIO has mapped for this thread, or zero.
    static ALTERNATE_STACK: Cell<usize>;
}

fn current() -> Option<stack_t> {
    let mut stack = DISABLED;
    // SAFETY: the call only fills in such a structure.
    let ask = || unsafe { syscall!(SYS_sigaltstack, 0, &raw mut stack) };
    is_active().then(ask)?.ok().map(|_| stack)
}

fn install(stack: &stack_t) -> bool {
    // SAFETY: the stack is this thread's own, or none.
    unsafe { syscall!(SYS_sigaltstack, ptr::from_ref(stack)) }.is_ok()
}

fn is_ours(stack: &stack_t) -> bool {
    !stack.ss_sp.is_null() && stack.ss_sp.addr() == ALTERNATE_STACK.with(Cell::get)
}

/// False if the thread is known not to be running on an alternate stack.
pub(crate) fn may_be_running() -> bool {
    current().is_none_or(|stack| stack.ss_flags & SS_ONSTACK != 0)
}

/// Gives the calling thread an alternate stack, unless it has one.
pub(crate) fn provide() {
    if current().is_none_or(|stack| stack.ss_flags & SS_DISABLE == 0) {
        return;
    }
    let mapped = Some(ALTERNATE_STACK.with(Cell::get)).filter(|&start| start != 0);
    if let Some(start) = mapped.or_else(map) {
        ALTERNATE_STACK.with(|own| own.set(start));
        install(&stack_t { ss_sp: ptr::with_exposed_provenance_mut(start), ss_flags: 0, ss_size: SIZE });
    }
}

/// The guard page is left unmapped. A protected one would count against the limit on mappings.
fn map() -> Option<usize> {
    let guard_len = if MAPPED.load(Relaxed) < MAX_GUARDED { pages::size() } else { 0 };
    let start = tasio_interpose::map_aside(guard_len + SIZE)?;
    if guard_len != 0 {
        // SAFETY: the page is ours, and holds nothing.
        let _ = unsafe { rustix::mm::munmap(start.cast(), guard_len) };
    }
    MAPPED.fetch_add(1, Relaxed);
    Some(start.expose_provenance() + guard_len)
}

/// Unmaps the calling thread's stack when dropped, as the thread ends.
pub(crate) struct ThreadEnd;

impl Drop for ThreadEnd {
    fn drop(&mut self) {
        let start = ALTERNATE_STACK.with(Cell::get);
        if start != 0 && current().is_some_and(|stack| !is_ours(&stack) || install(&DISABLED)) {
            ALTERNATE_STACK.with(|own| own.set(0));
            MAPPED.fetch_sub(1, Relaxed);
            // SAFETY: the mapping is ours, and the kernel no longer runs handlers on it.
            let _ = unsafe { rustix::mm::munmap(ptr::with_exposed_provenance_mut(start), SIZE) };
        }
    }
}

/// Follows the program's own `sigaltstack`, which has just reported `old`. It must not see zIO's stack, and
/// gets that back when it gives up one of its own.
pub(crate) fn after_change(old: Option<&mut stack_t>) {
    if ALTERNATE_STACK.with(Cell::get) == 0 {
        return;
    }
    if let Some(old) = old.filter(|old| is_ours(old)) {
        *old = DISABLED;
    }
    provide();
}
