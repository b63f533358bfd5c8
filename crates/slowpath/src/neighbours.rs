//! Next hops: where each one is, whether it still answers, and which connections go through it.
//!
//! `routes` chooses them. `owned` speaks ARP and neighbour discovery for the service's own addresses;
//! with shared ones the kernel does, and the [`Host`] passes on what it learns.

mod owned;
mod routes;

use std::collections::BTreeSet;
use std::time::Duration;

use foldhash::HashMap;
use tasio_fastpath::Instant;
use tasio_wire::{Ip, Mac};

use crate::tcp::TcbId;
use crate::timers::Timer;
use crate::{Host, SlowPath};

/// RFC 1122, 2.3.2.1, and RFC 4861, 7.2.2: at most one request a second.
const RETRY: Duration = Duration::from_secs(1);

/// Within the least time for which Linux trusts an entry.
const REFRESH: Duration = Duration::from_secs(15);

/// After this many requests with no answer a neighbour is lost (RFC 4861, 7.3.3), and after that many
/// it is asked for only as often as it would be refreshed.
const LOST_AFTER: u8 = 3;
const RETRIES: u8 = 60;

/// A change costs a visit to each connection, so a neighbour that keeps changing gets one this often.
const HOLD_DOWN: Duration = Duration::from_secs(1);

/// Beyond this, a peer that connects gets no entry, and is answered where its SYN came from.
const MAX_NEIGHBOURS: usize = 4096;

#[derive(Default)]
struct Neighbour {
    /// Where it was last heard to be.
    mac: Option<Mac>,
    /// The connections that go this way. Only they make entries.
    users: BTreeSet<TcbId>,
    /// Requests since it was last heard.
    unanswered: u8,
    /// Before this, a stalled connection is no reason for another request.
    next_request: Instant,
    /// Before this, its connections are not told of another change.
    next_news: Instant,
}

impl Neighbour {
    /// Where a new connection should send.
    fn trusted_mac(&self) -> Option<Mac> {
        self.mac.filter(|_| self.unanswered <= LOST_AFTER)
    }
}

#[derive(Default)]
pub(crate) struct Neighbours {
    table: HashMap<Ip, Neighbour>,
    survey: routes::Survey,
    /// Whether the device has gone for good.
    out_of_reach: bool,
}

impl Neighbours {
    pub(crate) fn len(&self) -> usize {
        self.table.len()
    }

    pub(crate) fn has_room_for(&self, ip: Ip) -> bool {
        self.table.len() < MAX_NEIGHBOURS || self.table.contains_key(&ip)
    }

    /// Records a connection through a neighbour that [`SlowPath::use_neighbour`] has just been given.
    pub(crate) fn add_user(&mut self, ip: Ip, id: TcbId) {
        self.table.entry(ip).and_modify(|neighbour| _ = neighbour.users.insert(id));
    }

    /// The entry stays until its timer, for the next connection.
    pub(crate) fn remove_user(&mut self, ip: Ip, id: TcbId) {
        self.table.entry(ip).and_modify(|neighbour| _ = neighbour.users.remove(&id));
    }
}

impl<H: Host> SlowPath<H> {
    /// Gives the address of a next hop if that is known, and otherwise sees that it is being asked for.
    pub(crate) fn use_neighbour(&mut self, ip: Ip) -> Option<Mac> {
        if self.neighbours.table.entry(ip).or_default().trusted_mac().is_none() {
            self.doubt_neighbour(ip);
        }
        self.neighbours.table.get(&ip)?.trusted_mac()
    }

    /// Asks the whole link for a neighbour, unless it has only just been asked for.
    pub(crate) fn doubt_neighbour(&mut self, ip: Ip) {
        if self.neighbours.table.get(&ip).is_some_and(|neighbour| self.now >= neighbour.next_request) {
            self.ask_for(ip, None);
        }
    }

    pub(crate) fn handle_neighbour_timer(&mut self, ip: Ip) {
        match self.neighbours.table.get(&ip).filter(|neighbour| !neighbour.users.is_empty()) {
            // A routine check disturbs no other station.
            Some(neighbour) => self.ask_for(ip, neighbour.mac.filter(|_| neighbour.unanswered == 0)),
            None => {
                self.neighbours.table.remove(&ip);
                self.timers.cancel(Timer::Redirect(ip));
            }
        }
    }

    fn ask_for(&mut self, ip: Ip, station: Option<Mac>) {
        let Some(neighbour) = self.neighbours.table.get_mut(&ip) else { return };
        neighbour.unanswered = neighbour.unanswered.saturating_add(1);
        neighbour.next_request = self.now + RETRY;
        let wait = if neighbour.unanswered < RETRIES { RETRY } else { REFRESH };
        self.timers.set(Timer::Neighbour(ip), self.now + wait);
        if !self.shares_addresses() {
            self.solicit(ip, station);
        } else if let Some(mac) = self.host.use_neighbour(ip) {
            self.handle_neighbour(ip, mac);
        }
    }

    /// A neighbour is at `mac`.
    pub fn handle_neighbour(&mut self, ip: Ip, mac: Mac) {
        let Some(neighbour) = self.neighbours.table.get_mut(&ip) else { return };
        let (before, unanswered) = (neighbour.mac.replace(mac), std::mem::take(&mut neighbour.unanswered));
        // Only an answer puts the timer off, or a talkative peer could keep its entry for ever.
        if unanswered != 0 {
            self.timers.set(Timer::Neighbour(ip), self.now + REFRESH);
        }
        // One that missed a request has been away, and so has missed segments too.
        if before == Some(mac) && unanswered <= 1 {
            return;
        }
        if self.now < neighbour.next_news {
            return self.timers.start(Timer::Redirect(ip), neighbour.next_news);
        }
        self.tell_users(ip);
    }

    /// The kernel no longer knows where a neighbour is. Open connections keep to where it last was.
    pub fn handle_lost_neighbour(&mut self, ip: Ip) {
        let Some(neighbour) = self.neighbours.table.get_mut(&ip) else { return };
        neighbour.unanswered = neighbour.unanswered.max(LOST_AFTER + 1);
        if neighbour.unanswered < RETRIES {
            self.timers.set(Timer::Neighbour(ip), neighbour.next_request.max(self.now));
        }
    }

    pub(crate) fn tell_users(&mut self, ip: Ip) {
        self.timers.cancel(Timer::Redirect(ip));
        let Some(neighbour) = self.neighbours.table.get_mut(&ip) else { return };
        let Some(mac) = neighbour.mac else { return };
        neighbour.next_news = self.now + HOLD_DOWN;
        for id in Vec::from_iter(neighbour.users.iter().copied()) {
            self.redirect(id, mac);
        }
    }

    /// The link is back, and may lead somewhere else. Whatever waited for it goes at once.
    pub fn handle_link_up(&mut self) {
        self.announce_addresses();
        self.resume_all();
        let mut known = Vec::from_iter(self.neighbours.table.keys().copied());
        // The table's order differs from run to run.
        known.sort_unstable();
        for ip in known {
            self.neighbours.table.entry(ip).and_modify(|neighbour| {
                // Our end is often ready first. The answer shows that the way is open, so it counts as news.
                neighbour.unanswered = neighbour.unanswered.clamp(1, LOST_AFTER + 1);
                neighbour.next_news = self.now;
            });
            self.ask_for(ip, None);
        }
    }

    /// The device has gone for good. Its connections end now, as they could only time out.
    pub fn handle_device_loss(&mut self) {
        self.neighbours.out_of_reach = true;
        self.fail_all_on_wire();
    }
}
