//! A process's dealings with one service: its holder records, its commands, and noticing that the service has gone.

mod answers;
mod calls;
mod deferred;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, Weak};
use std::time::Duration;

use rustix::event::{Timespec, poll};
use tasio_control::{ReceivedFds, discovery};
use tasio_queues::control::{Reply, Request};
use tasio_queues::system::{coarse_now, current_cpu};
use tasio_queues::{
    AcceptQueue, Arena, ArenaId, Change, ClientId, Command, Context, ContextMemory, CpuHandoff, End,
    FlowAddress, Handle, Producer, Shared, Terms,
};
use tasio_spin::Spinner;

pub(crate) use self::answers::Answer;
use self::answers::Answers;
pub(crate) use self::deferred::{BRIEF_WAIT, LONG_WAIT};
use crate::handles::HandleTable;
use crate::prepared::Prepared;
use crate::strangers::Strangers;
use crate::waiter::Waiters;
use crate::{Attachment, Errno, Fallback, KeptFd, lock};

/// The control socket is checked for a hang-up at most once in this many milliseconds.
const LIVENESS_GAP: u64 = 100;

/// An attachment with its queues open.
pub struct Session {
    pub(crate) attachment: Attachment,
    pub(crate) id: ClientId,
    namespace: u64,
    context: ContextMemory,
    /// The eventfds that wake the service's threads. There is always the first thread's.
    pub(crate) bells: Vec<KeptFd>,
    answers: Answers,
    /// Shared from the request for a new socket until its handle is held, so that a fork can wait for a moment with no such
    /// socket. It is taken before `commands`.
    pub(crate) acquiring: RwLock<()>,
    /// The cookies of the records that have ended while the control socket was full.
    withdrawals: Mutex<Vec<u64>>,
    this: Weak<Self>,
    /// Held by the thread that uses the mailbox, for whose wait it is.
    mailbox_user: Mutex<Spinner>,
    pub(crate) commands: Mutex<Commands>,
    /// It is taken before `acquiring`.
    pub(crate) prepared: Mutex<Prepared>,
    pub(crate) waiters: Waiters,
    pub(crate) strangers: Strangers,
    /// The process's connections, by handle. Their locks are bypassed and restored only while this is locked.
    pub(crate) connections: Mutex<Vec<Option<End>>>,
    pub(crate) listeners: Mutex<Vec<(Handle, Arc<Shared<AcceptQueue>>)>>,
    /// How often the process has forked. A socket younger than the last fork has no other holder.
    pub(crate) forks: AtomicU32,
    /// One more than the highest handle used.
    pub(crate) handle_bound: AtomicU32,
    alive: AtomicBool,
    /// Whether this is a forked child's copy of its parent's session.
    pub(crate) abandoned: AtomicBool,
    checked_at: AtomicU64,
    sandboxed: AtomicBool,
}

/// The table of handles and the command queue change together, so that a fork finds them in step.
pub(crate) struct Commands {
    pub(crate) handles: HandleTable,
    producer: Producer,
}

impl Session {
    /// Takes up the queues that have come in answer to [`Request::Open`]. A forked child starts with its parent's
    /// `handles`.
    pub(crate) fn new(
        attachment: Attachment,
        handles: HandleTable,
        answer: (Reply, ReceivedFds),
    ) -> Option<Arc<Self>> {
        let (Reply::Opened(id, namespace, count @ 1..), [Some(file), bells @ ..]) = answer else {
            return None;
        };
        let context = ContextMemory::open(file.as_fd()).ok()?;
        attachment.adapter.share_stats(&context, file.as_fd());
        drop(file);
        let keep = |bell: Option<_>| attachment.adapter.keep(bell?).ok();
        let bells = bells.into_iter().take(count.into()).map(keep).collect::<Option<_>>()?;
        Some(Arc::new_cyclic(|this| Self {
            id,
            namespace,
            context,
            bells,
            attachment,
            answers: Answers::default(),
            acquiring: RwLock::default(),
            withdrawals: Mutex::default(),
            this: this.clone(),
            mailbox_user: Mutex::default(),
            handle_bound: AtomicU32::new(handles.held().last().map_or(1, |last| last.0 + 1)),
            commands: Mutex::new(Commands { handles, producer: Producer::default() }),
            prepared: Mutex::default(),
            waiters: Waiters::default(),
            strangers: Strangers::default(),
            connections: Mutex::default(),
            listeners: Mutex::default(),
            forks: AtomicU32::new(1),
            alive: AtomicBool::new(true),
            abandoned: AtomicBool::new(false),
            checked_at: AtomicU64::new(0),
            sandboxed: AtomicBool::new(false),
        }))
    }

