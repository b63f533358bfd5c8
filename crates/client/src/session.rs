//! A process's dealings with the service: its holds, commands, kicks, and noticing that it has gone.

mod calls;

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex};

use rustix::event::{Timespec, poll};
use rustix::time::{ClockId, clock_gettime};
use tasio_control::{ReceivedFds, ReplyTimeout, discovery};
use tasio_queues::control::{Refusal, Reply, Request};
use tasio_queues::{
    Arena, ArenaId, Change, ClientId, Command, Context, CpuHandoff, Handle, Producer, Shared,
};
use tasio_spin::Spinner;

use crate::ledger::Ledger;
use crate::prepared::Prepared;
use crate::sharing::Connections;
use crate::waiter::Waiters;
use crate::{Attachment, Kept, lock};

/// The service is asked after at most once in this many milliseconds.
const LIVENESS_GAP: u64 = 100;

/// Why the service did not take something on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Declined {
    /// It said no.
    Refused(Refusal),
    /// It has gone.
    NoService,
    /// It has made the connection, and this process has no room for its memory.
    Unmapped,
}

/// This process has run out of descriptors, addresses or handles.
pub(crate) const EXHAUSTED: Declined = Declined::Refused(Refusal::Exhausted);

/// An attachment with its queues open.
pub struct Session {
    pub(crate) attachment: Attachment,
    pub(crate) id: ClientId,
    namespace: u64,
    context: Shared<Context>,
    pub(crate) wake: Kept,
    /// Held from a request to its answer. It is taken before `books`.
    turn: Mutex<()>,
    /// For the wait for an answer in the mailbox.
    spinner: Mutex<Spinner>,
    pub(crate) books: Mutex<Books>,
    /// It is taken before `turn`.
    pub(crate) prepared: Mutex<Prepared>,
    pub(crate) waiters: Waiters,
    pub(crate) connections: Connections,
    /// How often the process has forked. A socket younger than the last fork has no other holder.
    pub(crate) forks: AtomicU32,
    /// One more than the highest handle used.
    pub(crate) handle_bound: AtomicU32,
    alive: AtomicBool,
    /// Whether this is a forked child's copy of its parent's session.
    pub(crate) abandoned: AtomicBool,
    asked_after: AtomicU64,
    confined: AtomicBool,
}

/// The ledger and the command queue change together, so that a fork finds them in step.
pub(crate) struct Books {
    pub(crate) ledger: Ledger,
    commands: Producer,
}

impl Session {
    /// Opens the queues.
    pub fn open(attachment: Attachment) -> Option<Arc<Self>> {
        Self::with_ledger(attachment, Ledger::default(), ReplyTimeout::Short)
    }

    pub(crate) fn with_ledger(
        attachment: Attachment,
        ledger: Ledger,
        patience: ReplyTimeout,
    ) -> Option<Arc<Self>> {
        attachment.send(&Request::Open, &[]).ok()?;
        let (Reply::Opened(id, namespace), [Some(context), Some(wake), _]) =
            attachment.await_reply(patience).ok()?
        else {
            return None;
        };
        Some(Arc::new(Self {
            id,
            namespace,
            context: Shared::open(context.as_fd()).ok()?,
            wake: attachment.keeper.keep(wake).ok()?,
            attachment,
            turn: Mutex::new(()),
            spinner: Mutex::default(),
            handle_bound: AtomicU32::new(ledger.held().last().map_or(1, |last| last.0 + 1)),
            books: Mutex::new(Books { ledger, commands: Producer::default() }),
            prepared: Mutex::default(),
            waiters: Waiters::default(),
            connections: Connections::default(),
            forks: AtomicU32::new(1),
            alive: AtomicBool::new(true),
            abandoned: AtomicBool::new(false),
            asked_after: AtomicU64::new(0),
            confined: AtomicBool::new(false),
        }))
    }

    /// Whether the service was there when it was last asked after.
    #[inline]
    pub fn is_alive(&self) -> bool {
        self.alive.load(Acquire)
    }

    /// Asks after the service, unless that was done just now.
    #[inline]
    pub fn check_alive(&self) -> bool {
        let now = clock_gettime(ClockId::MonotonicCoarse);
        let now = (now.tv_sec * 1000 + now.tv_nsec / 1_000_000).cast_unsigned();
        if now.wrapping_sub(self.asked_after.load(Relaxed)) >= LIVENESS_GAP && self.is_alive() {
            self.asked_after.store(now, Relaxed);
            if self.attachment.is_hung_up() {
                self.give_up();
            }
        }
        self.is_alive()
    }

    pub(crate) fn give_up(&self) {
        self.alive.store(false, Release);
    }

    /// Whether a kernel socket is in the network namespace that the service serves.
    pub fn serves(&self, socket: BorrowedFd<'_>) -> bool {
        discovery::namespace_of(socket) == self.namespace
    }

    /// Whether the service owns this address.
    pub fn owns(&self, ip: IpAddr) -> bool {
        self.call(&Request::Owns(ip), &[]).is_ok()
    }

