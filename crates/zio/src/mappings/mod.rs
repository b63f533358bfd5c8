//! What is known of the program's mappings, where that rules out eliding.
//!
//! The exported functions note what the program asks of libc, before the kernel acts on it. The kernel can be
//! asked cheaply whether memory is locked. All else that bypasses libc is found by reading `smaps`.

pub(crate) mod decoy;
pub(crate) mod move_safety;
pub(crate) mod secrets;
pub(crate) mod smaps;

use crate::sys::address_set::AddressSet;

/// Memory in units of 2 MiB.
pub(crate) type Regions = AddressSet<{ 2 << 20 }, 512>;

tasio_interpose::sparse! {
    /// Where there may be transparent huge pages. They outlast the advice that made them.
    pub(crate) static HUGE: Regions = Regions::new();
    /// Where the program has given the advice `MADV_DONTFORK`.
    pub(crate) static NOT_INHERITED: Regions = Regions::new();
}
