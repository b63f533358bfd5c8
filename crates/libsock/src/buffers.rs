//! The program's buffers in one call, used up from the front.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use libc::iovec;
use tasio_client::{Connection, Errno, Payload, Room};
use tasio_queues::Bytes;

/// Linux's `IOV_MAX` and `MAX_RW_COUNT`.
pub(crate) const MAX_PARTS: usize = 1024;
pub(crate) const MAX_BYTES: usize = 0x7fff_f000;

/// Whether an address could be mapped at all. One that could not gives `EFAULT`, while any other bad one faults.
#[inline]
pub(crate) fn is_plausible<T>(pointer: *const T) -> bool {
    (4096..1 << 56).contains(&pointer.addr())
}

#[derive(Clone, Copy)]
pub(crate) struct Buffers<'a> {
    first: iovec,
    rest: &'a [iovec],
    left: usize,
}

impl Buffers<'_> {
    /// # Safety
    /// `len` bytes at `start` are the program's to use for this call, if the address is plausible.
    #[inline]
    pub(crate) unsafe fn one(start: *const c_void, len: usize) -> Self {
        Self {
            first: iovec { iov_base: start.cast_mut(), iov_len: len },
            rest: &[],
            left: len.min(MAX_BYTES),
        }
    }

    /// # Safety
    /// `parts` has `count` entries, each as for [`Self::one`].
    #[inline]
    pub(crate) unsafe fn many(parts: *const iovec, count: impl TryInto<usize>) -> Result<Self, Errno> {
        let rest = match count.try_into() {
            Ok(0) => &[],
            Ok(..=MAX_PARTS) if !is_plausible(parts) => return Err(Errno::FAULT),
            // SAFETY: the caller vouches for it.
            Ok(count @ ..=MAX_PARTS) => unsafe { std::slice::from_raw_parts(parts, count) },
            _ => return Err(Errno::INVAL),
        };
        let add = |total: usize, part: &iovec| {
            isize::try_from(part.iov_len).ok().map(|_| total.saturating_add(part.iov_len))
        };
        let left = rest.iter().try_fold(0, add).ok_or(Errno::INVAL)?.min(MAX_BYTES);
        Ok(Self { first: iovec { iov_base: std::ptr::null_mut(), iov_len: 0 }, rest, left })
    }

    /// Pairs the next bytes with shared ones, run by run, and says how many were paired. That is
    /// fewer than both have only at an implausible address.
    #[inline]
    fn pair(&mut self, shared: Bytes<'_>, mut copy: impl FnMut(Bytes<'_>, *mut u8, usize) -> usize) -> usize {
        let mut done = 0;
        while done < shared.len() && self.left != 0 {
            if self.first.iov_len == 0 {
                let Some((&next, rest)) = self.rest.split_first() else { break };
                (self.first, self.rest) = (next, rest);
                continue;
            }
            if !is_plausible(self.first.iov_base) {
                break;
            }
            let count =
                copy(shared.skip(done), self.first.iov_base.cast(), self.first.iov_len.min(self.left));
            self.first = iovec {
                iov_base: self.first.iov_base.wrapping_byte_add(count),
                iov_len: self.first.iov_len - count,
            };
            self.left -= count;
            done += count;
        }
        done
    }

    /// The buffers, but for their first `skip` bytes. They end at the first implausible address.
    #[inline]
    fn ranges(&self, mut skip: usize) -> impl Iterator<Item = *mut [u8]> {
        let mut left = self.left;
        let parts = std::iter::once(&self.first).chain(self.rest);
        let parts = parts.filter(|part| part.iov_len != 0).take_while(|part| is_plausible(part.iov_base));
        parts.map(move |part| {
            let len = part.iov_len.min(left);
            let skipped = len.min(skip);
            left -= len;
            skip -= skipped;
            std::ptr::slice_from_raw_parts_mut(
                part.iov_base.cast::<u8>().wrapping_add(skipped),
                len - skipped,
            )
        })
    }

    /// Gives the program bytes that a connection has received.
    #[inline]
    pub(crate) fn fill(&mut self, connection: &Connection, source: Bytes<'_>) -> usize {
        self.pair(source, |source, start, len| {
            // SAFETY: the range is one that the program gave to be written.
            connection.deliver_uninit(source, unsafe {
                std::slice::from_raw_parts_mut(start.cast::<MaybeUninit<u8>>(), len)
            })
        })
    }
}

impl Payload for Buffers<'_> {
    #[inline]
    fn left(&self) -> usize {
        self.left
    }

    #[inline]
    fn parts(&self, skip: usize) -> impl Iterator<Item = &[u8]> {
        // SAFETY: the ranges are ones that the program gave to be read.
        self.ranges(skip).map(|range| unsafe { &*range })
    }

    #[inline]
    fn copy_into(&mut self, target: Bytes<'_>) -> usize {
        self.pair(target, |target, start, len| {
            // SAFETY: the range is one that the program gave to be read.
            target.fill_from(unsafe { std::slice::from_raw_parts(start, len) })
        })
    }
}

impl Room for Buffers<'_> {
    #[inline]
    fn size(&self) -> usize {
        self.left
    }

    #[inline]
    unsafe fn parts_mut(&mut self, skip: usize) -> impl Iterator<Item = &mut [MaybeUninit<u8>]> {
        // SAFETY: the ranges are ones that the program gave to be written.
        self.ranges(skip).map(|range| unsafe { &mut *(range as *mut [MaybeUninit<u8>]) })
    }
}
