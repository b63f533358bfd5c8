//! `tasio run --persist`: appends that go to a log, whose records point to originals in the log's own file.
//!
//! A file is *logged* from a large append of input until any call that the log does not model. Such a call
//! first *releases* every logged file, which makes it whole and plain. Files are known by their inodes, so
//! no table has to follow descriptors or names. `tasio-persist` has the log itself.
//!
//! | Module | Job |
//! |---|---|
//! | `append`, `calls` | one write, and each other kind of call on a file |
//! | `files` | which file a call means, and whether it is logged, without the lock |
//! | `state` | the log and its files, under the lock |
//! | `eligibility`, `locks` | whether zIO will see every use of a file, and whether other processes share it |
//! | `digest` | the thread that writes the real files |
//! | `directory` | the directory that `--persist` names |
//!
//! The lock is not the engine's, and its holder may fault on the program's memory. It blocks signals, since
//! a handler may write to a file.

mod append;
mod calls;
mod digest;
mod directory;
mod eligibility;
mod files;
mod locks;
mod state;

pub(crate) use self::append::{Position, write};
pub(crate) use self::calls::*;
pub(crate) use self::eligibility::{forget_stream, last_obstacle, note_stream};
pub(crate) use self::files::{Busy, Target, any_logged, is_on, resume};
pub(crate) use self::locks::is_named_file;
use crate::spans::log_room;

pub(crate) fn start() {
    state::reset();
    files::set_on(directory::open());
}

/// Closes the log, and starts none until [`resume`].
pub(crate) fn suspend() {
    std::mem::forget(if is_on() { close_log() } else { Busy::with_any() });
}

/// Releases every file, and starts logging none until [`resume`].
pub(crate) fn before_fork() {
    std::mem::forget(if is_on() { before_spawn() } else { Busy::with_any() });
}

/// The log and its thread stay with the parent.
pub(crate) fn in_child() {
    if is_on() {
        files::forget_calls_in_child();
        digest::THREAD.forget_in_child();
        log_room::withdraw();
        directory::lock_in_child(!state::has_had_log());
        state::reset();
    }
}

pub(crate) fn was_asked_for() -> bool {
    directory::get().is_some()
}
