//! Answers to what clients ask on their control sockets.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use tasio_control as control;
use tasio_queues::control::{Audience, Party, PeerPath, Refusal, Reply, Request};
use tasio_queues::{ABI_VERSION, ClientId, ContextMemory, Handle, ReadySet};
use tasio_slowpath::Answer;

use super::Service;
use super::stat::FIRST_TAKEOVER;
use crate::client::{Client, ClientQueues};
use crate::deferred_close::{Passed, admit_message};
use crate::event_source::EventSource;
use crate::kernel_socket::{KernelSocket, claim_control_socket, has_unread_output};
use crate::splices::{End, Splices};
use crate::threads::{Kicker, Threads};

/// Each epoll set and each thread asleep in `poll` needs one, and each costs the service two descriptors.
const MAX_WAITERS: usize = 512;

/// Whether the answer went. A client that does not take its answers is cut off.
type Sent = Result<(), Errno>;

fn receive(client: &mut Client) -> Result<(Request, Passed), Errno> {
    admit_message(client.user.account.user)?;
    let mut passed = Passed::none(client.user.account.clone());
    let (request, sender) = control::receive_untrusted(client.socket.as_fd(), |fd| passed.add(fd))?;
    client.pid = client.pid.or(sender.and_then(|sender| sender.pid));
    client.asker = sender.map(|sender| sender.user);
    Ok((request.ok_or(Errno::PROTO)?, passed))
}

/// The request in a client's mailbox, or else the next on its control socket.
fn receive_either(client: &mut Client) -> Result<(Request, Passed), Errno> {
    let Some(queues) = &mut client.queues else { return receive(client) };
    let request = queues.context.mailbox.take_request();
    queues.answers_by_mailbox = request.is_some();
    let Some(request) = request else { return receive(client) };
    client.asker = None;
    Ok((request.map_err(|_| Errno::PROTO)?, Passed::none(client.user.account.clone())))
}

impl Service {
    /// Handles one message, or the end, of a client's control socket.
    pub(super) fn handle_request(&mut self, id: ClientId) {
        self.unless_resting(id, Self::take_request);
    }

    /// Lets `read` have a client's control socket, unless its user must wait. The socket then stays readable.
    pub(super) fn unless_resting(&mut self, id: ClientId, read: fn(&mut Self, ClientId)) {
        if let Some(user) = self.user_of(id).filter(|user| !self.users.is_resting(user, self.io.now)) {
            self.on_behalf_of(&user, |service| read(service, id));
        }
    }

    fn take_request(&mut self, id: ClientId) {
        let Some(client) = self.clients.get_mut(&id) else { return };
        let (request, passed) = match receive_either(client) {
            Ok(message) => message,
            Err(Errno::AGAIN | Errno::INTR) => return,
            Err(Errno::PROTO) => return self.evict(id, "it sent a malformed request"),
            // It has left an answer unread, and its own messages may follow this error.
            Err(Errno::CONNRESET) => return self.reap(id),
            Err(_) => return self.detach(id),
        };
        match request {
            Request::Hello(ABI_VERSION) => return client.greeted = true,
            Request::Withdraw(cookie) if client.greeted => return self.withdraw(id, cookie),
            Request::Freeze(cookie) if client.greeted => return self.handle_freeze(id, cookie, passed),
            Request::Resend(cookie) if client.greeted => return self.resend_to(id, cookie),
            Request::Hello(_) => return self.evict(id, "its library is of another release than the service"),
            _ if !client.greeted
                && !matches!(request, Request::Stat | Request::Connections(_) | Request::Traffic(..)) =>
            {
                return self.evict(id, "it did not say its version");
            }
            _ => {}
        }
        if let Err(corrupt) = self.take_work(id) {
            return self.evict(id, &corrupt.to_string());
        }
        if request == Request::Sync
            || matches!(request, Request::Connect(_, to) if to.ip().is_unspecified() || self.paths.env.is_here(to.ip().into()))
        {
            self.reap_clients(id);
        }
        let answered = self.answer(id, request, passed);
        let sent = answered.unwrap_or_else(|refusal| self.reply(id, Reply::Refused(refusal), &[]));
        self.paths.env.host.waiters.has_notified = true;
        match sent {
            Ok(()) => {}
            Err(Errno::PIPE | Errno::CONNRESET) => self.reap(id),
            Err(_) => self.detach(id),
        }
    }

