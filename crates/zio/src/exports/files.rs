//! The calls that could find a logged file short, by name and through `syscall`. Without `--persist` they
//! go straight on.
//!
//! As in `pause_hooks`, each function takes machine words and hands on as many as any call can have.

use std::ffi::{c_int, c_long};

use libc::AT_FDCWD;
use rustix::io::Errno;
use tasio_interpose::{before, errno, next};

use super::arguments::int;
use crate::engine;
use crate::persist::{self, Target};

/// What a call does to files.
#[derive(Clone, Copy)]
enum Effect {
    None,
    /// It reads one, or its status.
    Read(Target),
    /// It does something that the log does not model.
    Change(Target),
    /// It does so to two files.
    ChangeBoth(Target, Target),
    /// It reads the first and writes the second.
    Transfer(Target, Target),
    /// Others will expect the whole file afterwards. The call is made even if the file cannot be made whole.
    Close(Target),
    /// It takes, changes or gives up a lock.
    Lock(c_int),
    Seek(c_int),
    Sync(c_int),
    /// It makes a process.
    Spawn,
    /// The log's thread must not be running.
    CloseLog,
    /// From now on files may be used without a call into zIO, or be out of reach.
    Retire,
}

use Effect::{Change, ChangeBoth, Close, CloseLog, Lock, Read, Retire, Seek, Spawn, Transfer};
use Target::Everything;

fn fd(word: usize) -> Target {
    Target::Descriptor(int(word))
}

fn path(path: usize) -> Target {
    Target::Path(AT_FDCWD, path)
}

fn at(directory: usize, path: usize) -> Target {
    Target::Path(int(directory), path)
}

fn for_fcntl(target: usize, command: usize) -> Effect {
    match int(command) {
        libc::F_GETFD | libc::F_SETFD | libc::F_GETFL => Effect::None,
        libc::F_SETLK | libc::F_SETLKW | libc::F_OFD_SETLK | libc::F_OFD_SETLKW | libc::F_SETLEASE
            if persist::is_named_file(int(target)) =>
        {
            Lock(int(target))
        }
        _ => Change(fd(target)),
    }
}

/// Requests that share extents between files, or that freeze a file system, act on more than their descriptor.
fn for_ioctl(target: usize, request: usize) -> Effect {
    const CLONES: usize = 0x94;
    const XFS: usize = 0x58;
    if matches!(request >> 8 & 0xff, CLONES | XFS) { Change(Everything) } else { Change(fd(target)) }
}

fn for_mmap(flags: usize, source: usize) -> Effect {
    if int(flags) & libc::MAP_ANONYMOUS == 0 { Change(fd(source)) } else { Effect::None }
}

impl Effect {
    /// Makes `call`, unless a file cannot be made whole for it.
    fn around(self, call: impl FnOnce() -> usize) -> Result<usize, Errno> {
        let _busy = match self {
            Self::None => [None, None],
            Read(target) => persist::before_read(target).map(|()| [None, None])?,
            Change(Everything) => [persist::before_any_change(), None],
            Change(target) => [persist::before_change(target)?, None],
            ChangeBoth(first, second) => [persist::before_change(first)?, persist::before_change(second)?],
            Transfer(from, to) => {
                [persist::before_read(from).and_then(|()| persist::before_change(to))?, None]
            }
            Lock(fd) => [persist::before_lock(fd), None],
            Close(target) => {
                if let Target::Descriptor(fd) = target {
                    persist::before_close(fd);
                }
                let released = persist::release(target);
                let result = call();
                return if matches!(target, Everything) { Ok(result) } else { released.map(|()| result) };
            }
            Seek(fd) => return persist::seek(fd, call),
            Self::Sync(fd) if persist::sync(fd)? => return Ok(0),
            Self::Sync(_) => [None, None],
            Spawn => [Some(persist::before_spawn()), None],
            CloseLog => [Some(persist::close_log()), None],
            Retire => {
                persist::finish();
                [None, None]
            }
        };
        Ok(call())
    }
}

fn minus_one(error: Errno) -> usize {
    errno::fail::<isize>(error).cast_unsigned()
}

