//! A fixed share of an arena's pool for each connection, for a user whose memory is limited.

use crate::SLOTS;
use crate::pool::{LARGE, MEDIUM, Pool};

/// The chunks that are set aside for each stream of an arena. They back the stream's whole buffer,
/// so a window that has been offered can always be filled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BufferQuota {
    pub(crate) chunk: u32,
    count: u32,
}

impl BufferQuota {
    /// Buffers of 2 MiB, 256 KiB, 64 KiB and 16 KiB.
    pub const ALL: [Self; 4] = [
        Self { chunk: LARGE, count: 9 },
        Self { chunk: MEDIUM, count: 17 },
        Self { chunk: MEDIUM, count: 5 },
        Self::MIN,
    ];

    /// The smallest quota.
    pub const MIN: Self = Self { chunk: MEDIUM, count: 2 };

    /// The most that a stream may hold. One chunk is spare, since a backlog starts anywhere in its first.
    pub fn buffer(self) -> u32 {
        (self.count - 1) * self.chunk
    }

    /// The chunks of a connection's two streams.
    pub(crate) fn chunks(self) -> u32 {
        2 * self.count
    }

    /// The bytes in the chunks of a connection's two streams.
    pub fn bytes(self) -> u32 {
        self.chunks() * self.chunk
    }

    /// How many such connections an arena's pool can back.
    pub fn slots(self) -> usize {
        SLOTS.min((Pool::count(self.chunk) / self.chunks()) as usize)
    }
}
