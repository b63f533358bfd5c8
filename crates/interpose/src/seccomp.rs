//! Finds out whether an inherited seccomp filter would kill the process for one of tasio's calls.
//!
//! A process cannot read its filters, so a child makes the calls in its place. `tasio run` does that once,
//! and tells the libraries through [`VARIABLE`] how many filters it has tried.

pub mod calls;

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{fmt, ptr};

use rustix::fs::{CWD, OFlags};
use rustix::io::Errno;
use rustix::mm::{self, MapFlags, ProtFlags};

use self::calls::Call;
use crate::mode::Mode;
use crate::{hidden, raw, variable};

/// Holds the number of filters under which the preloaded libraries are known to be safe.
pub const VARIABLE: &CStr = c"TASIO_SECCOMP_CHECKED";

/// Opening and reading a file take only calls that the loader has made already.
fn open(path: &CStr) -> Option<OwnedFd> {
    rustix::fs::openat(CWD, path, OFlags::RDONLY | OFlags::CLOEXEC, rustix::fs::Mode::empty()).ok()
}

/// One of the numbers in `/proc/self/status`.
fn status_field(name: &str) -> Option<u32> {
    let file = open(c"/proc/self/status")?;
    let mut bytes = [0; 4096];
    let len = rustix::io::read(&file, &mut bytes);
    hidden::close(file);
    let value =
        bytes[..len.ok()?].split(|&byte| byte == b'\n').find_map(|line| line.strip_prefix(name.as_bytes()));
    str::from_utf8(value?).ok()?.trim().parse().ok()
}

/// How many filters this process has. Without `/proc`, any number of them counts as one.
pub fn filter_count() -> u32 {
    status_field("Seccomp_filters:").unwrap_or_else(|| {
        // SAFETY: this only asks.
        let mode = unsafe { crate::syscall!(SYS_prctl, libc::PR_GET_SECCOMP) };
        (!matches!(mode, Ok(0) | Err(Errno::INVAL))).into()
    })
}

/// Why some calls may not be made.
#[derive(Clone, Copy, Debug)]
pub enum Forbidden {
    /// The process would not survive this one.
    Call(&'static Call),
    /// No child could be made to try them.
    Untried,
}

impl fmt::Display for Forbidden {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Call(call) => write!(formatter, "a seccomp filter forbids {}", call.name()),
            Self::Untried => {
                formatter.write_str("there is a seccomp filter, and no child can be made to try it")
            }
        }
    }
}

impl std::error::Error for Forbidden {}

/// Has a child make all these calls.
pub fn try_calls(lists: &[&'static [Call]]) -> Result<(), Forbidden> {
    if would_make_init() {
        return Err(Forbidden::Untried);
    }
    let calls = || lists.iter().copied().flatten();
    let size = size_of::<AtomicUsize>();
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: without `MAP_FIXED` nothing is replaced.
    let page = unsafe { mm::mmap_anonymous(ptr::null_mut(), size, access, MapFlags::SHARED) };
    let page = page.map_err(|_| Forbidden::Untried)?;
    // SAFETY: the page is zeroed, and stays mapped until after the last use.
    let survived = unsafe { AtomicUsize::from_ptr(page.cast()) };
    let tried = in_child(|| {
        for call in calls() {
            // SAFETY: each call's arguments make it fail, or change this child alone.
            let _ = unsafe { raw::syscall(call.number, call.arguments) };
            survived.fetch_add(1, Relaxed);
        }
    });
    let fatal = calls().nth(survived.load(Relaxed));
    // SAFETY: the page is ours, and the child has ended.
    let _ = unsafe { mm::munmap(page, size) };
    tried.map_err(|_| Forbidden::Untried)?;
    fatal.map_or(Ok(()), |call| Err(Forbidden::Call(call)))
}

/// After `unshare(CLONE_NEWPID)` the first child is the new namespace's init, and once that has exited the
/// program could never fork.
fn would_make_init() -> bool {
    let identity = |path| {
        let file = open(path)?;
        let status = status_of(file.as_raw_fd());
        hidden::close(file);
        status.map(|status| status.st_ino)
    };
    identity(c"/proc/self/ns/pid") != identity(c"/proc/self/ns/pid_for_children")
}

/// Runs `work` in a child that dumps no core, and whose end sends this process no `SIGCHLD`.
fn in_child(work: impl FnOnce()) -> Result<(), Errno> {
    // SAFETY: with no flags `clone` is `fork`, and the child makes system calls and nothing else.
    unsafe {
        let child = raw::syscall(libc::SYS_clone, &[])?;
        if child == 0 {
            // A limit of one byte stops a dump to a pipe too, where zero would not.
            for limit in [[1u64; 2], [0; 2]] {
                let arguments = [0, libc::RLIMIT_CORE as usize, limit.as_ptr().expose_provenance()];
                if raw::syscall(libc::SYS_prlimit64, &arguments).is_ok() {
                    break;
                }
            }
            work();
            raw::syscall(libc::SYS_exit_group, &[0])?;
        }
        rustix::io::retry_on_intr(|| raw::syscall(libc::SYS_wait4, &[child, 0, libc::__WALL as usize]))
            .map(drop)
    }
}

/// What the filters of a process that is starting let the libraries do.
pub(crate) fn allowed() -> Mode {
    let everything = Mode::REPORT | Mode::SUMMARY | Mode::TCP | Mode::ZIO;
    let filters = filter_count();
    if filters == 0 {
        return everything;
    }
    let checked = variable(VARIABLE).and_then(|count| count.to_str().ok()?.parse().ok());
    // A sandbox that was made under `tasio run` may kill even for the child that would try the calls. That
    // is risked only for a process that may have inherited a connection, which needs the library.
    if checked.is_some_and(|checked| checked != filters) && !has_socket() {
        return Mode::FILTERED;
    }
    let lists = [calls::COMMON, calls::SUMMARY, calls::SOCKETS, calls::ZIO];
    if checked == Some(filters) || try_calls(&lists).is_ok() {
        return Mode::FILTERED | everything;
    }
    let parts = [Mode::REPORT, Mode::SUMMARY, Mode::TCP, Mode::ZIO].into_iter().zip(lists);
    let safe = parts.filter(|(_, own)| try_calls(&[calls::COMMON, own]).is_ok());
    safe.fold(Mode::FILTERED, |mode, (part, _)| mode | part)
}

/// It asks through libc, and so makes the call that the loader has made already. The socket library's own `fstat` would
/// first ask what is being decided here.
fn status_of(fd: RawFd) -> Option<libc::stat> {
    let fstat = crate::next!(fstat: fn(RawFd, *mut libc::stat) -> libc::c_int);
    let mut status = MaybeUninit::uninit();
    // SAFETY: if `fstat` succeeds, it has filled in the structure.
    unsafe { (fstat(fd, status.as_mut_ptr()) == 0).then(|| status.assume_init()) }
}

fn has_socket() -> bool {
    let table_size = status_field("FDSize:").unwrap_or(1024).cast_signed();
    (0..table_size).filter_map(status_of).any(|status| status.st_mode & libc::S_IFMT == libc::S_IFSOCK)
}
