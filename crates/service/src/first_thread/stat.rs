//! What `tasio stat` shows, and the warnings drawn from it. It goes as JSON, which a command of another
//! release can read too.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::net::SocketAddr;

use rustix::fs::{MemfdFlags, memfd_create};
use serde::Serialize;
use serde_json::json;
use tasio_dataplane::{FlowCounters, OVERFLOW, TcpState};
use tasio_queues::control::{Audience, Party};
use tasio_queues::{ClientId, Context, Side, Stage};
use tasio_slowpath::{Listing, Page};
use tasio_wire::Malformed;

use super::Service;
use crate::client::Client;
use crate::splices::{End, Splices};
use crate::takeover::Takeovers;
use crate::threads::Threads;

const OFFLOADS: &str = "a peer sends frames with unfinished checksums or uncut segments, which are dropped \
    (on a veth pair, run `ethtool -K IFACE tx off tso off gso off` on the peer's end)";

/// A page of connections ends at this many. Each spliced one must be mapped.
const SPLICES_PER_PAGE: usize = 128;
const TAKEOVERS_PER_PAGE: usize = 1024;

/// The pages of connections come in this order: the slow path's, those taken over through the device, and the spliced.
pub(super) const FIRST_TAKEOVER: u32 = 1 << 30;

/// One end of a connection.
#[derive(Serialize)]
struct Row {
    pid: Option<u32>,
    user: u32,
    local: SocketAddr,
    remote: SocketAddr,
    state: &'static str,
    path: &'static str,
    rtt_us: Option<u32>,
    retransmissions: u32,
    unread: u32,
    unacknowledged: u32,
}

impl Service {
    fn queue_counters(&self) -> impl Iterator<Item = tasio_nic::DeviceCounters> {
        let others = self.threads.iter().flat_map(Threads::counters);
        self.device.iter().map(|device| device.counters()).chain(others)
    }

