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
    /// Whether libc's symbols have been redirected to the exports.
    pub(crate) redirected: AtomicBool,
    pub(crate) hidden: hidden::Table,
    pub(crate) report: report::State,
}

/// Every library exports this symbol and reaches it through its global offset table, so all use the
/// copy in the library that was loaded first.
#[unsafe(export_name = "tasio_shared_state_v4")]
// SAFETY: the type is `FromZeros`, whose own constructor is not `const`.
pub(crate) static SHARED: Shared = unsafe { std::mem::zeroed() };
