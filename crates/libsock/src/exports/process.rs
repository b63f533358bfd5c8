//! Starting processes, and changes to what a process may do.

use std::ffi::{c_int, c_ulong, c_void};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tasio_client::Fallback;
use tasio_interpose::{before, next};

use crate::buffers::is_plausible;
use crate::client::CLIENT;
use crate::takeover::{self, Switching};
use crate::{entry, fd_passing, fork, headroom, table, thread};

/// Precedes a change after which the process may be unable to reach its service, or be another user to it.
pub(super) fn before_confinement() {
    // Some programs change their user for each request.
    static HAS_TRIED: AtomicBool = AtomicBool::new(false);
    if entry::is_active() && !HAS_TRIED.load(Relaxed) && !tasio_interpose::borrows_memory() {
        entry::inside_own_process(|| {
            CLIENT.attach_now();
            HAS_TRIED.store(true, Relaxed);
        });
    }
}

/// Does likewise for a child that `clone` makes with these flags, which inherits the attachment.
pub(super) fn before_clone(flags: c_int) {
    if flags & (libc::CLONE_NEWNS | libc::CLONE_NEWUSER | libc::CLONE_NEWNET | libc::CLONE_NEWPID) != 0 {
        before_confinement();
    }
}

/// Gets ready for a seccomp filter that the program is about to install.
pub(super) fn enter_sandbox() {
    entry::inside_own_process(|| {
        if !CLIENT.is_sandboxed() {
            CLIENT.disable(Fallback::Sandbox);
            takeover::forget_all();
            for (fd, set) in table::objects(table::Tag::Epoll) {
                if let Some(epoll) = set.epoll() {
                    epoll.interest.lock().share_doorbells(crate::kernel::borrow(fd));
                }
            }
        }
        tasio_interpose::before_seccomp_filter();
        CLIENT.enter_sandbox();
    });
}

/// A socket cannot be put back at a number that is above the limit on descriptors.
///
/// # Safety
/// `limit` is valid, if it is plausible.
unsafe fn before_limit(resource: c_int, limit: *const libc::rlimit) {
    // SAFETY: the caller's promise.
    let is_low = || unsafe { limit.read_unaligned() }.rlim_cur < table::end().cast_unsigned().into();
    if resource.cast_unsigned() == libc::RLIMIT_NOFILE
        && is_plausible(limit)
        && is_low()
        && !CLIENT.is_sandboxed()
    {
        entry::inside_own_process(|| takeover::give_back_all(&Switching::lock()));
    }
}

before!(|_| before_confinement() => setuid, seteuid, setreuid, setresuid, setfsuid, setgid, setegid, setregid, setresgid,
    setfsgid, setgroups, initgroups, capset, chroot, pivot_root, unshare, setns);
before!(|_| if entry::is_active() { thread::note_vfork() } => vfork, __vfork);

/// Runs a call that forks without running the handlers that `fork` would.
pub(super) fn forking<R: Default + PartialEq>(real: impl FnOnce() -> R) -> R {
    fork::prepare();
    let result = real();
    if result == R::default() {
        fork::in_child()
    } else {
        fork::in_parent()
    }
    result
}

/// Whether `clone` with these flags makes a process with its own memory and descriptors.
pub(super) fn is_fork(flags: c_int) -> bool {
    flags & (libc::CLONE_VM | libc::CLONE_FILES) == 0
}

fn after_limit(resource: c_int, result: c_int) -> c_int {
    match (resource.cast_unsigned(), result) {
        (libc::RLIMIT_NOFILE, 0) if CLIENT.has_opened() && !CLIENT.is_sandboxed() => {
            _ = entry::inside_own_process(headroom::limit_changed)
        }
        (libc::RLIMIT_AS, 0) => CLIENT.recheck_process(),
        _ => {}
    }
    result
}

type Entry = unsafe extern "C-unwind" fn(*mut c_void) -> c_int;

unsafe extern "C-unwind" fn enter_clone(start: *mut c_void) -> c_int {
    fork::in_child();
    // SAFETY: our `clone` passed a pointer to this pair, in memory that the child has a copy of.
    unsafe {
        let (entry, argument) = start.cast::<(Entry, *mut c_void)>().read();
        entry(argument)
    }
}

tasio_interpose::exports! {
    // The program's libraries are constructed before a preloaded one, and may even run before libc has started.
    fn __register_atfork(prepare: usize, parent: usize, child: usize, library: usize) -> c_int = |real| {
        fork::start();
        real()
    };
}

exports! {
    fn _Fork() -> c_int = |real| forking(real);

    fn clone(entry: Option<Entry>, stack: usize, flags: c_int, argument: *mut c_void, parent_id: usize, tls: usize, child_id: usize) -> c_int = |real| {
        if flags & libc::CLONE_VM != 0 && flags & libc::CLONE_VFORK != 0 {
            thread::note_vfork();
        }
        let Some(start) = entry.filter(|_| is_fork(flags)).map(|entry| (entry, argument)) else { return real() };
        before_clone(flags);
        let real = next!(clone: fn(Entry, usize, c_int, *const (Entry, *mut c_void), ...) -> c_int);
        forking(|| real(enter_clone, stack, flags, &start, parent_id, tls, child_id))
    };

    // libc carries these out by itself in the child, unseen by the library.
    fn posix_spawn_file_actions_adddup2(actions: *mut c_void, old: c_int, new: c_int) -> c_int = |real| {
        table::tag(old).and_then(|_| entry::inside(|| fd_passing::note_file_action(old)));
        real()
    };

    fn prctl(option: c_int, second: c_ulong, third: c_ulong, fourth: c_ulong, fifth: c_ulong) -> c_int = |real| {
        // A null filter only asks whether filters exist.
        if option == libc::PR_SET_SECCOMP && (second != libc::SECCOMP_MODE_FILTER.into() || third != 0) {
            enter_sandbox();
        }
        real()
    };

    fn setrlimit | setrlimit64(resource: c_int, limit: *const libc::rlimit) -> c_int = |real| {
        before_limit(resource, limit);
        after_limit(resource, real())
    };

    fn prlimit | prlimit64(process: c_int, resource: c_int, limit: *const libc::rlimit, old: usize) -> c_int = |real| {
        before_limit(resource, limit);
        if limit.is_null() { real() } else { after_limit(resource, real()) }
    };

    // Locking an arena would fill in all of it.
    fn mlockall(flags: c_int) -> c_int = |real| {
        let has_arenas = entry::inside_own_process(|| {
            CLIENT.disable(Fallback::MemoryLimit);
            CLIENT.has_opened()
        });
        if has_arenas == Some(true) && flags != 0 { next!(mlockall: fn(c_int) -> c_int)(flags | libc::MCL_ONFAULT) } else { real() }
    };
}
