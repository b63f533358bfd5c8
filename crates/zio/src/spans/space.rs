//! Keeps the kernel's view of an address space and the index in step.
//!
//! A page is registered exactly while it is absent and in a span. So the program's other memory
//! faults, grows and shrinks at the kernel's own speed.

use std::os::fd::AsFd;

use rustix::io::Errno;

use super::content::{Backing, Content, Piece};
use super::dumps;
use super::hints::SpanMap;
use super::index::{Index, Window};
use super::lockless_read::SharedIndex;
use super::original::Original;
use crate::mappings::decoy::Decoy;
use crate::mappings::{NOT_INHERITED, move_safety};
use crate::range::{EVERYTHING, Range, gaps, intersection, range_at};
use crate::stats::{self, Counter};
use crate::sys::userfault::Event;
use crate::sys::{Userfault, pages, raw};

/// This thread cannot use the descriptor. The program has closed it with a bare system call, or has no number
/// free for the descriptor that a fork's event brings.
pub(crate) struct Lost;

pub(crate) struct Space {
    pub(crate) index: SharedIndex,
    /// Whether memory outside every span may be registered.
    pub(crate) has_stray_registrations: bool,
    /// `None` for the address space of a child that is being filled.
    map: Option<&'static SpanMap>,
    /// Present if spans are kept from children, because the kernel does not report forks.
    decoy: Option<Decoy>,
    /// Spans that the program too has asked to leave out of core dumps, in rising order.
    pub(crate) secret_spans: Vec<Range>,
    /// Pages that could not be split off from their span's mapping. They are unregistered with the rest of it.
    unreleased: Vec<Range>,
}

impl Space {
    pub(crate) fn new(index: Index, map: Option<&'static SpanMap>, decoy: Option<Decoy>) -> Self {
        Self {
            index: SharedIndex::new(index),
            has_stray_registrations: false,
            map,
            decoy,
            secret_spans: Vec::new(),
            unreleased: Vec::new(),
        }
    }

    pub(crate) fn withholds_spans(&self) -> bool {
        self.decoy.is_some()
    }

    /// The part of `buffer` in which spans may be made, if any.
    ///
    /// A child keeps the first and last page of a buffer whose spans are withheld. So no hole adjoins another
    /// mapping, which could grow into it, or free addresses, for which `mmap` might be given a hint.
    pub(crate) fn usable_part(&self, buffer: &Range) -> Option<Range> {
        match self.decoy {
            None => Some(buffer.clone()),
            Some(decoy) => decoy.shields(buffer).then(|| buffer.start + 1..buffer.end.saturating_sub(1)),
        }
    }

    /// Brings the index up to date with every `munmap`, `mremap` and `madvise` that has begun.
    ///
    /// The kernel frees an address before it reports that, so another thread may own it again while
    /// the index still has a span there.
    pub(crate) fn catch_up(&mut self, kernel: Userfault<'_>) -> Result<(), Lost> {
        let mut faults = Vec::new();
        let mut attempt = 0;
        let result = loop {
            match kernel.probe() {
                Err(Errno::AGAIN) if self.read_events(kernel, &mut faults).is_ok() => raw::yield_cpu(attempt),
                result => break result.map_err(|_| Lost),
            }
            attempt += 1;
        };
        // These threads fault again, for the handler to serve.
        faults.into_iter().for_each(|address| kernel.wake(&pages::around(address)));
        result
    }

    /// Applies the events that are waiting, and adds the addresses of faults to `faults`.
    pub(crate) fn read_events(&mut self, kernel: Userfault<'_>, faults: &mut Vec<usize>) -> Result<(), Lost> {
        let result = loop {
            // Reading an event lets its call return, so the index is out of date until the event has been applied.
            self.index.close();
            match kernel.next_event() {
                Err(Errno::MFILE) => break Err(Lost),
                Err(_) => break Ok(()),
                Ok(Event::Fault(address)) => faults.push(address),
                Ok(Event::Unmapped(pages)) => drop(self.remove(&pages)),
                Ok(Event::Discarded(pages)) => self.release(kernel, &pages),
                Ok(Event::Moved { from, to }) => {
                    // The event does not say how much the mapping grew.
                    self.has_stray_registrations = true;
                    for (part, window) in self.remove(&from) {
                        self.insert(to + (part.start - from.start)..to + (part.end - from.start), window);
                    }
                }
                Ok(Event::Forked(child)) => {
                    // This descriptor is ours alone, so it cannot be lost.
                    let _ = Self::new(self.index.duplicate(), None, None)
                        .fill(Userfault(child.as_fd()), &EVERYTHING);
                }
            }
        };
        self.index.reopen();
        result
    }

    fn insert(&mut self, pages: Range, window: Window) {
        if let Some(map) = self.map {
            map.count(&pages, 1);
        }
        self.index.insert(pages, window, raw::now());
    }

