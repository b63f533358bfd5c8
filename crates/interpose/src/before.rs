//! Exported functions that cannot call the function behind them.

/// Declares exports that run a hook and then jump to the next definition with every argument as it was.
/// That suits functions with any number of arguments, and `vfork`, which must return by itself.
///
/// The hook is a `fn(usize)`, and is given the first argument.
#[macro_export]
macro_rules! before {
    ($hook:expr => $($name:ident),*) => {$(
        const _: () = {
            extern "C" fn hook(first: usize) -> usize {
                let hook: fn(usize) = $hook;
                hook(first);
                $crate::next!($name: fn()) as usize
            }

            #[unsafe(no_mangle)]
            #[unsafe(naked)]
            unsafe extern "C" fn $name() {
                #[cfg(target_arch = "x86_64")]
                std::arch::naked_asm!(
                    ".irp register, rdi, rsi, rdx, rcx, r8, r9, rax", "push \\register", ".endr",
                    "sub rsp, 128",
                    ".irp n, 0, 1, 2, 3, 4, 5, 6, 7", "movups [rsp + 16 * \\n], xmm\\n", ".endr",
                    "call {hook}",
                    "mov r11, rax",
                    ".irp n, 0, 1, 2, 3, 4, 5, 6, 7", "movups xmm\\n, [rsp + 16 * \\n]", ".endr",
                    "add rsp, 128",
                    ".irp register, rax, r9, r8, rcx, rdx, rsi, rdi", "pop \\register", ".endr",
                    "jmp r11",
                    hook = sym hook,
                );
                #[cfg(target_arch = "aarch64")]
                std::arch::naked_asm!(
                    "stp x29, x30, [sp, #-208]!",
                    "stp x0, x1, [sp, #16]", "stp x2, x3, [sp, #32]", "stp x4, x5, [sp, #48]", "stp x6, x7, [sp, #64]",
                    "stp q0, q1, [sp, #80]", "stp q2, q3, [sp, #112]", "stp q4, q5, [sp, #144]", "stp q6, q7, [sp, #176]",
                    "bl {hook}",
                    "mov x16, x0",
                    "ldp x0, x1, [sp, #16]", "ldp x2, x3, [sp, #32]", "ldp x4, x5, [sp, #48]", "ldp x6, x7, [sp, #64]",
                    "ldp q0, q1, [sp, #80]", "ldp q2, q3, [sp, #112]", "ldp q4, q5, [sp, #144]", "ldp q6, q7, [sp, #176]",
                    "ldp x29, x30, [sp], #208",
                    "br x16",
                    hook = sym hook,
                );
            }
        };
    )*};
}
