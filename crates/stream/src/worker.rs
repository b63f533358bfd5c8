//! One thread's loop: it handles network events, then finished opens and reads, and then starts the next reads.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use slab::Slab;
use tasio::low::{Event, EventKind, Id, Input, Output, Poller, Waker};

use crate::access_log::Queue;
use crate::background::{Completions, Storage};
use crate::backpressure::{self, Backpressure};
use crate::body::Next;
use crate::client::{Context, HttpClient};
use crate::disk::Disk;
use crate::files::OpenFile;
use crate::{Error, Site};

/// How often the clients' deadlines are checked.
const DEADLINE_CHECK_GAP: Duration = Duration::from_millis(500);

/// Identifies a client. The slab's key is also the connection's token, and is reused, so the connection's id is checked
/// too.
#[derive(Clone, Copy)]
struct ClientKey {
    key: usize,
    id: Id,
}

struct ClientEntry {
    id: Id,
    client: HttpClient,
    is_queued: bool,
}

/// What a client is lent for one piece of work.
struct Turn<'a> {
    context: &'a Context,
    input: Input<'a>,
    output: Output<'a>,
    disk: &'a mut Disk<ClientKey>,
}

/// The means to stop a worker, from another thread.
#[derive(Clone)]
pub(crate) struct Stopper {
    deadlines: Sender<Instant>,
    waker: Waker,
}

impl Stopper {
    pub(crate) fn stop_by(&self, deadline: Instant) {
        let _ = self.deadlines.send(deadline);
        self.waker.wake();
    }
}

pub(crate) struct Worker {
    context: Context,
    disk: Disk<ClientKey>,
    opens: Completions<(ClientKey, Result<OpenFile, Errno>)>,
    poller: Poller,
    listeners: Vec<Id>,
    clients: Slab<ClientEntry>,
    /// By [`Storage`], the clients that may need a read, served in order. A client gets no buffer until it is served.
    queues: [VecDeque<ClientKey>; 2],
    backpressure: Backpressure<Id>,
    stop_orders: Receiver<Instant>,
    stop_by: Option<Instant>,
}

impl Worker {
    pub(crate) fn new(
        site: &Arc<Site>,
        addresses: &[SocketAddr],
        log: Option<Arc<Queue>>,
    ) -> Result<(Self, Stopper), Error> {
        let mut poller = Poller::new().map_err(Error::Worker)?;
        let disk = Disk::new(poller.waker());
        if let Some(completion_fd) = disk.completion_fd() {
            poller.wake_on(completion_fd).map_err(Error::Worker)?;
        }
        let listen =
            |&address| poller.listen_shared(address, 0).map_err(|cause| Error::Listen { address, cause });
        let listeners = addresses.iter().map(listen).collect::<Result<_, _>>()?;
        let (deadlines, stop_orders) = mpsc::channel();
        let stopper = Stopper { deadlines, waker: poller.waker() };
        let worker = Self {
            context: Context { site: site.clone(), log, now: Instant::now(), stopping_since: None },
            disk,
            opens: Completions::new(poller.waker()),
            poller,
            listeners,
            clients: Slab::new(),
            queues: Default::default(),
            backpressure: Backpressure::new(),
            stop_orders,
            stop_by: None,
        };
        Ok((worker, stopper))
    }

    /// Serves until it is stopped. Returns how many connections had not finished then.
    pub(crate) fn run(mut self) -> io::Result<usize> {
        let mut events = Vec::new();
        let mut next_check = self.context.now;
        while !self.has_stopped() {
            let until = self.stop_by.map_or(next_check, |deadline| deadline.min(next_check));
            let mut wait = self.disk.longest_wait().min(until.saturating_duration_since(self.context.now));
            if self.backpressure.is_on() {
                wait = wait.min(backpressure::RECOUNT_GAP);
            }
            self.poller.poll(&mut events, Some(wait))?;
            self.context.now = Instant::now();
            for event in &events {
                self.handle_event(event);
            }
            self.handle_stop_orders();
            self.handle_opens();
            self.handle_reads();
            self.start_reads();
            if self.context.now >= next_check {
                self.check_deadlines();
                next_check = self.context.now + DEADLINE_CHECK_GAP;
            }
        }
        Ok(self.count_unfinished())
    }

    /// Those with a response to make, and those, closed or not, whose last bytes still wait for room.
    fn count_unfinished(&mut self) -> usize {
        let mut is_full = |id| self.poller.stream(id).is_ok_and(|(_, output)| output.is_full());
        let idle = self
            .clients
            .iter()
            .filter(|(_, entry)| !entry.client.is_responding() && !is_full(entry.id))
            .count();
        self.poller.len() - idle
    }

