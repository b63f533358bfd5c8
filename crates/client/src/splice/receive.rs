//! Reading from the kernel and the ring, in the order in which the bytes were written.

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use rustix::event::Timespec;
use rustix::net::RecvFlags;
use tasio_queues::{Custody, Extent, Source};

use super::Splice;
use crate::kernel::{self, TcpInfo};
use crate::{Errno, Readiness};

/// How long a read that must not block waits for bytes that have left the ring, and have yet to reach the kernel.
const RESEND_WAIT: Timespec = Timespec { tv_sec: 0, tv_nsec: 5_000_000 };

/// The buffers of one read. A read may write them more than once.
pub trait Room {
    /// How many bytes they hold.
    fn size(&self) -> usize;

    /// The buffers, but for their first `skip` bytes. They end early at one that cannot be written.
    ///
    /// # Safety
    /// The caller writes only initialised bytes there.
    unsafe fn parts_mut(&mut self, skip: usize) -> impl Iterator<Item = &mut [MaybeUninit<u8>]>;
}

impl Room for [MaybeUninit<u8>] {
    #[inline]
    fn size(&self) -> usize {
        self.len()
    }

    #[inline]
    unsafe fn parts_mut(&mut self, skip: usize) -> impl Iterator<Item = &mut [MaybeUninit<u8>]> {
        self.get_mut(skip..).into_iter()
    }
}

impl Room for [u8] {
    #[inline]
    fn size(&self) -> usize {
        self.len()
    }

    #[inline]
    unsafe fn parts_mut(&mut self, skip: usize) -> impl Iterator<Item = &mut [MaybeUninit<u8>]> {
        // SAFETY: the layouts are equal, and the caller keeps the bytes initialised.
        unsafe { (*(std::ptr::from_mut(self) as *mut [MaybeUninit<u8>])).parts_mut(skip) }
    }
}

impl Room for [IoSliceMut<'_>] {
    fn size(&self) -> usize {
        self.iter().map(|part| part.len()).sum()
    }

    unsafe fn parts_mut(&mut self, mut skip: usize) -> impl Iterator<Item = &mut [MaybeUninit<u8>]> {
        self.iter_mut().flat_map(move |part| {
            let skipped = part.len().min(skip);
            skip -= skipped;
            // SAFETY: the caller's promise.
            unsafe { (**part).parts_mut(skipped) }
        })
    }
}

bitflags::bitflags! {
    /// How to read. The values are those of `recv`.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct ReadFlags: i32 {
        /// `MSG_PEEK`.
        const PEEK = libc::MSG_PEEK;
        /// `MSG_TRUNC`: the bytes are dropped, and the buffers left alone.
        const DISCARD = libc::MSG_TRUNC;
        /// `MSG_DONTWAIT`.
        const DONT_WAIT = libc::MSG_DONTWAIT;
        /// `MSG_WAITALL`.
        const WAIT_FOR_ALL = libc::MSG_WAITALL;
    }
}

impl Splice {
    /// Reads what has arrived into `room`, after its first `skip` bytes. The result is zero at the end of the stream, and
    /// `AGAIN` if nothing has arrived. A read that has some bytes already leaves any error for the next.
    #[inline]
    pub fn try_receive<R: Room + ?Sized>(
        &self,
        room: &mut R,
        skip: usize,
        flags: ReadFlags,
    ) -> Result<usize, Errno> {
        self.receive_within(self.attempts(), room, skip, flags)
    }

    #[inline]
    fn receive_within<R: Room + ?Sized>(
        &self,
        mut attempts: Range<u64>,
        room: &mut R,
        skip: usize,
        flags: ReadFlags,
    ) -> Result<usize, Errno> {
        while attempts.next().is_some() {
            let Source::Ring(unread) = self.source() else {
                return self.receive_switching(attempts, room, skip, flags);
            };
            if unread.extent.is_empty() {
                if self.poll_kernel_if_due(self.tick()) {
                    continue;
                }
                return Err(Errno::AGAIN);
            }
            let count = if unread.has_holes {
                let Some(count) = self.copy_out_with_holes(unread, room, skip, flags)? else { continue };
                count
            } else {
                self.copy_out(unread.extent, room, skip, flags)?
            };
            if self.incoming().consume(unread, if flags.contains(ReadFlags::PEEK) { 0 } else { count }) {
                if self.incoming().should_wake_writer() {
                    self.signal_room();
                }
                return Ok(count as usize);
            }
        }
        Err(Errno::AGAIN)
    }

    #[inline]
    fn copy_out<R: Room + ?Sized>(
        &self,
        extent: Extent,
        room: &mut R,
        skip: usize,
        flags: ReadFlags,
    ) -> Result<u32, Errno> {
        let extent = extent.take(room.size() - skip);
        if flags.contains(ReadFlags::DISCARD) || extent.is_empty() {
            return Ok(extent.len());
        }
        let mut left = extent;
        // SAFETY: only bytes of the ring are written there.
        for mut part in unsafe { room.parts_mut(skip) } {
            let piece = left.take(part.len());
            for run in self.grant.memory.runs(self.grant.pairing.side.other(), piece) {
                let count = run.copy_to_uninit(part);
                part = &mut part[count..];
            }
            left = left.skip(piece.len());
            if left.is_empty() {
                break;
            }
        }
        if left == extent { Err(Errno::FAULT) } else { Ok(extent.len() - left.len()) }
    }

