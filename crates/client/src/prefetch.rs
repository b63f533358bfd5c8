//! Loads a batch of connections into the cache together.
//!
//! Every read and write has locked instructions, across which the processor does not look ahead. So
//! among many connections it would wait for each of a dozen cache lines in turn.

use arrayvec::ArrayVec;
use tasio_queues::Cursor;
use tasio_queues::prefetch::{all_of, to_read, to_write};

use crate::{Connection, Watchable};

/// How many are worth prefetching at once. Fewer than the minimum are likely to be in cache already.
pub const PREFETCH_BATCH: usize = 32;
const MIN_BATCH: usize = 4;

/// Starts loading what a read and a reply will need, for up to [`PREFETCH_BATCH`] connections.
#[inline]
pub fn prefetch<'a>(sockets: impl Iterator<Item = Watchable<'a>>) {
    let batch: ArrayVec<_, PREFETCH_BATCH> = sockets.take(PREFETCH_BATCH).collect();
    if batch.len() < MIN_BATCH {
        return;
    }
    // Each pass needs what the one before has asked for.
    for &socket in &batch {
        match socket {
            Watchable::Connection(connection) => to_read(&raw const connection.end),
            Watchable::Splice(splice) => all_of(splice),
            Watchable::Listener(_) => {}
        }
    }
    for &socket in &batch {
        match socket {
            Watchable::Connection(Connection { end, .. }) => {
                end.endpoint().prefetch();
                // The cursors are among what is being loaded, so the first extents stand in for theirs.
                end.incoming().prefetch_to_read_at(Cursor::default());
                end.outgoing().prefetch_to_write_at(Cursor::default());
            }
            Watchable::Splice(splice) => splice.prefetch(),
            Watchable::Listener(_) => {}
        }
    }
    for &socket in &batch {
        match socket {
            Watchable::Connection(Connection { end, .. }) => {
                to_read(end.incoming().address_of(end.incoming().released()));
                to_write(end.outgoing().address_of(end.outgoing().staged()));
            }
            Watchable::Splice(splice) => splice.prefetch_bytes(),
            Watchable::Listener(_) => {}
        }
    }
}
