//! One large copy.
//!
//! It is planned, the source's present pages are snapshotted, and the destination's spans are pointed at the result.
//! That takes the lock only if pages are to become absent. A hop along a chain whose buffers are all absent already
//! takes the shorter way of [`relay`].

use std::sync::Arc;

use crate::engine::{self, Steps};
use crate::mappings::{secrets, smaps};
use crate::policy::{self, Sites, history};
use crate::range::{Range, Ranges, gaps, intersection, total};
use crate::spans::{Busy, Content, Index, Piece, hints};
use crate::stats::{self, Counter};
use crate::sys::{pages, raw};

/// What is known of a copy before any byte moves.
pub(crate) struct Plan {
    pub(crate) source: Content,
    /// The parts of the destination that are in spans already.
    pub(crate) absent: Ranges,
    /// The parts that are to become spans.
    pub(crate) drops: Ranges,
    /// Whether the source has just become a span, which is then made ready for [`relay`].
    pub(crate) has_adopted: bool,
}

/// Which of a copy's buffers may get new spans.
#[derive(Clone, Copy, PartialEq, Eq)]
enum NewSpans {
    Neither,
    Destination,
    Both,
}

/// Copies `from` to `to`, really or not, as `memmove` would. Returns false if libc should do it. A copy that the
/// program has not asked for has no `site`.
///
/// # Safety
/// The ranges are as long as each other, `from` is readable and `to` writable.
pub(crate) unsafe fn try_elide(to: &Range, from: &Range, site: Option<Sites>) -> bool {
    if !hints::any_elided() && policy::is_dormant() {
        return false;
    }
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
    let may_make_spans = is_input && engine::may_elide();
    if let Some(site) = site.filter(|_| may_make_spans) {
        policy::note_work(site, to.len());
    }
    let is_allowed = site.is_none_or(policy::allows);
    if !policy::is_eliding() {
        engine::give_up(to);
        if !policy::keeps_spans() {
            engine::give_up(from);
        }
        // SAFETY: the caller's promise.
    } else if from_span && to_span && intersection(to, from).is_empty() && unsafe { relay(to, from) } {
        return true;
    }
    let scope = if !(is_allowed && may_make_spans) || pages::on_callers_stack(to) {
        NewSpans::Neither
    } else if pages::on_callers_stack(from) || !intersection(to, from).is_empty() {
        NewSpans::Destination
    } else {
        NewSpans::Both
    };
    // SAFETY: the caller's promise.
    plan(to, from, scope, from_span || to_span)
        .and_then(|plan| unsafe { carry_out(plan, to, from) })
        .is_some()
}

/// Points the destination's span at the very content that the source's span is a window on.
///
/// That content also has the bytes of the source's margins as they were when last copied. If
/// the program has changed them since, this returns false and the copy is made again from the start.
unsafe fn relay(to: &Range, from: &Range) -> bool {
    let now = raw::now();
    let relayed = engine::read_index(|index| {
        let Some((place, window)) = index.window_on(from, policy::MARGIN, now)? else { return Ok(None) };
        Ok(index.repoint(to, &window, policy::MARGIN, now)?.map(|repointed| (repointed, place, window)))
    });
    let Some((repointed, source, window)) = relayed.flatten() else { return false };
    // SAFETY: the source is readable, and the destination is writable and apart from it.
    unsafe {
        if !gaps(from, &[source]).all(|end| window.content.matches(window.offsets(from, &end), end.start)) {
            return false;
        }
        for end in gaps(to, std::slice::from_ref(&repointed.place)) {
            window.content.copy_out(window.offsets(to, &end), end.start);
        }
    }
    account(to, repointed.place.len());
    true
}

/// The plan that makes no new span, and the parts of the source that are in spans.
fn survey(index: &Index, to: &Range, from: &Range, now: u64) -> Result<(Plan, Ranges), Busy> {
    let mut source = Content::with_capacity(8);
    index.view(from, now, &mut source)?;
    Ok((
        Plan { source, absent: index.covered(to), drops: Ranges::new(), has_adopted: false },
        index.covered(from),
    ))
}

/// `None` means a real copy.
fn plan(to: &Range, from: &Range, scope: NewSpans, may_have_spans: bool) -> Option<Plan> {
    if scope == NewSpans::Neither && !may_have_spans {
        return None;
    }
    let now = raw::now();
    let surveyed = may_have_spans.then(|| engine::read_index(|index| survey(index, to, from, now))).flatten();
    let (plan, from_absent) = surveyed.unwrap_or_else(|| {
        let source = Piece::in_program(from.clone()).into();
        (Plan { source, absent: Ranges::new(), drops: Ranges::new(), has_adopted: false }, Ranges::new())
    });
    let drops = if scope == NewSpans::Neither {
        Ranges::new()
    } else {
        history::worth_dropping(to, &plan.absent, now)
    };
    if plan.absent.is_empty() && drops.is_empty() && from_absent.is_empty() {
        return None;
    }
    let may_adopt = scope == NewSpans::Both && total(&plan.absent) + total(&drops) > to.len() / 2;
    let adoptions = if may_adopt { history::worth_adopting(from, &from_absent, now) } else { Ranges::new() };
    let needs_lock = !(drops.is_empty() && adoptions.is_empty())
        || smaps::is_due()
        || secrets::may_be_in(to, total(&plan.absent))
        || secrets::may_be_in(from, total(&from_absent));
    if !needs_lock {
        return Some(plan);
    }
    let work = |steps: &mut Steps<'_>| plan_under_lock(steps, to, from, &drops, &adoptions);
    if scope == NewSpans::Neither { engine::step(work)? } else { engine::start_and_step(work)? }
}

fn plan_under_lock(
    steps: &mut Steps<'_>,
    to: &Range,
    from: &Range,
    drops: &[Range],
    adoptions: &[Range],
) -> Option<Plan> {
    if steps.may_be_secret(to) || steps.may_be_secret(from) {
        steps.settle(from);
        steps.settle(to);
        return None;
    }
    steps.adopt(from, adoptions);
    let (plan, _) = survey(steps.index(), to, from, raw::now()).ok()?;
    let mut drops = steps.usable(to, drops);
    drops.retain(|pages| steps.absent(pages).is_empty());
    Some(Plan { drops, has_adopted: !adoptions.is_empty(), ..plan })
}

/// Makes the copy as planned, and returns how many bytes were skipped. After `None` the copy has yet to be made.
///
/// # Safety
/// As for [`try_elide`].
pub(crate) unsafe fn carry_out(plan: Plan, to: &Range, from: &Range) -> Option<usize> {
    let Plan { mut source, absent, drops, has_adopted } = plan;
    let offsets = |part: &Range| part.start - to.start..part.end - to.start;
    if absent.is_empty() && drops.is_empty() && source.is_all_in_program() {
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
    let elided = match (absent.is_empty(), drops.is_empty() && !has_adopted) {
        (true, true) => Ranges::new(),
        (false, true) => engine::overwrite(to.start, &source, &absent),
        (_, false) => assign().unwrap_or_default(),
    };
    for rest in gaps(to, &elided) {
        // SAFETY: the destination is writable, and a source that overlapped it is now in originals.
        unsafe { source.copy_out(offsets(&rest), rest.start) };
    }
    stats::add(Counter::SnapshotBytes, snapshot);
    account(to, total(&elided));
    Some(total(&elided))
}

pub(crate) fn account(to: &Range, elided: usize) {
    stats::add(Counter::ElidedBytes, elided);
    stats::add(Counter::CopiedBytes, to.len() - elided);
}
