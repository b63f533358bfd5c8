//! The state that all of tasio's libraries in one process share.

use std::sync::atomic::AtomicI32;

use crate::{hidden, report};

/// Any change to this layout, or to what it means, needs a new version in the symbol's name.
#[repr(C)]
pub(crate) struct Shared {
    /// The process that this memory belongs to, or 0 before the first library starts.
    pub(crate) pid: AtomicI32,
    pub(crate) hidden: hidden::Table,
    pub(crate) report: report::State,
}

/// Every library exports this symbol and reaches it through its global offset table, so all use the
/// copy in the library that was loaded first.
#[unsafe(export_name = "tasio_shared_state_v2")]
pub(crate) static SHARED: Shared =
    Shared { pid: AtomicI32::new(0), hidden: hidden::Table::new(), report: report::State::new() };
