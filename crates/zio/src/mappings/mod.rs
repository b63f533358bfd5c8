//! What is known of the program's mappings, where that rules out eliding.
//!
//! The doors note what the program asks of libc, before the kernel acts on it. The kernel can be asked
//! cheaply whether memory is locked. For all else that passes no door, `survey` reads the kernel's own list.

mod regions;
pub(crate) mod secrets;
pub(crate) mod survey;

pub(crate) use self::regions::Regions;

/// Where there may be transparent huge pages. They outlast the advice that made them.
pub(crate) static HUGE: Regions = Regions::new();
/// Where the program has given the advice `MADV_DONTFORK`.
pub(crate) static NOT_INHERITED: Regions = Regions::new();
