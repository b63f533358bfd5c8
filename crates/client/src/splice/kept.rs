//! Unread bytes that a process takes out of the ring as it shuts reading down, since their writer may be idle and could
//! not resend them in time. They come before any that the kernel has.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use tasio_queues::Source;

use super::{ReadFlags, Room, Splice};
use crate::{Errno, lock};

#[derive(Default)]
pub(super) struct Kept {
    bytes: Mutex<VecDeque<u8>>,
    /// This is set before the bytes leave the ring, so that no reader passes them by.
    len: AtomicUsize,
}

impl Kept {
    /// A copy for a forked child. A thread that had the lock was reading the bytes, in the parent.
    pub(super) fn inherit(&self) -> Self {
        let bytes = self.bytes.try_lock().map(|bytes| bytes.clone()).unwrap_or_default();
        Self { len: bytes.len().into(), bytes: bytes.into() }
    }

    pub(super) fn len(&self) -> usize {
        self.len.load(SeqCst)
    }
}

impl Splice {
    /// Takes all that the incoming ring holds, which must be sealed.
    pub(super) fn keep_unread(&self) {
        self.fill_holes(self.grant.pairing.side.other());
        let mut bytes = lock(&self.kept.bytes);
        for _ in self.attempts() {
            let Source::Ring(unread) = self.source() else { break };
            let mut copy = vec![0; unread.extent.len() as usize];
            let len = self.grant.memory.copy_out(self.grant.pairing.side.other(), unread.extent, &mut copy);
            self.kept.len.store(bytes.len() + len, SeqCst);
            if bytes.is_empty() && self.incoming().consume(unread, unread.extent.len()) {
                *bytes = copy.into();
            }
            if !bytes.is_empty() {
                break;
            }
        }
        self.kept.len.store(bytes.len(), SeqCst);
    }

    /// Reads such bytes, if there are any.
    pub(super) fn receive_kept<R: Room + ?Sized>(
        &self,
        room: &mut R,
        skip: usize,
        flags: ReadFlags,
    ) -> Option<Result<usize, Errno>> {
        let mut bytes =
            (self.kept.len() != 0).then(|| lock(&self.kept.bytes)).filter(|bytes| !bytes.is_empty())?;
        let mut count = bytes.len().min(room.size() - skip);
        if !flags.contains(ReadFlags::DISCARD) && count != 0 {
            // SAFETY: only the kept bytes are written there.
            let places = unsafe { room.parts_mut(skip) }.flatten();
            count = 0;
            for (place, &byte) in places.zip(&*bytes) {
                place.write(byte);
                count += 1;
            }
            if count == 0 {
                return Some(Err(Errno::FAULT));
            }
        }
        if !flags.contains(ReadFlags::PEEK) {
            bytes.drain(..count);
            self.kept.len.store(bytes.len(), SeqCst);
        }
        Some(Ok(count))
    }
}
