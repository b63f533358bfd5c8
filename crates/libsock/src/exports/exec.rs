//! Running another program, in this process or a new one.

use std::ffi::{c_char, c_int};

use libc::AT_FDCWD;
use tasio_interpose::{before, next};

use crate::following::Program::{At, Named};
use crate::following::{Strings, with_libraries};
use crate::{entry, fd_passing, table};

unsafe extern "C" {
    static environ: Strings;
}

pub(super) fn before_exec() {
    if table::end() != 0 {
        entry::inside(fd_passing::before_exec);
    }
}

fn before_spawn() {
    if table::end() != 0 {
        entry::inside(fd_passing::before_spawn);
    }
}

/// Declares a function that does what `execv` or `execvp` does.
macro_rules! with_own_environment {
    ($name:ident, $plain:ident, $with_environment:ident, $program:expr) => {
        unsafe extern "C" fn $name(path: *const c_char, arguments: Strings) -> c_int {
            before_exec();
            // SAFETY: these are the signatures, and the program's own arguments.
            unsafe {
                let run = |new| next!($with_environment: fn(*const c_char, Strings, Strings) -> c_int)(path, arguments, new);
                with_libraries($program(path), environ, &run)
                    .unwrap_or_else(|| next!($plain: fn(*const c_char, Strings) -> c_int)(path, arguments))
            }
        }
    };
}

with_own_environment!(run_path, execv, execve, |path| At(AT_FDCWD, path));
with_own_environment!(run_named, execvp, execvpe, Named);

unsafe fn run_path_with(path: *const c_char, arguments: Strings, environment: Strings) -> c_int {
    before_exec();
    // SAFETY: this is its signature, and these are the program's own arguments.
    unsafe {
        let run = |new| next!(execve: fn(*const c_char, Strings, Strings) -> c_int)(path, arguments, new);
        with_libraries(At(AT_FDCWD, path), environment, &run).unwrap_or_else(|| run(environment))
    }
}

/// `execle`, whose environment follows the null that ends its arguments.
unsafe extern "C" fn run_path_with_last(path: *const c_char, arguments: Strings) -> c_int {
    // SAFETY: the program has passed both.
    unsafe {
        let count = (0..).take_while(|&index| !(*arguments.add(index)).is_null()).count();
        run_path_with(path, arguments, (*arguments.add(count + 1)).cast())
    }
}

/// Declares exports that take a path and any number of pointers. Those in registers are put just below those on the stack,
/// which makes them one array for the function named.
macro_rules! listed {
    ($($name:ident => $with_array:ident),*) => {$(
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!(
                "pop r11",
                ".irp register, r9, r8, rcx, rdx, rsi", "push \\register", ".endr",
                "mov rsi, rsp",
                "push r11", "call {with_array}", "pop r11",
                "add rsp, 40",
                "push r11", "ret",
                with_array = sym $with_array,
            );
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!(
                "stp x29, x30, [sp, #-80]!",
                "str x1, [sp, #24]", "stp x2, x3, [sp, #32]", "stp x4, x5, [sp, #48]", "stp x6, x7, [sp, #64]",
                "add x1, sp, #24",
                "bl {with_array}",
                "ldp x29, x30, [sp], #80",
                "ret",
                with_array = sym $with_array,
            );
        }
    )*};
}

listed!(execl => run_path, execlp => run_named, execle => run_path_with_last);
before!(|_| before_spawn() => system, popen);

exports! {
    fn execv(path: *const c_char, arguments: Strings) -> c_int = |real| run_path(path, arguments);

    fn execvp(name: *const c_char, arguments: Strings) -> c_int = |real| run_named(name, arguments);

    fn execve(path: *const c_char, arguments: Strings, environment: Strings) -> c_int =
        |real| run_path_with(path, arguments, environment);

    fn execvpe(name: *const c_char, arguments: Strings, environment: Strings) -> c_int = |real, next| {
        before_exec();
        with_libraries(Named(name), environment, &|new| next(name, arguments, new)).unwrap_or_else(real)
    };

    fn fexecve(file: c_int, arguments: Strings, environment: Strings) -> c_int = |real, next| {
        before_exec();
        with_libraries(At(file, c"".as_ptr()), environment, &|new| next(file, arguments, new)).unwrap_or_else(real)
    };

    fn execveat(directory: c_int, path: *const c_char, arguments: Strings, environment: Strings, flags: c_int) -> c_int = |real, next| {
        before_exec();
        let run = |new| next(directory, path, arguments, new, flags);
        with_libraries(At(directory, path), environment, &run).unwrap_or_else(real)
    };

    fn posix_spawn | pidfd_spawn(child: usize, path: *const c_char, actions: usize, settings: usize, arguments: Strings, environment: Strings) -> c_int = |real, next| {
        before_spawn();
        let run = |new| next(child, path, actions, settings, arguments, new);
        with_libraries(At(AT_FDCWD, path), environment, &run).unwrap_or_else(real)
    };

    fn posix_spawnp | pidfd_spawnp(child: usize, name: *const c_char, actions: usize, settings: usize, arguments: Strings, environment: Strings) -> c_int = |real, next| {
        before_spawn();
        let run = |new| next(child, name, actions, settings, arguments, new);
        with_libraries(Named(name), environment, &run).unwrap_or_else(real)
    };
}
