//! libc's `syscall`, through which programs make the same calls by number.

use std::ffi::{c_int, c_long};

use tasio_interpose::Guard;

use super::{data, descriptors, process, readiness, sockets};
use crate::buffers::is_plausible;
use crate::client::CLIENT;
use crate::submission_queue::Parameters;
use crate::{entry, io_uring};

/// Converts a register to the type of an exported function's argument, as C would.
trait Word {
    fn from_word(word: usize) -> Self;
}

macro_rules! words {
    ($($type:ty),*) => {$(
        impl Word for $type {
            #[allow(clippy::cast_possible_truncation, reason = "the kernel ignores the rest too")]
            fn from_word(word: usize) -> Self {
                word as Self
            }
        }
    )*};
}
words!(i32, u32, i64, u64, usize);

impl<T> Word for *const T {
    fn from_word(word: usize) -> Self {
        std::ptr::with_exposed_provenance(word)
    }
}

impl<T> Word for *mut T {
    fn from_word(word: usize) -> Self {
        std::ptr::with_exposed_provenance_mut(word)
    }
}

/// `pselect`, with the mask behind a pointer to it and its size.
///
/// # Safety
/// As the system call.
unsafe fn pselect6(
    count: c_int,
    read: *mut libc::fd_set,
    write: *mut libc::fd_set,
    except: *mut libc::fd_set,
    time: *const libc::timespec,
    mask: *const *const libc::sigset_t,
) -> c_int {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        readiness::pselect(count, read, write, except, time, mask.as_ref().copied().unwrap_or_default())
    }
}

