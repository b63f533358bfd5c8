//! This thread's [`Batch`](tasio_client::Batch) of work for the service.

use tasio_client::{Checkpoint, Session};

use crate::thread;

/// Notes a write that the service is to send, of which so much was `copied`.
#[inline]
pub(crate) fn note_write(session: &Session, bytes: usize, copied: usize) {
    if let Some(checkpoint) = thread::with(|thread| thread.batch.note_write(bytes, copied)) {
        pass(checkpoint, session);
    }
}

/// Notes a read of what the service has received.
#[inline]
pub(crate) fn note_read(bytes: usize) {
    thread::with(|thread| thread.batch.note_transfer(bytes));
}

#[inline]
pub(crate) fn forbids_spinning(session: &Session) -> bool {
    thread::with(|thread| thread.batch.forbids_spinning(session))
}

/// Notes a connection that the service is to open.
pub(crate) fn note_connect(session: &Session) {
    if let Some(checkpoint) = thread::with(|thread| thread.batch.note_connect()) {
        pass(checkpoint, session);
    }
}

/// The thread has waited, so the service has had its chance.
pub(crate) fn end() {
    thread::with(|thread| thread.batch.end());
}

fn pass(checkpoint: Checkpoint, session: &Session) {
    let mut spinner = thread::spinner();
    if checkpoint.pass(session, &mut spinner) {
        end();
    }
    thread::keep_spinner(spinner);
}
