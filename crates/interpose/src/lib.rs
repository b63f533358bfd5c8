//! What a preloaded library needs to live inside a program that knows nothing of it.
//!
//! | Need | Item |
//! |---|---|
//! | Call the function that a door stands in front of | [`next!`], [`before!`] |
//! | Allocate without the program's `malloc` | [`PrivateAllocator`], [`map_aside`] |
//! | Keep per-thread state without `__tls_get_addr` | [`initial_exec!`], [`Guard`], [`errno`] |
//! | Hold descriptors that the program cannot close | [`hidden`] |
//! | Say what happened, as the process exits | [`report`] |
//! | Start up, and export all of the above | [`library!`] |
//!
//! Each library links its own copy of this crate. The hidden descriptors and the report belong to the
//! process, so they live in one exported static, which the dynamic linker resolves to the first copy.

mod allocator;
mod before;
mod environment;
pub mod errno;
mod guard;
mod held;
pub mod hidden;
mod lifecycle;
mod mapping;
mod next;
pub mod report;
mod reserve;
mod shared;
mod summary;
mod tls;

pub use allocator::PrivateAllocator;
pub use environment::variable;
pub use guard::Guard;
pub use lifecycle::{at_exit, borrows_memory};
pub use mapping::{address_aside, map_aside};
pub use reserve::is_short_of_memory;
pub use summary::before_seccomp_filter;
pub use tls::ThreadLocal;

/// What the macros expand to. Not for direct use.
#[doc(hidden)]
pub mod macro_support {
    pub use crate::lifecycle::{destruct, finish, start};
    pub use crate::next::Symbol;
}
