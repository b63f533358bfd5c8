//! What intercepted calls and the handler do under the lock.

use std::sync::Arc;

use super::{Off, Running};
use crate::content::Content;
use crate::index::Index;
use crate::mappings::{secrets, survey};
use crate::policy::{self, Cost, GRANULE};
use crate::space::EVERYTHING;
use crate::stats::{self, Counter};
use crate::userfault::Userfault;
use crate::{Range, Ranges, gaps, original, pages, raw, total};

pub(crate) struct Steps<'a> {
    state: &'a mut Running,
    kernel: Userfault<'a>,

    has_descriptor: Option<bool>,
    now: u64,
}

impl<'a> Steps<'a> {
    pub(super) fn new(state: &'a mut Running, kernel: Userfault<'a>) -> Self {
        Self { state, kernel, has_descriptor: None, now: raw::now() }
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
        self.survey();
        secrets::may_be_in(range, total(&self.absent(range)))
    }

    /// Looks for advice that passed no door. Other spans may share the originals of one that has become secret.
    fn survey(&mut self) {
        let Some(secrets) = survey::run_if_due() else { return };
        if secrets.ranges().iter().any(|secret| !self.absent(secret).is_empty()) {
            self.fill(&EVERYTHING);
            original::empty_pool();
        }
    }

    /// The stretches of `range` outside its `absent` parts that are worth making absent too.
    pub(crate) fn worth_dropping(&mut self, range: &Range, absent: &[Range]) -> Ranges {
        let mut runs = Ranges::new();
        gaps(range, absent).for_each(|gap| self.state.buffers.choose(&gap, self.now, &mut runs));
        runs
    }

    /// Adopts the pages of `source` if they keep being snapshotted. Later copies of them are then
    /// free, and input into them goes straight to an original.
    pub(crate) fn consider_adopting(&mut self, source: &Range) {
        for pages in self.worth_dropping(source, &self.absent(source)) {
            if self.state.buffers.is_copied_often(&pages)
                && super::may_elide()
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
        let (mut done, mut fragmented) = (Ranges::new(), Ranges::new());
        for range in ranges {
            self.state.space.index.overwrite(range, start, content, self.now, |part, pieces| {
                fragmented.extend((pieces > policy::MOST_PIECES).then(|| part.clone()));
                policy::charge(Cost::Pieces(pieces));
                done.push(part);
            });
        }
        if !drops.is_empty() && super::may_elide() && self.has_descriptor() {
            for pages in drops {
                let part: Content = content.slice(pages.start - start..pages.end - start).collect();
                let possible = part.pieces().len() <= policy::MOST_PIECES && self.absent(pages).is_empty();
                if possible && self.state.space.elide(self.kernel, pages, part) {
                    done.push(pages.clone());
                } else {
                    stats::add(Counter::Refusals, 1);
                    self.state.buffers.shun(pages, self.now);
                }
            }
            done.sort_unstable_by_key(|part| part.start);
        }
        fragmented.iter().for_each(|part| self.settle(part));
        done
    }

    /// Readies a copy of `content` from `from` to `to` for being relayed when it is next made.
    pub(crate) fn prepare_relay(&mut self, to: &Range, from: &Range, content: &Arc<Content>) {
        for range in [to, from] {
            self.state.space.index.unify(range, content, self.now);
        }
    }

    /// Makes every copy that was skipped in the pages that `range` touches, and shuns them for a while.
    pub(crate) fn settle(&mut self, range: &Range) {
        for part in self.absent(&pages::covering(range)) {
            self.state.buffers.shun(&part, self.now);
            self.fill(&part);
        }
    }

    /// Asks the kernel, before the first request of a step, whether the number is still ours.
    pub(super) fn has_descriptor(&mut self) -> bool {
        *self.has_descriptor.get_or_insert_with(|| self.state.space.catch_up(self.kernel).is_ok())
    }

    /// Whether the step found the descriptor lost, and so left spans unfilled.
    pub(super) fn is_lost(&self) -> bool {
        self.has_descriptor == Some(false)
    }

    fn fill(&mut self, pages: &Range) -> bool {
        let filled = self.has_descriptor() && self.state.space.fill(self.kernel, pages).is_ok();
        self.has_descriptor = Some(filled);
        filled
    }

    pub(super) fn serve_fault(&mut self, address: usize) {
        stats::add(Counter::Faults, 1);
        let page = pages::around(address);
        if self.absent(&page).is_empty() {
            // It has been filled since, or a bare `mremap` grew a registered mapping.
            let _ = self.kernel.zero(&page);
        } else {
            let granule = address / GRANULE * GRANULE;
            self.state.buffers.shun(&page, self.now);
            self.fill(&(granule..granule + GRANULE));
        }
        self.kernel.wake(&page);
    }

    pub(super) fn collect_idle(&mut self) {
        if self.now < self.state.next_collection {
            return;
        }
        self.state.next_collection = self.now + 1000;
        for span in self.state.space.index.unused_since(self.now.saturating_sub(policy::LONGEST_IDLE)) {
            self.fill(&span);
        }
        if self.state.space.index.len() == 0 {
            original::empty_pool();
        } else {
            self.survey();
        }
    }

    /// Fills the least recently used spans while a cap is exceeded, and all if elision is a loss or memory
    /// has run out.
    pub(super) fn enforce_limits(&mut self) {
        while let index = &self.state.space.index
            && (index.len() > policy::MOST_SPANS
                || index.bytes() > policy::MOST_ELIDED
                || original::held() > policy::MOST_HELD)
            && let Some(oldest) = index.oldest()
            && self.fill(&oldest)
        {}
        if tasio_interpose::is_short_of_memory() {
            super::turn_off(Off::Memory);
            self.fill(&EVERYTHING);
            original::empty_pool();
        } else if policy::is_losing() {
            self.fill(&EVERYTHING);
            policy::rest(self.now);
        }
    }
}
