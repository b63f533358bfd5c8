//! From a client's offer to a flow on the fast path. Until the socket is frozen, no step can lose a frame.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tasio_dataplane::mss::{mss_for, net_of_options};
use tasio_dataplane::{Cause, CoreDriver, NewFlow, Order, Outgoing, QueueId};
use tasio_fastpath::{FlowSetup, Medium, SocketBuffers};
use tasio_nic::{Sighting, SocketPlace};
use tasio_queues::control::Traffic;
use tasio_queues::{Change, ClientId, Custody, Ring, SpliceMemory};
use tasio_slowpath::{Account, Resource};
use tasio_wire::{Flags, Headers, Seq};

use super::freeze::{Conditions, Frozen, Held, Refused};
use super::guardian::Entry;
use super::path::Path;
use super::{Done, Obstacle, Offer, PROOF_LASTS, Parts, Stage, Takeover, Takeovers, sockopt};
use crate::deferred_close::Passed;

/// Each has a mapping. Linux lets a process have 65,530 by default, and the arenas need their share.
const MAX_TAKEOVERS: usize = 49_152;

/// The least that the outgoing ring holds if it is to carry bulk. Linux sends within `write`, and the service only once
/// it has a CPU, so the ring must take what Linux's buffer and the peer's would together.
const BULK_SEND_BUFFER: u32 = 512 << 10;

/// How often, and for how long, the kernel is asked whether it has delivered its last bytes.
const DRAIN_POLL: Duration = Duration::from_millis(1);
const MAX_DRAIN: Duration = Duration::from_secs(1);

/// A connection goes back at an age between these, and is taken over again if it still flows. That keeps its conntrack
/// and neighbour entries alive, and applies the changes that the service is not told of. The longer is within the five
/// minutes that conntrack gives unacknowledged data.
const LIFETIME: [Duration; 2] = [Duration::from_secs(30), Duration::from_secs(240)];

/// With this much life for each connection, going back and forth takes a few hundredths of a CPU.
const LIFETIME_EACH: Duration = Duration::from_millis(20);

impl Takeovers {
    /// Grants an offer [memory](Self::file), if the host's routes and rules let the service carry it.
    pub(crate) fn grant(
        &mut self,
        parts: &mut Parts<'_>,
        offer: Offer,
        account: &Arc<Account>,
    ) -> Result<(), Obstacle> {
        self.try_grant(parts, offer, account).inspect_err(|&obstacle| self.count_obstacle(obstacle))
    }

