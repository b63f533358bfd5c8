//! Which arena a connection goes in, what that costs its user, and when memory is given back.

mod budget;
mod trim;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use tasio_queues::control::Refusal;
use tasio_queues::{Arena, ArenaId, BufferQuota, ClientId, Cursor, End, Place, SLOTS, Side};

use self::budget::MemoryUse;
use self::trim::{SCAN_GAP, Trim};
use crate::accounts::{Account, Charge, Resource};
use crate::env::Env;
use crate::host::{Host, ListenerId};
use crate::timers::{SocketId, Timer};

/// Trimming holds up packets, so it is done a little at a time.
const ARENAS_PER_TRIM: usize = 64;
const TRIM_GAP: Duration = Duration::from_millis(5);

/// An arena's budget is reviewed whenever it has opened this many more slots, and whenever it is trimmed.
const SLOTS_PER_REVIEW: u8 = 16;

/// With more arenas than this, one more changes the others' budgets too little to be worth a review.
const SIBLINGS_PER_REVIEW: usize = 16;

/// What a connection takes of the service's private memory, with room for its tables to grow.
const PRIVATE_BYTES: u64 = 4 << 10;

/// An owner with this many arenas has more pages than the processor keeps addresses for, so its further
/// ones take a huge page each. That costs a connection about 2 KiB more.
const ARENAS_IN_SMALL_PAGES: usize = 4;

/// Whose connections share an arena: a listener's, or a connecting process's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Owner {
    Listener(ListenerId),
    Client(ClientId),
}

/// What trimming leaves to the sockets.
pub(crate) enum Upkeep {
    /// The socket's arena is no longer under pressure, so its writers get their room back.
    Relieve(SocketId),
    /// The stream that this end writes gives up its pages, if it still stands at the cursor. The socket, if one
    /// is named, is the stream's reader.
    Shed(End, Cursor, Option<SocketId>),
}

struct Entry {
    arena: Arc<Arena>,
    owner: Owner,
    quota: Option<BufferQuota>,
    /// For each slot that has been used, its socket. They all stay paid for, since their
    /// pages stay within reach.
    sockets: Vec<Option<SocketId>>,
    /// Those slots that are empty: reused last in, first out, while their pages are warm.
    free: Vec<u8>,
    trim: Trim,
    usage: MemoryUse,
    memory: Charge,
    _descriptor: Charge,
}

impl Entry {
    fn is_empty(&self) -> bool {
        self.free.len() == self.sockets.len()
    }

    fn end(&self, arena: ArenaId, slot: u8) -> (End, Place) {
        (End::new(self.arena.clone(), slot, Side::First), Place { arena, slot })
    }
}

fn slot_bytes(quota: Option<BufferQuota>) -> u64 {
    PRIVATE_BYTES + Arena::SLOT_BYTES as u64 + u64::from(quota.map_or(0, BufferQuota::bytes))
}

/// The largest quota comes out of the first eighth of a user's memory, the next out of the first
/// quarter, and so on. So a few connections are fast, and many still fit.
fn quota_within(limit: u64, held: u64) -> BufferQuota {
    let mut portions = BufferQuota::ALL.into_iter().zip([8, 4, 2]);
    let fitting = portions.find(|&(quota, part)| held + slot_bytes(Some(quota)) <= limit / part);
    fitting.map_or(BufferQuota::MIN, |(quota, _)| quota)
}

#[derive(Default)]
pub(crate) struct Arenas {
    all: HashMap<ArenaId, Entry>,
    /// The arenas that take new connections. One that has lost its owner only empties.
    open: HashMap<Owner, Vec<ArenaId>>,
    /// The arenas yet to be trimmed in this round.
    round: VecDeque<ArenaId>,
    /// Whether an earlier arena of this round has more to free.
    has_more: bool,
    made: u32,
    total: MemoryUse,
}

impl Arenas {
    pub(crate) fn len(&self) -> usize {
        self.all.len()
    }

    pub(crate) fn serves(&self, id: ArenaId, listener: ListenerId) -> bool {
        self.all.get(&id).is_some_and(|entry| entry.owner == Owner::Listener(listener))
    }