    /// Reads while the bytes are the kernel's, and carries on in the ring if they move there. A program may take a short
    /// read to mean that nothing is left.
    #[cold]
    fn receive_switching<R: Room + ?Sized>(
        &self,
        attempts: Range<u64>,
        room: &mut R,
        skip: usize,
        flags: ReadFlags,
    ) -> Result<usize, Errno> {
        if let Some(outcome) = self.receive_kept(room, skip, flags) {
            return outcome;
        }
        self.note_kernel_call();
        self.tend();
        let has_ring_bytes = || matches!(self.source(), Source::Ring(unread) if !unread.extent.is_empty());
        let is_freezable = self.custody() != Custody::Returned;
        let received = if is_freezable {
            self.receive_lent(room, skip, flags)
        } else {
            self.receive_from_kernel(room, skip, flags)
        };
        match received {
            Err(Errno::AGAIN) if is_freezable && self.custody() == Custody::Returned => {
                self.receive_within(attempts, room, skip, flags)
            }
            Ok(count @ 1..)
                if !flags.contains(ReadFlags::PEEK) && skip + count < room.size() && has_ring_bytes() =>
            {
                Ok(count + self.receive_within(attempts, room, skip + count, flags).unwrap_or(0))
            }
            Ok(count @ 1..) if flags.contains(ReadFlags::PEEK) => {
                Ok(count + self.peek_past_kernel(room, skip + count, flags).unwrap_or(0))
            }
            Ok(count @ 1..) => Ok(count),
            Err(Errno::AGAIN) if has_ring_bytes() => self.receive_within(attempts, room, skip, flags),
            Err(error @ (Errno::AGAIN | Errno::FAULT | Errno::NOMEM)) => Err(error),
            Ok(_) if is_freezable => Ok(0),
            ended => {
                if let Err(error) = ended {
                    self.keep_error(error);
                }
                let events = self.poll_kernel();
                if has_ring_bytes() {
                    self.receive_within(attempts, room, skip, flags)
                } else if let Some(outcome) = self.receive_kept(room, skip, flags) {
                    outcome
                } else if room.size() == skip
                    && events.intersects(Readiness::READABLE)
                    && !events.contains(Readiness::READ_CLOSED)
                {
                    Ok(0)
                } else {
                    self.receive_at_end(room, skip, flags)
                }
            }
        }
    }

    /// Adds the ring's bytes to a peek that has seen the last `seen` of the kernel's.
    fn peek_past_kernel<R: Room + ?Sized>(
        &self,
        room: &mut R,
        seen: usize,
        flags: ReadFlags,
    ) -> Option<usize> {
        let incoming = self.incoming();
        let Source::Draining(kernel_bytes) = incoming.source() else { return None };
        let has_seen_all = self.unread_before_ring(kernel_bytes) == Some(seen as u64);
        let extent = has_seen_all.then(|| incoming.remainder().1.extent)?;
        let count = self.copy_out(extent, room, seen, flags).ok()?;
        matches!(incoming.source(), Source::Draining(_)).then_some(count as usize)
    }

    pub(super) fn receive_from_kernel<R: Room + ?Sized>(
        &self,
        room: &mut R,
        skip: usize,
        flags: ReadFlags,
    ) -> Result<usize, Errno> {
        let kernel_flags = RecvFlags::from_bits_retain(
            (flags & (ReadFlags::PEEK | ReadFlags::DISCARD)).bits().cast_unsigned(),
        );
        let mut receive = || {
            if flags.contains(ReadFlags::DISCARD) {
                let mut unused =
                    Box::new_uninit_slice((room.size() - skip).min(tasio_queues::Ring::CAPACITY as usize));
                return kernel::receive(self.socket(), std::iter::once(&mut *unused), kernel_flags);
            }
            let has_room = room.size() != skip;
            // SAFETY: only the kernel's bytes are written there.
            let mut parts = unsafe { room.parts_mut(skip) }.filter(|part| !part.is_empty()).peekable();
            if has_room && parts.peek().is_none() {
                return Err(Errno::FAULT);
            }
            kernel::receive(self.socket(), parts, kernel_flags)
        };
        let incoming = self.incoming();
        let is_resending = || incoming.is_reclaimed() && incoming.held() != 0 && !self.is_on_device();
        let was_resending = is_resending();
        match receive() {
            Err(Errno::AGAIN) if was_resending || is_resending() => {
                self.wait_unless_shunned(|| {
                    kernel::readiness(self.socket(), Readiness::READABLE, &RESEND_WAIT)
                });
                receive()
            }
            result => result,
        }
    }

    /// The kernel has no more. The ring may have, if the writer closed when the kernel would not take it all back.
    fn receive_at_end<R: Room + ?Sized>(
        &self,
        room: &mut R,
        skip: usize,
        flags: ReadFlags,
    ) -> Result<usize, Errno> {
        let incoming = self.incoming();
        let mut attempts = self.attempts();
        loop {
            attempts.next().ok_or(Errno::AGAIN)?;
            let (through_kernel, unread) = incoming.remainder();
            if unread.extent.is_empty() {
                break;
            }
            // The FIN counts as a byte. With any other count, some bytes are lost or would come twice.
            let follows_on = incoming.is_reclaimed()
                && TcpInfo::of(self.socket()).bytes_received() == through_kernel.wrapping_add(1);
            if !follows_on {
                if incoming.salvage(unread, unread.extent.len()) {
                    self.keep_error(Errno::CONNRESET);
                }
                break;
            }
            let count = self.copy_out(unread.extent, room, skip, flags)?;
            if incoming.salvage(unread, if flags.contains(ReadFlags::PEEK) { 0 } else { count }) {
                return Ok(count as usize);
            }
        }
        if skip != 0 { Ok(0) } else { self.take_kept_error().map_or(Ok(0), Err) }
    }

    pub(super) fn note_kernel_call(&self) {
        self.kernel_calls.fetch_add(1, Relaxed);
        self.upkeep.ask_for_review();
    }
}
