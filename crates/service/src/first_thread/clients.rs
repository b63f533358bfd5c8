//! The attached processes: their control sockets, and the polling of their queues.
//!
//! Only clients that have had work lately are polled. The rest are left believing that the service
//! sleeps, so they ring when they have some, and cost nothing until then.

use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::time::Instant;

use rustix::event::epoll;
use rustix::io::Errno;
use tasio_queues::control::{Refusal, Reply};
use tasio_queues::{ClientId, Command, Corrupt};
use tasio_slowpath::{Charge, Resource};

use super::Service;
use crate::client::{Client, ClientQueues, QUIET_AFTER};
use crate::containers::Container;
use crate::deferred_close::hang_up;
use crate::event_source::EventSource;
use crate::users::{KICK_TIME, User};

/// How many processes are let in in one pass.
const ARRIVALS_PER_PASS: usize = 64;

/// Tells a process why it is turned away. A service of another release hangs up without a word.
fn say_full(socket: &OwnedFd) {
    let _ = tasio_control::send(socket.as_fd(), &Reply::Refused(Refusal::Exhausted), &[]);
}

impl Service {
    /// Does something for a user, and notes how long it took. What it does for others on the way,
    /// such as reaping their dead clients, is put down to them.
    pub(super) fn on_behalf_of<T>(&mut self, user: &User, work: impl FnOnce(&mut Self) -> T) -> T {
        if !user.is_timed {
            return work(self);
        }
        let began = Instant::now();
        let measured = self.users.measured;
        let outcome = work(self);
        let time = began.elapsed().saturating_sub(self.users.measured - measured);
        self.users.measured += time;
        user.spend(self.io.now, time);
        outcome
    }

    /// Makes a client of the process at this socket's other end, or turns it away to the kernel.
    pub(super) fn attach(
        &mut self,
        socket: OwnedFd,
        user: Rc<User>,
        container: Option<Rc<Container>>,
        greeted: bool,
    ) -> Option<ClientId> {
        let id = self.last_client.checked_add(1).filter(|id| id.get() < u32::MAX - 1);
        let watched =
            |&(id, _): &(ClientId, Charge)| self.io.watch(&socket, EventSource::Control(id)).is_ok();
        let charge = self.paths.env.accounts.charge(&user.account, Resource::Descriptors, 1);
        let Some((id, _charge)) = id.zip(charge).filter(watched) else {
            say_full(&socket);
            hang_up(socket, &user.account);
            return None;
        };
        self.last_client = id;
        let waiters = Vec::new();
        let client = Client {
            user,
            container,
            _charge,
            socket,
            greeted,
            pid: None,
            asker: None,
            queues: None,
            waiters,
        };
        self.clients.insert(id, client);
        Some(id)
    }

    /// Lets in the processes that are waiting to attach.
    pub(super) fn accept_clients(&mut self) {
        for _ in 0..ARRIVALS_PER_PASS {
            match self.control_listener.accept() {
                Ok((socket, process)) => {
                    let accounts = &mut self.paths.env.accounts;
                    let container =
                        self.containers.of(&socket, process.pid, || accounts.contained_account(process.user));
                    let account = match container {
                        Some(_) => accounts.contained_account(process.user),
                        None => accounts.account(process.user),
                    };
                    let user = self.users.find_or_add(account.clone(), self.io.now);
                    if let Some(id) = self.attach(socket, user, container, false) {
                        self.paths.add_client_of(id, account);
                    }
                }
                // Turning a process away leaves it on the kernel. Leaving it queued would stall it.
                Err(Errno::MFILE | Errno::NFILE) if self.spare_descriptor.take().is_some() => {
                    let turned_away =
                        self.control_listener.accept().map(|(socket, _)| say_full(&socket)).is_ok();
                    self.spare_descriptor = self.io.epoll.try_clone().ok();
                    if !turned_away {
                        return;
                    }
                }
                Err(_) => return,
            }
        }
    }

    /// A client has gone. What it had queued still counts.
    pub(super) fn detach(&mut self, id: ClientId) {
        if let Some(user) = self.user_of(id) {
            self.on_behalf_of(&user, |service| service.remove_client(id));
        }
    }

    pub(super) fn user_of(&self, id: ClientId) -> Option<Rc<User>> {
        self.clients.get(&id).map(|client| client.user.clone())
    }

