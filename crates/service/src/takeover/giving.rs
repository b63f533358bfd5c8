//! From the decision to give a connection back to the end of its thaw.

use std::time::{Duration, Instant};

use rustix::io::Errno;
use tasio_dataplane::{Cause, LastState, Order};
use tasio_queues::{Change, ClientId, Custody};
use tasio_slowpath::ForKernel;
use tasio_wire::{FourTuple, Ip};

use super::freeze::{Held, Snapshot};
use super::thaw::Thawed;
use super::{Done, Obstacle, Offer, PROOF_LASTS, Parts, Stage, Takeovers};

/// Beyond these, frames that must wait are dropped: so many of one connection, and so many bytes of all.
const MAX_HELD_FRAMES: usize = 2048;
const MAX_HELD_BYTES: usize = 32 << 20;

/// A connection that has no route is reset after this long, which is about when Linux would give up on it.
const MAX_STRANDED: Duration = Duration::from_secs(15 * 60);

/// Until then it is tried this often, since a lack of descriptors or of ports looks the same and ends with no notice.
const STRANDED_POLL: Duration = Duration::from_secs(1);

/// Each look-up is a system call, and a storm of changes must leave most of the time to frames.
const ROUTES_PER_PASS: usize = 32;

impl Takeovers {
    /// Starts giving a connection back, from whatever stage it has reached.
    pub(super) fn give_back(&mut self, parts: &mut Parts<'_>, cookie: u64, cause: Cause) {
        let Some(takeover) = self.all.get_mut(&cookie) else { return };
        takeover.cause.get_or_insert(cause);
        match takeover.stage {
            Stage::Granted(_) => {
                takeover.memory.seal();
                // Otherwise the socket is on its way here.
                let handover = takeover.memory.handover();
                if handover.advance(Custody::Kernel, Custody::Returned)
                    || handover.custody() != Custody::Offered
                {
                    self.remove(parts, cookie);
                }
            }
            Stage::Carried(_, _, key) => parts.paths.order(key, Order::GiveBack(cause)),
            Stage::Stranded(..) if cause == Cause::Age => {
                let is_last_try = takeover.stranded_at.is_some_and(|then| parts.now - then >= MAX_STRANDED);
                self.retry_thaw(cookie, is_last_try);
            }
            Stage::Stranded(..) | Stage::Draining(..) | Stage::Freezing(_) | Stage::Returning => {}
        }
    }

    /// Gives back the connections that `is_wanted` picks.
    pub(crate) fn give_back_all(
        &mut self,
        parts: &mut Parts<'_>,
        cause: Cause,
        is_wanted: impl Fn(&Offer) -> bool,
    ) {
        let wanted = self.all.values().map(|takeover| &takeover.offer).filter(|offer| is_wanted(offer));
        for cookie in Vec::from_iter(wanted.map(|offer| offer.cookie)) {
            self.give_back(parts, cookie, cause);
        }
    }

    /// A client has no more use for a connection, and will not send its socket if it has yet to.
    pub(crate) fn withdraw(&mut self, parts: &mut Parts<'_>, client: ClientId, cookie: u64) {
        if let Some(takeover) = self.all.get(&cookie).filter(|takeover| takeover.offer.client == client) {
            if matches!(takeover.stage, Stage::Granted(_)) {
                takeover.memory.handover().set(Custody::Returned);
            }
            self.give_back(parts, cookie, Cause::Program);
        }
    }

    pub(crate) fn remove_client(&mut self, parts: &mut Parts<'_>, client: ClientId) {
        let own = self.all.values().filter(|takeover| takeover.offer.client == client);
        for cookie in Vec::from_iter(own.map(|takeover| takeover.offer.cookie)) {
            self.withdraw(parts, client, cookie);
        }
    }

    /// The firewall's rules or the IPsec policies have changed. Only the kernel can tell what that means for a connection.
    pub(crate) fn handle_new_rules(&mut self, parts: &mut Parts<'_>) {
        self.firewall_changed_at = Some(Instant::now());
        self.give_back_all(parts, Cause::Network, |_| true);
        self.doubt(None);
    }

    /// Has the paths looked up again: those through this next hop, or else all.
    pub(crate) fn doubt(&mut self, next_hop: Option<Ip>) {
        let doubted =
            self.all.values().filter(|takeover| next_hop.is_none_or(|ip| ip == takeover.path.next_hop));
        self.doubted.extend(doubted.map(|takeover| takeover.offer.cookie));
        // In a storm of changes, the oldest doubts keep their turns.
        if self.doubted.len() > 2 * self.all.len() {
            let mut seen = foldhash::HashSet::default();
            self.doubted.retain(|&cookie| seen.insert(cookie));
        }
    }

    pub(super) fn check_doubted(&mut self, parts: &mut Parts<'_>) {
        for _ in 0..ROUTES_PER_PASS {
            let Some(cookie) = self.doubted.pop_front() else { return };
            let Some(takeover) = self.all.get(&cookie) else { continue };
            let Offer { tuple, user, .. } = takeover.offer;
            if matches!(takeover.stage, Stage::Stranded(..)) {
                self.retry_thaw(cookie, false);
            } else if self.link.path(&mut parts.paths.env.host, tuple, user) != Ok(takeover.path) {
                self.give_back(parts, cookie, Cause::Network);
            }
        }
    }

    /// Takes what the slow path has for the kernel.
    pub(crate) fn take_news(&mut self, parts: &mut Parts<'_>) {
        while let Some(news) = parts.paths.poll_for_kernel() {
            self.handle_for_kernel(parts, news);
        }
    }

