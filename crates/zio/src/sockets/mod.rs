//! Reads and writes on tasio's own connections, whose payload need not be copied at all.
//!
//! The client calls these hooks with a stream's lock held. `receive` makes a buffer a span of the chunks that the fast path
//! wrote or of a spliced peer's blob, and `send` hands originals on by reference. `chunks` and `blobs` keep track of those.

mod blobs;
mod chunks;
mod receive;
mod send;

use tasio_elision::{Hooks, Memory, SendTarget, Source};
use tasio_queues::ABI_VERSION;

pub(crate) use self::chunks::{forget_in_child, note_sharing, unpin_at_exit};
use crate::guard::Guard;
use crate::range::{Range, range_at};
use crate::spans::{Piece, hints};
use crate::sys::copy_bytes;
use crate::{engine, policy};

#[unsafe(export_name = "tasio_zio_hooks")]
static HOOKS: Hooks = Hooks { version: ABI_VERSION, concerns, receive, send, note_sharing };

/// Whether the hooks want a part in reading into, or writing from, `buffer`.
#[inline]
pub(crate) fn is_of_interest(buffer: &Range) -> bool {
    (buffer.len() >= policy::threshold() && engine::may_elide() && !policy::is_dormant()
        || hints::may_be_elided(buffer))
        && policy::shares_with_sockets()
}

extern "C" fn concerns(buffer: Memory) -> bool {
    is_of_interest(&range_at(buffer.address, buffer.len))
}

unsafe extern "C" fn receive(source: Source, run: Memory, buffer: Memory, waiting: usize) -> bool {
    let Some(_guard) = Guard::enter() else {
        // SAFETY: the hook's contract.
        unsafe { copy_bytes(buffer.address, run.address, run.len) };
        return false;
    };
    let [run, buffer] = [run, buffer].map(|memory| range_at(memory.address, memory.len));
    // SAFETY: the hook's contract.
    unsafe { receive::deliver(source, &run, &buffer, waiting) }
}

unsafe extern "C" fn send(target: &SendTarget, buffer: Memory) -> usize {
    let buffer = range_at(buffer.address, buffer.len);
    // SAFETY: the hook's contract.
    unsafe {
        match Guard::enter() {
            Some(_guard) => send::offer(target, &buffer),
            None => send::put(target, &Piece::in_program(buffer), 0),
        }
    }
}
