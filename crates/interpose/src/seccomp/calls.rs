//! The system calls that each part of tasio makes on its own account.
//!
//! Each is listed with arguments that make it fail or do nothing. Where filters often look at an argument,
//! such as a socket's family or a request's number, that one is real.

use std::ffi::c_long;

/// A system call, as it is tried.
#[derive(Debug)]
pub struct Call {
    name: &'static str,
    pub(super) number: c_long,
    pub(super) arguments: &'static [usize],
}

impl Call {
    /// Its name in the manual.
    pub fn name(&self) -> &'static str {
        self.name.trim_start_matches("SYS_")
    }

    /// Its number on this processor.
    pub fn number(&self) -> c_long {
        self.number
    }
}

/// No descriptor, process or address has this value. It is the first argument of a call that lists none.
const BAD: isize = -1;

macro_rules! call {
    ($name:ident) => {
        call!($name(BAD))
    };
    ($name:ident($($argument:expr),*)) => {
        Call { name: stringify!($name), number: libc::$name, arguments: &[$($argument as usize),*] }
    };
}

/// A list of calls. Those after `x86_64:` have successors that other processors use instead.
macro_rules! calls {
    ($($name:ident $(($($argument:expr),*))?),* $(; x86_64: $($old:ident $(($($old_argument:expr),*))?),*)?) => {
        &[
            $(call!($name $(($($argument),*))?),)*
            $($(#[cfg(target_arch = "x86_64")] call!($old $(($($old_argument),*))?),)*)?
        ]
    };
}

/// Those of every part: memory, descriptors and the report.
pub static COMMON: &[Call] = calls! {
    SYS_close, SYS_fcntl(BAD, libc::F_DUPFD_CLOEXEC), SYS_fstat, SYS_getpid, SYS_mmap, SYS_mprotect,
    SYS_mremap, SYS_munmap, SYS_newfstatat, SYS_openat, SYS_prlimit64(0, libc::RLIMIT_NOFILE), SYS_read,
    SYS_write;
    x86_64: SYS_open
};

/// Those with which `tasio run` examines the program, and finds or unpacks the libraries.
pub static COMMAND: &[Call] = calls! {
    SYS_faccessat, SYS_faccessat2, SYS_fchmod, SYS_fgetxattr, SYS_getcwd, SYS_getegid, SYS_geteuid,
    SYS_getgid, SYS_getrandom, SYS_getuid, SYS_lseek, SYS_pread64, SYS_readlinkat, SYS_renameat, SYS_statfs,
    SYS_statx;
    x86_64: SYS_access, SYS_chmod, SYS_mkdir, SYS_readlink, SYS_unlink
};

const FIONREAD: u32 = 0x541b;

/// The request with which `rustix` finds the vDSO.
const PR_GET_AUXV: i32 = 0x4155_5856;

/// Those of `libtasio_sock.so`, and of finding a service.
pub static SOCKETS: &[Call] = calls! {
    SYS_accept4, SYS_clock_gettime, SYS_connect, SYS_dup3, SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait, SYS_epoll_pwait2,
    SYS_eventfd2, SYS_fcntl(BAD, libc::F_GET_SEALS), SYS_fcntl(BAD, libc::F_GETLK),
    SYS_fcntl(BAD, libc::F_OFD_SETLK), SYS_flock, SYS_futex(BAD, libc::FUTEX_WAIT),
    SYS_futex(BAD, libc::FUTEX_WAKE_OP | libc::FUTEX_PRIVATE_FLAG), SYS_getcpu, SYS_getcwd, SYS_getdents64,
    SYS_geteuid, SYS_getpeername, SYS_getsockname, SYS_getsockopt, SYS_ioctl(BAD, FIONREAD),
    SYS_madvise(BAD, 0, libc::MADV_DONTDUMP), SYS_madvise(BAD, 0, libc::MADV_NOHUGEPAGE),
    SYS_madvise(BAD, 0, libc::MADV_REMOVE),
    SYS_prctl(libc::PR_GET_SECCOMP), SYS_ppoll(BAD, 1), SYS_prctl(PR_GET_AUXV), SYS_pread64,
    SYS_preadv2, SYS_pwritev2, SYS_readlinkat, SYS_recvmsg, SYS_rt_sigaction, SYS_rt_sigprocmask,
    SYS_sched_yield, SYS_sendmsg, SYS_sendto, SYS_setsockopt, SYS_shutdown,
    SYS_socket(libc::AF_NETLINK, libc::SOCK_RAW), SYS_socket(libc::AF_UNIX, libc::SOCK_SEQPACKET),
    SYS_socketpair(libc::AF_UNIX, libc::SOCK_SEQPACKET),
    SYS_tgkill
};

/// A request of userfaultfd's.
const UFFDIO_COPY: u32 = 0xc028_aa03;

/// Those of `libtasio_zio.so`, with its log and the blobs that are made of its originals.
pub static ZIO: &[Call] = calls! {
    SYS_clock_gettime, SYS_clock_nanosleep, SYS_clone(libc::CLONE_THREAD), SYS_close_range, SYS_fallocate,
    SYS_fcntl(BAD, libc::F_ADD_SEALS), SYS_fcntl(BAD, libc::F_OFD_GETLK), SYS_fdatasync, SYS_flock,
    SYS_fstatfs, SYS_fsync, SYS_ftruncate,
    SYS_futex(BAD, libc::FUTEX_WAIT), SYS_getrandom, SYS_gettid, SYS_ioctl(BAD, UFFDIO_COPY),
    SYS_kill(i32::MAX), SYS_linkat, SYS_lseek, SYS_madvise(BAD, 0, libc::MADV_DONTNEED),
    SYS_mincore, SYS_memfd_create, SYS_msync, SYS_nanosleep, SYS_openat2, SYS_pidfd_getfd, SYS_pidfd_open, SYS_prctl(PR_GET_AUXV),
    SYS_prctl(libc::PR_GET_SECCOMP), SYS_prctl(libc::PR_SET_NAME), SYS_pread64, SYS_preadv,
    SYS_process_vm_readv, SYS_pselect6, SYS_pwrite64, SYS_pwritev, SYS_readlinkat, SYS_readv,
    SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_tgsigqueueinfo, SYS_sched_yield, SYS_sendmsg,
    SYS_sigaltstack, SYS_tgkill, SYS_uname, SYS_unlinkat, SYS_userfaultfd, SYS_waitid, SYS_writev
};

/// Those with which a process takes part in `tasio run --summary`.
pub static SUMMARY: &[Call] = calls! {
    SYS_bind, SYS_connect, SYS_fallocate, SYS_geteuid, SYS_ppoll(BAD, 1), SYS_setsockopt,
    SYS_socket(libc::AF_UNIX, libc::SOCK_DGRAM), SYS_unlinkat;
    x86_64: SYS_unlink
};

/// Those that it takes, beyond the command's and the socket library's, to start and be a service with no
/// device or the summary's helper.
pub static DAEMON: &[Call] = calls! {
    SYS_bind, SYS_chdir, SYS_clock_nanosleep, SYS_clone(libc::CLONE_THREAD), SYS_clone3, SYS_close_range,
    SYS_epoll_create1, SYS_fallocate, SYS_ftruncate, SYS_gettid, SYS_listen,
    SYS_madvise(BAD, 0, libc::MADV_REMOVE), SYS_memfd_create, SYS_pidfd_open, SYS_pipe2,
    SYS_prctl(libc::PR_GET_CHILD_SUBREAPER), SYS_prctl(libc::PR_SET_CHILD_SUBREAPER),
    SYS_prctl(libc::PR_SET_NAME), SYS_recvfrom, SYS_sched_getaffinity, SYS_sched_setaffinity, SYS_setsid,
    SYS_socket(libc::AF_INET, libc::SOCK_STREAM);
    x86_64: SYS_dup2
};
