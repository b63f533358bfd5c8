//! Everything that tasio's processes share: the only ABI between a client and the service.
//!
//! - A connection is two [`Stream`]s in a slot of an [`Arena`], seen from one [`End`].
//! - A listener's waiting connections are in its [`Lobby`].
//! - A thread that waits for many sockets owns a [`ReadySet`], and sleeps on a [`doorbell`].
//! - A client talks to the service through its [`Context`] and the [`control`] socket.
//!
//! The other process may write anything into shared memory at any time, or die between any two
//! instructions. So every shared field is an atomic that is read once and then checked, every walk
//! is bounded, and each change takes effect with a single store.

pub mod ancillary;
mod arena;
mod baton;
pub mod capture;
mod congestion;
mod connection;
mod context;
pub mod control;
pub mod doorbell;
pub mod elision;
mod endpoint;
mod lobby;
mod lock;
mod mailbox;
mod mapping;
mod options;
mod pool;
pub mod prefetch;
mod queue;
mod ration;
mod ready;
pub mod rendezvous;
mod spinner;
mod stream;
mod sync;
mod watch;

#[cfg(all(test, loom))]
mod models;

pub use arena::{Arena, ArenaId, ArenaView, Pin, Place, SLOTS, Side};
pub use baton::Baton;
pub use congestion::Congestion;
pub use connection::{End, LOOPBACK_SEND_BUFFER, Pipe, ReadScratch, SharedRead, SharedWrite};
pub use context::{ClientId, Command, Context, Handle};
pub use endpoint::{Endpoint, State};
pub use lobby::{Lobby, Offer};
pub use lock::{Lock, LockGuard};
pub use mailbox::Mailbox;
pub use mapping::{Bytes, Mapping, Shareable, Shared};
pub use options::{Options, Setting};
pub use pool::HighWater;
pub use queue::{Consumer, Message, Producer, Queue};
pub use ration::Ration;
pub use ready::{ReadySet, Sleeper};
pub use spinner::{Spin, Spinner};
pub use stream::{Announcement, Cursor, MAX_BACKLOG, Reading, Room, Stream, Tail};
pub use watch::{Change, Parking, WaiterId, Watch, Watchers};

/// Changes whenever a layout or a message does. A service refuses a client with another one.
pub const ABI_VERSION: u32 = 10;

/// Shared memory held something that no correct peer writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("shared memory is corrupt: {0}")]
pub struct Corrupt(pub &'static str);