    fn handle_for_kernel(&mut self, parts: &mut Parts<'_>, news: ForKernel) {
        match news {
            ForKernel::Frame(tuple, frame) => self.handle_frame(tuple, frame),
            ForKernel::Changed(tuple, change) => {
                if let Some(cookie) = self.by_tuple.get(&tuple) {
                    self.all[cookie].signal(parts, change);
                }
            }
            ForKernel::Connection(tuple, state) => self.handle_flow_end(parts, self.by_tuple[&tuple], *state),
        }
    }

    fn handle_frame(&mut self, tuple: FourTuple, frame: Vec<u8>) {
        match self.by_tuple.get(&tuple).and_then(|cookie| self.all.get_mut(cookie)) {
            Some(takeover) if !matches!(takeover.stage, Stage::Granted(_) | Stage::Draining(..)) => {
                if takeover.frames.len() < MAX_HELD_FRAMES && self.held_bytes < MAX_HELD_BYTES {
                    self.held_bytes += frame.len();
                    takeover.frames.push(frame);
                }
            }
            _ => self.tools.injector.receive(self.link.interface, &frame),
        }
    }

    fn handle_flow_end(&mut self, parts: &mut Parts<'_>, cookie: u64, state: LastState) {
        let Some(Stage::Carried(held, snapshot, _)) = self.take_stage(cookie, |_| true) else {
            unreachable!("only a carried connection has a flow")
        };
        self.set_timer(cookie, None);
        *self.counters.given_back.entry(state.cause.into()).or_default() += 1;
        let has_heard =
            state.unacknowledged.0 != snapshot.send_next || state.receive_next.0 != snapshot.receive_next;
        if state.cause == Cause::Silent && state.outstanding != 0 && !has_heard {
            self.shunned.add(snapshot.tuple().remote.ip, Obstacle::NoAnswer, parts.now);
            self.count_obstacle(Obstacle::NoAnswer);
        } else if has_heard && state.cause != Cause::StrayFrame {
            self.shunned.forgive(snapshot.tuple().remote.ip, parts.now);
        }
        if matches!(state.cause, Cause::Program | Cause::Operator | Cause::Age) {
            if self.proven_at.len() == self.proven_at.capacity() {
                self.proven_at.retain(|_, &mut (then, _)| parts.now - then < PROOF_LASTS);
            }
            self.proven_at.insert(cookie, (parts.now, self.all[&cookie].queue));
        }
        // The XDP program can have ended a watch just as that became a claim.
        if let Some(steering) = &mut parts.steering {
            let _ = steering.claim(snapshot.tuple());
        }
        self.start_thaw(cookie, held, snapshot, state, false);
    }

    fn start_thaw(&self, cookie: u64, held: Held, snapshot: Snapshot, state: LastState, is_last_try: bool) {
        self.run(cookie, move |tools| {
            if Held::can_thaw(&snapshot) {
                Done::Thawed(held.thaw(&tools.injector, &snapshot, state))
            } else if is_last_try {
                Done::Thawed(held.reset(&tools.injector, &snapshot, state.unacknowledged, Errno::NETUNREACH))
            } else {
                Done::Stranded(held, snapshot, state)
            }
        });
    }

    fn retry_thaw(&mut self, cookie: u64, is_last_try: bool) {
        if let Some(Stage::Stranded(held, snapshot, state)) =
            self.take_stage(cookie, |stage| matches!(stage, Stage::Stranded(..)))
        {
            self.start_thaw(cookie, held, snapshot, state, is_last_try);
        }
    }

    /// Resets the connections that still have no route, for a service that is stopping.
    pub(crate) fn abandon_stranded(&mut self) {
        for cookie in Vec::from_iter(self.all.keys().copied()) {
            self.retry_thaw(cookie, true);
        }
    }

    pub(super) fn handle_stranded(
        &mut self,
        parts: &mut Parts<'_>,
        cookie: u64,
        held: Held,
        snapshot: Snapshot,
        state: LastState,
    ) {
        // The route may have come back while the other thread had the socket.
        if Held::can_thaw(&snapshot) {
            return self.start_thaw(cookie, held, snapshot, state, false);
        }
        let Some(takeover) = self.all.get_mut(&cookie) else { return };
        takeover.stage = Stage::Stranded(held, snapshot, state);
        takeover.stranded_at.get_or_insert(parts.now);
        self.set_timer(cookie, Some(parts.now + STRANDED_POLL));
    }

    pub(super) fn handle_thawed(&mut self, parts: &mut Parts<'_>, cookie: u64, thawed: Thawed) {
        if let Thawed::Reset(error) = thawed {
            self.counters.reset += 1;
            tracing::debug!("cannot give {} back to the kernel: {error}", self.all[&cookie].offer.tuple);
        }
        self.remove(parts, cookie);
    }

    /// Leaves a connection's frames to the kernel, those that have been held included.
    pub(super) fn release_frames(&mut self, parts: &mut Parts<'_>, cookie: u64) {
        let Some(takeover) = self.all.get_mut(&cookie) else { return };
        for frame in takeover.frames.drain(..) {
            self.held_bytes -= frame.len();
            self.tools.injector.receive(self.link.interface, &frame);
        }
        if let Some(steering) = &mut parts.steering {
            steering.release(takeover.offer.tuple);
        }
    }

    pub(super) fn remove(&mut self, parts: &mut Parts<'_>, cookie: u64) {
        self.release_frames(parts, cookie);
        self.set_timer(cookie, None);
        if let Some(takeover) = self.all.remove(&cookie) {
            self.by_tuple.remove(&takeover.offer.tuple);
            takeover.memory.seal();
            takeover.signal(parts, Change::all());
        }
    }
}