    /// The file of a connection's memory, until the client has sent its socket.
    pub(crate) fn file(&self, cookie: u64) -> Option<BorrowedFd<'_>> {
        if let Stage::Granted(file) = &self.all.get(&cookie)?.stage { Some(file.as_fd()) } else { None }
    }

    fn try_grant(
        &mut self,
        parts: &mut Parts<'_>,
        offer: Offer,
        account: &Arc<Account>,
    ) -> Result<(), Obstacle> {
        let Offer { tuple, cookie, .. } = offer;
        let path = self.link.path(&mut parts.paths.env.host, tuple, offer.user)?;
        self.shunned.check(tuple.remote.ip, parts.now)?;
        if self.conntrack.needs_segments(tuple).map_err(|_| Obstacle::Conntrack)? {
            return Err(Obstacle::Nat);
        } else if self.by_tuple.contains_key(&tuple) {
            return Err(Obstacle::Unsettled);
        }
        let accounts = &parts.paths.env.accounts;
        let mut prepare = || {
            (self.all.len() < MAX_TAKEOVERS).then_some(())?;
            accounts.affords(account, Resource::Connections, 1).then_some(())?;
            let descriptors = accounts.charge(account, Resource::Descriptors, 2)?;
            // The service writes only to the one ring.
            let pages = accounts.charge(account, Resource::Memory, Ring::CAPACITY.into())?;
            let file = SpliceMemory::create().ok()?;
            let memory = Arc::new(SpliceMemory::open(file.as_fd()).ok()?);
            parts.steering.as_mut()?.watch(tuple, cookie).ok()?;
            Some((file, memory, [descriptors, pages]))
        };
        let (file, memory, charges) = prepare().ok_or(Obstacle::OutOfResources)?;
        let stage = Stage::Granted(file);
        let takeover = Takeover {
            offer,
            path,
            memory,
            stage,
            queue: None,
            cause: None,
            due: None,
            stranded_at: None,
            frames: Vec::new(),
            charges,
        };
        self.all.insert(cookie, takeover);
        self.by_tuple.insert(tuple, cookie);
        if let Some((_, queue)) =
            self.proven_at.remove(&cookie).filter(|&(then, _)| parts.now - then < PROOF_LASTS)
        {
            self.handle_sighting(parts, cookie, Sighting::Whole(queue.map_or(0, |queue| queue.0.into())));
        } else if offer.traffic == Traffic::Any {
            self.probe(parts, offer, path);
        }
        Ok(())
    }

    /// Draws an ACK from a peer that may have had nothing to say yet, with a keep-alive.
    fn probe(&self, parts: &mut Parts<'_>, Offer { tuple, .. }: Offer, path: Path) {
        let place = SocketPlace { namespace: None, local: tuple.local.into(), remote: tuple.remote.into() };
        let Some(numbers) = self.tools.reader.read(place) else { return };
        let (seq, ack) = (Seq(numbers.unacknowledged) - 1, Seq(numbers.receive_next));
        let probe = Headers {
            local_mac: self.link.mac,
            remote_mac: path.mac,
            tuple,
            seq,
            ack,
            flags: Flags::ACK,
            ..Headers::default()
        };
        parts.paths.env.core.send(Medium::Wire, Outgoing::Segment(probe));
    }

    pub(super) fn handle_sighting(&mut self, parts: &mut Parts<'_>, cookie: u64, sighting: Sighting) {
        let Some(takeover) = self.all.get_mut(&cookie).filter(|takeover| takeover.cause.is_none()) else {
            return;
        };
        let obstacle = match (&takeover.stage, sighting) {
            (Stage::Granted(_), Sighting::Whole(number)) => {
                let queue = u8::try_from(number as usize % self.queues).ok();
                takeover.queue = queue.filter(|_| self.queues > 1).map(QueueId);
                let own_end = takeover.memory.end(SpliceMemory::CLIENT.other());
                own_end.reach(tasio_queues::Stage::JOINED | tasio_queues::Stage::READY);
                return;
            }
            (Stage::Granted(_), Sighting::Unfinished) => Obstacle::UnfinishedChecksum,
            (Stage::Granted(_), Sighting::Oversized) => Obstacle::OversizedFrame,
            (Stage::Granted(_), Sighting::Elsewhere) => Obstacle::LowerInterface,
            (Stage::Carried(..), Sighting::Stray) => Obstacle::StrayFrame,
            _ => return,
        };
        let peer = takeover.offer.tuple.remote.ip;
        self.shunned.add(peer, obstacle, parts.now);
        if self.shunned.check(peer, parts.now).is_err() {
            self.count_obstacle(obstacle);
        }
        self.give_back(parts, cookie, Cause::StrayFrame);
    }

    /// A client now writes to its ring, and has sent its socket.
    pub(crate) fn handle_socket(
        &mut self,
        parts: &mut Parts<'_>,
        client: ClientId,
        cookie: u64,
        passed: Passed,
    ) {
        let is_awaited = |takeover: &&mut Takeover| {
            takeover.offer.client == client && matches!(takeover.stage, Stage::Granted(_))
        };
        let Some(takeover) = self.all.get_mut(&cookie).filter(is_awaited) else { return };
        // Any other kind of file could make this thread wait.
        let is_it =
            |socket| rustix::net::sockopt::socket_protocol(socket) == Ok(Some(rustix::net::ipproto::TCP));
        let memory = takeover.memory.clone();
        let is_held =
            passed.get().is_some_and(|socket| is_it(socket) && sockopt::show_holding(socket).is_ok());
        if !is_held || !memory.handover().advance(Custody::Offered, Custody::Service) {
            memory.handover().advance(Custody::Offered, Custody::Returned);
            return self.remove(parts, cookie);
        }
        if !memory.end(SpliceMemory::CLIENT.other()).has(tasio_queues::Stage::READY) {
            takeover.cause = Some(Cause::Program);
        }
        if let (Some(Stage::Granted(file)), Some(socket)) = (self.take_stage(cookie, |_| true), passed.keep())
        {
            self.begin_holding(parts, cookie, socket, file);
        }
    }

    fn begin_holding(&mut self, parts: &mut Parts<'_>, cookie: u64, socket: OwnedFd, file: OwnedFd) {
        let Takeover { memory, offer, .. } = &self.all[&cookie];
        let held = Held { socket, memory: memory.clone(), file };
        held.note(Entry::Unfrozen);
        if self.conntrack.make_liberal(offer.tuple).is_err() {
            return self.decline(cookie, held, Some(Obstacle::Conntrack));
        }
        self.start_freezing(parts, cookie, held, parts.now);
    }

    pub(super) fn start_freezing(&mut self, parts: &mut Parts<'_>, cookie: u64, held: Held, since: Instant) {
        let Some(takeover) = self.all.get_mut(&cookie) else { return };
        let Offer { tuple, user, .. } = takeover.offer;
        if takeover.cause.is_some() || held.memory.is_sealed() {
            return self.decline(cookie, held, None);
        } else if parts.steering.as_mut().is_none_or(|steering| steering.claim(tuple).is_err()) {
            return self.decline(cookie, held, Some(Obstacle::OutOfResources));
        }
        let unbound_route = parts.paths.env.host.netlink.route(tuple, user, false);
        let conditions = Conditions {
            cookie,
            tuple,
            interface: self.link.interface,
            macs: [self.link.mac, takeover.path.mac],
            is_trusted: takeover.charges[0].account().is_trusted,
            has_preferred_source: unbound_route.is_some_and(|route| route.source == tuple.local.ip),
            firewall_changed_at: self.firewall_changed_at,
        };
        takeover.stage = Stage::Freezing(since);
        self.run(cookie, move |tools| {
            let frozen = held.freeze(tools, conditions);
            Done::Frozen(held, frozen)
        });
    }

    fn decline(&mut self, cookie: u64, held: Held, obstacle: Option<Obstacle>) {
        if let Some(obstacle) = obstacle {
            self.count_obstacle(obstacle);
        }
        self.run(cookie, |_| Done::Thawed(held.decline()));
    }

    pub(super) fn handle_frozen(
        &mut self,
        parts: &mut Parts<'_>,
        cookie: u64,
        held: Held,
        frozen: Result<Frozen, Refused>,
    ) {
        let Some(Stage::Freezing(since)) = self.take_stage(cookie, |_| true) else {
            unreachable!("one job runs at a time")
        };
        let refused = match frozen {
            Ok(frozen) => return self.install(parts, cookie, held, &frozen),
            Err(refused) => refused,
        };
        self.release_frames(parts, cookie);
        match refused {
            Refused::NotYet if parts.now - since < MAX_DRAIN => {
                self.all.entry(cookie).and_modify(|takeover| takeover.stage = Stage::Draining(held, since));
                // A delayed ACK can take tens of milliseconds.
                self.set_timer(cookie, Some(parts.now + DRAIN_POLL.max((parts.now - since) / 4)));
            }
            Refused::NotYet => self.decline(cookie, held, Some(Obstacle::Unsettled)),
            Refused::For(obstacle) => self.decline(cookie, held, Some(obstacle)),
        }
    }

    fn install(&mut self, parts: &mut Parts<'_>, cookie: u64, held: Held, frozen: &Frozen) {
        // The pass may be older than the kernel's last segment, and the peer would drop segments with its timestamp.
        parts.update_clock();
        let crowd = LIFETIME_EACH * self.all.len().try_into().unwrap_or(u32::MAX);
        let lifetime = crowd.clamp(LIFETIME[0], LIFETIME[1]).min(frozen.keepalive.unwrap_or(Duration::MAX));
        self.set_timer(cookie, Some(parts.now + lifetime));
        let Some(takeover) = self.all.get_mut(&cookie) else { return };
        let Takeover { offer, path, .. } = *takeover;
        let snapshot = frozen.snapshot;
        let core = &parts.paths.env.core;
        let timestamp = snapshot.timestamp();
        let own_timestamp = core.fast_path().timestamp(core.now() + parts.now.elapsed());
        let setup = FlowSetup {
            tuple: offer.tuple,
            medium: Medium::Wire,
            remote_mac: path.mac,
            buffers: SocketBuffers::Rings(held.memory.clone()),
            send_next: Seq(snapshot.send_next),
            receive_next: Seq(snapshot.receive_next),
            send_window: snapshot.send_window,
            receive_window: snapshot.receive_window,
            send_scale: snapshot.send_scale,
            receive_scale: snapshot.receive_scale,
            mss: snapshot
                .mss
                .min(net_of_options(mss_for(path.mtu, offer.tuple.remote.ip), timestamp.is_some()))
                .max(1),
            timestamp: timestamp.map(|_| 0),
            sack: snapshot.sack,
            ecn: snapshot.ecn,
            // The two clocks do not tick together.
            timestamp_offset: timestamp.map_or(0, |now| now.wrapping_sub(own_timestamp).wrapping_add(1)),
            avoids_bulk: offer.traffic != Traffic::Any,
        };
        let flow = NewFlow {
            setup,
            rtt: snapshot.rtt,
            mtu: path.mtu,
            congestion: frozen.congestion,
            shared_rate: None,
        };
        let charge = takeover.charges[0].account().overdraw(Resource::Connections, 1);
        let key = parts.paths.take_over(flow, offer.client, charge, takeover.queue);
        let outgoing = held.memory.send_buffer();
        outgoing.ring().set_drained();
        if offer.traffic == Traffic::Any {
            outgoing.raise_limit(BULK_SEND_BUFFER);
        }
        takeover.signal(parts, Change::all());
        takeover.stage = Stage::Carried(held, snapshot, key);
        self.counters.taken += 1;
        let frames = std::mem::take(&mut takeover.frames);
        self.held_bytes -= frames.iter().map(Vec::len).sum::<usize>();
        for frame in frames {
            parts.paths.handle_frames(&[&frame], Medium::Wire);
        }
        if let Some(cause) = takeover.cause {
            parts.paths.order(key, Order::GiveBack(cause));
        }
    }
}