    /// Whether the service was there at the last check.
    #[inline]
    pub fn is_alive(&self) -> bool {
        self.alive.load(Acquire)
    }

    /// Checks that the service is still there, unless that was done just now.
    #[inline]
    pub fn check_alive(&self) -> bool {
        let now = coarse_now();
        if now.wrapping_sub(self.checked_at.load(Relaxed)) >= LIVENESS_GAP && self.is_alive() {
            self.checked_at.store(now, Relaxed);
            if self.attachment.is_hung_up() {
                self.mark_dead();
            }
        }
        self.is_alive()
    }

    /// The error of a call that can make no progress now.
    #[inline]
    pub(crate) fn again_unless_dead(&self) -> Errno {
        if self.check_alive() { Errno::AGAIN } else { Errno::CONNRESET }
    }

    /// Whether this is a forked child's copy of its parent's session.
    #[inline]
    pub(crate) fn is_abandoned(&self) -> bool {
        self.abandoned.load(Relaxed)
    }

    /// What the service wants to be asked.
    #[inline]
    pub fn terms(&self) -> Terms {
        self.context.terms()
    }

    pub(crate) fn matches(&self, cookie: u64) -> u32 {
        self.context.matches(cookie).load(Acquire)
    }

    /// A name in ready sets for a socket that the service has no holder record of.
    pub(crate) fn reserve_handle(&self) -> Option<Handle> {
        lock(&self.commands)
            .handles
            .reserve()
            .inspect(|handle| _ = self.handle_bound.fetch_max(handle.0 + 1, Relaxed))
    }

    pub(crate) fn free_handle(&self, handle: Handle) {
        lock(&self.commands).handles.free(handle);
    }

    pub(crate) fn mark_dead(&self) {
        self.alive.store(false, Release);
    }

    /// Whether a kernel socket is in the network namespace that the service serves.
    pub(crate) fn serves(&self, socket: BorrowedFd<'_>) -> bool {
        discovery::namespace_of(socket) == self.namespace
    }

    /// From now on, open connections use only `read`, `write`, `ppoll`, `futex` and the clock, which
    /// is as much as strict sandboxes allow.
    pub(crate) fn enter_sandbox(&self) {
        self.sandboxed.store(true, Relaxed);
    }

    /// Whether [`Self::enter_sandbox`] has been called.
    #[inline]
    pub(crate) fn is_sandboxed(&self) -> bool {
        self.sandboxed.load(Relaxed)
    }

    /// Counts a connection that was left to the kernel, which the service has not counted itself.
    pub(crate) fn count_fallback(&self, reason: &str) {
        if self.is_alive()
            && let Some(index) = Context::FALLBACKS.iter().position(|&name| name == reason)
        {
            self.context.fallbacks[index].fetch_add(1, Relaxed);
        }
    }

    /// What a thread needs in order to share its CPU with the service as it waits.
    #[inline]
    pub fn handoff(&self) -> &CpuHandoff {
        &self.context.handoff
    }