    pub(crate) fn set_socket(&mut self, place: Place, socket: SocketId) {
        if let Some(entry) = self.all.get_mut(&place.arena) {
            entry.sockets[usize::from(place.slot)] = Some(socket);
        }
    }

    /// The first of an owner's arenas that `suits`.
    fn find(&self, owner: Owner, suits: impl Fn(&Entry) -> bool) -> Option<ArenaId> {
        self.open.get(&owner)?.iter().copied().find(|id| self.all.get(id).is_some_and(&suits))
    }

    fn reuse_slot(&mut self, owner: Owner) -> Option<(End, Place)> {
        let id = self.find(owner, |entry| !entry.free.is_empty())?;
        let entry = self.all.get_mut(&id)?;
        entry.free.pop().map(|slot| entry.end(id, slot))
    }

    fn open_slot(&mut self, id: ArenaId) -> Option<(End, Place)> {
        let entry = self.all.get_mut(&id)?;
        let slot = entry.sockets.len().try_into().ok()?;
        entry.sockets.push(None);
        entry.memory.add(slot_bytes(entry.quota));
        if let Some(quota) = entry.quota {
            entry.arena.set_quota(quota, slot);
        }
        Some(entry.end(id, slot))
    }

    /// Notes what an arena uses now, and gives it its share of `memory`. One under a quota has its own.
    fn review_budget(&mut self, id: ArenaId, memory: u64) {
        let arenas = self.all.len();
        let Some(entry) = self.all.get_mut(&id).filter(|entry| entry.quota.is_none()) else { return };
        let connections = entry.sockets.len() as u64;
        let seen = MemoryUse { bytes: entry.arena.pool().bytes_taken(), connections };
        self.total.record(&mut entry.usage, seen);
        entry.arena.pool().set_budget(self.total.share(seen, arenas, memory));
    }

    /// Finds an empty slot, and gives the client's end.
    pub(crate) fn take_slot(
        &mut self,
        env: &mut Env<impl Host>,
        owner: Owner,
        account: &Arc<Account>,
    ) -> Result<(End, Place), Refusal> {
        if let Some(taken) = self.reuse_slot(owner) {
            return Ok(taken);
        }
        let limit = env.accounts.policy.limits_of(account.user).memory;
        let quota = limit.map(|limit| quota_within(limit, account.held(Resource::Memory)));
        let slots = quota.map_or(SLOTS, BufferQuota::slots);
        let roomy = self.find(owner, |entry| entry.quota == quota && entry.sockets.len() < slots);
        let bytes = slot_bytes(quota) + roomy.map_or(Arena::BASE_BYTES as u64, |_| 0);
        if !env.accounts.affords(account, Resource::Memory, bytes) {
            return Err(Refusal::Exhausted);
        }
        let id = roomy.or_else(|| self.create_arena(env, owner, quota, account));
        let (end, place) = id.and_then(|id| self.open_slot(id)).ok_or(Refusal::Exhausted)?;
        // A new arena takes budget from its owner's others, which a burst of connections may be about to use.
        if place.slot == 0 {
            let siblings = self.open.get(&owner).into_iter().flatten().copied();
            for sibling in Vec::from_iter(siblings.rev().take(SIBLINGS_PER_REVIEW)) {
                self.review_budget(sibling, env.config.buffer_memory);
            }
        } else if place.slot % SLOTS_PER_REVIEW == SLOTS_PER_REVIEW - 1 {
            self.review_budget(place.arena, env.config.buffer_memory);
        }
        Ok((end, place))
    }

