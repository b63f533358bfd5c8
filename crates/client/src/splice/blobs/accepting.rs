//! The reader's part: mapping the blobs that are offered, and reading the holes that refer to them.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tasio_queues::control::Request;
use tasio_queues::{OfferId, References, Unread};

use super::mapped::Mapped;
use super::{Held, SLOTS, Table, install, uninstall};
use crate::elision::{self, Run};
use crate::splice::{ReadFlags, Room, Splice};
use crate::{Errno, lock};

/// Between two requests the peer must have sent this many bytes, and as many as the last blob has. Otherwise it could keep
/// the reader mapping blobs for nothing.
const PRICE_OF_ASKING: usize = 16 << 10;

/// What has come of asking the service for a blob.
enum Answer {
    Awaited,
    Refused,
    Mapped(Arc<Mapped>),
}

pub(super) struct Accepting {
    /// The serial number of the offer that was last asked for, in each slot.
    asked: [u32; SLOTS],
    /// One blob is asked for at a time.
    request: Option<Box<(OfferId, Arc<Mutex<Answer>>)>>,
    /// The count of changes at which there was nothing more to ask for.
    changes: u32,
    /// How many bytes must be read before the next request.
    debt: usize,
}

impl Default for Accepting {
    fn default() -> Self {
        Self { asked: [0; SLOTS], request: None, changes: 0, debt: 0 }
    }
}

impl Splice {
    fn peers_offers(&self) -> &References {
        self.grant.memory.references(self.grant.pairing.side.other())
    }

    /// Copies out of a ring that may have holes. `None` means that the read must start again.
    #[inline(never)]
    pub(in crate::splice) fn copy_out_with_holes<R: Room + ?Sized>(
        &self,
        mut unread: Unread,
        room: &mut R,
        skip: usize,
        flags: ReadFlags,
    ) -> Result<Option<u32>, Errno> {
        let writer = self.grant.pairing.side.other();
        let waiting = unread.extent.len() as usize;
        unread.extent = unread.extent.take(room.size() - skip);
        self.blobs.incoming.with(|table| self.follow_offers(table, unread.extent.len() as usize));
        if flags.contains(ReadFlags::DISCARD) || unread.extent.is_empty() {
            return Ok(Some(unread.extent.len()));
        }
        let mut done = 0;
        for (part, reference) in self.peers_offers().parts(unread) {
            let end = done + part.len() as usize;
            let mut deliver =
                |run: Run<'_>| done += elision::deliver_spliced(run, room, skip + done, waiting - done);
            if let Some(reference) = reference {
                let mapped = self.blobs.incoming.get(reference.offer);
                let run = mapped
                    .as_ref()
                    .and_then(|it| Some(Run::Blob(&it.blob, reference.bytes_in(&it.blob, part)?)));
                let Some(run) = run else {
                    // The offer may have been withdrawn since another reader took the bytes, or the holes were filled.
                    if self.incoming().tail().has_holes() && self.incoming().consume(unread, 0) {
                        self.refuse_references(writer);
                        self.give_back();
                    }
                    return Ok(None);
                };
                deliver(run);
            } else {
                self.grant.memory.runs(writer, part).map(Run::Ring).for_each(deliver);
            }
            if done < end {
                break;
            }
        }
        if done == 0 { Err(Errno::FAULT) } else { Ok(Some(unread.extent.take(done).len())) }
    }

    /// Takes the next step towards accepting the peer's offers, for a read of `len` bytes. It never waits for an answer.
    fn follow_offers(&self, table: &mut Table<Accepting>, len: usize) {
        self.list();
        table.state.debt = table.state.debt.saturating_sub(len);
        if table.state.request.is_some() {
            self.take_answer(table);
        }
        let changes = self.peers_offers().changes();
        if changes == table.state.changes || table.state.request.is_some() || table.state.debt != 0 {
            return;
        }
        // A process that shares the connection would lack a blob that this one mapped now.
        if self.candidate.holders.is_shared() || self.is_on_device() {
            return;
        }
        self.drop_withdrawn_from(table);
        let mut offers = (0..References::SLOTS).filter_map(|slot| self.peers_offers().offer_in(slot));
        let Some((offer, id)) =
            offers.find(|(offer, _)| table.state.asked[usize::from(offer.slot)] != offer.serial)
        else {
            table.state.changes = changes;
            return;
        };
        table.state.asked[usize::from(offer.slot)] = offer.serial;
        table.state.debt = PRICE_OF_ASKING;
        let answer = Arc::new(Mutex::new(Answer::Awaited));
        let place = answer.clone();
        let asked = self.session().ask(&Request::MapBlob(self.cookie(), id), &[], move |_, answer| {
            let mapped = answer.ok().and_then(|(_, [file, ..])| Mapped::accept(&file?));
            *lock(&place) = mapped.map_or(Answer::Refused, Answer::Mapped);
        });
        if asked.is_ok() {
            install(&mut table.state.request, (offer, answer));
        }
    }

    fn take_answer(&self, table: &mut Table<Accepting>) {
        self.session().collect_answers(Duration::ZERO);
        let Some((offer, answer)) = table.state.request.as_deref() else { return };
        let offer = *offer;
        match answer.try_lock().map(|mut answer| std::mem::replace(&mut *answer, Answer::Awaited)).ok() {
            None | Some(Answer::Awaited) => return,
            Some(Answer::Refused) => {}
            Some(Answer::Mapped(mapped)) => {
                table.state.debt += mapped.blob.bytes().len();
                install(
                    &mut table.held[usize::from(offer.slot)],
                    Held { serial: offer.serial, is_offered: true, mapped },
                );
                // A child that is forked after this check has the blob.
                if !self.candidate.holders.is_shared() {
                    self.peers_offers().accept(offer);
                }
            }
        }
        uninstall(&mut table.state.request);
    }

    fn drop_withdrawn_from(&self, table: &mut Table<Accepting>) {
        let tail = self.incoming().tail();
        let is_over = tail.is_sealed() && !tail.has_holes();
        for (slot, held) in (0..References::SLOTS).zip(&mut table.held) {
            let stands = |held: &Held| {
                self.peers_offers().offer_in(slot).is_some_and(|(offer, _)| offer.serial == held.serial)
            };
            if held.as_deref().is_some_and(|held| is_over || !stands(held)) {
                uninstall(held);
            }
        }
    }

    /// It is true if some blobs are left.
    pub(super) fn drop_withdrawn(&self) -> bool {
        let mut is_asking = false;
        let has_blobs = self.blobs.incoming.prune(|table| {
            if table.state.request.is_some() {
                self.take_answer(table);
            }
            is_asking = table.state.request.is_some() && self.session().is_alive();
            self.drop_withdrawn_from(table);
        });
        has_blobs || is_asking
    }
}
