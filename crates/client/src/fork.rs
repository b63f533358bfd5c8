//! Giving a forked child a session of its own, with all that its parent held.
//!
//! The service copies the parent's holder records in one request, so a fork makes no system call
//! per socket. The child then builds its objects afresh, since the parent's may be locked or
//! referred to by threads that the child does not have.

use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashSet;
use rustix::io::{DupFlags, dup3};
use tasio_control::ReplyTimeout;
use tasio_queues::control::Request;
use tasio_queues::{Command, Handle};

use crate::handles::HandleTable;
use crate::session::Hold;
use crate::{Attachment, Session, lock};

/// Has libc call these before every `fork`, and after it in the parent and in the child.
/// It is false if libc has no room for them.
pub fn around_forks(before: extern "C" fn(), in_parent: extern "C" fn(), in_child: extern "C" fn()) -> bool {
    // SAFETY: the handlers are safe functions, and libc forgets them if their library is unloaded.
    unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) == 0 }
}

/// What a child will start from. The parent drops it.
pub(crate) struct ChildSession {
    pub(crate) attachment: Attachment,
    handles: HandleTable,
    /// The sockets made at or before this count of forks are the child's too.
    forks: u32,
}

impl Session {
    /// Tells the service that a child is about to be forked.
    pub(crate) fn prepare_fork(&self) -> Option<ChildSession> {
        // Only the sockets that the service carries need its answer.
        if lock(&self.commands).handles.held().next().is_none() {
            self.forks.fetch_add(1, Relaxed);
            return Some(ChildSession {
                attachment: self.attachment.derive()?,
                handles: HandleTable::default(),
                forks: 0,
            });
        }
        let locked = self.is_alive().then(|| self.acquiring.write())?;
        let mut commands = lock(&self.commands);
        let forks = self.forks.fetch_add(1, Relaxed);
        let (own, services) = Attachment::pair().ok()?;
        let attachment = self.attachment.sibling(own)?;
        let announce = || self.push(&mut commands, Command::RequestPending);
        self.call_announced(&Request::Fork { wait: true }, &[services.as_fd()], announce).ok()?;
        let handles = commands.handles.clone();
        // A thread that is writing may need these before it can finish.
        drop((commands, locked));
        self.share_connections();
        Some(ChildSession { attachment, handles, forks })
    }

    /// In a forked child, gives up the parent's session without a word to the service.
    pub(crate) fn abandon(&self) {
        self.mark_dead();
        self.abandoned.store(true, Relaxed);
        let socket = self.attachment.socket.as_fd().as_raw_fd();
        // The parent's control socket must close here, or its death would go unnoticed. This object
        // may never be dropped, so its number is made to stand for something harmless instead.
        // SAFETY: the number is open and ours, and the owner made here is never dropped.
        let mut number = std::mem::ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(socket) });
        let _ = dup3(self.bells[0].as_fd(), &mut number, DupFlags::CLOEXEC);
    }
}

impl ChildSession {
    pub(crate) fn has_sockets(&self) -> bool {
        self.handles.held().next().is_some()
    }

    /// Opens the child's session.
    pub(crate) fn open(self, parent: Arc<Session>) -> Option<Inheritance> {
        let unclaimed = self.handles.held().collect();
        self.attachment.send(&Request::Open, &[]).ok()?;
        let answer = self.attachment.await_reply(ReplyTimeout::Long).ok()?;
        let session = Session::new(self.attachment, self.handles, answer)?;
        if parent.is_sandboxed() {
            session.enter_sandbox();
        }
        Some(Inheritance { session, parent, forks: self.forks, unclaimed })
    }
}

/// A child's session while its sockets are being taken over. Dropping this lets go of the rest.
pub struct Inheritance {
    pub(crate) session: Arc<Session>,
    parent: Arc<Session>,
    forks: u32,
    unclaimed: HashSet<Handle>,
}

impl Inheritance {
    /// The child's own record for one of its parent's, unless that came too late for the fork.
    pub(crate) fn claim(&mut self, hold: &Hold) -> Option<Hold> {
        let inherited = Arc::ptr_eq(&hold.session, &self.parent)
            && hold.forks_at_birth <= self.forks
            && self.unclaimed.remove(&hold.handle);
        inherited.then(|| Hold { session: self.session.clone(), handle: hold.handle, forks_at_birth: 0 })
    }
}

impl Drop for Inheritance {
    fn drop(&mut self) {
        self.unclaimed.drain().for_each(|handle| self.session.release(handle));
    }
}