    /// Ends a client whose socket has hung up. Of what it had yet to ask, only a fork and a freeze matter: a child or
    /// written bytes may have outlived it.
    pub(super) fn reap(&mut self, id: ClientId) {
        while let Some(message) = self.clients.get_mut(&id).map(receive) {
            match message {
                Ok((Request::Hello(version), _)) if version != ABI_VERSION => break,
                Ok((Request::Fork { wait: false }, passed)) => _ = self.fork(id, passed),
                Ok((Request::Freeze(cookie), passed)) => self.handle_freeze(id, cookie, passed),
                Ok(_) | Err(Errno::CONNRESET) => {}
                // Its user must wait. The socket stays readable.
                Err(Errno::AGAIN) => return,
                Err(_) => break,
            }
        }
        self.detach(id);
    }

    fn reply(&self, id: ClientId, reply: Reply, fds: &[BorrowedFd<'_>]) -> Sent {
        let client = self.clients.get(&id).ok_or(Errno::PIPE)?;
        match client.queues.as_ref().filter(|queues| queues.answers_by_mailbox) {
            Some(queues) => queues.context.mailbox.answer(&reply),
            None => self.reply_by_socket(id, reply, fds)?,
        }
        Ok(())
    }

    fn reply_by_socket(&self, id: ClientId, reply: Reply, fds: &[BorrowedFd<'_>]) -> Sent {
        control::send(self.clients.get(&id).ok_or(Errno::PIPE)?.socket.as_fd(), &reply, fds)
    }

    /// Answers the clients that have been waiting for their flows' figures.
    #[inline]
    pub(super) fn send_answers(&mut self) {
        while let Some((id, answer)) = self.paths.poll_answer() {
            let sent = match answer {
                Answer::Info(handle, info) => self.reply_by_socket(id, Reply::Info(handle, Some(info)), &[]),
                Answer::Page(page) => match self.write_page(id, &page) {
                    Ok(file) => self.reply_by_socket(id, Reply::Done, &[file.as_fd()]),
                    Err(_) => self.reply_by_socket(id, Reply::Refused(Refusal::Exhausted), &[]),
                },
            };
            if sent.is_err() {
                self.detach(id);
            }
        }
    }

    /// Answers once a request's effects have spread, so that the client's next call sees them, as it
    /// would on Linux's loopback.
    fn settle_and_reply(&mut self, id: ClientId, reply: Reply) -> Sent {
        self.settle();
        self.reply(id, reply, &[])
    }

    fn inspect<'a>(&self, passed: &'a Passed) -> Result<KernelSocket<'a>, Refusal> {
        let fd = passed.get().ok_or(Refusal::Exhausted)?;
        KernelSocket::inspect(fd, self.control_listener.namespace).ok_or(Refusal::Unsuitable)
    }