    pub(crate) fn begin_acquiring(&self) -> Result<RwLockReadGuard<'_, ()>, Fallback> {
        // In a forked child, a dead session's locks may be held by threads that are not there.
        let acquiring = self.is_alive().then(|| self.acquiring.read()).ok_or(Fallback::NoService)?;
        Ok(acquiring.unwrap_or_else(PoisonError::into_inner))
    }

    /// Makes a request that gives the process a new socket to hold.
    pub(crate) fn acquire(
        self: &Arc<Self>,
        request: impl FnOnce(Handle) -> Request,
        fds: &[BorrowedFd<'_>],
    ) -> Result<(Hold, Reply, ReceivedFds), Fallback> {
        let _acquiring = self.begin_acquiring()?;
        let handle = lock(&self.commands).handles.reserve().ok_or(Fallback::EXHAUSTED)?;
        let answer = self.call(&request(handle), fds);
        let mut commands = lock(&self.commands);
        let (reply, fds) = answer.inspect_err(|_| commands.handles.free(handle))?;
        Ok((self.hold(&mut commands, handle), reply, fds))
    }

    pub(crate) fn hold(self: &Arc<Self>, commands: &mut Commands, handle: Handle) -> Hold {
        commands.handles.hold(handle);
        self.handle_bound.fetch_max(handle.0 + 1, Relaxed);
        Hold { session: self.clone(), handle, forks_at_birth: self.forks.load(Relaxed) }
    }

    pub(crate) fn release(&self, handle: Handle) {
        if self.is_alive() {
            let mut commands = lock(&self.commands);
            self.push(&mut commands, Command::Release(handle));
            commands.handles.free(handle);
        }
    }

    /// An arena that the socket `handle` gives the right to.
    pub(crate) fn arena(&self, handle: Handle, id: ArenaId) -> Result<Arc<Arena>, Fallback> {
        if let Some(arena) = lock(&self.commands).handles.arena(id) {
            return Ok(arena);
        }
        let fetch = || self.call(&Request::MapArena(handle, id), &[]).map(|(_, [memory, ..])| memory);
        let map = || Ok(fetch()?.and_then(|memory| Arena::open(memory.as_fd()).ok()));
        let mut mapped = map();
        if matches!(mapped, Ok(None)) && !self.is_sandboxed() {
            self.attachment.adapter.with_headroom(&mut || mapped = map());
        }
        let arena = Arc::new(mapped?.ok_or(Fallback::Unmapped)?);
        lock(&self.commands).handles.add_arena(id, arena.clone());
        Ok(arena)
    }

    pub(crate) fn command(&self, command: Command) {
        if self.is_alive() {
            self.push(&mut lock(&self.commands), command);
        }
    }

    pub(crate) fn push(&self, commands: &mut Commands, command: Command) {
        while !commands.producer.push(&self.context.commands, &command) && self.check_alive() {
            if !self.attachment.adapter.run_service() {
                sleep_briefly();
            }
        }
        self.ring();
    }

    /// Tells the thread that has a connection's flow that the connection has changed.
    #[inline]
    pub(crate) fn kick(&self, flow: &FlowAddress, change: Change) {
        flow.follow(|place| {
            let Some(kicks) = self.context.kicks(place.shard) else { return };
            // Asking for the CPU may be a system call, so a sandboxed thread takes no part in handing it over either.
            let is_sandboxed = self.is_sandboxed();
            kicks.mark(if is_sandboxed { 0 } else { current_cpu() }, place.index, change);
            match kicks.sleeper().claim_bell() {
                Some(bell) if is_sandboxed => self.ring_bell(bell),
                Some(bell) => self.handoff().while_ringing(|| self.ring_bell(bell)),
                None => {}
            }
        });
    }

    #[inline]
    fn ring(&self) {
        if self.context.sleeper().claim() {
            self.ring_bell(0);
        }
    }

    fn ring_bell(&self, bell: u32) {
        if let Some(bell) = self.bells.get(bell as usize) {
            let _ = rustix::io::write(bell.as_fd(), &1u64.to_ne_bytes());
        }
    }
}

pub(crate) fn sleep_briefly() {
    sleep_after(Duration::ZERO);
}

/// Sleeps between two checks, and longer the longer the wait has been. Many threads that wait would otherwise take the
/// CPUs from whoever they wait for.
pub(crate) fn sleep_after(waited: Duration) {
    let length = (waited / 4).clamp(Duration::from_micros(20), Duration::from_millis(5));
    let _ = poll(&mut [], Timespec::try_from(length).ok().as_ref());
}

/// A holder record. Dropping it tells the service that the process has let go.
pub(crate) struct Hold {
    pub(crate) session: Arc<Session>,
    pub(crate) handle: Handle,
    /// The session's count of forks when this was made.
    pub(crate) forks_at_birth: u32,
}

impl Hold {
    /// Whether no child has been forked since.
    pub(crate) fn is_unshared(&self) -> bool {
        self.forks_at_birth == self.session.forks.load(Relaxed)
    }

    /// Lets go, and returns once the service has acted on it.
    pub(crate) fn release_and_wait(&mut self) {
        self.session.release(std::mem::replace(&mut self.handle, crate::handles::NO_SOCKET));
        if !self.session.is_sandboxed() {
            let _ = self.session.call(&Request::Sync, &[]);
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if self.handle != crate::handles::NO_SOCKET {
            self.session.release(self.handle);
        }
    }
}
