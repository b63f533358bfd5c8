//! The state that all of tasio's libraries in one process share.

use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU8};

use crate::{hidden, report};

/// Any change to this layout, or to what it means, needs a new version in the symbol's name.
#[derive(zerocopy::FromZeros)]
#[repr(C)]
pub(crate) struct Shared {
    /// The process that this memory belongs to, or 0 before the first library starts.
    pub(crate) pid: AtomicI32,
    /// The bits of a `Mode`.
    pub(crate) mode: AtomicU8,
    /// Whether a thread has begun to redirect libc's symbols to the exports, and whether it has finished.
    pub(crate) is_redirecting: AtomicBool,
    pub(crate) is_redirected: AtomicBool,
    pub(crate) report: report::State,
    /// It comes last, so that a process which hides nothing touches only one page of all this.
    pub(crate) hidden: hidden::Table,
}

crate::sparse! {
    /// Every library exports this symbol and reaches it through its global offset table, so all use the
    /// copy in the library that was loaded first.
    #[unsafe(export_name = "tasio_shared_state_v6")]
    // SAFETY: the type is `FromZeros`, whose own constructor is not `const`.
    pub(crate) static SHARED: Shared = unsafe { std::mem::zeroed() };
}