    /// Passed sockets are closed before the answer goes, so that the client's close is the last.
    fn answer(&mut self, id: ClientId, request: Request, passed: Passed) -> Result<Sent, Refusal> {
        Ok(match request {
            Request::Hello(_) | Request::Withdraw(_) | Request::Resend(_) | Request::Freeze(..) => Ok(()),
            Request::Stat => {
                let stat = self.write_stat(self.viewer(id)?);
                self.reply(id, Reply::Done, &[stat.map_err(exhausted)?.as_fd()])
            }
            Request::Connections(from) if (FIRST_TAKEOVER..Splices::SERIALS).contains(&from) => {
                let page = self.write_takeovers(self.viewer(id)?, from - FIRST_TAKEOVER);
                self.reply(id, Reply::Done, &[page.map_err(exhausted)?.as_fd()])
            }
            Request::Connections(from) if from >= Splices::SERIALS => {
                let page = self.write_splices(self.viewer(id)?, from - Splices::SERIALS);
                self.reply(id, Reply::Done, &[page.map_err(exhausted)?.as_fd()])
            }
            Request::Connections(from) => {
                self.paths.list_connections(id, self.viewer(id)?.user, from)?;
                self.send_answers();
                Ok(())
            }
            Request::Traffic(client, part) => {
                let page = self.write_traffic(self.viewer(id)?, (client, part));
                self.reply(id, Reply::Done, &[page.map_err(exhausted)?.as_fd()])
            }
            Request::Capture(filter) => {
                let viewer = self.viewer(id)?;
                let user =
                    self.user_of(id).filter(|user| viewer == Party { user: user.account.user, container: 0 });
                let user = user.filter(|_| !self.captures.has(id)).ok_or(Refusal::Unknown)?;
                let stream = self.captures.start(id, &user.account, filter, &self.paths);
                self.reply(id, Reply::Done, &[stream.ok_or(Refusal::Exhausted)?.as_fd()])
            }
            Request::Namespace => self.reply(id, Reply::Namespace(self.control_listener.namespace), &[]),
            Request::Open => self.open_queues(id)?,
            Request::Fork { wait } => {
                let reply = self.fork(id, passed).map_or_else(Reply::Refused, |()| Reply::Done);
                if wait { self.reply(id, reply, &[]) } else { Ok(()) }
            }
            Request::Listen(handle) => {
                let kernel = self.inspect(&passed)?.listener().ok_or(Refusal::Unsuitable)?;
                drop(passed);
                let listener = self.paths.listen(id, handle, kernel)?;
                self.update_syn_rules();
                self.reply(id, Reply::Done, &[self.paths.env.host.accept_queues[&listener].as_fd()])
            }
            Request::Connect(handle, to) => {
                let bound = passed.get().map(|_| self.inspect(&passed)?.address().ok_or(Refusal::Unsuitable));
                drop(passed);
                let bound = bound.transpose()?;
                let place = self.paths.connect(id, handle, bound, to);
                if place == Err(Refusal::Local) {
                    self.check_listeners(bound, to)?;
                }
                let place = place?;
                self.settle_and_reply(id, Reply::Placed(place))
            }
            Request::Prepare(handles, to) => {
                let places = handles.map(|handle| self.paths.prepare(id, handle, to));
                self.reply(id, Reply::Prepared(places), &[])
            }
            Request::Export(handle) => {
                self.export(id, handle, passed)?;
                self.settle_and_reply(id, Reply::Done)
            }
            Request::Adopt(handle) => {
                let cookie = self.inspect(&passed)?.placeholder_cookie().ok_or(Refusal::Unknown)?;
                drop(passed);
                let place = self.paths.adopt(id, handle, cookie)?;
                self.reply(id, Reply::Placed(place), &[])
            }
            Request::Unlisten(handle) => {
                self.paths.unlisten(id, handle)?;
                self.settle_and_reply(id, Reply::Done)
            }
            Request::MapArena(handle, arena) => {
                let granted =
                    self.paths.env.host.arenas.get(&arena).filter(|_| self.paths.may_map(id, handle, arena));
                self.reply(id, Reply::Done, &[granted.ok_or(Refusal::Unknown)?.as_fd()])
            }
            Request::NewWaiter(audience) => self.new_waiter(id, audience)?,
            Request::DropWaiter(waiter) => {
                let waiters = &mut self.clients.get_mut(&id).ok_or(Refusal::Unknown)?.waiters;
                waiters
                    .swap_remove(waiters.iter().position(|(own, _)| *own == waiter).ok_or(Refusal::Unknown)?);
                self.paths.env.host.waiters.remove(waiter);
                Ok(())
            }
            Request::MapWaiter(cookie, waiter) => {
                self.reply(id, Reply::Done, &self.peers_waiter(id, cookie, waiter).ok_or(Refusal::Unknown)?)
            }
            Request::Publish(blob) => {
                let user = self.user_of(id).ok_or(Refusal::Unknown)?;
                self.blobs.publish((id, blob), passed, &self.paths.env.accounts, &user.account)?;
                self.reply(id, Reply::Done, &[])
            }
            Request::MapBlob(cookie, blob) => {
                let name = self.peers_blob(id, cookie, blob).ok_or(Refusal::Unknown)?;
                self.reply(id, Reply::Done, &[self.blobs.file(name).ok_or(Refusal::Unknown)?])
            }
            Request::Offer(name, traffic) => {
                let Some(pairing) = self.offer(id, name, traffic, passed)? else {
                    return Ok(self.reply(id, Reply::Unmatched, &[]));
                };
                let file = match pairing.path {
                    PeerPath::Device(_) => {
                        self.takeovers.as_ref().and_then(|takeovers| takeovers.file(name.cookie))
                    }
                    _ => self.splices.end(id, name.cookie).map(End::file),
                };
                self.reply(id, Reply::Splice(pairing), &[file.ok_or(Refusal::Unknown)?])
            }
            Request::Declare(name) => {
                self.declare(id, name, passed)?;
                self.update_syn_rules();
                self.reply(id, Reply::Done, &[])
            }
            Request::Switch(is_on) => {
                self.switch(self.viewer(id)?, is_on);
                self.reply(id, Reply::Done, &[])
            }
            Request::TrySwitch(is_on) => {
                self.try_switch(id, self.viewer(id)?, is_on)?;
                self.reply(id, Reply::Done, &[])
            }
            Request::Owns(ip) if self.paths.env.owns(ip.into()) => self.reply(id, Reply::Done, &[]),
            Request::Owns(_) => return Err(Refusal::Unknown),
            Request::Info(handle) => match self.paths.info(id, handle) {
                Ok(None) => Ok(()),
                known => self.reply(id, Reply::Info(handle, known.unwrap_or(None)), &[]),
            },
            Request::Sync => self.settle_and_reply(id, Reply::Done),
        })
    }

