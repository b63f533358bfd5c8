//! A library's start and end, and the identity of the process between the two.

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use crate::shared::SHARED;
use crate::{errno, next, report};

/// Makes the calling crate a preloadable library whose constructor is `$start`, a `fn()`.
///
/// It installs the [`PrivateAllocator`](crate::PrivateAllocator), resolves every [`next!`] before
/// `$start` runs, and exports the `_exit`, `_Exit` and `quick_exit` doors, so that the
/// [`report`] is written however the process exits. Other libraries' constructors may call a door
/// before `$start` has run.
#[macro_export]
macro_rules! library {
    ($start:path) => {
        const _: () = {
            use ::core::ffi::c_int;

            #[global_allocator]
            static ALLOCATOR: $crate::PrivateAllocator = $crate::PrivateAllocator;

            #[used]
            #[unsafe(link_section = ".init_array")]
            static CONSTRUCTOR: extern "C" fn() = {
                extern "C" fn construct() {
                    $crate::macro_support::start($start);
                }
                construct
            };

            #[used]
            #[unsafe(link_section = ".fini_array")]
            static DESTRUCTOR: extern "C" fn() = $crate::macro_support::destruct;

            $crate::library!(@exit _exit);
            $crate::library!(@exit _Exit);
            $crate::library!(@exit quick_exit);
        };
    };
    (@exit $name:ident) => {
        #[unsafe(no_mangle)]
        extern "C-unwind" fn $name(status: c_int) -> ! {
            $crate::macro_support::finish();
            // SAFETY: this is the function's signature.
            unsafe { $crate::next!($name: fn(c_int) -> !)(status) }
        }
    };
}

static AT_EXIT: OnceLock<fn()> = OnceLock::new();
static FINISHED: AtomicBool = AtomicBool::new(false);

/// Sets this library's one exit hook. It runs once, after the program's `atexit` handlers or in
/// `_exit`, which may be in a signal handler. It does not run in a `vfork` child.
pub fn at_exit(hook: fn()) {
    let _ = AT_EXIT.set(hook);
}

/// Whether this process was made without `fork`'s handlers, by `vfork` or a bare `clone`, so that
/// what is in memory describes its parent. Costs a system call.
pub fn borrows_memory() -> bool {
    let owner = SHARED.pid.load(SeqCst);
    owner != 0 && owner != pid()
}

pub(crate) fn pid() -> i32 {
    rustix::process::getpid().as_raw_nonzero().get()
}

/// The body of a library's constructor.
pub fn start(library: fn()) {
    errno::preserved(|| {
        next::resolve_all();
        if SHARED.pid.swap(pid(), SeqCst) == 0 {
            report::open();
        }
        // SAFETY: the handler only stores to atomics. Being first, it runs before the library's own.
        unsafe { libc::pthread_atfork(None, None, Some(enter_child)) };
        library();
    });
}

extern "C" fn enter_child() {
    SHARED.pid.store(pid(), SeqCst);
    FINISHED.store(false, SeqCst);
    report::reset();
}

/// The body of a library's destructor.
pub extern "C" fn destruct() {
    SHARED.report.summary.flush_output();
    finish();
}

/// The body of its exit doors.
pub extern "C" fn finish() {
    if borrows_memory() || FINISHED.swap(true, SeqCst) {
        return;
    }
    if let Some(hook) = AT_EXIT.get() {
        hook();
    }
    report::write();
}
