//! Socket addresses in C's forms.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use libc::{AF_INET, AF_INET6, c_int, sa_family_t, sockaddr, socklen_t};
use tasio_client::Errno;

use crate::buffers::is_plausible;

/// A `sockaddr` that the program gave.
#[derive(Clone, Copy)]
pub(crate) struct GivenAddress<'a>(&'a [u8]);

impl GivenAddress<'_> {
    /// # Safety
    /// `len` bytes at `address` can be read, if the address is plausible.
    pub(crate) unsafe fn new(address: *const sockaddr, len: socklen_t) -> Option<Self> {
        let usable = is_plausible(address) && len as usize <= size_of::<libc::sockaddr_storage>();
        // SAFETY: the caller vouches for it.
        usable.then(|| Self(unsafe { std::slice::from_raw_parts(address.cast(), len as usize) }))
    }

    pub(crate) fn family(self) -> Option<c_int> {
        Some(sa_family_t::from_ne_bytes(*self.0.first_chunk()?).into())
    }

    /// The address, if it is whole and of the socket's own family.
    pub(crate) fn parse(self, ipv6: bool) -> Option<SocketAddr> {
        let ip = match (self.family()?, ipv6) {
            (AF_INET, false) => IpAddr::from(*self.0.get(4..16)?.first_chunk::<4>()?),
            (AF_INET6, true) => IpAddr::from(*self.0.get(8..)?.first_chunk::<16>()?),
            _ => return None,
        };
        Some(SocketAddr::new(ip, u16::from_be_bytes([self.0[2], self.0[3]])))
    }
}

/// Where the program wants an address, or an option's value, and its length.
#[derive(Clone, Copy)]
pub(crate) struct OutParameter {
    target: *mut u8,
    len: *mut socklen_t,
}

impl OutParameter {
    /// # Safety
    /// Each pointer that is plausible is valid, and `target` has room for what `len` says.
    pub(crate) unsafe fn new<T>(target: *mut T, len: *mut socklen_t) -> Self {
        Self { target: target.cast(), len }
    }

    pub(crate) fn is_null(self) -> bool {
        self.target.is_null()
    }

    pub(crate) fn pointers(self) -> (*mut u8, *mut socklen_t) {
        (self.target, self.len)
    }

    /// How many bytes there is room for.
    pub(crate) fn room(self) -> Result<usize, Errno> {
        // SAFETY: `new`'s caller vouched for it.
        let room =
            is_plausible(self.len).then(|| unsafe { self.len.read_unaligned() }).ok_or(Errno::FAULT)?;
        room.cast_signed().try_into().map_err(|_| Errno::INVAL)
    }

    /// Writes what fits of `bytes`, and gives `len` as the length.
    fn write(self, bytes: &[u8], len: usize) -> Result<usize, Errno> {
        let count = self.room()?.min(bytes.len());
        if count != 0 && !is_plausible(self.target) {
            return Err(Errno::FAULT);
        }
        // SAFETY: both pointers are plausible, and there is room for `count` bytes.
        unsafe {
            if count != 0 {
                std::ptr::copy_nonoverlapping(bytes.as_ptr(), self.target, count);
            }
            self.len.write_unaligned(len.try_into().unwrap_or(0));
        }
        Ok(0)
    }

    /// Writes an option's value, cut to fit.
    pub(crate) fn put_value(self, value: &[u8]) -> Result<usize, Errno> {
        self.write(value, value.len().min(self.room()?))
    }

    /// Writes an address of the socket's family, cut to fit, and gives its whole length.
    pub(crate) fn put_address(self, address: SocketAddr, ipv6: bool) -> Result<usize, Errno> {
        let mut bytes = [0; size_of::<libc::sockaddr_in6>()];
        let (family, len) =
            if ipv6 { (AF_INET6, bytes.len()) } else { (AF_INET, size_of::<libc::sockaddr_in>()) };
        bytes[..2].copy_from_slice(&sa_family_t::try_from(family).unwrap_or_default().to_ne_bytes());
        bytes[2..4].copy_from_slice(&address.port().to_be_bytes());
        let wide: Ipv6Addr = match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        if ipv6 {
            bytes[8..24].copy_from_slice(&wide.octets())
        } else {
            bytes[4..8].copy_from_slice(&wide.octets()[12..])
        }
        self.write(&bytes[..len], len)
    }
}
