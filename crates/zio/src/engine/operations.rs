//! What intercepted calls do to spans. Each takes the lock only if it has to change the page tables.

use std::sync::Arc;

use super::{read_index, start_and_step, step};
use crate::policy::{self, history};
use crate::range::{Range, Ranges};
use crate::spans::{Content, hints, original};
use crate::stats::{self, Counter};
use crate::sys::{pages, raw};

/// The parts of `range` that are in spans.
pub(crate) fn absent(range: &Range) -> Ranges {
    hints::may_be_elided(range)
        .then(|| read_index(|index| Ok(index.covered(range))))
        .flatten()
        .unwrap_or_default()
}

/// Makes every copy that was skipped in the pages that `range` touches, and backs off from them.
pub(crate) fn settle(range: &Range) {
    if hints::may_be_elided(range) {
        step(|steps| steps.settle(range));
    }
}

/// Makes those copies because the policy wants real ones just now, which is not held against the pages.
pub(crate) fn give_up(range: &Range) {
    if !absent(range).is_empty() {
        stats::add(Counter::GivenUp, 1);
        step(|steps| steps.fill(&pages::covering(range)));
    }
}

/// Makes the spans within `ranges` stand for `content`, which belongs at `start`. Returns the parts that they cover.
pub(crate) fn overwrite(start: usize, content: &Arc<Content>, ranges: &[Range]) -> Ranges {
    let now = raw::now();
    let Some(overwritten) = read_index(|index| index.overwrite(ranges, start, content, now)) else {
        return Ranges::new();
    };
    overwritten.fragmented.iter().for_each(settle);
    if original::held() > policy::MAX_HELD {
        // Every step ends by enforcing the caps.
        step(|_| ());
    }
    overwritten.parts
}

/// Lets go of the originals behind freed memory. Its pages stay absent, for the next copy into them.
pub(crate) fn vacate(range: &Range) {
    overwrite(range.start, &Arc::new(Content::vacant(range.len())), std::slice::from_ref(range));
}

/// Notes a use of `buffer`, and adopts its pages if it keeps being used. Returns true if it has tried.
pub(crate) fn consider_adopting(buffer: &Range) -> bool {
    let runs = history::worth_adopting(buffer, &absent(buffer), raw::now());
    !runs.is_empty() && start_and_step(|steps| steps.adopt(buffer, &runs)).is_some()
}
