//! One large copy.
//!
//! It takes the lock twice: to plan, and, once the source's present pages have been snapshotted, to
//! assign. A hop along a chain whose buffers are all absent already takes the shorter way of [`relay`].

use std::sync::Arc;

use crate::engine::{self, Steps};
use crate::policy::{self, Cost};
use crate::range::{Range, Ranges, gaps, intersection, total};
use crate::spans::{Content, hints};
use crate::stats::{self, Counter};
use crate::sys::{pages, raw};

/// What is known of a copy before any byte moves.
pub(crate) struct Plan {
    pub(crate) source: Content,
    /// The parts of the destination that are in spans already.
    pub(crate) absent: Ranges,
    /// The parts that are to become spans.
    pub(crate) drops: Ranges,
}

/// Which of a copy's buffers may get new spans.
#[derive(Clone, Copy, PartialEq, Eq)]
enum NewSpans {
    Neither,
    Destination,
    Both,
}

/// Copies `from` to `to`, really or not, as `memmove` would. Returns false if libc should do it.
///
/// # Safety
/// The ranges are as long as each other, `from` is readable and `to` writable.
pub(crate) unsafe fn try_elide(to: &Range, from: &Range) -> bool {
    let from_span = hints::may_be_elided(from);
    let to_span = hints::may_be_elided(to);
    let is_input = from_span || hints::is_input(from);
    if is_input && !hints::is_input(to) {
        hints::mark_input(to);
    }
    if to.len() > policy::MAX_COPY {
        engine::settle(from);
        engine::settle(to);
        return false;
    }
    // SAFETY: the caller's promise.
    if from_span && to_span && intersection(to, from).is_empty() && unsafe { relay(to, from) } {
        return true;
    }
    let may_make_spans = is_input && engine::may_elide() && !pages::on_callers_stack(to);
    let plan = if may_make_spans && policy::admits(to.len()) {
        let scope = if pages::on_callers_stack(from) { NewSpans::Destination } else { NewSpans::Both };
        engine::start_and_step(|steps| plan(steps, to, from, scope))
    } else if from_span || to_span {
        engine::step(|steps| plan(steps, to, from, NewSpans::Neither))
    } else {
        None
    };
    // SAFETY: the caller's promise.
    plan.flatten().and_then(|plan| unsafe { carry_out(plan, to, from) }).is_some()
}

/// Points the destination's span at the very content that the source's span is a window on.
///
/// That content also has the bytes of the source's margins as they were when last copied. If
/// the program has changed them since, this returns false and the copy is made again from the start.
unsafe fn relay(to: &Range, from: &Range) -> bool {
    let now = raw::now();
    let relayed = engine::read_index(|index| {
        let (place, window) = index.window_on(from, policy::MARGIN, now)?;
        Some((index.repoint(to, &window, policy::MARGIN, now)?, place, window))
    });
    let Some((repointed, source, window)) = relayed else { return false };
    // SAFETY: the source is readable, and the destination is writable and apart from it.
    unsafe {
        if !gaps(from, &[source]).all(|end| window.content.matches(window.offsets(from, &end), end.start)) {
            return false;
        }
        for end in gaps(to, std::slice::from_ref(&repointed.place)) {
            window.content.copy_out(window.offsets(to, &end), end.start);
        }
    }
    account(to, repointed.place.len(), 0);
    true
}

fn plan(steps: &mut Steps<'_>, to: &Range, from: &Range, scope: NewSpans) -> Option<Plan> {
    if steps.may_be_secret(to) || steps.may_be_secret(from) {
        steps.settle(from);
        steps.settle(to);
        return None;
    }
    let absent = steps.absent(to);
    let drops = if scope == NewSpans::Neither { Ranges::new() } else { steps.worth_dropping(to, &absent) };
    let mostly_elided = total(&absent) + total(&drops) > to.len() / 2;
    if scope == NewSpans::Both && mostly_elided && intersection(to, from).is_empty() {
        steps.consider_adopting(from);
    }
    let mut source = Content::default();
    steps.index().view(from, raw::now(), &mut source);
    Some(Plan { source, absent, drops })
}

/// Makes the copy as planned, and returns how many bytes were skipped. After `None` the copy has yet to be made.
///
/// # Safety
/// As for [`try_elide`].
pub(crate) unsafe fn carry_out(plan: Plan, to: &Range, from: &Range) -> Option<usize> {
    let Plan { mut source, absent, drops } = plan;
    let offsets = |part: &Range| part.start - to.start..part.end - to.start;
    let has_targets = !(absent.is_empty() && drops.is_empty());
    if !has_targets && source.is_all_in_program() {
        return None;
    }
    // If the buffers overlap, all of the source must be in originals first. That also lets the next hop be relayed.
    let nearly_all = to.len() - total(&absent) - total(&drops) < 2 * policy::MARGIN;
    let mut parts: Ranges = if nearly_all || !intersection(to, from).is_empty() {
        Ranges::from_elem(0..from.len(), 1)
    } else {
        absent.iter().chain(&drops).map(offsets).collect()
    };
    parts.sort_unstable_by_key(|part| part.start);
    // SAFETY: the source is readable.
    let snapshot = unsafe { source.snapshot(&parts) }?;
    policy::charge(Cost::Pieces(source.pieces().len() + parts.len()));
    for at in drops.iter().flat_map(|pages| [pages.start, pages.end - 1]) {
        // SAFETY: the destination is writable. `Space::take_pages` says why these bytes come first.
        unsafe { source.copy_out(offsets(&(at..at + 1)), at) };
    }
    let source = Arc::new(source);
    let assign = || {
        engine::step(|steps| {
            let elided = steps.assign(to.start, &source, &absent, &drops);
            if nearly_all {
                steps.prepare_relay(to, from, &source);
            }
            elided
        })
    };
    let elided = has_targets.then(assign).flatten().unwrap_or_default();
    for rest in gaps(to, &elided) {
        // SAFETY: the destination is writable, and a source that overlapped it is now in originals.
        unsafe { source.copy_out(offsets(&rest), rest.start) };
    }
    stats::add(Counter::SnapshotBytes, snapshot);
    account(to, total(&elided), snapshot);
    Some(total(&elided))
}

pub(crate) fn account(to: &Range, elided: usize, snapshot: usize) {
    policy::charge(Cost::Elision { skipped: elided, snapshot });
    stats::add(Counter::ElidedBytes, elided);
    stats::add(Counter::CopiedBytes, to.len() - elided);
}
