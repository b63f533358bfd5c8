//! One write or send. What is elided is gathered from its originals.

use std::ffi::c_int;

use libc::iovec;

use crate::buffers::{self, range_of};
use crate::range::Range;
use crate::spans::{Content, Index, Piece};
use crate::stats::{self, Counter};
use crate::sys::{pages, raw};
use crate::{engine, policy};

/// Makes `call` with the same bytes as `buffers`, from wherever they really are. It is one call, so
/// short writes, errors and datagrams keep their meaning. Returns `None`, without calling, if the
/// program's own buffers will do.
pub(crate) fn try_gather(
    fd: Option<c_int>,
    buffers: &[iovec],
    call: impl FnOnce(&[iovec]) -> isize,
) -> Option<isize> {
    if !policy::keeps_spans() {
        buffers::give_up(buffers);
        return None;
    }
    let mut gather = buffers::to_replace(fd, buffers)?;
    let content = view(&gather.wanted);
    if content.is_all_in_program() {
        return None;
    }
    if content.pieces().len() > buffers::MAX_BUFFERS {
        buffers::settle(&gather.wanted);
        return None;
    }
    gather.vectors.extend(buffers::vectors_of(&content));
    gather.substitutes.push(Some(content));
    let (gather, result) = gather.make(call);
    let sent =
        gather.substitutes.iter().flatten().flat_map(|all| all.slice(0..result.try_into().unwrap_or(0)));
    let gathered = sent.filter(|piece| piece.original().is_some()).map(|piece| piece.len);
    stats::add(Counter::GatheredBytes, gathered.sum());
    Some(result)
}

/// `buffers` themselves, as content.
pub(crate) fn in_place(buffers: &[iovec]) -> Content {
    buffers.iter().map(|buffer| Piece::in_program(range_of(buffer))).collect()
}

/// What the program would read in `buffers`. The list must not be in the program's memory, since this may take
/// the lock.
fn view(buffers: &[iovec]) -> Content {
    let now = raw::now();
    let read = |index: &Index| {
        let mut content = Content::with_capacity(8);
        buffers.iter().try_for_each(|buffer| index.view(&range_of(buffer), now, &mut content))?;
        Ok(content)
    };
    let content = if buffers::may_be_elided(buffers) { engine::read_index(read) } else { None };
    content.unwrap_or_else(|| in_place(buffers))
}

/// Like [`view`], but first adopts each buffer that `is_wanted`, if it is written again and again.
pub(crate) fn view_and_adopt(buffers: &[iovec], is_wanted: impl Fn(&Range) -> bool) -> Content {
    if !policy::keeps_spans() {
        buffers::give_up(buffers);
    }
    let content = view(buffers);
    if !content.has_run_in_program(policy::min_span()) || !engine::may_elide() {
        return content;
    }
    let is_candidate = |buffer: &Range| {
        (policy::threshold()..=policy::MAX_MESSAGE).contains(&buffer.len())
            && is_wanted(buffer)
            && !pages::on_callers_stack(buffer)
    };
    let mut is_stale = false;
    for buffer in buffers.iter().map(range_of).filter(is_candidate) {
        is_stale |= engine::consider_adopting(&buffer);
    }
    if is_stale { view(buffers) } else { content }
}