    fn remove(&mut self, pages: &Range) -> Vec<(Range, Window)> {
        let removed = self.index.remove(pages);
        if let Some(map) = self.map {
            removed.iter().for_each(|(part, _)| map.count(part, -1));
        }
        removed
    }

    /// Hands `pages` back to the kernel as they are. Absent ones read as zeros from now on.
    fn release(&mut self, kernel: Userfault<'_>, pages: &Range) {
        self.remove(pages);
        self.index.reopen();
        let mut whole = pages.clone();
        let adjoins = |other: &mut Range| other.end == pages.start || other.start == pages.end;
        for other in self.unreleased.extract_if(.., adjoins) {
            whole = whole.start.min(other.start)..whole.end.max(other.end);
        }
        // At the limit on mappings these fail, and the handler goes on serving zeros there.
        let is_still_marked = !self.unmark(&whole);
        if kernel.unregister(&whole) == Err(Errno::NOMEM) || is_still_marked {
            self.has_stray_registrations = true;
            self.unreleased.push(whole);
        }
        kernel.wake(pages);
    }

    /// Undoes the advice that spans are given. Returns false if that would take too many mappings.
    fn unmark(&self, pages: &Range) -> bool {
        // Advice acts on the caller's memory, and not on that of a child which is being filled.
        if self.map.is_none() {
            return true;
        }
        let mut secret: Vec<_> = self.secret_spans.iter().map(|span| intersection(span, pages)).collect();
        secret.retain(|part| !part.is_empty());
        let is_dumped = gaps(pages, &secret).all(|part| pages::set_dumped(&part, true) != Err(Errno::AGAIN));
        let is_inherited = !self.withholds_spans() || pages::set_inherited(pages, true) != Err(Errno::AGAIN);
        is_dumped && is_inherited
    }

    /// Ends the registration of `pages`, which were given no advice.
    fn unregister(&mut self, kernel: Userfault<'_>, pages: &Range) -> bool {
        let is_unregistered = kernel.unregister(pages) != Err(Errno::NOMEM);
        self.has_stray_registrations |= !is_unregistered;
        kernel.wake(pages);
        is_unregistered
    }

    /// Makes every copy that was skipped in `pages`.
    pub(crate) fn fill(&mut self, kernel: Userfault<'_>, pages: &Range) -> Result<(), Lost> {
        while let Some((start, content)) = self.index.first_in(pages) {
            self.index.set_filling(range_at(start, content.len()));
            self.index.reopen();
            let done = write_pages(kernel, start, &content);
            self.index.set_filling(0..0);
            if done > 0 {
                self.release(kernel, &(start..start + done));
            }
            if done < content.len() {
                self.catch_up(kernel)?;
                raw::yield_cpu(0);
            }
        }
        self.index.reopen();
        Ok(())
    }

    /// Turns `pages`, which no span covers, into a span for `content`. If it cannot, their bytes are undefined.
    ///
    /// The caller has just written to the first page and the last, as [`Self::take_pages`] requires.
    pub(crate) fn elide(&mut self, kernel: Userfault<'_>, pages: &Range, content: Content) -> bool {
        let taken = self.take_pages(kernel, pages).map_or(0, |taken| taken.len);
        if taken < pages.len() {
            if taken > 0 {
                self.release(kernel, &(pages.start..pages.start + taken));
            }
            return false;
        }
        self.insert(pages.clone(), content.into());
        self.index.reopen();
        true
    }

    /// Turns as much of `pages` as it can into a span for their own bytes. No span covers them yet.
    /// Other threads may go on using them throughout. Returns false if it can take none.
    pub(crate) fn adopt(&mut self, kernel: Userfault<'_>, pages: &Range) -> bool {
        // Pages that were only ever read are resident too, so the ends are written to, as `take_pages`
        // requires. Registering first rules out ordinary files, which that would dirty.
        let write_to = |address| pages::prepare_for_writing(&pages::around(address)).is_ok();
        let is_eligible =
            self.may_take(pages) && pages::resident(pages) == pages.len() && kernel.register(pages).is_ok();
        // A write to a page that is still registered could wait for the handler, and so for the lock.
        let is_ready =
            is_eligible && self.unregister(kernel, pages) && write_to(pages.start) && write_to(pages.end - 1);
        let Some(taken) = is_ready.then(|| self.take_pages(kernel, pages)).flatten() else { return false };
        self.insert(pages.start..pages.start + taken.len, Content::from(taken).into());
        self.index.reopen();
        true
    }

    /// Filling a withheld span undoes `MADV_DONTFORK`, so pages that the program has given that advice are not taken.
    fn may_take(&self, pages: &Range) -> bool {
        move_safety::allows_moving(pages)
            && self.decoy.is_none_or(|decoy| decoy.shields(pages) && !NOT_INHERITED.overlaps(pages))
    }

