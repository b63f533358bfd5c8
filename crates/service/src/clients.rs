//! The attached processes: their control sockets, and the polling of their queues.
//!
//! Only clients that have had work lately are polled. The rest are left believing that the service
//! sleeps, so they ring when they have some, and cost nothing until then.

use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use rustix::event::epoll;
use rustix::io::Errno;
use tasio_fastpath::BURST;
use tasio_queues::{Change, ClientId, Command, Consumer, Context, Corrupt, Shared, WaiterId};
use tasio_slowpath::{Charge, Resource};

use crate::disposal::hang_up;
use crate::event_loop::{Service, Source};
use crate::users::User;

/// A client with no work for this long is no longer polled.
const COOL_AFTER: Duration = Duration::from_millis(5);

/// A nap and its waking cost about as much as a program spends on this many sockets.
const WORTH_A_NAP: u32 = 8;

/// How many processes are let in before other work has a turn.
const ARRIVALS_PER_TURN: usize = 64;

/// What a kick is taken to cost. Reading the clock would cost as much again.
const KICK_TIME: Duration = Duration::from_nanos(30);

pub(crate) struct Client {
    pub(crate) user: Rc<User>,
    _charge: Charge,
    pub(crate) socket: OwnedFd,
    pub(crate) greeted: bool,
    /// That of the process which first sent a message. A forked child's socket was made by its parent.
    pub(crate) pid: Option<u32>,
    /// Who sent the latest request, if it came by the socket. A worker that has dropped root is still
    /// root's client, and must not see what root may.
    pub(crate) asker: Option<u32>,
    pub(crate) queues: Option<Queues>,
    pub(crate) waiters: Vec<(WaiterId, [Charge; 2])>,
}

pub(crate) struct Queues {
    pub(crate) context: Shared<Context>,
    /// The eventfd that the client writes. It is watched edge-triggered, and never read.
    pub(crate) wake: OwnedFd,
    commands: Consumer,
    /// Whether the latest request came through the mailbox, where its answer then goes.
    pub(crate) answers_by_mailbox: bool,
    /// When it last had work, if it is being polled.
    active_at: Option<Instant>,
    _charges: [Charge; 2],
}

impl Queues {
    pub(crate) fn new(context: Shared<Context>, wake: OwnedFd, _charges: [Charge; 2]) -> Self {
        Self {
            context,
            wake,
            commands: Consumer::default(),
            answers_by_mailbox: false,
            active_at: None,
            _charges,
        }
    }

    /// The counts are only the client's word, so none may be so large that the others' are lost.
    pub(crate) fn add_fallbacks_to(&self, sums: &mut [u64]) {
        for (sum, count) in sums.iter_mut().zip(&self.context.fallbacks) {
            *sum = sum.saturating_add(count.load(Relaxed).min(u32::MAX.into()));
        }
    }

    fn has_work(&self) -> bool {
        !self.context.kicks.is_empty() || self.has_commands()
    }

    fn has_commands(&self) -> bool {
        self.commands.waiting(&self.context.commands) != Ok(0) || self.context.mailbox.has_request()
    }

    /// Asks the client to ring from now on, unless it has work already.
    fn announce_sleep(&self) -> bool {
        self.context.kicks.sleeper.announce();
        !self.has_work()
    }
}

impl Service {
    /// Makes a client of the process at this socket's other end, or turns it away to the kernel.
    pub(crate) fn attach(&mut self, socket: OwnedFd, user: Rc<User>, greeted: bool) -> Option<ClientId> {
        let id = self.last_client.checked_add(1).filter(|id| id.get() < u32::MAX - 1);
        let watched = |&(id, _): &(ClientId, Charge)| {
            epoll::add(&self.epoll, &socket, Source::Control(id).into(), epoll::EventFlags::IN).is_ok()
        };
        let charge = self.paths.charge(&user.account, Resource::Descriptors, 1);
        let Some((id, _charge)) = id.zip(charge).filter(watched) else {
            hang_up(socket, &user.account);
            return None;
        };
        self.last_client = id;
        self.clients.insert(
            id,
            Client {
                user,
                _charge,
                socket,
                greeted,
                pid: None,
                asker: None,
                queues: None,
                waiters: Vec::new(),
            },
        );
        Some(id)
    }

    /// Lets in the processes that are waiting to attach.
    pub(crate) fn handle_doorway(&mut self) {
        for _ in 0..ARRIVALS_PER_TURN {
            match self.doorway.accept() {
                Ok((socket, uid)) => {
                    let user = self.user(uid);
                    self.attach(socket, user, false)
                        .into_iter()
                        .for_each(|id| self.paths.add_client(id, uid));
                }
                // Turning a process away leaves it on the kernel. Leaving it queued would stall it.
                Err(Errno::MFILE | Errno::NFILE) if self.spare_descriptor.take().is_some() => {
                    let turned_away = self.doorway.accept().is_ok();
                    self.spare_descriptor = self.epoll.try_clone().ok();
                    if !turned_away {
                        return;
                    }
                }
                Err(_) => return,
            }
        }
    }

    /// A client has gone. What it had queued still counts.
    pub(crate) fn detach(&mut self, id: ClientId) {
        if let Some(user) = self.user_of(id) {
            self.on_behalf_of(&user, |service| service.remove_client(id));
        }
    }

    pub(crate) fn user_of(&self, id: ClientId) -> Option<Rc<User>> {
        self.clients.get(&id).map(|client| client.user.clone())
    }

