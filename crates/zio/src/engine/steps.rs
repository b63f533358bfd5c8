//! What intercepted calls and the handler do under the lock.

use std::sync::Arc;

use super::status::{Off, may_elide, turn_off};
use crate::mappings::{secrets, smaps};
use crate::policy::{self, GRANULE, history};
use crate::range::{EVERYTHING, Range, Ranges, intersection, total};
use crate::spans::{Content, Index, Space, original};
use crate::stats::{self, Counter};
use crate::sys::{Userfault, pages, raw};

/// The state that exists while the handler serves.
pub(super) struct Running {
    pub(super) space: Space,
    /// When to look for idle spans again, in milliseconds.
    next_collection: u64,
}

impl Running {
    pub(super) fn new(space: Space) -> Self {
        Self { space, next_collection: 0 }
    }
}

/// What a step knows of the userfaultfd's number, which the program can close with an inline system call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum DescriptorState {
    Unchecked,
    Usable,
    /// The step has left spans unfilled.
    Lost,
}

pub(crate) struct Steps<'a> {
    state: &'a mut Running,
    kernel: Userfault<'a>,
    pub(super) descriptor: DescriptorState,
    now: u64,
}

impl<'a> Steps<'a> {
    pub(super) fn new(state: &'a mut Running, kernel: Userfault<'a>) -> Self {
        Self { state, kernel, descriptor: DescriptorState::Unchecked, now: raw::now() }
    }

    /// The index with no other thread in it, so that no span is busy.
    pub(crate) fn index(&mut self) -> &Index {
        self.state.space.index.close();
        &self.state.space.index
    }

    /// The parts of `range` that are in spans.
    pub(crate) fn absent(&self, range: &Range) -> Ranges {
        self.state.space.index.covered(range)
    }

    /// Whether the bytes of `range`, and those that are bound for it, must stay out of originals.
    pub(crate) fn may_be_secret(&mut self, range: &Range) -> bool {
        self.scan_mappings();
        secrets::may_be_in(range, total(&self.absent(range)))
    }

    /// Looks for advice that bypassed libc. If a span has become secret, all are filled, since others may share its
    /// originals.
    fn scan_mappings(&mut self) {
        let Some(findings) = smaps::run_if_due() else { return };
        self.state.space.secret_spans = findings.undumped_spans.0;
        if findings.secrets.0.iter().any(|secret| !self.absent(secret).is_empty()) {
            self.fill(&EVERYTHING);
            original::empty_pool();
        }
    }

    /// Cuts `runs` of `buffer` down to the pages in which spans may be made.
    pub(crate) fn usable(&self, buffer: &Range, runs: &[Range]) -> Ranges {
        let Some(usable) = self.state.space.usable_part(buffer) else {
            runs.iter().for_each(|run| history::back_off(run, self.now));
            return Ranges::new();
        };
        let runs = runs.iter().map(|run| pages::within(&intersection(run, &usable)));
        runs.filter(|run| run.len() >= policy::min_span()).collect()
    }

    /// Adopts `runs` of `source`. Later copies of them are then free, and input into them goes straight to an original.
    pub(crate) fn adopt(&mut self, source: &Range, runs: &[Range]) {
        for pages in self.usable(source, runs) {
            if may_elide()
                && self.has_descriptor()
                && self.absent(&pages).is_empty()
                && (self.may_be_secret(&pages) || !self.state.space.adopt(self.kernel, &pages))
            {
                history::back_off(&pages, self.now);
            }
        }
    }

