//! The writer's part: which bytes become blobs, when they are offered, and the holes that it leaves for them.

use std::ops::Range;

use tasio_elision::Taken;
use tasio_queues::system::coarse_now;
use tasio_queues::{Blob, OfferId, Reference, References, RingLock};

use super::mapped::{Mapped, Origin};
use super::{Held, SLOTS, Table, install, uninstall};
use crate::splice::send::Turn;
use crate::splice::{Feed, Splice};
use crate::transfer::clamp;
use crate::{Unsent, elision};

/// A blob is dropped when no hole has referred to it for this many milliseconds.
const MAX_IDLE: u64 = 10_000;
/// A blob's ends are rounded inwards to this. A program's buffers begin and end at slightly other bytes of a value each
/// time, and a connection is offered only a blob that it has been sent all of.
const ALIGNMENT: usize = 16 << 10;
/// How many originals a connection remembers having sent.
const REMEMBERED: usize = 256;

/// What the writer knows of the blob in one slot.
#[derive(Default)]
struct Slot {
    origin: Origin,
    /// The peer has been sent all of the blob's bytes below this address.
    sent_until: usize,
    /// The end of the last hole that refers to it, as a position in the stream. It is the highest while one is being made.
    needed_until: u64,
    used_at: u64,
}

pub(super) struct Offering {
    slots: [Slot; SLOTS],
    /// Originals, each with the highest address of it that has been sent.
    sent: [(u64, usize); REMEMBERED],
    /// No slot from this one on has ever been used.
    slot_bound: u8,
    last_serial: u32,
}

impl Default for Offering {
    fn default() -> Self {
        Self {
            slots: std::array::from_fn(|_| Slot::default()),
            sent: [(0, 0); REMEMBERED],
            slot_bound: 0,
            last_serial: 0,
        }
    }
}

impl Offering {
    fn sent_until(&mut self, original: u64) -> &mut usize {
        let (known, address) = &mut self.sent[usize::try_from(original % REMEMBERED as u64).unwrap_or(0)];
        if std::mem::replace(known, original) != original {
            *address = 0;
        }
        address
    }
}

impl Table<Offering> {
    /// The slot whose blob has the earliest of these bytes, and those of them that it has.
    fn slot_for(&self, bytes: &Origin) -> Option<(u8, Range<usize>)> {
        let overlap = |(number, Slot { origin, .. }): (u8, &Slot)| {
            let part = origin.addresses.start.max(bytes.addresses.start)
                ..origin.addresses.end.min(bytes.addresses.end);
            let is_held = origin.original == bytes.original && self.held[usize::from(number)].is_some();
            (is_held && !part.is_empty()).then_some((number, part))
        };
        (0..self.state.slot_bound)
            .zip(&self.state.slots)
            .filter_map(overlap)
            .min_by_key(|(_, part)| part.start)
    }
}

/// How the first of some bytes are to go.
enum Step {
    Copy(usize),
    Refer(Reference, usize),
}

impl Splice {
    /// Writes buffers of which zIO knows some to be immutable, as [`Self::send_to_ring`] writes any.
    #[inline(never)]
    pub(in crate::splice) fn send_elided(
        &self,
        lock: &RingLock<'_>,
        feed: &impl Feed,
        done: &mut usize,
    ) -> Turn {
        let may_refer = !self.is_on_device() && !self.session().is_abandoned();
        let mut turn = Turn::Over(Ok(()));
        for buffer in feed.buffers(*done) {
            let sent = elision::send_spliced(buffer, may_refer, &mut |piece, original| {
                let mut taken = Taken::default();
                turn = self.send_piece(lock, piece, original, &mut taken);
                taken
            });
            *done += sent;
            if sent < buffer.len() {
                break;
            }
        }
        turn
    }

    /// Unless `original` is zero, it names the piece's bytes together with their addresses.
    fn send_piece(&self, lock: &RingLock<'_>, piece: &[u8], original: u64, taken: &mut Taken) -> Turn {
        let is_named = original != 0 && piece.len() >= Blob::MIN_LEN;
        while taken.len < piece.len() {
            let rest = &piece[taken.len..];
            let origin =
                |len| Origin { original, addresses: rest.as_ptr().addr()..rest.as_ptr().addr() + len };
            let step = is_named
                .then(|| self.blobs.outgoing.with(|table| self.plan(table, lock, &origin(rest.len()), rest)));
            let len = match step.unwrap_or(Step::Copy(rest.len())) {
                Step::Copy(len) => len,
                Step::Refer(reference, len) => match self.leave_hole(lock, reference, len) {
                    // A copy deals with a ring that is nearly full, or sealed.
                    None => Blob::MIN_LEN,
                    Some(len) => {
                        taken.len += len;
                        taken.by_reference += len;
                        continue;
                    }
                },
            };
            let tail = self.outgoing().tail();
            let mut copied = 0;
            let turn = if tail.is_live() {
                self.send_to_ring(lock, tail, &mut Unsent::new(&rest[..len], &[]), &mut copied)
            } else {
                Turn::Again
            };
            taken.len += copied;
            if is_named {
                self.blobs.outgoing.with(|table| self.note_copied(table, lock, &origin(copied)));
            }
            if copied < len {
                return turn;
            }
        }
        Turn::Over(Ok(()))
    }