fn error_number(error: Errno) -> usize {
    error.raw_os_error().cast_unsigned() as usize
}

/// Each row gives an effect as a function of a call's arguments, the functions that are exported for it, and the
/// system calls that have it. Those after a second semicolon are older ones, which only x86-64 has.
macro_rules! calls {
    ($(
        |$arguments:pat_param| $effect:expr $(, else $failure:ident)?
            => [$($name:ident)+; $($call:ident)* $(; $($old:ident)*)?];
    )*) => {
        $(const _: () = {
            #[inline(never)]
            fn with_effect($arguments: [usize; 5], call: &dyn Fn() -> usize) -> usize {
                $effect.around(call).unwrap_or_else([$($failure,)? minus_one][0])
            }
            exports!($($name)+);
        };)*

        fn effect_of(call: c_long, arguments: [usize; 5]) -> Effect {
            match (call, arguments) {
                $(
                    $((libc::$call, $arguments) => $effect,)*
                    $($(#[cfg(target_arch = "x86_64")] (libc::$old, $arguments) => $effect,)*)?
                )*
                // The function of this name is exported with the other calls on descriptors.
                (libc::SYS_close_range, _) => Close(Everything),
                _ => Effect::None,
            }
        }
    };
}

macro_rules! exports {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> usize {
            #[inline(never)]
            unsafe extern "C-unwind" fn persisting(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> usize {
                // SAFETY: the program's arguments.
                with_effect([a, b, c, d, e], &|| unsafe { next()(a, b, c, d, e, f) })
            }
            #[inline(always)]
            fn next() -> Function {
                next!($name: fn(usize, usize, usize, usize, usize, usize) -> usize)
            }
            engine::restore_spans_in_child();
            // SAFETY: the program's arguments.
            unsafe { if persist::is_on() { persisting(a, b, c, d, e, f) } else { next()(a, b, c, d, e, f) } }
        }
    )*};
}

type Function = unsafe extern "C-unwind" fn(usize, usize, usize, usize, usize, usize) -> usize;

calls! {
    |[a, ..]| Read(fd(a)) => [fstat fstat64 __read __pread64 readahead sync_file_range;
        SYS_fstat SYS_read SYS_readv SYS_pread64 SYS_preadv SYS_preadv2 SYS_readahead; SYS_sync_file_range];
    |[_, b, ..]| Read(fd(b)) => [__fxstat __fxstat64;];
    |[a, ..]| Read(path(a)) => [stat stat64 lstat lstat64; ; SYS_stat SYS_lstat];
    |[_, b, ..]| Read(path(b)) => [__xstat __xstat64 __lxstat __lxstat64;];
    |[a, b, ..]| Read(at(a, b)) => [fstatat fstatat64 statx; SYS_newfstatat SYS_statx];
    |[_, b, c, ..]| Read(at(b, c)) => [__fxstatat __fxstatat64;];
    |[a, ..]| Seek(int(a)) => [lseek lseek64 __lseek; SYS_lseek];
    |[a, ..]| Effect::Sync(int(a)) => [fsync fdatasync; SYS_fsync SYS_fdatasync];

    |[a, ..]| Change(fd(a)) => [
        __write __pwrite64 ftruncate ftruncate64 fallocate fallocate64 dup
        fchmod fchown futimens futimes fsetxattr fremovexattr vdprintf __vdprintf_chk;
        SYS_write SYS_writev SYS_pwrite64 SYS_pwritev SYS_pwritev2 SYS_ftruncate SYS_fallocate SYS_dup
        SYS_fchmod SYS_fchown SYS_fsetxattr SYS_fremovexattr];
    |[a, ..]| Change(fd(a)), else error_number => [posix_fallocate posix_fallocate64;];
    |[_, _, c, ..]| Change(fd(c)) => [backtrace_symbols_fd;];
    |[a, ..]| Change(path(a)) => [
        open open64 __open __open64 __open_2 __open64_2 creat creat64 truncate truncate64 link unlink remove
        chmod lchmod chown lchown utime utimes lutimes setxattr lsetxattr removexattr lremovexattr;
        SYS_truncate SYS_setxattr SYS_lsetxattr SYS_removexattr SYS_lremovexattr;
        SYS_open SYS_creat SYS_link SYS_unlink SYS_chmod SYS_chown SYS_lchown SYS_utime SYS_utimes];
    |[a, b, ..]| Change(at(a, b)) => [
        openat openat64 __openat_2 __openat64_2 linkat unlinkat fchmodat fchownat utimensat futimesat;
        SYS_openat SYS_openat2 SYS_linkat SYS_unlinkat SYS_fchmodat SYS_fchownat SYS_utimensat; SYS_futimesat];
    |[a, b, ..]| ChangeBoth(Target::Tree(AT_FDCWD, a), Target::Tree(AT_FDCWD, b)) => [rename; ; SYS_rename];
    |[a, b, c, d, ..]| ChangeBoth(Target::Tree(int(a), b), Target::Tree(int(c), d)) => [
        renameat renameat2; SYS_renameat2; SYS_renameat];
    |[a, b, ..]| ChangeBoth(fd(a), fd(b)) => [__dup2; SYS_dup3; SYS_dup2];
    // These walk directories from inside libc, or name files in ways of their own.
    |_| Change(Everything) => [
        ftw ftw64 nftw nftw64 fts_read fts64_read fts_children fts64_children open_by_handle_at mount umount umount2;
        SYS_open_by_handle_at SYS_mount SYS_umount2];
    |[a, ..]| Lock(int(a)) => [flock lockf lockf64; SYS_flock];
    |[a, b, ..]| for_fcntl(a, b) => [fcntl fcntl64 __fcntl; SYS_fcntl];
    |[a, b, ..]| for_ioctl(a, b) => [ioctl; SYS_ioctl];
    |[_, _, _, d, e]| for_mmap(d, e) => [mmap mmap64; SYS_mmap];

    |[a, b, ..]| Transfer(fd(b), fd(a)) => [sendfile sendfile64; ; SYS_sendfile];
    |[a, _, c, ..]| Transfer(fd(a), fd(c)) => [splice copy_file_range; SYS_splice SYS_copy_file_range];
    |[a, ..]| Close(fd(a)) => [__close; SYS_close];

    |_| Spawn => [posix_spawn posix_spawnp system popen wordexp;];
    // `daemon` ends its caller from inside libc.
    |_| CloseLog => [daemon;];
    |_| Retire => [
        aio_read aio_read64 aio_write aio_write64 aio_fsync aio_fsync64 lio_listio lio_listio64;
        SYS_io_setup SYS_io_uring_setup SYS_exit_group];
}

/// Makes the system call `number` with `call`, after whatever its effect needs.
#[inline]
pub(super) fn around(number: c_long, arguments: [usize; 5], call: impl FnOnce() -> c_long) -> c_long {
    if !persist::is_on() {
        return call();
    }
    if matches!(number, libc::SYS_execve | libc::SYS_execveat) {
        before_exec(0);
    }
    let call = || isize::try_from(call()).unwrap_or(-1).cast_unsigned();
    effect_of(number, arguments).around(call).unwrap_or_else(minus_one).cast_signed() as c_long
}

/// The same, for a function that returns an `int`.
#[inline]
pub(super) fn like(number: c_long, [a, b]: [c_int; 2], call: impl FnOnce() -> c_int) -> c_int {
    let words = [a, b, 0, 0, 0].map(|word| word.cast_unsigned() as usize);
    c_int::try_from(around(number, words, || call().into())).unwrap_or(-1)
}

fn before_exec(_: usize) {
    engine::restore_spans_in_child();
    if persist::is_on() {
        persist::try_release(Everything);
        drop(persist::close_log());
    }
}

before!(before_exec => execve, execveat, fexecve, execv, execvp, execvpe, execl, execlp, execle);
before!(|_| if persist::is_on() { drop(persist::before_spawn()) } => vfork, __vfork, pidfd_spawn, pidfd_spawnp);
before!(|target| if persist::is_on() { persist::try_release(fd(target)) } => dprintf, __dprintf_chk);