    /// Makes the spans within `ranges` stand for `content`, which belongs at `start`, and turns
    /// `drops` into new spans. Returns the parts that need no real copy now.
    pub(crate) fn assign(
        &mut self,
        start: usize,
        content: &Arc<Content>,
        ranges: &[Range],
        drops: &[Range],
    ) -> Ranges {
        let now = self.now;
        let overwritten = self.index().overwrite(ranges, start, content, now).unwrap_or_default();
        self.state.space.index.reopen();
        let mut done = overwritten.parts;
        if !drops.is_empty() && may_elide() && self.has_descriptor() {
            for pages in drops {
                let part: Content = content.slice(pages.start - start..pages.end - start).collect();
                let possible = part.pieces().len() <= policy::MAX_PIECES && self.absent(pages).is_empty();
                if possible && self.state.space.elide(self.kernel, pages, part) {
                    done.push(pages.clone());
                } else {
                    stats::add(Counter::Refusals, 1);
                    history::back_off(pages, self.now);
                }
            }
            done.sort_unstable_by_key(|part| part.start);
        }
        overwritten.fragmented.iter().for_each(|part| self.settle(part));
        done
    }

    /// Makes each buffer of a copy one window on `content`, so that the next such copy needs no lock.
    pub(crate) fn prepare_relay(&mut self, to: &Range, from: &Range, content: &Arc<Content>) {
        for range in [to, from] {
            self.state.space.index.unify(range, content, self.now);
        }
    }

    /// Makes every copy that was skipped in the pages that `range` touches, and backs off from them.
    pub(crate) fn settle(&mut self, range: &Range) {
        for part in self.absent(&pages::covering(range)) {
            history::back_off(&part, self.now);
            self.fill(&part);
        }
    }

    /// Asks the kernel, before the first request of a step, whether the number is still ours.
    pub(super) fn has_descriptor(&mut self) -> bool {
        if self.descriptor == DescriptorState::Unchecked {
            let is_usable = self.state.space.catch_up(self.kernel).is_ok();
            self.descriptor = if is_usable { DescriptorState::Usable } else { DescriptorState::Lost };
        }
        self.descriptor == DescriptorState::Usable
    }

    pub(super) fn fill(&mut self, pages: &Range) {
        if self.has_descriptor() && self.state.space.fill(self.kernel, pages).is_err() {
            self.descriptor = DescriptorState::Lost;
        }
    }

    pub(super) fn serve_fault(&mut self, address: usize) {
        stats::add(Counter::Faults, 1);
        let page = pages::around(address);
        if self.absent(&page).is_empty() {
            // It has been filled since, or a bare `mremap` grew a registered mapping.
            let _ = self.kernel.zero(&page);
        } else {
            let granule = address / GRANULE * GRANULE;
            history::back_off(&page, self.now);
            self.fill(&(granule..granule + GRANULE));
        }
        self.kernel.wake(&page);
    }

    pub(super) fn collect_idle(&mut self) {
        if self.now < self.state.next_collection {
            return;
        }
        self.state.next_collection = self.now + 1000;
        // Small reads and writes keep a span in use, but nothing measures what that costs.
        let since = if policy::is_measuring() { self.now.saturating_sub(policy::MAX_IDLE) } else { u64::MAX };
        for span in self.state.space.index.unused_since(since) {
            self.fill(&span);
        }
        if self.state.space.index.len() == 0 {
            original::empty_pool();
        } else {
            self.scan_mappings();
        }
    }

    /// Fills the least recently used spans while a cap is exceeded or zIO rests, and all if memory has run out.
    pub(super) fn enforce_limits(&mut self) {
        let bytes = self.state.space.index.bytes();
        let most = if policy::keeps_spans() {
            policy::MAX_ELIDED
        } else {
            bytes.saturating_sub(policy::FILL_PER_STEP)
        };
        while let index = &self.state.space.index
            && (index.len() > policy::MAX_SPANS
                || index.bytes() > most
                || original::held() > policy::MAX_HELD)
            && let Some(oldest) = index.oldest()
            && self.has_descriptor()
        {
            self.fill(&oldest);
        }
        if tasio_interpose::is_short_of_memory() {
            turn_off(Off::Memory);
            self.fill(&EVERYTHING);
            original::empty_pool();
        }
    }
}
