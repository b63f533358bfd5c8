//! One thread's loop: it handles network events, then finished disk reads, and then starts the next reads.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use slab::Slab;
use tasio::low::{Event, EventKind, Id, Input, Output, Poller};

use crate::backpressure::Backpressure;
use crate::body::Next;
use crate::client::HttpClient;
use crate::disk::Disk;
use crate::{Error, Site};

/// How often the clients' deadlines are checked.
const DEADLINE_CHECK_GAP: Duration = Duration::from_millis(500);

/// The longest wait while clients are queued for reads, since the end of backpressure raises no event.
const BACKPRESSURE_GAP: Duration = Duration::from_millis(1);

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

pub(crate) struct Worker<'a> {
    site: &'a Site,
    disk: Disk<ClientKey>,
    poller: Poller,
    clients: Slab<ClientEntry>,
    /// The clients that may need a read, served in order. A client gets no buffer until it is served.
    queue: VecDeque<ClientKey>,
    backpressure: Backpressure<Id>,
    now: Instant,
}

impl<'a> Worker<'a> {
    pub(crate) fn new(site: &'a Site, address: SocketAddr) -> Result<Self, Error> {
        let mut poller = Poller::new().map_err(Error::Worker)?;
        let disk = Disk::new();
        if let Some(completion_fd) = disk.completion_fd() {
            poller.wake_on(completion_fd).map_err(Error::Worker)?;
        }
        poller.listen_shared(address, 0).map_err(|cause| Error::Listen { address, cause })?;
        let backpressure = Backpressure::new();
        let now = Instant::now();
        Ok(Self { site, disk, poller, clients: Slab::new(), queue: VecDeque::new(), backpressure, now })
    }

    pub(crate) fn run(mut self) -> io::Error {
        let mut events = Vec::new();
        let mut next_check = self.now;
        loop {
            let mut wait = self.disk.longest_wait().min(next_check.saturating_duration_since(self.now));
            if !self.queue.is_empty() {
                wait = wait.min(BACKPRESSURE_GAP);
            }
            if let Err(error) = self.poller.poll(&mut events, Some(wait)) {
                return error;
            }
            self.now = Instant::now();
            for event in &events {
                self.handle_event(event);
            }
            self.handle_reads();
            self.start_reads();
            if self.now >= next_check {
                self.check_deadlines();
                next_check = self.now + DEADLINE_CHECK_GAP;
            }
        }
    }

    fn handle_event(&mut self, event: &Event) {
        let name = ClientKey { key: usize::try_from(event.token).unwrap_or(usize::MAX), id: event.id };
        match event.kind {
            EventKind::Incoming => self.accept(event.id),
            EventKind::Closed(Err(_)) => self.with_client(name, |_, _, _, _| Next::Close),
            _ => self.advance(name),
        }
    }

    fn accept(&mut self, id: Id) {
        let Some(client) = HttpClient::new(self.site, self.now) else { return self.poller.close(id) };
        let key = self.clients.insert(ClientEntry { id, client, is_queued: false });
        let _ = self.poller.set_token(id, key as u64);
    }

    fn advance(&mut self, name: ClientKey) {
        let Self { site, now, .. } = *self;
        self.with_client(name, |client, input, output, _| client.advance(site, input, output, now));
    }

    fn handle_reads(&mut self) {
        while let Some((name, read, outcome)) = self.disk.next_finished() {
            if let Some(entry) = self.entry(name) {
                let len = read.place.len();
                entry.client.handle_read(read, outcome);
                self.backpressure.add(name.id, len, self.now);
                self.advance(name);
            }
        }
    }

    /// Starts reads for the queued clients, and submits them in one system call.
    fn start_reads(&mut self) {
        let queued = |id| self.poller.stream(id).map_or(0, |(_, output)| output.queued());
        let is_wanted = self.backpressure.allows_read(self.now, queued);
        while is_wanted
            && self.disk.has_room()
            && let Some(name) = self.queue.pop_front()
        {
            if let Some(entry) = self.entry(name) {
                entry.is_queued = false;
            }
            self.with_client(name, |client, _, output, disk| {
                client.fetch(output, |read| disk.start(name, read))
            });
        }
        self.disk.submit();
    }

    fn check_deadlines(&mut self) {
        let late =
            self.clients.iter().filter(|(_, entry)| !entry.is_queued && entry.client.is_late(self.now));
        for name in Vec::from_iter(late.map(|(key, entry)| ClientKey { key, id: entry.id })) {
            self.with_client(name, |client, _, output, _| client.time_out(output));
        }
        self.disk.unregister_freed();
    }

    fn entry(&mut self, name: ClientKey) -> Option<&mut ClientEntry> {
        self.clients.get_mut(name.key).filter(|entry| entry.id == name.id)
    }

    /// Runs `work` on a client and its connection, unless it has gone, and then does what `work` returns.
    fn with_client(
        &mut self,
        name: ClientKey,
        work: impl FnOnce(&mut HttpClient, &mut Input<'_>, &mut Output<'_>, &mut Disk<ClientKey>) -> Next,
    ) {
        let Some(entry) = self.clients.get_mut(name.key).filter(|entry| entry.id == name.id) else { return };
        let next = self.poller.stream(name.id).map_or(Next::Close, |(mut input, mut output)| {
            work(&mut entry.client, &mut input, &mut output, &mut self.disk)
        });
        match next {
            Next::Wait => {}
            Next::Fetch if entry.is_queued => {}
            Next::Fetch => {
                entry.is_queued = true;
                self.queue.push_back(name);
            }
            Next::Close => {
                self.poller.close(name.id);
                self.clients.remove(name.key);
            }
        }
    }
}