    /// Who has asked to be shown something. Each answer takes memory that is charged to nobody,
    /// so the last must have been taken.
    fn viewer(&self, id: ClientId) -> Result<Party, Refusal> {
        let client = self.clients.get(&id).filter(|client| !has_unread_output(client.socket.as_fd()));
        client.and_then(|client| Some(client.party_of(client.asker?))).ok_or(Refusal::Unknown)
    }

    fn open_queues(&mut self, id: ClientId) -> Result<Sent, Refusal> {
        let terms = self.terms_for(self.clients.get(&id).ok_or(Refusal::Unknown)?.party());
        let client =
            self.clients.get_mut(&id).filter(|client| client.queues.is_none()).ok_or(Refusal::Unknown)?;
        let shards = 1 + self.threads.as_ref().map_or(0, Threads::shards);
        let bells = 1 + self.threads.as_ref().map_or(0, Threads::bells);
        let accounts = &self.paths.env.accounts;
        let charges =
            accounts.charge_shared(&client.user.account, ContextMemory::touched(shards), 1 + bells as u64);
        let charges = charges.ok_or(Refusal::Exhausted)?;
        let (context, memory) = ContextMemory::create(shards).map_err(exhausted)?;
        context.set_terms(terms);
        let new_bell = |_| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let bells = (0..bells).map(new_bell).collect::<Result<Vec<_>, _>>().map_err(exhausted)?;
        self.io.watch_edges(&bells[0], EventSource::Wake(id)).map_err(exhausted)?;
        let context = Arc::new(context);
        if let Some(threads) = &self.threads {
            let user = (client.user.account.user, client.user.is_timed);
            threads.add_client(&Kicker { id, context: context.clone(), user }, &bells).map_err(exhausted)?;
        }
        let opened =
            Reply::Opened(id, self.control_listener.namespace, bells.len().try_into().map_err(exhausted)?);
        let granted = Vec::from_iter([&memory].into_iter().chain(&bells).map(AsFd::as_fd));
        let sent = control::send(client.socket.as_fd(), &opened, &granted);
        client.queues = Some(ClientQueues::new(context, memory, bells, charges));
        self.start_polling(id);
        Ok(sent)
    }

    fn fork(&mut self, parent: ClientId, passed: Passed) -> Result<(), Refusal> {
        if !claim_control_socket(passed.get().ok_or(Refusal::Exhausted)?) {
            return Err(Refusal::Unsuitable);
        }
        let (user, socket) = self.user_of(parent).zip(passed.keep()).ok_or(Refusal::Unknown)?;
        let container = self.clients.get(&parent).and_then(|parent| parent.container.clone());
        let child = self.attach(socket, user, container, true).ok_or(Refusal::Exhausted)?;
        if !self.paths.fork_client(parent, child) {
            self.detach(child);
            return Err(Refusal::Exhausted);
        }
        Ok(())
    }

    /// The slow path's word comes first, so that no socket is followed for nothing.
    fn export(&mut self, id: ClientId, handle: Handle, passed: Passed) -> Result<(), Refusal> {
        let cookie = self.inspect(&passed).ok().and_then(|socket| socket.placeholder_cookie());
        self.paths.export(id, handle, cookie)?;
        match passed.get().zip(cookie).filter(|&(_, cookie)| self.paths.has_exported(cookie)) {
            Some((socket, cookie)) => self.paths.env.host.exported.follow(socket, cookie).map_err(exhausted),
            None => Ok(()),
        }
    }

    fn new_waiter(&mut self, id: ClientId, audience: Audience) -> Result<Sent, Refusal> {
        let client = self.clients.get_mut(&id).filter(|client| client.waiters.len() < MAX_WAITERS);
        let client = client.ok_or(Refusal::Exhausted)?;
        let accounts = &self.paths.env.accounts;
        let charges = accounts
            .charge_shared(&client.user.account, size_of::<ReadySet>(), 2)
            .ok_or(Refusal::Exhausted)?;
        let (waiter, bell) = self.paths.env.host.waiters.create(id, audience).map_err(exhausted)?;
        client.waiters.push((waiter, charges));
        let [memory, ringer] = self.paths.env.host.waiters.descriptors(waiter).ok_or(Refusal::Unknown)?;
        Ok(self.reply(id, Reply::Waiter(waiter), &[memory, bell.as_fd(), ringer]))
    }
}

fn exhausted<E>(_: E) -> Refusal {
    Refusal::Exhausted
}
