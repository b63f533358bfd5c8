//! Writes a segment's frame, and leaves its checksum to the device where that pays.

use tasio_queues::{Corrupt, Cursor};
use tasio_wire::checksum::PayloadSum;
use tasio_wire::{Headers, Offloads};

use crate::buffers::Buffer;

/// The shortest payload for which offloads are used. A shorter one is summed as quickly as the device can be asked to,
/// and some NICs refuse a smaller MSS.
pub(crate) const MIN_TO_OFFLOAD: u32 = 256;

/// A frame's length, and whether its checksum is left to the device.
pub(crate) enum Written {
    Finished(usize),
    Unfinished(usize),
}

/// Writes a frame with `len` bytes from `cursor`, which moves past them, and computes its checksum unless the device will.
#[inline(always)]
pub(crate) fn write_frame(
    headers: &Headers,
    buffer: Buffer<'_>,
    cursor: &mut Cursor,
    len: u32,
    frame: &mut [u8],
    offloads: Offloads,
) -> Result<Written, Corrupt> {
    let payload = &mut frame[headers.size()..][..len as usize];
    if len < MIN_TO_OFFLOAD {
        buffer.read(cursor, payload)?;
        Ok(Written::Finished(headers.emit(frame, len as usize)))
    } else if offloads.checksums_to(headers.tuple.remote.ip) {
        buffer.read(cursor, payload)?;
        Ok(Written::Unfinished(headers.emit_unfinished(frame, len as usize)))
    } else {
        let mut sum = PayloadSum::default();
        buffer.walk(cursor, len, |piece| sum.append(payload, piece.as_atomics()))?;
        Ok(Written::Finished(headers.emit_summed(frame, sum)))
    }
}
