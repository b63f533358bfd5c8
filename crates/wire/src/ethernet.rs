//! The Ethernet II header, and the helpers that every other header is read and written with.

use zerocopy::network_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::{Mac, Malformed};

/// What a frame adds to the MTU.
pub const ETHERNET_HEADER_LEN: usize = size_of::<EthernetHeader>();

pub(crate) const IPV4: u16 = 0x0800;
pub(crate) const ARP: u16 = 0x0806;
pub(crate) const IPV6: u16 = 0x86dd;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct EthernetHeader {
    pub(crate) destination: Mac,
    pub(crate) source: Mac,
    pub(crate) ether_type: U16,
}

/// Copies a header from the front of `bytes`, and returns what follows it.
#[inline(always)]
pub(crate) fn take<T: FromBytes>(bytes: &[u8]) -> Result<(T, &[u8]), Malformed> {
    T::read_from_prefix(bytes).map_err(|_| Malformed::Truncated)
}

/// Like [`take`], for the hot path, where loads from a fresh copy would stall. Read each field only once.
#[inline(always)]
pub(crate) fn view<T: FromBytes + KnownLayout + Immutable>(bytes: &[u8]) -> Result<(&T, &[u8]), Malformed> {
    T::ref_from_prefix(bytes).map_err(|_| Malformed::Truncated)
}

/// Writes a header at the front of `bytes`, and returns what follows it.
#[inline(always)]
pub(crate) fn put<T: IntoBytes + Immutable>(bytes: &mut [u8], header: T) -> &mut [u8] {
    let (front, rest) = bytes.split_at_mut(size_of::<T>());
    front.copy_from_slice(header.as_bytes());
    rest
}
