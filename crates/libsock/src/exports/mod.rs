//! The C functions that the library exports. Each converts its arguments, and no more.

/// Like [`tasio_interpose::exports!`], but a library that is not active only passes each call on.
macro_rules! exports {
    ($(fn $($name:ident)|+ ($($arguments:tt)*) -> $returns:ty = |$real:ident $(, $next:ident)?| $body:expr;)*) => {
        tasio_interpose::exports! {$(
            fn $($name)|+ ($($arguments)*) -> $returns =
                |$real $(, $next)?| if $crate::entry::is_active() { $body } else { $real() };
        )*}
    };
}

mod data;
mod descriptors;
mod exec;
mod opening;
mod process;
mod readiness;
mod signals;
mod sockets;
mod syscall;
