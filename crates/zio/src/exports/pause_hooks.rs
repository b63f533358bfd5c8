//! The calls that spans or zIO's threads would disturb, by name and through `syscall`. Each gets a hook, which
//! mostly pauses zIO.
//!
//! Every argument here is an integer or a pointer, passed in a word of its own even to a
//! variadic function. So each export takes machine words, and hands on as many as the call can have.

use std::ffi::{c_int, c_long, c_uint};
use std::sync::atomic::Ordering::Relaxed;

use rustix::process::{Resource, getrlimit};
use tasio_interpose::{borrows_memory, errno, exports, hidden, next};

use super::arguments::int;
use super::descriptors::{close_with, duplicate_with};
use super::files;
use crate::engine::{self, Off, Pause};
use crate::mappings::{HUGE, NOT_INHERITED, Regions, secrets};
use crate::range::{Range, range_at};
use crate::spans::{SpanMap, original};
use crate::sys::libraries;
use crate::{persist, policy, signals};

/// What must happen before a call.
enum CallHook {
    None,
    /// Fill the spans in the memory that the first two arguments name.
    Settle,
    /// The same, and remember that the memory is in these regions.
    Advice(&'static Regions),
    /// The same, and move what is known of the memory to the place that the call returns.
    Remap,
    /// Leave no original that might hold that memory's bytes, and make none from now on.
    Secret,
    /// Hide zIO's handlers for the signal that the first argument names.
    Disposition,
    /// Afterwards, heed the new limit on this resource.
    Limit(c_uint),
    /// Fill every span and end the handler, until the call returns.
    Pause,
    /// The same, for a call that locks the whole address space.
    LockAll,
    /// The same, for a call that changes what the process may do. The handler must not keep the old rights.
    Privileges,
    /// End the handler, which must not outlive the program's last thread.
    Stop,
    /// Remember that the program has a thread which libc does not count.
    NoteThread,
    Retire(Off),
    /// The same as for privileges, and stop persisting: the directory will be out of reach.
    Root,
}

fn for_advice(advice: c_int) -> CallHook {
    const MADV_COLLAPSE: c_int = 25;
    match advice {
        // The kernel reports these two.
        libc::MADV_DONTNEED | libc::MADV_FREE => CallHook::None,
        libc::MADV_DONTDUMP | libc::MADV_WIPEONFORK => CallHook::Secret,
        libc::MADV_HUGEPAGE | MADV_COLLAPSE => CallHook::Advice(&HUGE),
        libc::MADV_DONTFORK => CallHook::Advice(&NOT_INHERITED),
        _ => CallHook::Settle,
    }
}

/// Follows a change to one of the process's resource limits.
fn heed_limits() {
    if SpanMap::get_owned().is_none() || borrows_memory() {
        return;
    }
    if engine::is_memory_limited() {
        persist::finish();
        engine::retire(Off::Memory);
    } else if getrlimit(Resource::Nofile).current.is_some_and(|limit| limit < engine::DESCRIPTORS_NEEDED) {
        drop(Pause::begin());
    }
}

/// Drops every original, and notes that `memory` is secret. If zIO is off there is no original, and a seccomp filter
/// might kill for the system calls of a lock.
fn keep_secret(memory: &Range) -> Pause {
    let pause = Pause::begin_cheaply();
    if !engine::is_off() {
        original::empty_pool();
        secrets::note(memory);
    }
    pause
}

fn remap<R: Copy + TryInto<usize>>(old: &Range, new_len: usize, call: impl FnOnce() -> R) -> R {
    engine::settle(old);
    let pause = secrets::are_known_in(old).then(Pause::begin_cheaply);
    let result = call();
    if let Some(new) = result.try_into().ok().and_then(|start| Some(start..start.checked_add(new_len)?)) {
        for regions in [&HUGE, &NOT_INHERITED].into_iter().filter(|regions| regions.overlaps(old)) {
            regions.insert(&new);
        }
        if pause.is_some() {
            keep_secret(&new);
        }
    }
    result
}

/// The third argument, if there is one, is the address at which the call stores the old action.
fn change_disposition<R: Copy + TryInto<usize>>(arguments: &[usize], call: impl FnOnce() -> R) -> R {
    let signal = int(arguments[0]);
    let unwrap = signals::unwrapping(signal);
    let result = signals::around_change(signal, call);
    if let (Some(old @ 1..), Ok(0)) = (arguments.get(2).copied(), result.try_into()) {
        let handler = std::ptr::with_exposed_provenance_mut::<usize>(old);
        // SAFETY: the kernel has just stored an action there, which begins with its handler.
        unsafe { handler.write_unaligned(unwrap(handler.read_unaligned())) };
    }
    result
}

#[inline]
fn hook_for(call: c_long, arguments: &[usize]) -> CallHook {
    let argument = |index: usize| int(arguments[index]);
    match call {
        // `mremap` refuses a range that registration has split into several mappings.
        libc::SYS_mremap => CallHook::Remap,
        libc::SYS_mprotect | libc::SYS_pkey_mprotect => CallHook::Settle,
        libc::SYS_mlock | libc::SYS_mlock2 => CallHook::Secret,
        libc::SYS_madvise => for_advice(argument(2)),
        libc::SYS_rt_sigaction => CallHook::Disposition,
        libc::SYS_setrlimit => CallHook::Limit(argument(0).cast_unsigned()),
        libc::SYS_prlimit64 if arguments[2] != 0 => CallHook::Limit(argument(1).cast_unsigned()),
        // The kernel does not report what this replaces.
        libc::SYS_shmat if argument(2) & libc::SHM_REMAP != 0 => CallHook::Pause,
        libc::SYS_mlockall => CallHook::LockAll,
        #[cfg(target_arch = "x86_64")]
        libc::SYS_fork => CallHook::Pause,
        libc::SYS_clone if argument(0) & libc::CLONE_VM == 0 => CallHook::Pause,
        libc::SYS_clone => CallHook::NoteThread,
        // Its flags are behind a pointer, and `syscall` cannot return twice on one stack, so it is a fork.
        libc::SYS_clone3 => CallHook::Pause,
        libc::SYS_exit => CallHook::Stop,
        libc::SYS_chroot | libc::SYS_pivot_root => CallHook::Root,
        libc::SYS_unshare | libc::SYS_setns | libc::SYS_landlock_restrict_self => CallHook::Privileges,
        libc::SYS_setuid | libc::SYS_setreuid | libc::SYS_setresuid | libc::SYS_capset => {
            CallHook::Privileges
        }
        libc::SYS_setgid | libc::SYS_setregid | libc::SYS_setresgid | libc::SYS_setgroups => {
            CallHook::Privileges
        }
        libc::SYS_prctl => match argument(0) {
            libc::PR_SET_SECCOMP => CallHook::Retire(Off::Seccomp),
            libc::PR_CAPBSET_DROP
            | libc::PR_CAP_AMBIENT
            | libc::PR_SET_SECUREBITS
            | libc::PR_SET_NO_NEW_PRIVS => CallHook::Pause,
            _ => CallHook::None,
        },
        libc::SYS_seccomp if argument(0).cast_unsigned() <= libc::SECCOMP_SET_MODE_FILTER => {
            CallHook::Retire(Off::Seccomp)
        }
        libc::SYS_userfaultfd => CallHook::Retire(Off::OwnUserfault),
        // A huge page that a pipe holds cannot be split, and moving part of it must not wait for that.
        libc::SYS_vmsplice => CallHook::Retire(Off::Vmsplice),
        _ => CallHook::None,
    }
}

impl CallHook {
    #[inline]
    fn around<R: Copy + TryInto<usize>>(self, arguments: &[usize], call: impl FnOnce() -> R) -> R {
        if !policy::is_active() {
            return call();
        }
        let _busy = if persist::is_on() { self.for_log() } else { None };
        let memory = || range_at(arguments[0], arguments[1]);
        let mut _pause = None;
        engine::restore_spans_in_child();
        match self {
            Self::None => {}
            Self::NoteThread => libraries::HAS_UNCOUNTED_THREAD.store(true, Relaxed),
            Self::Settle => engine::settle(&memory()),
            Self::Advice(regions) => {
                regions.insert(&memory());
                engine::settle(&memory());
            }
            Self::Remap => return remap(&memory(), arguments[2], call),
            Self::Secret => _pause = Some(keep_secret(&memory())),
            Self::Disposition => return change_disposition(arguments, call),
            Self::Limit(libc::RLIMIT_AS | libc::RLIMIT_DATA | libc::RLIMIT_NOFILE) => {
                let result = call();
                errno::preserved(heed_limits);
                return result;
            }
            Self::Limit(_) => {}
            Self::Pause => _pause = Some(Pause::begin()),
            Self::LockAll => _pause = Some(Pause::without_decoy()),
            // A `vfork` child has no handler, and its rights are its own.
            Self::Privileges | Self::Root | Self::Stop | Self::Retire(_) if borrows_memory() => {}
            Self::Privileges | Self::Root => _pause = Some(Pause::keeping_descriptor()),
            Self::Stop => drop(Pause::begin()),
            Self::Retire(Off::Seccomp) => {
                tasio_interpose::before_seccomp_filter();
                engine::retire(Off::Seccomp);
            }
            Self::Retire(reason) => engine::retire(reason),
        }
        call()
    }

