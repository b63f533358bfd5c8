//! One thread: the network's events, then the disk's, then the reads that they call for.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use slab::Slab;
use tasio::low::{Event, EventKind, Id, Poller};

use crate::Error;
use crate::client::{Client, Next};
use crate::disk::Disk;
use crate::lead::Lead;
use crate::server::Site;

/// How often the clients' deadlines are looked at.
const SWEEP_GAP: Duration = Duration::from_millis(500);

/// How soon it looks again, while its clients wait for the service to catch up.
const LEAD_GAP: Duration = Duration::from_millis(1);

/// Names a client. Its key is also its connection's token, and may come to be another's.
#[derive(Clone, Copy)]
struct Name {
    key: usize,
    id: Id,
}

struct Seat {
    id: Id,
    client: Client,
    is_queued: bool,
}

pub(crate) struct Worker<'a> {
    site: &'a Site,
    disk: Disk<Name>,
    poller: Poller,
    seats: Slab<Seat>,
    /// The clients that may be due a read. They take turns, and have no buffer until then.
    queue: VecDeque<Name>,
    lead: Lead<Id>,
    now: Instant,
}

impl<'a> Worker<'a> {
    pub(crate) fn new(site: &'a Site, address: SocketAddr) -> Result<Self, Error> {
        let (mut poller, disk) = (Poller::new().map_err(Error::Worker)?, Disk::new());
        disk.bell().map_or(Ok(()), |bell| poller.wake_on(bell)).map_err(Error::Worker)?;
        poller.listen_shared(address, 0).map_err(|cause| Error::Listen { address, cause })?;
        let (seats, queue) = (Slab::new(), VecDeque::new());
        Ok(Self { site, disk, poller, seats, queue, lead: Lead::new(), now: Instant::now() })
    }

    pub(crate) fn run(mut self) -> io::Error {
        let (mut events, mut next_sweep) = (Vec::new(), self.now);
        loop {
            let mut wait = self.disk.longest_wait().min(next_sweep.saturating_duration_since(self.now));
            if !self.queue.is_empty() {
                wait = wait.min(LEAD_GAP);
            }
            if let Err(error) = self.poller.poll(&mut events, Some(wait)) {
                return error;
            }
            self.now = Instant::now();
            events.iter().for_each(|event| self.handle_event(event));
            self.handle_reads();
            self.start_reads();
            if self.now >= next_sweep {
                self.sweep();
                next_sweep = self.now + SWEEP_GAP;
            }
        }
    }

    fn handle_event(&mut self, event: &Event) {
        let name = Name { key: usize::try_from(event.token).unwrap_or(usize::MAX), id: event.id };
        match event.kind {
            EventKind::Incoming => self.admit(event.id),
            EventKind::Closed(Err(_)) => self.take_turn(name, |_, _, _| Next::Close),
            _ => self.advance(name),
        }
    }

    fn admit(&mut self, id: Id) {
        let Some(client) = Client::new(self.site, self.now) else { return self.poller.close(id) };
        let key = self.seats.insert(Seat { id, client, is_queued: false });
        let _ = self.poller.set_token(id, key as u64);
    }

    fn advance(&mut self, name: Name) {
        let (site, now) = (self.site, self.now);
        self.take_turn(name, |client, (input, output), _| client.advance(site, input, output, now));
    }

    fn handle_reads(&mut self) {
        while let Some((name, read, outcome)) = self.disk.next_finished() {
            if let Some(seat) = self.seat(name) {
                let len = read.place.len();
                seat.client.handle_read(read, outcome);
                self.lead.add(name.id, len, self.now);
                self.advance(name);
            }
        }
    }

    /// All that this starts reaches the disk in one system call.
    fn start_reads(&mut self) {
        let queued = |id| self.poller.stream(id).map_or(0, |(_, output)| output.queued());
        let is_wanted = self.lead.is_short(self.now, queued);
        while is_wanted
            && self.disk.has_room()
            && let Some(name) = self.queue.pop_front()
        {
            self.seat(name).into_iter().for_each(|seat| seat.is_queued = false);
            self.take_turn(name, |client, (_, output), disk| {
                client.fetch(output, |read| disk.start(name, read))
            });
        }
        self.disk.submit();
    }

    fn sweep(&mut self) {
        let is_late = |seat: &Seat| !seat.is_queued && seat.client.is_late(self.now);
        let late =
            self.seats.iter().filter(|(_, seat)| is_late(seat)).map(|(key, seat)| Name { key, id: seat.id });
        for name in Vec::from_iter(late) {
            self.take_turn(name, |client, (_, output), _| client.time_out(output));
        }
        self.disk.tidy();
    }

    fn seat(&mut self, name: Name) -> Option<&mut Seat> {
        self.seats.get_mut(name.key).filter(|seat| seat.id == name.id)
    }

    /// Lets a client work on its connection, unless it has gone, and then does what it asks.
    fn take_turn(
        &mut self,
        name: Name,
        work: impl FnOnce(&mut Client, Halves<'_, '_>, &mut Disk<Name>) -> Next,
    ) {
        let Some(seat) = self.seats.get_mut(name.key).filter(|seat| seat.id == name.id) else { return };
        let next = self.poller.stream(name.id).map_or(Next::Close, |(mut input, mut output)| {
            work(&mut seat.client, (&mut input, &mut output), &mut self.disk)
        });
        match next {
            Next::Wait => {}
            Next::Fetch if seat.is_queued => {}
            Next::Fetch => {
                seat.is_queued = true;
                self.queue.push_back(name);
            }
            Next::Close => {
                self.poller.close(name.id);
                self.seats.remove(name.key);
            }
        }
    }
}

type Halves<'a, 'b> = (&'a mut tasio::low::Input<'b>, &'a mut tasio::low::Output<'b>);