    /// From now on, open connections use only `read`, `write`, `ppoll`, `futex` and the clock, which
    /// is as much as strict sandboxes allow.
    pub fn confine(&self) {
        self.confined.store(true, Relaxed);
    }

    /// Whether [`Self::confine`] has been called.
    #[inline]
    pub fn is_confined(&self) -> bool {
        self.confined.load(Relaxed)
    }

    /// Counts a connection that was left to the kernel, if the service cannot know of that reason itself.
    pub fn count_fallback(&self, reason: &str) {
        let known = Context::FALLBACKS.iter().zip(&self.context.fallbacks).find(|(name, _)| **name == reason);
        known.into_iter().for_each(|(_, count)| _ = count.fetch_add(1, Relaxed));
    }

    /// What a thread needs in order to share its CPU with the service as it waits.
    #[inline]
    pub fn handoff(&self) -> &CpuHandoff {
        &self.context.handoff
    }

    /// Makes a request that gives the process a new socket to hold.
    pub(crate) fn acquire(
        self: &Arc<Self>,
        request: impl FnOnce(Handle) -> Request,
        fds: &[BorrowedFd<'_>],
    ) -> Result<(Hold, Reply, ReceivedFds), Declined> {
        let turn = self.take_turn()?;
        let handle = lock(&self.books).ledger.reserve().ok_or(EXHAUSTED)?;
        let answer =
            self.call_in_turn(&turn, &request(handle), fds, || self.command(Command::RequestPending));
        let mut books = lock(&self.books);
        let (reply, fds) = answer.inspect_err(|_| books.ledger.free(handle))?;
        Ok((self.hold(&mut books, handle), reply, fds))
    }

    pub(crate) fn hold(self: &Arc<Self>, books: &mut Books, handle: Handle) -> Hold {
        books.ledger.hold(handle);
        self.handle_bound.fetch_max(handle.0 + 1, Relaxed);
        Hold { session: self.clone(), handle, born: self.forks.load(Relaxed) }
    }

    pub(crate) fn release(&self, handle: Handle) {
        if self.is_alive() {
            let mut books = lock(&self.books);
            self.push(&mut books, Command::Release(handle));
            books.ledger.free(handle);
        }
    }

    /// An arena that the socket `handle` gives the right to.
    pub(crate) fn arena(&self, handle: Handle, id: ArenaId) -> Result<Arc<Arena>, Declined> {
        if let Some(arena) = lock(&self.books).ledger.arena(id) {
            return Ok(arena);
        }
        let fetch = || self.call(&Request::MapArena(handle, id), &[]).map(|(_, [memory, ..])| memory);
        let map = || Ok(fetch()?.and_then(|memory| Arena::open(memory.as_fd()).ok()));
        let mut mapped = map();
        if matches!(mapped, Ok(None)) {
            self.attachment.keeper.with_headroom(&mut || mapped = map());
        }
        let arena = Arc::new(mapped?.ok_or(Declined::Unmapped)?);
        lock(&self.books).ledger.add_arena(id, arena.clone());
        Ok(arena)
    }

    pub(crate) fn command(&self, command: Command) {
        if self.is_alive() {
            self.push(&mut lock(&self.books), command);
        }
    }

    pub(crate) fn push(&self, books: &mut Books, command: Command) {
        while !books.commands.push(&self.context.commands, &command) && self.check_alive() {
            if !self.attachment.keeper.run_service() {
                nap();
            }
        }
        self.ring();
    }

    /// Tells the service to look at a connection.
    #[inline]
    pub(crate) fn kick(&self, handle: Handle, change: Change) {
        change.tokens(handle).for_each(|token| self.context.kicks.mark(token));
        if self.context.kicks.sleeper.claim_after_mark() {
            self.wake_service();
        }
    }

    #[inline]
    fn ring(&self) {
        if self.context.kicks.sleeper.claim() {
            self.wake_service();
        }
    }

    fn wake_service(&self) {
        let _ = rustix::io::write(self.wake.as_fd(), &1u64.to_ne_bytes());
    }
}

pub(crate) fn nap() {
    let _ = poll(&mut [], Some(&Timespec { tv_sec: 0, tv_nsec: 20_000 }));
}

/// A holder record. Dropping it tells the service that the process has let go.
pub(crate) struct Hold {
    pub(crate) session: Arc<Session>,
    pub(crate) handle: Handle,
    /// The session's count of forks when this was made.
    pub(crate) born: u32,
}

impl Hold {
    /// Whether no child has been forked since.
    pub(crate) fn is_unshared(&self) -> bool {
        self.born == self.session.forks.load(Relaxed)
    }

    /// Lets go, and returns once the service has acted on it.
    pub(crate) fn release_and_wait(&mut self) {
        self.session.release(std::mem::replace(&mut self.handle, crate::ledger::NO_SOCKET));
        if !self.session.is_confined() {
            let _ = self.session.call(&Request::Sync, &[]);
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if self.handle != crate::ledger::NO_SOCKET {
            self.session.release(self.handle);
        }
    }
}
