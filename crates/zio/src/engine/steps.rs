//! What intercepted calls and the handler do under the lock.

use std::sync::Arc;

use super::status::{Off, may_elide, turn_off};
use crate::mappings::{secrets, smaps};
use crate::policy::{self, AccessHistory, Cost, GRANULE};
use crate::range::{EVERYTHING, Range, Ranges, gaps, intersection, total};
use crate::spans::{Content, Index, Space, original};
use crate::stats::{self, Counter};
use crate::sys::{Userfault, pages, raw};

/// The state that exists while the handler serves.
pub(super) struct Running {
    pub(super) space: Space,
    history: AccessHistory,
    /// When to look for idle spans again, in milliseconds.
    next_collection: u64,
}

impl Running {
    pub(super) fn new(space: Space) -> Self {
        Self { space, history: AccessHistory::new(), next_collection: 0 }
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

    pub(crate) fn index(&self) -> &Index {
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

    /// The stretches of `range` outside its `absent` parts that are worth making absent too.
    pub(crate) fn worth_dropping(&mut self, range: &Range, absent: &[Range]) -> Ranges {
        let mut runs = Ranges::new();
        if let Some(usable) = self.state.space.usable_part(range) {
            for gap in gaps(range, absent) {
                self.state.history.choose(&intersection(&gap, &usable), self.now, &mut runs);
            }
        }
        runs
    }

    /// Adopts the pages of `source` if they keep being snapshotted. Later copies of them are then
    /// free, and input into them goes straight to an original.
    pub(crate) fn consider_adopting(&mut self, source: &Range) {
        for pages in self.worth_dropping(source, &self.absent(source)) {
            if self.state.history.is_copied_often(&pages)
                && may_elide()
                && !self.may_be_secret(&pages)
                && self.has_descriptor()
            {
                self.state.space.adopt(self.kernel, &pages);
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
        let mut done = Ranges::new();
        let mut fragmented = Ranges::new();
        for range in ranges {
            self.state.space.index.overwrite(range, start, content, self.now, |part, pieces| {
                fragmented.extend((pieces > policy::MAX_PIECES).then(|| part.clone()));
                policy::charge(Cost::Pieces(pieces));
                done.push(part);
            });
        }
        if !drops.is_empty() && may_elide() && self.has_descriptor() {
            for pages in drops {
                let part: Content = content.slice(pages.start - start..pages.end - start).collect();
                let possible = part.pieces().len() <= policy::MAX_PIECES && self.absent(pages).is_empty();
                if possible && self.state.space.elide(self.kernel, pages, part) {
                    done.push(pages.clone());
                } else {
                    stats::add(Counter::Refusals, 1);
                    self.state.history.back_off(pages, self.now);
                }
            }
            done.sort_unstable_by_key(|part| part.start);
        }
        fragmented.iter().for_each(|part| self.settle(part));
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
            self.state.history.back_off(&part, self.now);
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

    fn fill(&mut self, pages: &Range) {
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
            self.state.history.back_off(&page, self.now);
            self.fill(&(granule..granule + GRANULE));
        }
        self.kernel.wake(&page);
    }

    pub(super) fn collect_idle(&mut self) {
        if self.now < self.state.next_collection {
            return;
        }
        self.state.next_collection = self.now + 1000;
        for span in self.state.space.index.unused_since(self.now.saturating_sub(policy::MAX_IDLE)) {
            self.fill(&span);
        }
        if self.state.space.index.len() == 0 {
            original::empty_pool();
        } else {
            self.scan_mappings();
        }
    }

    /// Fills the least recently used spans while a cap is exceeded, and all if elision is a loss or memory
    /// has run out.
    pub(super) fn enforce_limits(&mut self) {
        while let index = &self.state.space.index
            && (index.len() > policy::MAX_SPANS
                || index.bytes() > policy::MAX_ELIDED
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
        } else if policy::is_losing() {
            self.fill(&EVERYTHING);
            policy::rest(self.now);
        }
    }
}
