//! Everything that tasio's processes share: the only ABI between a client and the service.
//!
//! - A spliced connection has a [`SpliceMemory`] of its own, and may refer to [`Blob`]s.
//! - A connection that the service carries is two [`Stream`]s in a slot of an [`Arena`], seen from one [`End`].
//! - A listener's waiting connections are in its [`AcceptQueue`].
//! - A thread that waits for many sockets owns a [`ReadySet`], and sleeps on a doorbell.
//! - A client talks to the service through its [`Context`] and the [`control`] socket, and to its flows through [`KickSet`]s.
//! - A client counts what its connections move in a table of [`stats`].
//!
//! The other process may write anything into shared memory at any time, or die between any two
//! instructions. So every shared field is an atomic that is read once and then checked, every walk
//! is bounded, and each change takes effect with a single store.

mod accept_queue;
mod arena;
mod blob;
pub mod capture;
mod command;
mod congestion;
mod connection;
mod context;
pub mod control;
mod endpoint;
mod handoff;
mod kicks;
mod lock;
mod mailbox;
mod mapping;
mod marks;
mod options;
mod pool;
pub mod prefetch;
mod quota;
mod ready;
mod splice;
pub mod stats;
mod stream;
mod sync;
pub mod system;
mod watch;

#[cfg(all(test, loom))]
mod models;

pub use accept_queue::{AcceptQueue, Offer};
pub use arena::{Arena, ArenaId, ArenaView, Pin, Place, SLOTS, Side};
pub use blob::{Blob, BlobFile, BlobId};
pub use command::{Command, CommandQueue, Consumer, Handle, Producer};
pub use congestion::Congestion;
pub use connection::{End, MappedStream, ReadScratch, SharedRead, SharedWrite};
pub use context::{ClientId, Context, ContextMemory, Terms};
pub use endpoint::{Endpoint, State};
pub use handoff::CpuHandoff;
pub use kicks::{FlowAddress, FlowPlace, KickSet};
pub use lock::{Lock, LockGuard};
pub use mailbox::Mailbox;
pub use mapping::{Bytes, Mapping, Shareable, Shared};
pub use marks::ones;
pub use options::{SocketOption, SocketOptions};
pub use pool::{HighWater, Pool};
pub use quota::BufferQuota;
pub use ready::{ReadySet, Sleeper};
pub use splice::{
    Custody, Extent, Handover, OfferId, Reference, References, Resend, Ring, RingBuffer, RingLock, RingTail,
    Shut, Source, SpliceEnd, SpliceMemory, Stage, Unread,
};
pub use stream::{Announcement, Cursor, MAX_BACKLOG, ReadMode, Stream, Tail, WriteLimit};
pub use watch::{Change, WaitQueue, WaiterId, Watch, Watchers};

/// Changes whenever a layout or a message does. A service refuses a client with another one.
pub const ABI_VERSION: u32 = 19;

/// Shared memory held something that no correct peer writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("shared memory is corrupt: {0}")]
pub struct Corrupt(pub &'static str);