    /// Does for the log and its thread what `around` does for spans and the handler.
    fn for_log(&self) -> Option<persist::Busy> {
        match self {
            Self::Limit(libc::RLIMIT_FSIZE) => persist::before_any_change(),
            Self::None | Self::Settle | Self::Advice(_) | Self::Remap | Self::Secret => None,
            Self::Disposition | Self::Limit(_) => None,
            // It may be a process that shares our memory.
            Self::NoteThread => Some(persist::before_spawn()),
            Self::Pause | Self::LockAll | Self::Privileges => Some(persist::close_log()),
            // This call does not return.
            Self::Stop => {
                drop(persist::close_log());
                None
            }
            Self::Root | Self::Retire(_) => {
                persist::finish();
                None
            }
        }
    }
}

/// Exports functions that have the hook of a system call. Its arguments may start `from` a later one of
/// theirs. The result is a word too, of which the caller may use only half.
macro_rules! hooked {
    ($($name:ident($($argument:ident),*) like $call:ident $(from $first:literal)?;)*) => {$(exports! {
        fn $name($($argument: usize),*) -> usize = |_, next| {
            let arguments = &[$($argument),*]$([$first..])?;
            hook_for(libc::$call, arguments).around(arguments, || next($($argument),*))
        };
    })*};
}

hooked! {
    mremap(start, len, new_len, flags, new_start) like SYS_mremap;
    mprotect(start, len, access) like SYS_mprotect;
    pkey_mprotect(start, len, access, key) like SYS_pkey_mprotect;
    mlock(start, len) like SYS_mlock;
    mlock2(start, len, flags) like SYS_mlock2;
    shmat(id, address, flags) like SYS_shmat;
    mlockall(flags) like SYS_mlockall;
    madvise(start, len, advice) like SYS_madvise;
    clone(entry, stack, flags, argument, parent_id, tls, child_id) like SYS_clone from 2;
    _Fork() like SYS_clone3;
    unshare(flags) like SYS_unshare;
    setns(fd, kind) like SYS_setns;
    chroot(path) like SYS_chroot;
    capset(header, data) like SYS_capset;
    setuid(user) like SYS_setuid;
    seteuid(user) like SYS_setresuid;
    setreuid(real, effective) like SYS_setreuid;
    setresuid(real, effective, saved) like SYS_setresuid;
    setgid(group) like SYS_setgid;
    setegid(group) like SYS_setresgid;
    setregid(real, effective) like SYS_setregid;
    setresgid(real, effective, saved) like SYS_setresgid;
    setgroups(count, groups) like SYS_setgroups;
    initgroups(user, group) like SYS_setgroups;
    vmsplice(fd, buffers, count, flags) like SYS_vmsplice;
    prctl(option, a, b, c, d) like SYS_prctl;
    setrlimit(resource, new) like SYS_setrlimit;
    setrlimit64(resource, new) like SYS_setrlimit;
    prlimit(process, resource, new, old) like SYS_prlimit64;
    prlimit64(process, resource, new, old) like SYS_prlimit64;
    sigignore(number) like SYS_rt_sigaction;
    siginterrupt(number, interrupts) like SYS_rt_sigaction;
}

exports! {
    fn syscall(call: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> c_long = |real| {
        let narrow = |result: c_long| c_int::try_from(result).unwrap_or(-1);
        files::around(call, [a, b, c, d, e], || match call {
            libc::SYS_close => close_with(int(a), || narrow(real())).into(),
            libc::SYS_close_range => {
                let next = next!(syscall: fn(c_long, ...) -> c_long);
                let close = |first, last| narrow(next(call, first as usize, last as usize, c));
                hidden::close_visible(int(a).cast_unsigned(), int(b).cast_unsigned(), close).into()
            }
            #[cfg(target_arch = "x86_64")]
            libc::SYS_dup2 => duplicate_with(int(a), int(b), || narrow(real())).into(),
            libc::SYS_dup3 => duplicate_with(int(a), int(b), || narrow(real())).into(),
            _ => hook_for(call, &[a, b, c]).around(&[a, b, c], real),
        })
    };
}