    /// What an operator should know about the frames being dropped.
    pub(super) fn warning(&self) -> Option<&'static str> {
        let unfinished = self.paths.fast_counters().malformed(Malformed::UnfinishedTcpChecksum);
        let oversized = || self.queue_counters().any(|counters| counters.receive_oversized != 0);
        (self.shared_link().is_none() && (unfinished != 0 || oversized())).then_some(OFFLOADS)
    }

    fn pid_of(&self, client: Option<ClientId>) -> Option<u32> {
        self.clients.get(&client?)?.pid
    }

    /// The programs. Those who only watch the service are not among them.
    fn programs(&self) -> impl Iterator<Item = (&ClientId, &Client)> {
        let is_program = |&(&id, client): &(_, &Client)| client.greeted && !self.captures.has(id);
        self.clients.iter().filter(is_program)
    }

    /// Those that the service refused, and those that clients did not ask it for.
    fn fallbacks(&self) -> BTreeMap<&'static str, u64> {
        let mut counts = self.past_fallbacks;
        for queues in self.clients.values().flat_map(|client| &client.queues) {
            queues.add_fallbacks_to(&mut counts);
        }
        let unasked = Context::FALLBACKS.into_iter().zip(counts).filter(|&(_, count)| count != 0);
        let mut all = self.paths.counters().fallbacks.clone();
        for (reason, count) in unasked {
            *all.entry(reason).or_default() += count;
        }
        all
    }

    /// Whose a socket of this user's is. One that no process holds counts as outside any container.
    fn party_of(&self, holder: Option<ClientId>, user: u32) -> Party {
        let client = holder.and_then(|holder| self.clients.get(&holder));
        client.map_or(Party { user, container: 0 }, |client| client.party_of(user))
    }

    /// Whether one party may know of another's processes and sockets.
    pub(super) fn may_see(&self, viewer: Party, owner: Party) -> bool {
        self.is_operator(viewer) || owner.audience_of(viewer) == Audience::Trusted
    }

    pub(super) fn write_page(&self, asker: ClientId, page: &Page) -> io::Result<File> {
        let viewer = self.clients.get(&asker).and_then(|client| Some(client.party_of(client.asker?)));
        let may_see =
            |holder, user| viewer.is_some_and(|viewer| self.may_see(viewer, self.party_of(holder, user)));
        let rows = page.entries.iter().filter(|entry| may_see(entry.holder, entry.user)).map(|entry| Row {
            pid: self.pid_of(entry.holder),
            user: entry.user,
            local: entry.local,
            remote: entry.remote,
            state: TcpState::from_repr(entry.info.state.into()).map_or("unknown", Into::into),
            path: entry.path,
            rtt_us: Some(entry.info.rtt).filter(|_| entry.info.rto != 0),
            retransmissions: entry.info.retransmissions,
            unread: entry.unread,
            unacknowledged: entry.unacknowledged,
        });
        let has_takeovers = self.takeovers.as_ref().is_some_and(|takeovers| takeovers.len() != 0);
        in_memory(&(
            Vec::from_iter(rows),
            page.next.or(has_takeovers.then_some(FIRST_TAKEOVER)).or(self.first_splice()),
        ))
    }

    fn first_splice(&self) -> Option<u32> {
        (self.splices.len() != 0).then_some(Splices::SERIALS)
    }

    /// The page of connections taken over through the device that begins at this index.
    pub(super) fn write_takeovers(&self, viewer: Party, first: u32) -> io::Result<File> {
        let carried = self.takeovers.iter().flat_map(Takeovers::carried);
        let mut rest =
            (0..).zip(carried.filter(|(offer, ..)| self.may_see(viewer, offer.holder))).skip(first as usize);
        let rows =
            Vec::from_iter(rest.by_ref().take(TAKEOVERS_PER_PAGE).map(|(_, (offer, memory, rtt))| Row {
                pid: self.pid_of(Some(offer.client)),
                user: offer.holder.user,
                local: offer.tuple.local.into(),
                remote: offer.tuple.remote.into(),
                state: TcpState::Established.into(),
                path: "device",
                rtt_us: rtt.and_then(|rtt| rtt.as_micros().try_into().ok()),
                retransmissions: 0,
                unread: memory.receive_buffer().ring().held(),
                unacknowledged: memory.send_buffer().ring().held(),
            }));
        in_memory(&(rows, rest.next().map(|(index, _)| FIRST_TAKEOVER + index).or(self.first_splice())))
    }

    /// The page of spliced connections that begins at this serial number.
    pub(super) fn write_splices(&self, viewer: Party, first: u32) -> io::Result<File> {
        let mut ends =
            self.splices.ends_from(first).filter(|(_, end)| self.may_see(viewer, end.offer.holder));
        let describe = |(_, end): (u32, &End)| {
            let memory = end.map().filter(|memory| !memory.is_sealed())?;
            let [outgoing, incoming] = [end.side, end.side.other()].map(|writer| memory.ring(writer));
            let state = match (outgoing.tail().is_sealed(), incoming.tail().is_sealed()) {
                (true, _) => TcpState::FinWait2,
                (_, true) => TcpState::CloseWait,
                _ => TcpState::Established,
            };
            let [local, remote] = [end.offer.local, end.offer.remote]
                .map(|it| SocketAddr::new(it.ip().to_canonical(), it.port()));
            [Side::First, Side::Second].into_iter().all(|side| memory.end(side).has(Stage::READY)).then(
                || Row {
                    pid: self.pid_of(Some(end.offer.client)),
                    user: end.offer.holder.user,
                    local,
                    remote,
                    state: state.into(),
                    path: "spliced",
                    rtt_us: None,
                    retransmissions: 0,
                    unread: incoming.held(),
                    unacknowledged: 0,
                },
            )
        };
        let rows = Vec::from_iter(ends.by_ref().take(SPLICES_PER_PAGE).filter_map(describe));
        in_memory(&(rows, ends.next().map(|(serial, _)| Splices::SERIALS + serial)))
    }

    /// The slow path's listeners, and those that are only the kernel's.
    pub(super) fn listings(&mut self) -> Vec<Listing> {
        let mut listings = Vec::from_iter(self.paths.listings());
        for (cookie, client, listener) in self.splices.listeners() {
            let user = listener.charge.account().user;
            let is_off = self.switched_off.covers(self.party_of(Some(client), user));
            let found =
                self.kernel_sockets.as_mut().and_then(|kernel| kernel.listener(listener.address, cookie));
            listings.extend(found.map(|found| Listing {
                user,
                holder: Some(client),
                address: listener.address,
                ipv6_only: listener.ipv6_only,
                is_accelerated: self.drain.is_none() && !is_off,
                waiting: found.waiting,
            }));
        }
        listings
    }

    /// The counters, and the processes and listeners that this user may see.
    pub(super) fn write_stat(&mut self, viewer: Party) -> io::Result<File> {
        let listings = self.listings();
        let denied_syns =
            self.device.as_mut().and_then(|device| device.steering()).map_or(0, |it| it.denied_syns());
        let processes = self.programs().filter(|(_, client)| self.may_see(viewer, client.party()));
        let processes = processes
            .map(|(id, client)| json!({"client": id, "pid": client.pid, "user": client.user.account.user}));
        let may_see = |listing: &&Listing| self.may_see(viewer, self.party_of(listing.holder, listing.user));
        let listening = listings.iter().filter(may_see).map(|listing| {
            json!({
                "pid": self.pid_of(listing.holder),
                "user": listing.user,
                "address": listing.address,
                "accelerated": listing.is_accelerated,
                "waiting": listing.waiting,
            })
        });
        let FlowCounters { segments: fast, kicks, overflows } = self.paths.flow_counters();
        let steering = self.threads.as_ref().map(|threads| threads.steering).unwrap_or_default();
        let detours = self.paths.env.core.router.detours();
        let slow = self.paths.counters();
        let held = self.paths.inventory();
        let mut drops = slow.dropped.clone();
        fast.drops()
            .chain([("denied", denied_syns), (OVERFLOW, overflows + steering.overflows)])
            .filter(|&(_, count)| count != 0)
            .for_each(|(reason, count)| *drops.entry(reason).or_default() += count);
        let (mut frames, usage) = (BTreeMap::<_, u64>::new(), self.paths.usage());
        for (name, count) in self.queue_counters().flat_map(|counters| counters.named()) {
            *frames.entry(name).or_default() += count;
        }
        let attachment = self.device.as_ref().and_then(|device| device.attachment());
        let no_takeovers = Default::default();
        let takeovers = self.takeovers.as_ref().map_or(&no_takeovers, |takeovers| &takeovers.counters);
        let refused = takeovers.refused.iter().map(|(&obstacle, count)| (<&str>::from(obstacle), count));
        let stat = json!({
            "pid": std::process::id(),
            "device": self.config.device.as_ref().map(ToString::to_string),
            "xdp": attachment.map(|it| json!({"mode": it.mode.to_string(), "reason": it.reason, "remedy": it.remedy})),
            "draining": self.drain.is_some(),
            "clients": self.programs().count(),
            "evictions": self.evictions,
            "switched_off": self.switched_off.covers(viewer),
            "listeners": held.listeners + self.splices.listeners().count(),
            "sockets": held.sockets + self.splices.len() + self.takeovers.as_ref().map_or(0, Takeovers::len),
            "flows": held.flows,
            "arenas": held.arenas,
            "connections": {
                "accepted": slow.accepted,
                "connected": slow.connected,
                "spliced": self.splices.paired,
                "taken_over": takeovers.taken,
                "lost_in_giving_back": takeovers.reset,
                "denied": slow.denied,
            },
            "traffic": self.is_operator(viewer).then_some(self.moved),
            "given_back": takeovers.given_back,
            "not_taken_over": BTreeMap::from_iter(refused),
            "advice": self.advice(),
            "tcp": {
                "segments_received": fast.segments_received,
                "segments_sent": fast.segments_sent,
                "bytes_received": fast.bytes_received,
                "bytes_sent": fast.bytes_sent,
                "out_of_order": fast.out_of_order,
                "retransmissions": fast.retransmissions,
                "timeouts": slow.timeouts,
                "resets_received": slow.resets_received,
                "resets_sent": slow.resets_sent,
                "syn_cookies_sent": slow.cookies_sent,
                "syn_cookies_accepted": slow.cookies_accepted,
            },
            "cores": {
                "threads": usage.busy.len().max(1),
                "active": usage.active,
                "busy": Vec::from_iter(usage.busy.iter().map(|busy| (busy * 100.0).round() / 100.0)),
                "migrations": usage.migrations,
                "migrated_flows": usage.migrated_flows,
                "queues": self.threads.as_ref().map_or(1, Threads::shards),
                "notifications": kicks,
                "forwarded_notifications": detours.notifications,
                "forwarded_frames": detours.frames + steering.relayed,
                "requeued_flows": detours.moved_flows,
            },
            "frames": frames,
            "drops": drops,
            "fallbacks": self.fallbacks(),
            "limits_reached": BTreeMap::from_iter(self.paths.env.accounts.refusals().filter(|&(_, count)| count != 0)),
            "warnings": Vec::from_iter(self.warning()),
            "processes": Vec::from_iter(processes),
            "listening": Vec::from_iter(listening),
        });
        in_memory(&stat)
    }
}

pub(super) fn in_memory(value: &impl Serialize) -> io::Result<File> {
    let mut file = File::from(memfd_create("tasio-stat", MemfdFlags::CLOEXEC)?);
    file.write_all(&serde_json::to_vec(value)?)?;
    Ok(file)
}
