//! Spans, the originals that hold their bytes, and the kernel's page tables under them.

mod content;
mod dumps;
pub(crate) mod hints;
mod index;
pub(crate) mod lockless_read;
pub(crate) mod log_room;
pub(crate) mod original;
mod space;

pub use self::content::Content;
pub(crate) use self::content::Piece;
pub(crate) use self::hints::SpanMap;
pub use self::index::{Busy, Index, Repointed, Window};
pub(crate) use self::original::Original;
pub(crate) use self::space::Space;
