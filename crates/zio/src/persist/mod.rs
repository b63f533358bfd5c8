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
//! | `fitness`, `home` | whether every use of a file will pass a door, and the directory |
//! | `locks` | whether the program shares files with other processes |
//! | `digest` | the thread that writes the real files |
//! | `landing` | originals in the log |
//!
//! The lock is not the engine's, and its holder may fault on the program's memory. It blocks signals, since
//! a handler may write to a file.

mod append;
mod calls;
mod digest;
mod files;
mod fitness;
mod home;
mod landing;
mod locks;
mod state;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

pub(crate) use self::append::{Place, write};
pub(crate) use self::calls::{
    before_spawn, change, close_log, let_go, look, retire, seek, sync, try_release,
};
pub(crate) use self::files::{Busy, Target, any_logged};
pub(crate) use self::fitness::{forget_stream, last_obstacle, note_stream};
pub(crate) use self::landing::{copy_into_log, lease};
pub(crate) use self::locks::{before_close, before_lock, is_named_file};

/// It starts true, so that streams which other libraries' constructors open are noted.
static IS_ON: AtomicBool = AtomicBool::new(true);

/// False if the doors can pass every call straight on.
#[inline(always)]
pub(crate) fn is_on() -> bool {
    IS_ON.load(Relaxed)
}

pub(crate) fn start() {
    state::reset();
    IS_ON.store(home::move_in(), Relaxed);
}

/// Makes every file whole and removes the log, for good.
pub(crate) fn finish() {
    if is_on() {
        retire();
    }
}

/// Closes the log, and starts none until [`resume`].
pub(crate) fn suspend() {
    std::mem::forget(if is_on() { close_log() } else { Busy::with_any() });
}

pub(crate) fn resume() {
    Busy::end_forgotten();
}

pub(crate) fn before_fork() {
    if is_on() {
        std::mem::forget(before_spawn());
    }
}

pub(crate) fn in_parent() {
    if is_on() {
        Busy::end_forgotten();
    }
}

/// The log and its thread stay with the parent.
pub(crate) fn in_child() {
    if is_on() {
        files::forget_calls_in_child();
        digest::forget_in_child();
        landing::withdraw();
        home::move_in_as_child(!state::has_had_log());
        state::reset();
    }
}

pub(crate) fn was_asked_for() -> bool {
    home::get().is_some()
}

/// Tells the user of a failure that no call of the program's can report.
fn complain(error: &tasio_persist::Error) {
    let _ = rustix::io::write(rustix::stdio::stderr(), format!("tasio: {error}\n").as_bytes());
}
