//! A log of appends to files, whose records point to data that is in the log's own file already.
//!
//! Input is received into a [`Lease`] of the log's *chunks*. The [`Appender`] writes a record that names
//! those bytes, and [`Log::sync`] makes both durable. The [`Digester`] later appends them to the real
//! file, and [`recover`] does the same after a crash. `docs/internals/log-format.md` has the format.
//!
//! | Module | Job |
//! |---|---|
//! | `append`, `digest`, `recovery` | a record's way in, and its two ways out |
//! | `log`, `chunks` | the live log, and who is using which part of it |
//! | `header`, `record` | the format |
//! | `directory`, `mapping` | the files and the memory |
//! | `occupancy` | who else is using the directory |
//!
//! Three orderings keep every acknowledged byte:
//!
//! 1. A file is durable, under its name, before a checkpoint lists it.
//! 2. A record is durable before its bytes go to the file.
//! 3. The file is durable before a checkpoint passes the record, and both copies of that checkpoint are
//!    before the record's space is used again.
//!
//! A preloaded library runs this code, partly on a thread that libc does not know of. So it makes its own
//! system calls and uses no thread-local storage, except in `occupancy`.

mod append;
mod chunks;
mod digest;
mod directory;
mod error;
mod header;
mod log;
mod mapping;
mod occupancy;
mod record;
mod recovery;

pub use append::{Appender, Part, Refusal};
pub use chunks::Lease;
pub use digest::{Digester, FileNumber};
pub use directory::{Descriptor, Directory, Identity, LOG_NAME};
pub use error::Error;
pub use header::MAX_FILES;
pub use log::{Capacity, Log};
pub use occupancy::DirectoryLock;
pub use recovery::{Recovered, Restored, recover};

/// Bytes of the log's file.
type Extent = std::ops::Range<usize>;
