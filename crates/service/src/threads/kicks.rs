//! The polling of the clients' kicks for one shard.
//!
//! Only clients that have kicked it lately are polled. The rest ring the bell of whichever thread has the shard.

use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;
use tasio_dataplane::{QueueId, Shard};
use tasio_queues::{ClientId, ContextMemory, KickSet};

use crate::client::QUIET_AFTER;
use crate::users::{KICK_TIME, Slice};

/// What each user has had of a thread's time, over all of its shards.
pub(super) type Slices = HashMap<u32, Slice>;

/// What a shard knows of a client.
#[derive(Clone)]
pub(crate) struct Kicker {
    pub(crate) id: ClientId,
    pub(crate) context: Arc<ContextMemory>,
    /// Its user, and whether that is held to a slice.
    pub(crate) user: (u32, bool),
}

impl Kicker {
    #[inline]
    fn kicks(&self, queue: QueueId) -> KickSet<'_> {
        self.context.kicks(queue.kick_set()).expect("a context has a set for each shard")
    }

    /// Asks it to ring from now on. Returns false if it has kicked already.
    fn announce_sleep(&self, queue: QueueId, bell: u8) -> bool {
        self.kicks(queue).sleeper().announce_bell(bell);
        self.kicks(queue).is_empty()
    }
}

/// A client's arrival or its end.
pub(super) enum ClientChange {
    Add(Kicker),
    Remove(ClientId),
}

pub(super) struct KickPoller {
    queue: QueueId,
    bell: u8,
    quiet: HashMap<ClientId, Kicker>,
    /// Each with the time of its last kick.
    polled: Vec<(Kicker, Instant)>,
    /// Each user's number of clients.
    users: HashMap<(u32, bool), usize>,
}

impl KickPoller {
    pub(super) fn new(queue: QueueId) -> Self {
        Self { queue, bell: 0, quiet: HashMap::default(), polled: Vec::new(), users: HashMap::default() }
    }

    pub(super) fn handle_change(&mut self, change: ClientChange, shard: &mut Shard, now: Instant) {
        match change {
            ClientChange::Add(client) => {
                *self.users.entry(client.user).or_default() += 1;
                self.rest_or_poll(client, now);
            }
            ClientChange::Remove(id) => {
                let polled =
                    self.polled.extract_if(.., |(client, _)| client.id == id).map(|(client, _)| client);
                for client in polled.chain(self.quiet.remove(&id)) {
                    // Its sockets may live on in another process, with its last bytes still to be sent.
                    shard.handle_kicks(client.kicks(self.queue));
                    self.users.entry(client.user).and_modify(|clients| *clients -= 1);
                }
                self.users.retain(|_, &mut clients| clients != 0);
            }
        }
    }

    fn rest_or_poll(&mut self, client: Kicker, now: Instant) {
        if client.announce_sleep(self.queue, self.bell) {
            self.quiet.insert(client.id, client);
        } else {
            client.kicks(self.queue).sleeper().cancel();
            self.polled.push((client, now));
        }
    }

    /// The shard has come to a thread that this bell wakes. A client may just have rung the last thread's.
    pub(super) fn use_bell(&mut self, bell: u8, now: Instant) {
        self.bell = bell;
        let marked = self.quiet.extract_if(|_, client| !client.announce_sleep(self.queue, bell));
        self.polled.extend(marked.map(|(_, client)| (client, now)));
    }

    /// A client has rung the thread, for this shard or another.
    pub(super) fn handle_bell(&mut self, id: ClientId, now: Instant) {
        if let Some(client) = self.quiet.remove(&id) {
            self.rest_or_poll(client, now);
        }
    }

    pub(super) fn stop_polling_quiet(&mut self, now: Instant) {
        let is_quiet = |(client, kicked_at): &mut (Kicker, Instant)| {
            now.saturating_duration_since(*kicked_at) > QUIET_AFTER
                && client.announce_sleep(self.queue, self.bell)
        };
        self.quiet.extend(self.polled.extract_if(.., is_quiet).map(|(client, _)| (client.id, client)));
    }

    /// Gives the shard the polled clients' kicks. Returns true if there were any.
    #[inline]
    pub(super) fn poll(&mut self, shard: &mut Shard, slices: &mut Slices, now: Instant) -> bool {
        let has_rivals = self.users.len() > 1;
        let mut worked = false;
        let mut passed_over = None;
        for (index, (client, kicked_at)) in self.polled.iter_mut().enumerate() {
            let kicks = client.kicks(self.queue);
            if kicks.is_empty() {
                continue;
            }
            worked = true;
            *kicked_at = now;
            client.context.handoff.note_worker();
            let (user, is_timed) = client.user;
            match (is_timed && has_rivals).then(|| slices.entry(user).or_insert(Slice::new(now))) {
                None => _ = shard.handle_kicks(kicks),
                Some(slice) if slice.is_overrun(now) => passed_over = passed_over.or(Some(index)),
                Some(slice) => *slice = slice.after(now, KICK_TIME * shard.handle_kicks(kicks)),
            }
        }
        // Start where this pass stopped, so that all of a user's processes get a share of its time.
        if let Some(first) = passed_over {
            self.polled.rotate_left(first);
        }
        worked
    }

    /// Asks the polled clients to ring. Returns false if one has kicked already.
    pub(super) fn announce_sleep(&self) -> bool {
        self.polled.iter().all(|(client, _)| client.announce_sleep(self.queue, self.bell))
    }

    pub(super) fn cancel_sleep(&self) {
        self.polled.iter().for_each(|(client, _)| client.kicks(self.queue).sleeper().cancel());
    }

    /// It does so only while one user is attached, since the sleep could delay another.
    pub(super) fn lend_cpu(&self, has_work: bool) -> bool {
        self.users.len() == 1
            && self.polled.iter().any(|(client, _)| client.context.handoff.lend_cpu(has_work))
    }
}
