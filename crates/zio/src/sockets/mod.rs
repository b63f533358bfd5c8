//! Reads and writes on tasio's own connections, whose payload need not be copied at all.
//!
//! The client calls these hooks with a stream's lock held. `receive` makes a buffer a span of the chunks
//! that the fast path wrote, `send` hands such chunks back by reference, and `chunks` keeps track of them.

mod chunks;
mod receive;
mod send;

use std::ffi::c_int;

use libc::iovec;
use tasio_elision::{Hooks, Memory, Outlet};
use tasio_interpose::{errno, next};
use tasio_queues::{ABI_VERSION, ArenaView};

pub(crate) use self::chunks::{Chunk, end_privacy, forget_in_child, soon, unpin_at_exit};
pub(crate) use self::send::{Sendings, landing_for_file};
use crate::content::Piece;
use crate::guard::Guard;
use crate::{Range, buffers, engine, hints, policy};

#[unsafe(export_name = "tasio_zio_hooks")]
static HOOKS: Hooks = Hooks { version: ABI_VERSION, concerns, receive, send, end_privacy };

fn range_of(memory: Memory) -> Range {
    memory.address..memory.address.saturating_add(memory.len)
}

#[inline]
fn is_of_interest(buffer: &Range) -> bool {
    (buffer.len() >= policy::threshold() && engine::may_elide() || hints::may_be_elided(buffer))
        && policy::shares_with_sockets()
}

/// Whether `fd` is one of tasio's connections, with these hooks.
#[inline]
pub(crate) fn can_elide(fd: c_int) -> bool {
    // SAFETY: that is its signature, and without the socket library the answer is -1.
    errno::preserved(|| unsafe { next!(tasio_sock_can_elide: fn(c_int) -> c_int)(fd) }) == 1
}

/// Whether a door should pass a call on untouched, as the socket library will bring it back here.
///
/// A list that `is_programs` is looked at last, since the kernel would refuse one that cannot be read.
#[inline]
pub(crate) fn will_return<'a>(fd: c_int, is_programs: bool, buffers: impl FnOnce() -> &'a [iovec]) -> bool {
    let are_of_interest = || buffers().iter().any(|buffer| is_of_interest(&buffers::range_of(buffer)));
    #[expect(clippy::if_same_then_else, reason = "the order is the point")]
    if is_programs { can_elide(fd) && are_of_interest() } else { are_of_interest() && can_elide(fd) }
}

extern "C" fn concerns(buffer: Memory) -> bool {
    is_of_interest(&range_of(buffer))
}

unsafe extern "C" fn receive(arena: ArenaView, run: Memory, buffer: Memory, waiting: usize) -> bool {
    let (run, buffer) = (range_of(run), range_of(buffer));
    // SAFETY: the hook's contract.
    unsafe {
        Guard::enter().map_or_else(
            || {
                crate::content::copy_bytes(buffer.start, run.start, run.len());
                false
            },
            |_guard| receive::deliver(arena, &run, &buffer, waiting),
        )
    }
}

unsafe extern "C" fn send(outlet: &Outlet, buffer: Memory) -> usize {
    // SAFETY: the hook's contract.
    unsafe {
        match Guard::enter() {
            Some(_guard) => send::offer(outlet, &range_of(buffer)),
            None => send::put(outlet, &Piece::in_program(range_of(buffer))),
        }
    }
}
