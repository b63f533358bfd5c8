//! How a client hands its large reads and writes to zIO, when that is loaded too.
//!
//! The two are different libraries, perhaps from different compilers, so everything here has C's ABI.

use std::ffi::{CStr, c_void};

use tasio_queues::{ArenaView, Blob};

/// The name under which zIO exports its [`Hooks`].
pub const HOOKS: &CStr = c"tasio_zio_hooks";

/// Some of the process's memory.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Memory {
    /// Where it begins.
    pub address: usize,
    /// How many bytes it has.
    pub len: usize,
}

/// What zIO does for a client. An arena that it is shown is not under a quota.
#[repr(C)]
pub struct Hooks {
    /// The [`ABI_VERSION`](tasio_queues::ABI_VERSION), which stays the first field in every version.
    pub version: u32,
    /// Whether zIO wants a part in reading into, or writing from, this buffer.
    pub concerns: extern "C" fn(buffer: Memory) -> bool,
    /// Makes the start of `buffer` read as `run`, which the caller has yet to release and which is no
    /// longer. `waiting` bytes have arrived. Returns true if zIO would rather have large chunks.
    pub receive: unsafe extern "C" fn(source: Source, run: Memory, buffer: Memory, waiting: usize) -> bool,
    /// Offers `buffer` to the target, piece by piece until one is not taken whole. Returns the bytes taken.
    pub send: unsafe extern "C" fn(target: &SendTarget, buffer: Memory) -> usize,
    /// Another process is about to have one of the sockets, and so its arena.
    pub note_sharing: extern "C" fn(),
}

/// Where a received run lies.
#[derive(Clone, Copy)]
#[repr(C)]
pub enum Source {
    /// In a chunk of this arena, which zIO may pin.
    Arena(ArenaView),
    /// In this blob, which zIO may clone.
    Blob(*const Blob),
    /// In a splice's ring, where the peer can change it.
    Ring,
}

/// What a connection can take by reference.
#[derive(Clone, Copy)]
#[repr(C)]
pub enum Sink {
    /// The chunks of its arena. A piece's key is its offset there, in a chunk that is pinned.
    Arena(ArenaView),
    /// Any bytes that never change. The same key with the same address always names the same byte.
    Blobs,
    /// Nothing.
    Ring,
}

/// A connection that is being written to.
#[repr(C)]
pub struct SendTarget {
    /// What it can take.
    pub sink: Sink,
    /// The first argument of `put`.
    pub writer: *mut c_void,
    /// Takes some of a piece. One whose `key` is zero must be copied.
    pub put: unsafe extern "C" fn(writer: *mut c_void, piece: Memory, key: u64) -> Taken,
}

/// What became of a piece.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Taken {
    /// How many of its bytes are in the stream.
    pub len: usize,
    /// How many of those were not copied.
    pub by_reference: usize,
}
