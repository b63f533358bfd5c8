//! A library's start and end, and the identity of the process between the two.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8};

use crate::mode::{Mode, SINGLE_THREADED, is_active};
use crate::report::Section;
use crate::shared::SHARED;
use crate::{errno, loader, next, report};

/// Makes the calling crate a preloadable library. Its constructor is `$start`, a `fn()`, which runs only
/// if the library [is active](crate::is_active). `$section` is its [part of the report](report::Section).
///
/// It installs the [`PrivateAllocator`](crate::PrivateAllocator), and exports `_exit`, `_Exit` and `quick_exit`, so that the
/// [`report`] is written however the process exits. Other libraries' constructors may call an exported function
/// before `$start` has run.
#[macro_export]
macro_rules! library {
    ($start:path, $section:ident) => {
        $crate::bind_common!();

        const _: () = {
            use ::core::ffi::{c_int, c_void};

            #[global_allocator]
            static ALLOCATOR: $crate::PrivateAllocator = $crate::PrivateAllocator;

            #[used]
            #[unsafe(link_section = ".init_array")]
            static CONSTRUCTOR: extern "C" fn() = {
                extern "C" fn construct() {
                    $crate::macro_support::start($start, $crate::report::Section::$section);
                }
                construct
            };

            #[used]
            #[unsafe(link_section = ".fini_array")]
            static DESTRUCTOR: extern "C" fn() = $crate::macro_support::destruct;

    $crate::before!(|_| $crate::macro_support::redirect() => dlopen, dlmopen, dlsym, dlvsym);

            #[unsafe(no_mangle)]
            extern "C" fn tasio_redirect_libc() {
                $crate::macro_support::redirect_to_own_exports($crate::report::Section::$section);
            }

            #[unsafe(no_mangle)]
            unsafe extern "C-unwind" fn dl_iterate_phdr(
                visit: $crate::macro_support::Visitor,
                data: *mut c_void,
            ) -> c_int {
                // SAFETY: these are the program's arguments.
                unsafe { $crate::macro_support::iterate_objects(visit, data) }
            }

            $crate::exports! {
                fn _exit | _Exit | quick_exit(status: c_int) -> ! = |_, next| {
                    $crate::macro_support::finish();
                    next(status)
                };
            }
        };
    };
}

static AT_EXIT: OnceLock<fn()> = OnceLock::new();
static STARTED: AtomicBool = AtomicBool::new(false);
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

static NEVER: AtomicU8 = AtomicU8::new(0);
static SINGLE_THREADED_FLAG: AtomicPtr<AtomicU8> = AtomicPtr::new((&raw const NEVER).cast_mut());

/// Whether libc says that it has only ever counted one thread in the process.
#[inline(always)]
pub fn is_single_threaded() -> bool {
    // SAFETY: the pointer is to a byte that lasts as long as the process.
    unsafe { &*SINGLE_THREADED_FLAG.load(Relaxed) }.load(Relaxed) != 0
}

pub(crate) fn pid() -> i32 {
    rustix::process::getpid().as_raw_nonzero().get()
}

/// The body of a library's constructor.
pub fn start(library: fn(), section: Section) {
    errno::preserved(|| {
        if let Some(flag) = loader::first_definition(SINGLE_THREADED) {
            SINGLE_THREADED_FLAG.store(flag.cast(), Relaxed);
        }
        STARTED.store(true, SeqCst);
        let mode = Mode::decided();
        if !mode.contains(Mode::REPORT) {
            return;
        }
        if SHARED.pid.swap(pid(), SeqCst) == 0 {
            report::open();
        }
        // SAFETY: the handlers only store to atomics. Being first, the child's runs before the library's own.
        unsafe { libc::pthread_atfork(Some(before_fork), None, Some(enter_child)) };
        if is_active(section) {
            library();
        }
        report::refresh();
    });
}

/// Whether this library's constructor has been called.
#[inline]
pub fn has_started() -> bool {
    STARTED.load(SeqCst)
}

/// Each child would otherwise look `execve` up for itself, and fault in every library's symbols to do so.
extern "C" fn before_fork() {
    // Every libc has these. The search for one that it lacked would reach libraries that can be unloaded meanwhile.
    next::resolve_if(|name| [c"execve", c"execv", c"execvp"].contains(&name));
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

/// The body of its exported exit functions.
pub extern "C" fn finish() {
    if borrows_memory() || FINISHED.swap(true, SeqCst) {
        return;
    }
    if let Some(hook) = AT_EXIT.get() {
        hook();
    }
    report::write();
}