    fn remove_client(&mut self, id: ClientId) {
        let _ = self.take_work(id);
        let Some(client) = self.clients.remove(&id) else { return };
        // A client can share these files, so closing ours might not take them out of the set.
        for fd in client.queues.iter().map(|queues| queues.wake.as_fd()).chain([client.socket.as_fd()]) {
            let _ = epoll::delete(&self.epoll, fd);
        }
        hang_up(client.socket, &client.user.account);
        self.hot.retain(|&hot| hot != id);
        client.queues.iter().for_each(|queues| queues.add_fallbacks_to(&mut self.past_fallbacks));
        self.captures.end(id, &self.paths);
        self.paths.remove_client(id);
        client.waiters.into_iter().for_each(|(waiter, _)| self.paths.host.waiters.remove(waiter));
    }

    pub(crate) fn evict(&mut self, id: ClientId, reason: &str) {
        if self.clients.contains_key(&id) {
            self.evictions += 1;
            let pid = self.clients[&id].pid.map_or("unknown".into(), |pid| pid.to_string());
            tracing::warn!("evicted a client, whose pid is {pid}: {reason}");
            self.detach(id);
        }
    }

    /// Starts polling a client.
    pub(crate) fn heat(&mut self, id: ClientId) {
        let Some(queues) = self.clients.get_mut(&id).and_then(|client| client.queues.as_mut()) else {
            return;
        };
        queues.context.kicks.sleeper.cancel();
        if queues.active_at.replace(self.now).is_none() {
            self.hot.push(id);
        }
    }

    /// Stops polling the clients that have gone quiet.
    pub(crate) fn cool(&mut self) {
        self.hot.retain(|id| {
            let Some(queues) = self.clients.get_mut(id).and_then(|client| client.queues.as_mut()) else {
                return false;
            };
            if queues.active_at.is_some_and(|then| self.now - then > COOL_AFTER) && queues.announce_sleep() {
                queues.active_at = None;
            }
            queues.active_at.is_some()
        });
    }

    fn hot_queues(&self) -> impl Iterator<Item = &Queues> {
        self.hot.iter().filter_map(|id| self.clients.get(id)?.queues.as_ref())
    }

    /// Asks the polled clients to ring, and says whether none of them has work.
    pub(crate) fn announce_sleep(&self) -> bool {
        self.hot_queues().all(Queues::announce_sleep)
    }

    /// Naps for a client that waits for this CPU, unless that could delay another user. Says whether it did.
    pub(crate) fn lend_cpu(&self) -> bool {
        let has_work = self.paths.host.waiters.unserved >= WORTH_A_NAP;
        !self.users.are_several() && self.hot_queues().any(|queues| queues.context.handoff.lend_cpu(has_work))
    }

    pub(crate) fn cancel_sleep(&self) {
        self.hot_queues().for_each(|queues| queues.context.kicks.sleeper.cancel());
    }

    /// Takes the polled clients' work, and says whether there was any.
    #[inline]
    pub(crate) fn poll_clients(&mut self) -> bool {
        let (mut worked, mut index, mut passed_over) = (false, 0, None);
        while let Some(&id) = self.hot.get(index) {
            index += 1;
            let Some(client) = self.clients.get(&id) else { continue };
            let Some(queues) = client.queues.as_ref().filter(|queues| queues.has_work()) else { continue };
            let work = if self.users.is_resting(&client.user, self.now) {
                passed_over = passed_over.or(Some(index - 1));
                Ok(Work::Done)
            } else if client.user.is_timed && queues.has_commands() {
                self.on_behalf_of(&client.user.clone(), |service| service.take_work(id))
            } else {
                self.take_work(id)
            };
            match work {
                Ok(Work::Done) => {}
                Ok(Work::Mail) => self.handle_request(id),
                Err(corrupt) => self.evict(id, &corrupt.to_string()),
            }
            worked = true;
        }
        // Or a user's first few processes could use up every slice.
        if let Some(first) = passed_over.filter(|&first| first < self.hot.len()) {
            self.hot.rotate_left(first);
        }
        worked
    }

    /// Handles a client's kicks and commands.
    #[inline]
    pub(crate) fn take_work(&mut self, id: ClientId) -> Result<Work, Corrupt> {
        let Some(Client { queues: Some(queues), user, .. }) = self.clients.get_mut(&id) else {
            return Ok(Work::Done);
        };
        queues.active_at = queues.active_at.and(Some(self.now));
        queues.context.handoff.note_service();
        // Counting the commands first means that no release is handled ahead of its socket's last kick.
        let (paths, commands) = (&mut self.paths, queues.commands.waiting(&queues.context.commands)?);
        let (mut kicks, mut burst) = (0, ArrayVec::<_, BURST>::new());
        queues.context.kicks.drain(paths.handles(id) * 2, |token| {
            kicks += 1;
            burst.push(Change::from_token(token));
            if burst.is_full() {
                paths.handle_kicks(id, &burst);
                burst.clear();
            }
        });
        paths.handle_kicks(id, &burst);
        if user.is_timed {
            user.spend(self.now, KICK_TIME * kicks);
        }
        let mut work = if queues.context.mailbox.has_request() { Work::Mail } else { Work::Done };
        for _ in 0..commands {
            match queues.commands.pop(&queues.context.commands)? {
                Some(Command::RequestPending) => work = Work::Mail,
                Some(command) => paths.handle_command(id, command)?,
                None => break,
            }
        }
        Ok(work)
    }
}

pub(crate) enum Work {
    Done,
    /// Done, and a request waits on the control socket or in the mailbox.
    Mail,
}