    /// The poller keeps a closed connection until its peer has all that was written.
    fn has_stopped(&self) -> bool {
        self.stop_by.is_some_and(|deadline| self.poller.is_empty() || self.context.now >= deadline)
    }

    fn handle_stop_orders(&mut self) {
        while let Ok(deadline) = self.stop_orders.try_recv() {
            self.stop_by = Some(self.stop_by.map_or(deadline, |earlier| earlier.min(deadline)));
            self.context.stopping_since.get_or_insert(self.context.now);
            for listener in std::mem::take(&mut self.listeners) {
                // Closing it would reset those that have connected, and may have sent their requests.
                for id in self.poller.close_listener(listener) {
                    self.accept(id);
                }
            }
        }
    }

    fn handle_event(&mut self, event: &Event) {
        let name = ClientKey { key: usize::try_from(event.token).unwrap_or(usize::MAX), id: event.id };
        match &event.kind {
            EventKind::Incoming => self.accept(event.id),
            EventKind::Closed(Err(error)) => self.with_client(name, |client, _| client.handle_failure(error)),
            _ => self.advance(name),
        }
    }

    fn accept(&mut self, id: Id) {
        let peer = self.poller.peer_addr(id).ok().map(|peer| peer.ip().to_canonical());
        let Some(client) = peer.and_then(|peer| HttpClient::new(&self.context, peer)) else {
            return self.poller.close(id);
        };
        let key = self.clients.insert(ClientEntry { id, client, is_queued: false });
        let _ = self.poller.set_token(id, key as u64);
        // However many playlists it fetches, a segment follows.
        let _ = self.poller.expect_bulk(id);
    }

    fn advance(&mut self, name: ClientKey) {
        self.with_client(name, |client, mut turn| {
            client.advance(turn.context, &mut turn.input, &mut turn.output)
        });
    }

    fn start_open(&mut self, name: ClientKey, path: PathBuf) {
        let completer = self.opens.completer();
        self.context.site.files.clone().open_later(path, move |opened| completer.complete((name, opened)));
    }

    fn handle_opens(&mut self) {
        while let Some((name, opened)) = self.opens.pop() {
            self.with_client(name, |client, mut turn| {
                client.handle_opened(turn.context, opened);
                client.advance(turn.context, &mut turn.input, &mut turn.output)
            });
        }
    }

    fn handle_reads(&mut self) {
        while let Some((name, read, outcome)) = self.disk.next_finished() {
            if let Some(entry) = self.entry(name) {
                let len = read.place.len();
                entry.client.handle_read(read, outcome);
                self.backpressure.add(name.id, len, self.context.now);
                self.advance(name);
            }
        }
    }

    /// Starts reads for the queued clients, and submits them in one system call.
    fn start_reads(&mut self) {
        let queued = |id| self.poller.stream(id).map_or(0, |(_, output)| output.queued());
        if !self.backpressure.allows_read(self.context.now, queued) {
            return self.disk.submit();
        }
        for storage in Storage::ALL {
            while self.disk.has_room(storage)
                && let Some(name) = self.queues[storage as usize].pop_front()
            {
                if let Some(entry) = self.entry(name) {
                    entry.is_queued = false;
                }
                self.with_client(name, |client, mut turn| {
                    client.fetch(&mut turn.output, |read| turn.disk.start(name, read))
                });
            }
        }
        self.disk.submit();
    }

    fn check_deadlines(&mut self) {
        let late =
            self.clients.iter().filter(|(_, entry)| entry.client.is_late(&self.context, entry.is_queued));
        for name in Vec::from_iter(late.map(|(key, entry)| ClientKey { key, id: entry.id })) {
            self.with_client(name, |client, mut turn| client.time_out(turn.context, &mut turn.output));
        }
        self.disk.unregister_freed();
    }

    fn entry(&mut self, name: ClientKey) -> Option<&mut ClientEntry> {
        self.clients.get_mut(name.key).filter(|entry| entry.id == name.id)
    }

    /// Runs `work` on a client and its connection, unless it has gone, and then does what `work` returns.
    fn with_client(&mut self, name: ClientKey, work: impl FnOnce(&mut HttpClient, Turn<'_>) -> Next) {
        let Some(entry) = self.clients.get_mut(name.key).filter(|entry| entry.id == name.id) else { return };
        let next = self.poller.stream(name.id).map_or(Next::Close, |(input, output)| {
            work(&mut entry.client, Turn { context: &self.context, input, output, disk: &mut self.disk })
        });
        match next {
            Next::Wait => {}
            Next::Fetch(_) if entry.is_queued => {}
            Next::Fetch(storage) => {
                entry.is_queued = true;
                self.queues[storage as usize].push_back(name);
            }
            Next::Open(path) => self.start_open(name, path),
            Next::Close => {
                self.poller.close(name.id);
                self.clients.remove(name.key);
            }
        }
    }
}
