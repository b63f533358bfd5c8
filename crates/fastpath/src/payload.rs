//! Copies a segment's payload from the client's stream into its frame, and sees to the checksum.

use tasio_queues::{Corrupt, Cursor, MappedStream};
use tasio_wire::checksum::PayloadSum;
use tasio_wire::{Headers, Offloads};

use crate::offload::MIN_TO_OFFLOAD;

/// A frame's length, and whether its checksum is left to the device.
pub(crate) enum Written {
    Finished(usize),
    Unfinished(usize),
}

/// Writes a frame with `len` bytes from `cursor`, which moves past them.
#[inline(always)]
pub(crate) fn write(
    headers: &Headers,
    pipe: MappedStream<'_>,
    cursor: &mut Cursor,
    len: u32,
    frame: &mut [u8],
    offloads: Offloads,
) -> Result<Written, Corrupt> {
    let payload = &mut frame[headers.size()..][..len as usize];
    if len < MIN_TO_OFFLOAD {
        pipe.read(cursor, payload)?;
        Ok(Written::Finished(headers.emit(frame, len as usize)))
    } else if offloads.checksum {
        pipe.read(cursor, payload)?;
        Ok(Written::Unfinished(headers.emit_unfinished(frame, len as usize)))
    } else {
        let mut sum = PayloadSum::default();
        pipe.walk(cursor, len, |piece| sum.append(payload, piece.as_atomics()))?;
        Ok(Written::Finished(headers.emit_summed(frame, sum)))
    }
}
