//! Next hops: where each one is, whether it still answers, and which connections go through it.
//!
//! `owned` speaks ARP and neighbour discovery for the service's own addresses.

mod owned;

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use foldhash::HashMap;
use tasio_dataplane::TcbId;
use tasio_fastpath::Instant;
use tasio_wire::{Ip, Mac};

use crate::env::Env;
use crate::host::Host;
use crate::timers::Timer;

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
    next_announcement: Instant,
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
    /// The connections whose next hop has been found, has moved or is back, until `tcp` takes them.
    redirects: VecDeque<(TcbId, Mac)>,
}

impl Neighbours {
    pub(crate) fn len(&self) -> usize {
        self.table.len()
    }

    pub(crate) fn has_room_for(&self, ip: Ip) -> bool {
        self.table.len() < MAX_NEIGHBOURS || self.table.contains_key(&ip)
    }

    /// Records a connection through a neighbour that [`Self::use_neighbour`] has just been given.
    pub(crate) fn add_user(&mut self, ip: Ip, id: TcbId) {
        self.table.entry(ip).and_modify(|neighbour| _ = neighbour.users.insert(id));
    }

    /// The entry stays until its timer, for the next connection.
    pub(crate) fn remove_user(&mut self, ip: Ip, id: TcbId) {
        self.table.entry(ip).and_modify(|neighbour| _ = neighbour.users.remove(&id));
    }

    /// Gives the address of a next hop if that is known, and otherwise sees that it is being asked for.
    pub(crate) fn use_neighbour(&mut self, env: &mut Env<impl Host>, ip: Ip) -> Option<Mac> {
        if self.table.entry(ip).or_default().trusted_mac().is_none() {
            self.recheck(env, ip);
        }
        self.table.get(&ip)?.trusted_mac()
    }

    /// Asks the whole link for a neighbour, unless it has only just been asked for.
    pub(crate) fn recheck(&mut self, env: &mut Env<impl Host>, ip: Ip) {
        if self.table.get(&ip).is_some_and(|neighbour| env.now() >= neighbour.next_request) {
            self.ask_for(env, ip, None);
        }
    }

    pub(crate) fn handle_timer(&mut self, env: &mut Env<impl Host>, ip: Ip) {
        match self.table.get(&ip).filter(|neighbour| !neighbour.users.is_empty()) {
            // A routine check disturbs no other station.
            Some(neighbour) => self.ask_for(env, ip, neighbour.mac.filter(|_| neighbour.unanswered == 0)),
            None => {
                self.table.remove(&ip);
                env.timers.cancel(Timer::Redirect(ip));
            }
        }
    }

    fn ask_for(&mut self, env: &mut Env<impl Host>, ip: Ip, station: Option<Mac>) {
        let Some(neighbour) = self.table.get_mut(&ip) else { return };
        neighbour.unanswered = neighbour.unanswered.saturating_add(1);
        neighbour.next_request = env.now() + RETRY;
        let wait = if neighbour.unanswered < RETRIES { RETRY } else { REFRESH };
        env.set_timer(Timer::Neighbour(ip), wait);
        env.solicit(ip, station);
    }

    /// A neighbour is at `mac`.
    pub(crate) fn handle_neighbour(&mut self, env: &mut Env<impl Host>, ip: Ip, mac: Mac) {
        let Some(neighbour) = self.table.get_mut(&ip) else { return };
        let before = neighbour.mac.replace(mac);
        let unanswered = std::mem::take(&mut neighbour.unanswered);
        // Only an answer puts the timer off, or a talkative peer could keep its entry for ever.
        if unanswered != 0 {
            env.set_timer(Timer::Neighbour(ip), REFRESH);
        }
        // One that missed a request has been away, and so has missed segments too.
        if before == Some(mac) && unanswered <= 1 {
            return;
        }
        if env.now() < neighbour.next_announcement {
            return env.timers.start(Timer::Redirect(ip), neighbour.next_announcement);
        }
        self.announce_move(env, ip);
    }

    pub(crate) fn announce_move(&mut self, env: &mut Env<impl Host>, ip: Ip) {
        env.timers.cancel(Timer::Redirect(ip));
        let Some(neighbour) = self.table.get_mut(&ip) else { return };
        let Some(mac) = neighbour.mac else { return };
        neighbour.next_announcement = env.now() + HOLD_DOWN;
        self.redirects.extend(neighbour.users.iter().map(|&id| (id, mac)));
    }

    pub(crate) fn poll_redirect(&mut self) -> Option<(TcbId, Mac)> {
        self.redirects.pop_front()
    }

    /// The link is back and may lead somewhere else, so this asks for every neighbour again.
    pub(crate) fn handle_link_up(&mut self, env: &mut Env<impl Host>) {
        let mut known = Vec::from_iter(self.table.keys().copied());
        // The table's order differs from run to run.
        known.sort_unstable();
        for ip in known {
            self.table.entry(ip).and_modify(|neighbour| {
                // Our end is often ready first. The answer shows that the way is open, so it counts as a move.
                neighbour.unanswered = neighbour.unanswered.clamp(1, LOST_AFTER + 1);
                neighbour.next_announcement = env.now();
            });
            self.ask_for(env, ip, None);
        }
    }
}
