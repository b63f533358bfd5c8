//! The C functions that the library exports. Each converts its arguments, and no more.

/// Declares exported functions. In each body, the closure that it names makes the same call on libc. A
/// library that is not active makes only that call.
///
/// A variadic function is declared with the most arguments that it takes, all of them words, which
/// the ABIs of x86-64 and AArch64 pass alike.
macro_rules! exports {
    ($(fn $($name:ident)|+ ($($arguments:tt)*) -> $returns:ty = |$real:ident| $body:expr;)*) => {
        $(exports!(@each [$($name)+] ($($arguments)*) -> $returns = |$real| $body);)*
    };
    (@each [$($name:ident)+] $arguments:tt -> $returns:ty = |$real:ident| $body:expr) => {
        $(exports!(@one $name $arguments -> $returns = |$real| $body);)+
    };
    (@one $name:ident($($argument:ident: $type:ty),* $(,)?) -> $returns:ty = |$real:ident| $body:expr) => {
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe)]
        pub(crate) unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $returns {
            // SAFETY: the program keeps the C function's contract, which is all that a body relies on.
            unsafe {
                let $real = || tasio_interpose::next!($name: fn($($type),*) -> $returns)($($argument),*);
                if $crate::entry::is_active() { $body } else { $real() }
            }
        }
    };
}

mod data;
mod descriptors;
mod opening;
mod process;
mod readiness;
mod signals;
mod sockets;
mod syscall;
