//! One write or send. What is elided is gathered from its originals.

use std::ffi::c_int;

use libc::iovec;

use crate::buffers::{self, Vectors, range_of};
use crate::content::{Content, Source};
use crate::policy::{self, Cost};
use crate::stats::{self, Counter};
use crate::{engine, raw};

/// Makes `call` with the same bytes as `buffers`, from wherever they really are. It is one call, so
/// short writes, errors and datagrams keep their meaning. Returns `None`, without calling, if the
/// program's own buffers will do.
pub(crate) fn try_gather(
    fd: c_int,
    buffers: &[iovec],
    call: impl FnOnce(&[iovec]) -> isize,
) -> Option<isize> {
    let (wanted, _, _guard) = buffers::to_replace(fd, buffers)?;
    let content = view(&wanted)?;
    if content.is_all_in_program() {
        return None;
    }
    policy::charge(Cost::Pieces(content.pieces().len()));
    if content.pieces().len() > buffers::MOST_BUFFERS {
        buffers::settle(&wanted);
        return None;
    }
    let result = call(
        &content.pieces().iter().map(|piece| buffers::vector(piece.address, piece.len)).collect::<Vectors>(),
    );
    let sent = content.slice(0..result.try_into().unwrap_or(0));
    let gathered = sent.filter(|piece| matches!(piece.source, Source::Original(_))).map(|piece| piece.len);
    stats::add(Counter::GatheredBytes, gathered.sum());
    Some(result)
}

/// What the program would read in `buffers`, unless there are no spans. The list must be our own copy.
pub(crate) fn view(buffers: &[iovec]) -> Option<Content> {
    let now = raw::now();
    engine::glance(|index| {
        let mut content = Content::with_capacity(8);
        buffers.iter().for_each(|buffer| index.view(&range_of(buffer), now, &mut content));
        content
    })
}
