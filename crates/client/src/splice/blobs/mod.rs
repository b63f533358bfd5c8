//! Sending large values to a spliced peer by reference. [`References`] has the protocol.
//!
//! | Module | Job |
//! |---|---|
//! | `mapped` | the blobs that the process has mapped, for all its connections |
//! | `offering` | the writer's part: choosing what to offer, and leaving holes |
//! | `accepting` | the reader's part: accepting offers, and reading holes |

mod accepting;
mod mapped;
mod offering;

use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, Mutex, PoisonError};

use tasio_queues::{Change, OfferId, References, Side};

use self::accepting::Accepting;
use self::mapped::Mapped;
use self::offering::Offering;
use super::Splice;
use crate::{Direction, lock};

const SLOTS: usize = References::SLOTS as usize;

/// A blob in one of a direction's slots.
struct Held {
    serial: u32,
    /// Whether holes may refer to it. Before that it may have bytes that the peer has not been sent.
    is_offered: bool,
    mapped: Arc<Mapped>,
}

/// The blobs that one direction's holes may refer to, and what its end keeps beside them.
struct Table<T> {
    held: [Option<Box<Held>>; SLOTS],
    state: T,
}

impl<T: Default> Default for Table<T> {
    fn default() -> Self {
        Self { held: [const { None }; SLOTS], state: T::default() }
    }
}

/// Puts a box in place with one store that follows those of its contents, so a `fork` never copies half of it.
fn install<T>(place: &mut Option<Box<T>>, value: T) -> &mut T {
    let value = Box::new(value);
    fence(Ordering::Release);
    uninstall(place);
    place.insert(value)
}

/// Takes a box away before it is dropped, for the same reason.
fn uninstall<T>(place: &mut Option<Box<T>>) {
    let value = place.take();
    fence(Ordering::Release);
    drop(value);
}

/// A table, which most connections never need.
#[derive(Default)]
struct LazyTable<T>(Mutex<Option<Box<Table<T>>>>);

impl<T: Default> LazyTable<T> {
    fn with<R>(&self, work: impl FnOnce(&mut Table<T>) -> R) -> R {
        let mut table = lock(&self.0);
        match &mut *table {
            Some(table) => work(table),
            none => work(install(none, Table::default())),
        }
    }

    /// Lets `prune` drop blobs, unless the table is in use. It is true if some may be left.
    fn prune(&self, prune: impl FnOnce(&mut Table<T>)) -> bool {
        let Ok(mut table) = self.0.try_lock() else { return true };
        let Some(table) = &mut *table else { return false };
        prune(table);
        table.held.iter().any(Option::is_some)
    }

    fn get(&self, offer: OfferId) -> Option<Arc<Mapped>> {
        let table = lock(&self.0);
        let held = table.as_ref()?.held.get(usize::from(offer.slot))?.as_ref()?;
        (held.is_offered && held.serial == offer.serial).then(|| held.mapped.clone())
    }

    /// A child needs its parent's blobs for the holes that they share, even if another thread had the lock.
    fn inherit(self) -> Self {
        Self(Mutex::new(self.0.into_inner().unwrap_or_else(PoisonError::into_inner)))
    }
}

#[derive(Default)]
pub(super) struct Blobs {
    outgoing: LazyTable<Offering>,
    incoming: LazyTable<Accepting>,
}

impl Blobs {
    pub(super) fn inherit(self) -> Self {
        Self { outgoing: self.outgoing.inherit(), incoming: self.incoming.inherit() }
    }
}

impl Splice {
    /// Whether a call in this direction would come to zIO's hooks. zIO deals with any other as it does for the kernel.
    pub fn can_elide(&self, direction: Direction) -> bool {
        match direction {
            Direction::In => self.incoming().tail().has_holes(),
            Direction::Out => self.outgoing().tail().is_live(),
        }
    }

    /// Copies into a sealed ring's holes what they stand for, so that anybody can resend it.
    #[inline]
    pub(super) fn fill_holes(&self, writer: Side) {
        let tail = self.grant.memory.ring(writer).tail();
        if tail.has_holes() && tail.is_sealed() {
            if writer == self.grant.pairing.side {
                self.fill_holes_from(writer, &self.blobs.outgoing);
            } else {
                self.fill_holes_from(writer, &self.blobs.incoming);
            }
        }
    }

    #[cold]
    fn fill_holes_from<T: Default>(&self, writer: Side, table: &LazyTable<T>) {
        let memory = &self.grant.memory;
        let ring = memory.ring(writer);
        let unread = ring.unread();
        let mut end = unread.position();
        for (part, reference) in memory.references(writer).parts(unread) {
            end += u64::from(part.len());
            let Some(reference) = reference else { continue };
            let mapped = table.get(reference.offer);
            match mapped.as_ref().and_then(|mapped| reference.bytes_in(&mapped.blob, part)) {
                Some(bytes) => memory.copy_in(writer, part, bytes),
                // The offer may have been withdrawn since the hole was read, or filled by somebody else.
                None if ring.consumed() >= end || !ring.tail().has_holes() => {}
                None => return self.refuse_references(writer),
            }
        }
        ring.clear_holes();
        uninstall(&mut lock(&table.0));
    }

    /// Resets the connection for a reference to bytes that were not granted. Nobody may read what lies in its hole.
    #[cold]
    fn refuse_references(&self, writer: Side) {
        let ring = self.grant.memory.ring(writer);
        self.abort();
        self.grant.memory.seal();
        ring.reclaim();
        ring.clear_holes();
        self.signal_holders(Change::all());
    }

    /// Lets go of the blobs that are no longer needed. It is true if some are left.
    pub(super) fn sweep_blobs(&self) -> bool {
        let has_offers = self.withdraw_idle_offers();
        self.drop_withdrawn() || has_offers
    }
}
