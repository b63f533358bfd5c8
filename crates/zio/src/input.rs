//! One read or receive. Input bound for a span lands in an original instead.

use std::ffi::c_int;

use libc::iovec;
use smallvec::SmallVec;

use crate::buffers::{self, Carrier, range_of};
use crate::content::{Content, Piece, Source};
use crate::index::Window;
use crate::mappings::secrets;
use crate::original::{self, Original};
use crate::policy::{self, Cost};
use crate::stats::{self, Counter};
use crate::{Range, Ranges, engine, gaps, hints, raw, sockets, total};

/// Less input than this is not worth remembering.
const LEAST_MARKED: usize = 1024;

/// Notes that the first `len` bytes of `buffers` hold input.
pub(crate) fn mark(buffers: &[iovec], len: usize) {
    received(buffers, len)
        .filter(|range| range.len() >= LEAST_MARKED)
        .for_each(|range| hints::mark_input(&range));
}

/// The part of each buffer that `len` bytes of input filled.
fn received(buffers: &[iovec], len: usize) -> impl Iterator<Item = Range> {
    buffers.iter().map(range_of).scan(len, |left, range| {
        let part = range.len().min(*left);
        *left -= part;
        Some(range.start..range.start + part)
    })
}

/// Makes `call` with originals in place of those `buffers` that are elided. Returns
/// `None`, without calling, if none is.
///
/// # Safety
/// The buffers are writable, and `call` fills them from the front and returns how far.
pub(crate) unsafe fn try_alias(
    fd: c_int,
    buffers: &[iovec],
    call: impl FnOnce(&[iovec]) -> isize,
) -> Option<isize> {
    let (wanted, carrier, _guard) = buffers::to_replace(fd, buffers)?;
    let may_split = carrier == Carrier::File && wanted.len() == 1;
    let landings: SmallVec<[_; 2]> =
        wanted.iter().map(|buffer| landing_for(&range_of(buffer), may_split)).collect();
    if landings.iter().all(Option::is_none) {
        return None;
    }
    let mut stand_ins = buffers::Vectors::new();
    for (buffer, landing) in wanted.iter().zip(&landings) {
        match landing {
            None => stand_ins.push(*buffer),
            Some(room) => {
                stand_ins.extend(room.pieces().iter().map(|piece| buffers::vector(piece.address, piece.len)))
            }
        }
    }
    let result = call(&stand_ins);
    for (range, landing) in received(&wanted, result.try_into().unwrap_or(0)).zip(landings) {
        if let Some(landing) = landing {
            // SAFETY: the buffer is writable, and `call` filled this much of its stand-ins.
            unsafe { deliver(&range, &landing) };
        }
    }
    Some(result)
}

/// Where the input for `buffer` should go instead, if anywhere. If it `may_split`, that can be chunks which
/// a connection could then send by reference.
fn landing_for(buffer: &Range, may_split: bool) -> Option<Content> {
    if !hints::may_be_elided(buffer) {
        return None;
    }
    let (absent, before) = engine::glance(|index| {
        (total(&index.covered(buffer)), index.first_in(&(buffer.start.saturating_sub(1)..buffer.start)))
    })?;
    if absent == 0 {
        return None;
    }
    // What lands in an original but belongs in present pages is copied once more than it would have been.
    let pays = buffer.len() - absent <= (buffer.len() / 2).max(policy::GRANULE);
    let fits = buffer.len() <= policy::LARGEST_COPY && original::held() <= policy::MOST_HELD;
    // A message that arrives in parts takes one original.
    let continued = || before?.1.pieces().first()?.claim_what_follows(buffer.len());
    let fresh = || {
        let (original, address) = Original::with_room(buffer.len(), buffer.start)?;
        Some(Piece { source: Source::Original(original), address, len: buffer.len() })
    };
    let in_arena = || {
        let (_, last) = engine::glance(|index| index.first_in(buffer)).flatten()?;
        sockets::landing_for_file(last.pieces().first()?, buffer.len())
    };
    let landing = || may_split.then(in_arena).flatten().or_else(|| Some(continued().or_else(fresh)?.into()));
    let landing = (pays && fits && !secrets::may_be_in(buffer, absent)).then(landing).flatten();
    if landing.is_none() {
        engine::settle(buffer);
    }
    landing
}

/// Makes `range` read as the start of `landing`.
unsafe fn deliver(range: &Range, landing: &Content) {
    if let [only] = landing.pieces() {
        only.original().inspect(|original| original.offer_rest(only.address + range.len()));
    }
    if range.is_empty() {
        return;
    }
    let (input, now) = (Window::from(Content::from_iter(landing.slice(0..range.len()))), raw::now());
    let aliased = match engine::glance(|index| index.show(range, &input, policy::MARGIN, now)).flatten() {
        Some(shown) => Ranges::from_elem(shown.place, 1),
        None => {
            let whole = std::slice::from_ref(range);
            engine::step(|steps| steps.assign(range.start, &input.content, whole, &[])).unwrap_or_default()
        }
    };
    for rest in gaps(range, &aliased) {
        // SAFETY: the caller's promise.
        unsafe { input.content.copy_out(input.offsets(range, &rest), rest.start) };
    }
    policy::charge(Cost::Copy(range.len() - total(&aliased)));
    stats::add(Counter::AliasedBytes, total(&aliased));
}
