//! Bytes of a ring that its writer has not copied there, since the reader has them in a [`Blob`].
//!
//! 1. The writer *offers* a blob in a slot, once it has sent the reader every byte of it.
//! 2. The reader maps the blob, and *accepts* the offer. It keeps the mapping until the offer is *withdrawn*.
//! 3. The writer may then leave a *hole* in the ring, and record a *reference* for it. A hole takes room like any bytes.
//! 4. The writer withdraws an offer only when no unread hole refers to it.
//!
//! So both ends can always tell what a hole holds, with no help from the service or from each other. Either *fills* the
//! holes of a sealed ring before it is resent.

use super::{Extent, Unread};
use crate::sync::{AtomicU32, AtomicU64, Ordering, join, load_words, split, store_words};
use crate::{Blob, BlobId, Ring};

/// More than a ring can have unread, since no hole is shorter than a blob.
const ENTRIES: u32 = 256;

#[cfg(not(loom))]
const _: () = assert!(ENTRIES as usize > Ring::CAPACITY as usize / Blob::MIN_LEN + 2);

/// One offer of a blob.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OfferId {
    /// Where it was made.
    pub slot: u8,
    /// Tells it from the slot's other offers. It is never zero.
    pub serial: u32,
}

/// Where a hole's bytes are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reference {
    /// The blob.
    pub offer: OfferId,
    /// The place of the first byte in it.
    pub offset: u32,
}

impl Reference {
    /// The bytes for `hole`, unless the reference leads outside the blob.
    pub fn bytes_in(self, blob: &Blob, hole: Extent) -> Option<&[u8]> {
        blob.bytes().get(self.offset as usize..)?.get(..hole.len() as usize)
    }
}

#[repr(C)]
struct Slot {
    blob: AtomicU64,
    /// The serial numbers of the standing offer, or zero, and of the last that was accepted.
    offered: AtomicU32,
    accepted: AtomicU32,
}

/// The offers and the references of one direction. They take no memory until one is made.
#[repr(C)]
pub struct References {
    /// How many offers have been made or withdrawn, and how many references recorded, wrapping.
    changes: AtomicU32,
    recorded: AtomicU32,
    slots: [Slot; Self::SLOTS as usize],
    /// A hole's position in the stream, its offer, and its offset with its length.
    entries: [[AtomicU64; 3]; ENTRIES as usize],
}

impl References {
    /// How many offers can stand at once.
    pub const SLOTS: u8 = 128;

    fn slot(&self, slot: u8) -> &Slot {
        &self.slots[usize::from(slot % Self::SLOTS)]
    }

    /// Makes an offer, in a slot that has none.
    pub fn offer(&self, offer: OfferId, blob: BlobId) {
        let slot = self.slot(offer.slot);
        slot.blob.store(blob.0, Ordering::Relaxed);
        slot.offered.store(offer.serial, Ordering::Release);
        self.changes.fetch_add(1, Ordering::Release);
    }

    /// Ends a slot's offer.
    pub fn withdraw(&self, slot: u8) {
        self.slot(slot).offered.store(0, Ordering::Release);
        self.changes.fetch_add(1, Ordering::Release);
    }

    /// A number that changes whenever the offers have.
    #[inline]
    pub fn changes(&self) -> u32 {
        self.changes.load(Ordering::Acquire)
    }

    /// The offer that stands in a slot.
    pub fn offer_in(&self, slot: u8) -> Option<(OfferId, BlobId)> {
        let serial = self.slot(slot).offered.load(Ordering::Acquire);
        (serial != 0)
            .then(|| (OfferId { slot, serial }, BlobId(self.slot(slot).blob.load(Ordering::Relaxed))))
    }

    /// Says that every holder of the reader's end has the blob.
    pub fn accept(&self, offer: OfferId) {
        self.slot(offer.slot).accepted.store(offer.serial, Ordering::Release);
    }

    /// Whether that has been said.
    #[inline]
    pub fn is_accepted(&self, offer: OfferId) -> bool {
        self.slot(offer.slot).accepted.load(Ordering::Acquire) == offer.serial
    }

    /// Records that `hole`, which the writer is about to commit at this position, stands for other bytes.
    pub fn record(&self, position: u64, hole: Extent, Reference { offer, offset }: Reference) {
        let count = self.recorded.load(Ordering::Relaxed);
        let words = [position, join(offer.serial, offer.slot.into()), join(offset, hole.len())];
        store_words(&self.entries[(count % ENTRIES) as usize], words);
        self.recorded.store(count.wrapping_add(1), Ordering::Release);
    }

    /// Cuts unread bytes into holes, each with its reference, and the stretches between. Whatever the peer has written,
    /// the parts make up exactly those bytes.
    pub fn parts(&self, unread: Unread) -> impl Iterator<Item = (Extent, Option<Reference>)> {
        let recorded = self.recorded.load(Ordering::Acquire);
        let entry =
            move |age: u32| load_words(&self.entries[(recorded.wrapping_sub(age) % ENTRIES) as usize]);
        let is_unread =
            |[start, _, size]: [u64; 3]| start.saturating_add(split(size).1.into()) > unread.position();
        let oldest = (1..=ENTRIES).take_while(|&age| is_unread(entry(age))).last().unwrap_or(0);
        let mut rest = unread.extent;
        let mut take = move |end: u64| {
            let position = unread.position() + u64::from(unread.extent.len() - rest.len());
            let part = rest.take(end.saturating_sub(position).try_into().unwrap_or(usize::MAX));
            rest = rest.skip(part.len());
            (position, part)
        };
        // The last entry is an empty one beyond the end, which brings out the bytes after the last hole.
        let entries = (1..=oldest).rev().map(entry).chain([[u64::MAX, 0, 0]]);
        let parts = entries.flat_map(move |[start, offer, size]| {
            let (serial, slot) = split(offer);
            let (offset, len) = split(size);
            let (_, before) = take(start);
            let (position, hole) = take(start.saturating_add(len.into()));
            let skipped = u32::try_from(position.saturating_sub(start)).unwrap_or(u32::MAX);
            let offer = OfferId { slot: slot.try_into().unwrap_or(u8::MAX), serial };
            [(before, None), (hole, Some(Reference { offer, offset: offset.saturating_add(skipped) }))]
        });
        parts.filter(|(part, _)| !part.is_empty())
    }
}