    fn is_one_mapping(&mut self, kernel: Userfault<'_>, pages: &Range) -> Option<bool> {
        loop {
            match kernel.is_one_mapping(pages) {
                Err(Errno::AGAIN) => self.catch_up(kernel).ok()?,
                answer => return answer.ok(),
            }
        }
    }

    /// Moves the first of `pages`, and all if it can, into a new original, leaving their place absent
    /// and registered.
    ///
    /// Moving is the one way to drop pages for which the kernel checks all that matters: that they
    /// are private, anonymous, writable and unlocked, and that no device or io_uring has them pinned.
    ///
    /// The mapping must have been written to. Otherwise it has no `anon_vma`, and the parts into which
    /// registration splits it could never merge again.
    fn take_pages(&mut self, kernel: Userfault<'_>, pages: &Range) -> Option<Piece> {
        if !self.may_take(pages) || kernel.register(pages).is_err() {
            return None;
        }
        let marked = range_at(pages.start, dumps::leave_out(pages, |part| self.is_one_mapping(kernel, part)));
        if marked.end < pages.end {
            self.unregister(kernel, &(marked.end..pages.end));
        }
        if marked.is_empty() {
            return None;
        }
        let pages = &marked;
        let is_safe_from_forks = !self.withholds_spans() || pages::set_inherited(pages, false).is_ok();
        let target = is_safe_from_forks.then(|| Original::for_adoption(pages.len())).flatten();
        let target = target.filter(|target| kernel.register(&range_at(target.start(), pages.len())).is_ok());
        let moved = target.as_ref().map_or(0, |target| self.move_pages(kernel, pages, target.start()));
        if moved < pages.len() {
            self.release(kernel, &(pages.start + moved..pages.end));
        }
        let original = target?;
        let target = range_at(original.start(), pages.len());
        if kernel.unregister(&target).is_err() {
            // Unmapping it would wait for the handler, perhaps under the lock.
            std::mem::forget(original.clone());
        }
        (moved > 0).then(|| Piece::in_original(original, target.start, moved))
    }

    /// Moves registered pages to `target` until one will not go. Returns how many bytes did.
    fn move_pages(&mut self, kernel: Userfault<'_>, pages: &Range, target: usize) -> usize {
        let mut moved = 0;
        let mut max_len = pages.len();
        let mut unshared = false;
        while moved < pages.len() {
            let part = pages.start + moved..pages.end.min(pages.start + moved + max_len);
            match kernel.move_pages(&part, target + moved) {
                Ok(more) => {
                    moved += more;
                    max_len = (2 * max_len).min(pages.len());
                }
                // Events must wait once there are pages that are neither in place nor in the index.
                Err(Errno::AGAIN) if moved == 0 && self.catch_up(kernel).is_ok() => {}
                // One request cannot cross from one mapping into the next.
                Err(Errno::INVAL) if part.len() > pages::size() => {
                    max_len = pages::round_down(part.len() / 2)
                }
                // The page is pinned, or else shared since a `fork`, which a write undoes.
                Err(Errno::BUSY) if !std::mem::replace(&mut unshared, true) => {
                    let rest = part.start..pages.end;
                    let unshare = kernel.unregister(&rest).and_then(|()| pages::prepare_for_writing(&rest));
                    if unshare.and_then(|()| kernel.register(&rest)).is_err() {
                        break;
                    }
                }
                Err(_) => break,
            }
        }
        moved
    }
}

/// Writes `content` into the absent pages at `start`, until done or told to try again. Returns how far it got.
fn write_pages(kernel: Userfault<'_>, start: usize, content: &Content) -> usize {
    let page = pages::size();
    let mut mixed_page = Vec::new();
    let mut max_len = usize::MAX;
    let mut done = 0;
    while let Some(piece) = content.slice(done..content.len()).next() {
        let whole = pages::round_down(piece.len);
        if whole > 0 && matches!(piece.backing, Backing::Vacant) {
            done += whole;
            continue;
        }
        let (source, len) = if whole > 0 {
            (piece.address, whole.min(max_len))
        } else {
            mixed_page.resize(page, 0u8);
            let address = mixed_page.as_mut_ptr().expose_provenance();
            // SAFETY: the buffer holds a page, and a span's pieces are all ours.
            unsafe { content.copy_out(done..done + page, address) };
            (address, page)
        };
        match kernel.copy(&(start + done..start + done + len), source) {
            Ok(copied) => {
                stats::add(Counter::FilledBytes, copied);
                done += copied;
            }
            // One request cannot cross from one mapping into the next.
            Err(Errno::NOENT) if len > page => max_len = page,
            Err(Errno::NOENT | Errno::EXIST) => done += page,
            Err(Errno::SRCH) => done = content.len(),
            Err(_) => break,
        }
    }
    // The program may be about to make these bytes a secret, and zIO's heap is never unmapped.
    mixed_page.fill(0);
    std::hint::black_box(&mixed_page);
    done
}