/// Makes the call through the exported function of the same name, if there is one.
///
/// # Safety
/// As the system call.
unsafe fn call_export(number: c_long, [a, b, c, d, e, f]: [usize; 6]) -> Option<c_long> {
    macro_rules! dispatch {
        ($($(#[$only:meta])? $number:ident => $($path:ident)::+($($word:ident),*),)*) => {
            match number {
                // SAFETY: each function takes the same arguments as its system call.
                $($(#[$only])? libc::$number => Some(unsafe { $($path)::+($(Word::from_word($word)),*) } as c_long),)*
                _ => None,
            }
        };
    }
    dispatch! {
        SYS_read => data::read(a, b, c),
        SYS_readv => data::readv(a, b, c),
        SYS_preadv2 => data::preadv2(a, b, c, d, f),
        SYS_pwritev2 => data::pwritev2(a, b, c, d, f),
        SYS_pselect6 => pselect6(a, b, c, d, e, f),
        SYS_recvfrom => data::recvfrom(a, b, c, d, e, f),
        SYS_recvmsg => data::recvmsg(a, b, c),
        SYS_recvmmsg => data::recvmmsg(a, b, c, d, e),
        SYS_write => data::write(a, b, c),
        SYS_writev => data::writev(a, b, c),
        SYS_sendto => data::sendto(a, b, c, d, e, f),
        SYS_sendmsg => data::sendmsg(a, b, c),
        SYS_sendmmsg => data::sendmmsg(a, b, c, d),
        SYS_sendfile => data::sendfile(a, b, c, d),
        SYS_splice => data::splice(a, b, c, d, e, f),
        SYS_close => descriptors::close(a),
        SYS_close_range => descriptors::close_range(a, b, c),
        SYS_dup => descriptors::dup(a),
        SYS_dup3 => descriptors::dup3(a, b, c),
        SYS_fcntl => descriptors::fcntl(a, b, c),
        SYS_ioctl => descriptors::ioctl(a, b, c),
        SYS_socket => sockets::socket(a, b, c),
        SYS_bind => sockets::bind(a, b, c),
        SYS_listen => sockets::listen(a, b),
        SYS_connect => sockets::connect(a, b, c),
        SYS_accept => sockets::accept(a, b, c),
        SYS_accept4 => sockets::accept4(a, b, c, d),
        SYS_shutdown => sockets::shutdown(a, b),
        SYS_getsockname => sockets::getsockname(a, b, c),
        SYS_getpeername => sockets::getpeername(a, b, c),
        SYS_getsockopt => sockets::getsockopt(a, b, c, d, e),
        SYS_setsockopt => sockets::setsockopt(a, b, c, d, e),
        SYS_ppoll => readiness::ppoll(a, b, c, d),
        SYS_epoll_create1 => readiness::epoll_create1(a),
        SYS_epoll_ctl => readiness::epoll_ctl(a, b, c, d),
        SYS_epoll_pwait => readiness::epoll_pwait(a, b, c, d, e),
        SYS_epoll_pwait2 => readiness::epoll_pwait2(a, b, c, d, e),
        SYS_prctl => process::prctl(a, b, c, d, e),
        #[cfg(target_arch = "x86_64")] SYS_dup2 => descriptors::dup2(a, b),
        #[cfg(target_arch = "x86_64")] SYS_poll => readiness::poll(a, b, c),
        #[cfg(target_arch = "x86_64")] SYS_select => readiness::select(a, b, c, d, e),
        #[cfg(target_arch = "x86_64")] SYS_epoll_create => readiness::epoll_create(a),
        #[cfg(target_arch = "x86_64")] SYS_epoll_wait => readiness::epoll_wait(a, b, c, d),
    }
}

/// The call's flags for `clone`, if it makes a process that goes on from here with its own memory and descriptors.
///
/// # Safety
/// As the system call.
unsafe fn fork_flags(number: c_long, [first, second, ..]: [usize; 6]) -> Option<c_int> {
    let arguments = <*const u64>::from_word(first);
    let flags = match number {
        #[cfg(target_arch = "x86_64")]
        libc::SYS_fork => Some(0),
        libc::SYS_clone if second == 0 => Some(c_int::from_word(first)),
        // SAFETY: `clone3`'s first argument starts with the flags, and its sixth word is the stack.
        libc::SYS_clone3 if is_plausible(arguments) && second >= 64 => unsafe {
            (arguments.add(5).read() == 0).then(|| arguments.cast::<c_int>().read())
        },
        _ => None,
    };
    flags.filter(|&flags| process::is_fork(flags))
}

/// Leaves to the kernel the sockets that `io_uring_register` is about to put in a ring's own table.
///
/// # Safety
/// As the system call.
unsafe fn before_registering(opcode: u32, argument: usize, count: u32) {
    const FILES: u32 = 2;
    const FILES_UPDATE: u32 = 6;
    let update = <*const [usize; 2]>::from_word(argument);
    // SAFETY: an update has the address of its descriptors in its second word, and there are `count` of them.
    unsafe {
        let files = <*const c_int>::from_word(match opcode {
            FILES => argument,
            FILES_UPDATE if is_plausible(update) => update.read_unaligned()[1],
            _ => 0,
        });
        if is_plausible(files) {
            entry::inside_own_process(|| {
                (0..count as usize).for_each(|index| io_uring::release(files.add(index).read_unaligned()))
            });
        }
    }
}

exports! {
    fn syscall(number: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> c_long = |real| {
        let words = [a, b, c, d, e, f];
        match number {
            _ if number == libc::SYS_futex || Guard::is_held() => {}
            libc::SYS_setuid | libc::SYS_setreuid | libc::SYS_setresuid | libc::SYS_setfsuid | libc::SYS_setgid
            | libc::SYS_setregid | libc::SYS_setresgid | libc::SYS_setfsgid | libc::SYS_setgroups | libc::SYS_capset
            | libc::SYS_chroot | libc::SYS_pivot_root | libc::SYS_unshare | libc::SYS_setns
            | libc::SYS_landlock_restrict_self => process::before_confinement(),
            libc::SYS_execve | libc::SYS_execveat => super::exec::before_exec(),
            libc::SYS_io_uring_setup => {
                entry::inside_own_process(|| CLIENT.note_io_uring());
                let ring = real();
                if let Ok(fd @ 0..) = c_int::try_from(ring) {
                    entry::inside_own_process(|| io_uring::track(fd, <*const Parameters>::from_word(b).read_unaligned()));
                }
                return ring;
            }
            libc::SYS_io_uring_enter => _ = entry::inside_own_process(|| io_uring::before_submitting(c_int::from_word(a), u32::from_word(b))),
            libc::SYS_io_uring_register => before_registering(u32::from_word(b), c, u32::from_word(d)),
            // Strict mode, or a filter that is not just a question.
            libc::SYS_seccomp if a == 0 && b == 0 || a == 1 && c != 0 => process::enter_sandbox(),
            _ => {
                let Some(flags) = fork_flags(number, words) else { return call_export(number, words).unwrap_or_else(real) };
                process::before_clone(flags);
                return process::forking(real);
            }
        }
        real()
    };
}
