//! What a preloaded library needs to live inside a program that knows nothing of it.
//!
//! | Need | Item |
//! |---|---|
//! | Call the function that an exported function stands in front of | [`exports!`], [`next!`], [`before!`], [`loader`] |
//! | Keep out of a process that it could harm | [`is_active`], [`seccomp`] |
//! | Allocate without the program's `malloc` | [`PrivateAllocator`], [`map_aside`] |
//! | Keep per-thread state without `__tls_get_addr` | [`initial_exec!`], [`Guard`], [`errno`] |
//! | Make system calls and block signals without libc | [`syscall!`], [`signal`] |
//! | Hold descriptors that the program cannot close | [`hidden`] |
//! | Say what happened, as the process exits | [`report`] |
//! | Cost a process few page faults | [`sparse!`], `startup.ld` |
//! | Load with any glibc | [`bind_late!`] |
//! | Start up, and export all of the above | [`library!`] |
//!
//! Each library links its own copy of this crate. The hidden descriptors and the report belong to the
//! process, so they live in one exported static, which the dynamic linker resolves to the first copy.

mod allocator;
mod before;
mod by_name;
mod checkers;
mod environment;
pub mod errno;
mod exit_fd;
mod exports;
mod guard;
pub mod hidden;
mod late_binding;
mod lifecycle;
pub mod loader;
mod mapping;
mod mode;
mod next;
pub mod raw;
pub mod report;
mod reserve;
pub mod seccomp;
mod shared;
pub mod signal;
mod summary;
mod tls;

pub use allocator::PrivateAllocator;
pub use environment::variable;
pub use guard::Guard;
pub use lifecycle::{at_exit, borrows_memory, has_started, is_single_threaded};
pub use mapping::{address_aside, map_aside, page_size};
pub use mode::{inherited_a_filter, is_active};
pub use reserve::is_short_of_memory;
pub use summary::before_seccomp_filter;
pub use tls::ThreadLocal;

/// What the macros expand to. Not for direct use.
#[doc(hidden)]
pub mod macro_support {
    pub use crate::by_name::{redirect, redirect_to_own_exports};
    pub use crate::checkers::{Visitor, iterate_objects};
    pub use crate::late_binding::find_in_unwinder;
    pub use crate::lifecycle::{destruct, finish, start};
    pub use crate::next::Symbol;
}
