//! Loads a batch of connections into the cache together.
//!
//! Every read and write has locked instructions, across which the processor does not look ahead. So
//! among many connections it would wait for each of a dozen cache lines in turn.

use arrayvec::ArrayVec;
use tasio_queues::prefetch::{to_read, to_write};

use crate::Connection;

/// How many are worth prefetching at once. Fewer than the minimum are likely to be in cache already.
pub const PREFETCH_BATCH: usize = 32;
const MIN_BATCH: usize = 4;

/// Starts loading what a read and a reply will need, for up to [`PREFETCH_BATCH`] connections.
#[inline]
pub fn prefetch<'a>(connections: impl Iterator<Item = &'a Connection>) {
    let batch: ArrayVec<_, PREFETCH_BATCH> = connections.take(PREFETCH_BATCH).collect();
    if batch.len() < MIN_BATCH {
        return;
    }
    // Each pass needs what the one before has asked for.
    batch.iter().for_each(|&connection| to_read(&raw const connection.end));
    for Connection { end, spliced, .. } in &batch {
        end.endpoint().prefetch();
        end.incoming().prefetch_to_read();
        end.outgoing().prefetch_to_write();
        if *spliced {
            to_read(end.peer());
        }
    }
    for Connection { end, .. } in &batch {
        to_read(end.incoming().address_of(end.incoming().released()));
        to_write(end.outgoing().address_of(end.outgoing().staged()));
    }
}