    fn create_arena(
        &mut self,
        env: &mut Env<impl Host>,
        owner: Owner,
        quota: Option<BufferQuota>,
        account: &Arc<Account>,
    ) -> Option<ArenaId> {
        let _descriptor = env.accounts.charge(account, Resource::Descriptors, 1)?;
        self.made = self.made.checked_add(1)?;
        let id = ArenaId(self.made);
        let entry = Entry {
            arena: env.host.create_arena(id)?,
            owner,
            quota,
            free: Vec::new(),
            sockets: Vec::new(),
            trim: Trim::default(),
            usage: MemoryUse::default(),
            memory: account.overdraw(Resource::Memory, Arena::BASE_BYTES as u64),
            _descriptor,
        };
        let siblings = self.open.get(&owner).map_or(0, Vec::len);
        if siblings >= ARENAS_IN_SMALL_PAGES && quota.is_none() {
            entry.arena.use_huge_page();
        }
        self.all.insert(id, entry);
        self.open.entry(owner).or_default().push(id);
        env.start_timer(Timer::TrimArenas, SCAN_GAP);
        Some(id)
    }

    pub(crate) fn free_slot(&mut self, env: &mut Env<impl Host>, place: Place) {
        let Some(entry) = self.all.get_mut(&place.arena) else { return };
        entry.arena.clear_slot(place.slot);
        entry.sockets[usize::from(place.slot)] = None;
        entry.free.push(place.slot);
        if entry.is_empty() && !self.open.contains_key(&entry.owner) {
            self.retire_arena(env, place.arena);
        }
    }

    /// Says that a listener or a process has gone, so its arenas go as soon as they are empty.
    pub(crate) fn disown(&mut self, env: &mut Env<impl Host>, gone: Owner) {
        for id in self.open.remove(&gone).unwrap_or_default() {
            if self.all.get(&id).is_some_and(Entry::is_empty) {
                self.retire_arena(env, id);
            }
        }
    }

    fn retire_arena(&mut self, env: &mut Env<impl Host>, id: ArenaId) {
        let Some(mut entry) = self.all.remove(&id) else { return };
        self.total.record(&mut entry.usage, MemoryUse::default());
        entry.arena.retire(entry.quota.is_none());
        self.open.entry(entry.owner).and_modify(|ids| ids.retain(|&open| open != id));
        env.host.drop_arena(id);
    }

    /// Takes the arenas in turn, and stops for now at the first that had pages to free.
    pub(crate) fn trim(&mut self, env: &mut Env<impl Host>) -> Vec<Upkeep> {
        if self.round.is_empty() {
            self.round = self.all.keys().copied().collect();
            self.has_more = false;
        }
        let mut upkeep = Vec::new();
        for _ in 0..ARENAS_PER_TRIM {
            if self.round.pop_front().is_some_and(|id| self.trim_arena(env, id, &mut upkeep)) {
                self.has_more = true;
                break;
            }
        }
        if !self.all.is_empty() {
            let wait = if self.has_more || !self.round.is_empty() { TRIM_GAP } else { SCAN_GAP };
            env.set_timer(Timer::TrimArenas, wait);
        }
        upkeep
    }

    /// Frees an empty arena, unless it is worth keeping as its owner's first, or some spare pages of a
    /// quiet one. Returns true if that was much work.
    fn trim_arena(&mut self, env: &mut Env<impl Host>, id: ArenaId, upkeep: &mut Vec<Upkeep>) -> bool {
        self.review_budget(id, env.config.buffer_memory);
        let Some(entry) = self.all.get_mut(&id) else { return false };
        if entry.arena.pool().take_end_of_pressure() {
            upkeep.extend(entry.sockets.iter().flatten().copied().map(Upkeep::Relieve));
        }
        let is_first = self.open.get(&entry.owner).is_some_and(|ids| ids.first() == Some(&id));
        // Pins and chunks that dead processes have left behind go only with their arena.
        let has_leftovers = entry.arena.has_pins() || entry.usage.bytes != 0;
        if entry.is_empty() && (entry.quota.is_some() || !is_first || has_leftovers) {
            self.retire_arena(env, id);
            return true;
        }
        let mut to_shed = Vec::new();
        let has_more = entry.trim.step(&entry.arena, entry.sockets.len(), env.now(), &mut to_shed);
        for (slot, side, stood) in to_shed {
            let reader = entry.sockets[usize::from(slot)].filter(|_| side == Side::Second);
            upkeep.push(Upkeep::Shed(End::new(entry.arena.clone(), slot, side), stood, reader));
        }
        has_more
    }
}