    fn plan(&self, table: &mut Table<Offering>, lock: &RingLock<'_>, origin: &Origin, bytes: &[u8]) -> Step {
        if table.slot_for(origin).is_none() {
            self.add_blob(table, origin, bytes);
        }
        let Some((number, part)) = table.slot_for(origin) else { return Step::Copy(bytes.len()) };
        if part.start > origin.addresses.start {
            return Step::Copy(part.start - origin.addresses.start);
        }
        let offer = self.offer_if_ready(table, lock, number);
        let Some(offer) =
            offer.filter(|&offer| part.len() >= Blob::MIN_LEN && self.offers().is_accepted(offer))
        else {
            return Step::Copy(part.len());
        };
        let slot = &mut table.state.slots[usize::from(number)];
        slot.used_at = coarse_now();
        slot.needed_until = u64::MAX;
        let offset = u32::try_from(part.start - slot.origin.addresses.start).unwrap_or(u32::MAX);
        Step::Refer(Reference { offer, offset }, part.len())
    }

    fn offers(&self) -> &References {
        self.grant.memory.references(self.grant.pairing.side)
    }

    /// Puts a blob of these bytes in a slot, if the process has one or this connection has been sent them before.
    fn add_blob(&self, table: &mut Table<Offering>, origin: &Origin, bytes: &[u8]) -> Option<()> {
        let session = self.session();
        let start = origin.addresses.start.next_multiple_of(ALIGNMENT);
        let addresses = start..(origin.addresses.end / ALIGNMENT * ALIGNMENT).min(start + Blob::MAX_LEN);
        if addresses.len() < Blob::MIN_LEN || self.candidate.holders.is_shared() || !session.is_alive() {
            return None;
        }
        let number = table.held.iter().position(Option::is_none)?;
        let is_repeat = *table.state.sent_until(origin.original) >= addresses.end;
        let publish = || {
            let bytes = &bytes[start - origin.addresses.start..][..addresses.len()];
            let origin = Origin { addresses: addresses.clone(), ..*origin };
            Some((addresses, is_repeat.then(|| Mapped::publish(session, origin, bytes))??))
        };
        let (addresses, mapped) = Mapped::find(session, origin).or_else(publish)?;
        table.state.last_serial = table.state.last_serial.checked_add(1)?;
        table.state.slot_bound = table.state.slot_bound.max(u8::try_from(number + 1).ok()?);
        let sent_until = addresses.start;
        let origin = Origin { addresses, ..*origin };
        table.state.slots[number] = Slot { origin, sent_until, used_at: coarse_now(), ..Slot::default() };
        install(&mut table.held[number], Held { serial: table.state.last_serial, is_offered: false, mapped });
        self.list();
        Some(())
    }

    fn note_copied(&self, table: &mut Table<Offering>, lock: &RingLock<'_>, copied: &Origin) {
        let highest = table.state.sent_until(copied.original);
        *highest = copied.addresses.end.max(*highest);
        let Some((number, part)) = table.slot_for(copied) else { return };
        let slot = &mut table.state.slots[usize::from(number)];
        if part.contains(&slot.sent_until) {
            slot.sent_until = part.end;
            self.offer_if_ready(table, lock, number);
        }
    }

    /// The slot's offer. It is made once the peer has been sent all of the blob, and every holder of this end has that.
    fn offer_if_ready(
        &self,
        table: &mut Table<Offering>,
        lock: &RingLock<'_>,
        number: u8,
    ) -> Option<OfferId> {
        let held = table.held[usize::from(number)].as_mut()?;
        let slot = &table.state.slots[usize::from(number)];
        let offer = OfferId { slot: number, serial: held.serial };
        if !held.is_offered
            && slot.sent_until == slot.origin.addresses.end
            && !self.candidate.holders.is_shared()
        {
            let id = held.mapped.id().filter(|_| lock.allow_holes())?;
            self.offers().offer(offer, id);
            held.is_offered = true;
        }
        held.is_offered.then_some(offer)
    }

    /// Commits a hole of up to `len` bytes, and gives its length.
    fn leave_hole(&self, lock: &RingLock<'_>, reference: Reference, len: usize) -> Option<usize> {
        let ring = self.outgoing();
        let commit = || {
            let tail = Some(ring.tail()).filter(|tail| tail.is_live() && tail.has_holes())?;
            let hole =
                Some(lock.reserve(tail, clamp(len))).filter(|hole| hole.len() as usize >= Blob::MIN_LEN)?;
            self.offers().record(ring.unread().end(), hole, reference);
            self.commit(lock, tail, hole).map(|_| hole.len() as usize)
        };
        let committed = commit();
        let slot = usize::from(reference.offer.slot);
        self.blobs.outgoing.with(|table| table.state.slots[slot].needed_until = ring.unread().end());
        committed
    }

    /// It is true if some blobs are left.
    pub(super) fn withdraw_idle_offers(&self) -> bool {
        // The offers of a forked child's table are its parent's.
        if self.session().is_abandoned() {
            return false;
        }
        let ring = self.outgoing();
        let now = coarse_now();
        let mut is_stalled = false;
        let has_blobs = self.blobs.outgoing.prune(|table| {
            for ((number, held), slot) in (0..References::SLOTS).zip(&mut table.held).zip(&table.state.slots)
            {
                if held.is_none() || now.saturating_sub(slot.used_at) < MAX_IDLE {
                    continue;
                }
                if ring.tail().has_holes() && ring.consumed() < slot.needed_until {
                    is_stalled = true;
                } else {
                    self.offers().withdraw(number);
                    uninstall(held);
                }
            }
        });
        // A reader must not keep a blob in the writer by leaving a little of it unread.
        if is_stalled {
            self.give_back();
        }
        has_blobs
    }
}
