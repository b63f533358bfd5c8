//! One read or receive. Input bound for a span lands in an original instead.

use std::ffi::c_int;
use std::sync::Arc;

use libc::iovec;

use crate::buffers::{self, range_of};
use crate::mappings::secrets;
use crate::range::{Range, gaps, total};
use crate::spans::{Content, Index, Piece, hints, original};
use crate::stats::{self, Counter};
use crate::sys::raw;
use crate::{engine, policy};

/// Notes that the first `len` bytes of `buffers` hold input.
pub(crate) fn mark(buffers: &[iovec], len: usize) {
    received(buffers, len).for_each(|range| hints::mark_input(&range));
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
    fd: Option<c_int>,
    buffers: &[iovec],
    call: impl FnOnce(&[iovec]) -> isize,
) -> Option<isize> {
    if !policy::is_eliding() {
        buffers::give_up(buffers);
        return None;
    }
    let mut alias = buffers::to_replace(fd, buffers)?;
    alias.substitutes = alias.wanted.iter().map(|buffer| substitute_for(&range_of(buffer))).collect();
    if alias.substitutes.iter().all(Option::is_none) {
        return None;
    }
    for (buffer, substitute) in alias.wanted.iter().zip(&alias.substitutes) {
        match substitute {
            None => alias.vectors.push(*buffer),
            Some(room) => alias.vectors.extend(buffers::vectors_of(room)),
        }
    }
    let (alias, result) = alias.make(call);
    for (range, substitute) in received(&alias.wanted, result.try_into().unwrap_or(0)).zip(&alias.substitutes)
    {
        if let Some(substitute) = substitute {
            // SAFETY: the buffer is writable, and `call` filled this much of its substitute.
            unsafe { deliver(&range, substitute) };
        }
    }
    Some(result)
}

/// Where the input for `buffer` should go instead, if anywhere.
fn substitute_for(buffer: &Range) -> Option<Content> {
    if !hints::may_be_elided(buffer) {
        return None;
    }
    let now = raw::now();
    let byte_before = buffer.start.saturating_sub(1)..buffer.start;
    let read = |index: &Index| {
        let mut before = Content::default();
        index.view(&byte_before, now, &mut before)?;
        Ok((total(&index.covered(buffer)), before))
    };
    let (absent, before) = engine::read_index(read).filter(|&(absent, _)| absent != 0)?;
    // What lands in an original but belongs in present pages is copied once more than it would have been.
    let pays = buffer.len() - absent <= (buffer.len() / 2).max(policy::GRANULE);
    let fits = buffer.len() <= policy::MAX_COPY && original::held() <= policy::MAX_HELD;
    // A message that arrives in parts takes one original.
    let continued = || before.pieces().first()?.claim_what_follows(buffer.len());
    let fresh = || Piece::with_room(buffer.len(), buffer.start);
    let room = || continued().or_else(fresh).map(Content::from);
    let substitute = (pays && fits && !secrets::may_be_in(buffer, absent)).then(room).flatten();
    if substitute.is_none() {
        engine::settle(buffer);
    }
    substitute
}

/// Makes `range` read as the start of `substitute`.
unsafe fn deliver(range: &Range, substitute: &Content) {
    if let [only] = substitute.pieces()
        && let Some(original) = only.original()
    {
        original.offer_rest(only.address + range.len());
    }
    if range.is_empty() {
        return;
    }
    let input = Arc::new(Content::from_iter(substitute.slice(0..range.len())));
    let aliased = engine::overwrite(range.start, &input, std::slice::from_ref(range));
    for rest in gaps(range, &aliased) {
        // SAFETY: the caller's promise.
        unsafe { input.copy_out(rest.start - range.start..rest.end - range.start, rest.start) };
    }
    stats::add(Counter::AliasedBytes, total(&aliased));
}
