//! Exported functions that call the function behind them.

/// Declares exported functions. Each body is an `unsafe` block. The first name between its bars is a closure that
/// makes the same call on the next definition. A second name is that definition itself, for other arguments.
///
/// A variadic function is declared with the most arguments that it takes, all of them words, which
/// the ABIs of x86-64 and AArch64 pass alike.
#[macro_export]
macro_rules! exports {
    ($(fn $($name:ident)|+ ($($arguments:tt)*) -> $returns:ty = |$real:tt $(, $next:ident)?| $body:expr;)*) => {
        $($crate::exports!(@each [$($name)+] ($($arguments)*) -> $returns, [$real $($next)?] $body);)*
    };
    (@each [$($name:ident)+] $arguments:tt -> $returns:ty, $bindings:tt $body:expr) => {
        $($crate::exports!(@one $name $arguments -> $returns, $bindings $body);)+
    };
    (@one $name:ident($($argument:ident: $type:ty),* $(,)?) -> $returns:ty, [$real:tt $($next:ident)?] $body:expr) => {
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, clippy::macro_metavars_in_unsafe)]
        pub(crate) unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $returns {
            let next = || $crate::next!($name: fn($($type),*) -> $returns);
            // SAFETY: the program keeps the C function's contract, which is all that a body relies on.
            unsafe {
                let $real = || next()($($argument),*);
                $(let $next = next();)?
                $body
            }
        }
    };
}
