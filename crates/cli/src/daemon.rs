//! Starts this command again, as a process that the program of `tasio run` cannot notice.
//!
//! `tasio run` becomes the program, which would inherit any child, zombie or pending `SIGCHLD`. A program that waits
//! for all its children would then never end.

use std::ffi::c_ulong;
use std::io;
use std::mem::MaybeUninit;
use std::process::{Command, Stdio};

use rustix::process::{child_subreaper, getpid, set_child_subreaper};
use rustix::thread::{CpuSet, sched_setaffinity};
use tasio_interpose::seccomp::calls;

use crate::{executable, sandbox};

/// It is set for a program that is pid 1, which would also adopt what its descendants start.
pub(crate) const UNDER_INIT_VARIABLE: &str = "TASIO_UNDER_INIT";

/// Starts the command, with nothing of this process's but what `prepare` gives it. The process must have one thread.
pub(crate) fn spawn(prepare: impl FnOnce(&mut Command) -> &mut Command) -> io::Result<()> {
    check_permitted()?;
    if getpid().is_init() || std::env::var_os(UNDER_INIT_VARIABLE).is_some() {
        let cause = "the program is pid 1, or under one that is, which would become its parent";
        return Err(io::Error::other(cause));
    }
    check_children_share_namespace()?;
    let mut command = Command::new(executable::path()?);
    command.env_clear().current_dir("/").stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    prepare(&mut command);
    // A subreaper would adopt the orphan.
    let reaper = child_subreaper()?;
    set_child_subreaper(None)?;
    let spawned = in_silent_child(|| detach().and_then(|()| command.spawn().map(drop)));
    set_child_subreaper(reaper)?;
    spawned
}

/// The process inherits this one's seccomp filters, and other programs may come to depend on it.
pub(crate) fn check_permitted() -> io::Result<()> {
    sandbox::permits(&[calls::SOCKETS, calls::DAEMON]).map_err(io::Error::other)
}

/// After `unshare(CLONE_NEWPID)` the first child is the new namespace's init, and once that has exited the program
/// could never fork. Linux refuses such a process a thread, which shows this state without `/proc`.
pub(crate) fn check_children_share_namespace() -> io::Result<()> {
    let is_shared =
        match ["pid", "pid_for_children"].map(|name| std::fs::read_link(format!("/proc/self/ns/{name}"))) {
            [Ok(own), children] => children.is_ok_and(|children| children == own),
            _ => std::thread::Builder::new().spawn(|| ())?.join().is_ok(),
        };
    let cause = "the program's children start in another pid namespace";
    if is_shared { Ok(()) } else { Err(io::Error::other(cause)) }
}

/// Runs `work` in a child whose exit raises no signal, and reaps it.
fn in_silent_child(work: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    const NONE: c_ulong = 0;
    // SAFETY: with no flags this is `fork` without an exit signal. The process has one thread, so the child finds
    // no lock held, and it never returns from this function.
    let child = match unsafe { libc::syscall(libc::SYS_clone, NONE, NONE, NONE, NONE, NONE) } {
        -1 => return Err(io::Error::last_os_error()),
        0 => {
            let status = work().map_or_else(|error| error.raw_os_error().unwrap_or(libc::EINVAL), |()| 0);
            // SAFETY: it only ends the child.
            unsafe { libc::_exit(status) }
        }
        child => libc::pid_t::try_from(child).map_err(io::Error::other)?,
    };
    let mut status = 0;
    // SAFETY: the pointer is to an integer.
    while unsafe { libc::waitpid(child, &mut status, libc::__WALL) } == -1 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    match libc::WIFEXITED(status).then(|| libc::WEXITSTATUS(status)) {
        Some(0) => Ok(()),
        Some(errno) => Err(io::Error::from_raw_os_error(errno)),
        None => Err(io::Error::other("a signal ended the process that was starting it")),
    }
}

/// Leaves the caller's session, CPUs, blocked signals and descriptors behind.
fn detach() -> io::Result<()> {
    rustix::process::setsid()?;
    let mut everywhere = CpuSet::new();
    for cpu in 0..CpuSet::MAX_CPU {
        everywhere.set(cpu);
    }
    // Where this is forbidden, the caller's CPUs will do.
    let _ = sched_setaffinity(None, &everywhere);
    let mut no_signals = MaybeUninit::uninit();
    // SAFETY: the set is filled before it is read. `close_range` only sets close-on-exec flags.
    let marked = unsafe {
        libc::sigemptyset(no_signals.as_mut_ptr());
        libc::sigprocmask(libc::SIG_SETMASK, no_signals.as_ptr(), std::ptr::null_mut());
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC)
    };
    if marked == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
