//! System calls that bypass libc, and leave `errno` alone.

use std::arch::asm;
use std::ffi::c_long;

use rustix::io::Errno;

/// Makes a system call, with each argument as a word. It is unsafe, as the call is.
#[macro_export]
macro_rules! syscall {
    ($number:ident $(, $argument:expr)*) => {
        $crate::raw::syscall(libc::$number, &[$($argument as usize),*])
    };
}

/// Makes a system call. Arguments that are not given are zero.
///
/// # Safety
/// As the system call.
#[inline]
pub unsafe fn syscall(number: c_long, arguments: &[usize]) -> Result<usize, Errno> {
    let [a, b, c, d, e, f] = std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0));
    let result: isize;
    // SAFETY: this is the kernel's calling convention, and the caller answers for the call itself.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("syscall", inlateout("rax") number => result, in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d,
            in("r8") e, in("r9") f, lateout("rcx") _, lateout("r11") _, options(nostack));
        #[cfg(target_arch = "aarch64")]
        asm!("svc 0", in("x8") number, inlateout("x0") a => result, in("x1") b, in("x2") c, in("x3") d,
            in("x4") e, in("x5") f, options(nostack));
    }
    usize::try_from(result).map_err(|_| i32::try_from(-result).map_or(Errno::INVAL, Errno::from_raw_os_error))
}