    fn remove_client(&mut self, id: ClientId) {
        let _ = self.take_work(id);
        let Some(mut client) = self.clients.remove(&id) else { return };
        // A client can share these files, so closing ours might not take them out of the set.
        for fd in client.queues.iter().map(|queues| queues.bells[0].as_fd()).chain([client.socket.as_fd()]) {
            let _ = epoll::delete(&self.io.epoll, fd);
        }
        hang_up(client.socket, &client.user.account);
        self.polled.retain(|&polled| polled != id);
        if let Some(queues) = &mut client.queues {
            queues.add_fallbacks_to(&mut self.past_fallbacks);
            queues.stats.finish(&mut self.moved);
            if let Some(threads) = &self.threads {
                threads.remove_client(id, &queues.bells);
            }
        }
        self.captures.end(id, &self.paths);
        self.end_trials(id);
        self.paths.remove_client(id);
        self.splices.remove_client(id);
        self.blobs.remove_client(id);
        self.with_takeovers(|takeovers, parts| takeovers.remove_client(parts, id));
        if let Some(routed) = &mut self.routed {
            routed.remove_client(id);
        }
        client.waiters.into_iter().for_each(|(waiter, _)| self.paths.env.host.waiters.remove(waiter));
    }

    pub(super) fn evict(&mut self, id: ClientId, reason: &str) {
        if let Some(client) = self.clients.get(&id) {
            self.evictions += 1;
            let pid = client.pid.map_or("unknown".into(), |pid| pid.to_string());
            tracing::warn!("evicted a client, whose pid is {pid}: {reason}");
            self.detach(id);
        }
    }

    pub(super) fn start_polling(&mut self, id: ClientId) {
        let Some(queues) = self.clients.get_mut(&id).and_then(|client| client.queues.as_mut()) else {
            return;
        };
        queues.context.sleeper().cancel();
        if queues.active_at.replace(self.io.now).is_none() {
            self.polled.push(id);
        }
    }

    /// Stops polling the clients that have gone quiet.
    pub(super) fn stop_polling_quiet(&mut self) {
        self.polled.retain(|id| {
            let Some(queues) = self.clients.get_mut(id).and_then(|client| client.queues.as_mut()) else {
                return false;
            };
            let is_quiet = queues.active_at.is_some_and(|then| self.io.now - then > QUIET_AFTER);
            if is_quiet && queues.announce_sleep() {
                queues.active_at = None;
            }
            queues.active_at.is_some()
        });
    }

    pub(super) fn polled_queues(&self) -> impl Iterator<Item = &ClientQueues> {
        self.polled.iter().filter_map(|id| self.clients.get(id)?.queues.as_ref())
    }

    /// Takes the polled clients' work. Returns true if there was any.
    #[inline]
    pub(super) fn take_all_work(&mut self) -> bool {
        let mut worked = false;
        let mut index = 0;
        let mut passed_over = None;
        while let Some(&id) = self.polled.get(index) {
            index += 1;
            let Some(client) = self.clients.get(&id) else { continue };
            let Some(queues) = client.queues.as_ref().filter(|queues| queues.has_work()) else { continue };
            let work = if self.users.is_resting(&client.user, self.io.now) {
                passed_over = passed_over.or(Some(index - 1));
                Ok(Work::Done)
            } else if client.user.is_timed && queues.has_commands() {
                self.on_behalf_of(&client.user.clone(), |service| service.take_work(id))
            } else {
                self.take_work(id)
            };
            match work {
                Ok(Work::Done) => {}
                Ok(Work::RequestPending) => self.handle_request(id),
                Err(corrupt) => self.evict(id, &corrupt.to_string()),
            }
            worked = true;
        }
        // Start where this pass stopped, so that all of a user's processes get a share of its time.
        if let Some(first) = passed_over.filter(|&first| first < self.polled.len()) {
            self.polled.rotate_left(first);
        }
        worked
    }

    /// Handles a client's kicks and commands.
    #[inline]
    pub(super) fn take_work(&mut self, id: ClientId) -> Result<Work, Corrupt> {
        let Some(Client { queues: Some(queues), user, .. }) = self.clients.get_mut(&id) else {
            return Ok(Work::Done);
        };
        queues.active_at = queues.active_at.and(Some(self.io.now));
        if self.threads.is_none() {
            queues.context.handoff.note_service();
        }
        let commands = queues.commands.waiting(&queues.context.commands)?;
        let paths = &mut self.paths;
        let kicks = paths.env.core.handle_kicks(queues.kicks());
        if user.is_timed {
            user.spend(self.io.now, KICK_TIME * kicks);
        }
        let mut work = if queues.context.mailbox.has_request() { Work::RequestPending } else { Work::Done };
        for _ in 0..commands {
            match queues.commands.pop(&queues.context.commands)? {
                Some(Command::RequestPending) => work = Work::RequestPending,
                Some(command) => paths.handle_command(id, command)?,
                None => break,
            }
        }
        Ok(work)
    }
}

pub(super) enum Work {
    Done,
    /// Done, and a request waits on the control socket or in the mailbox.
    RequestPending,
}
