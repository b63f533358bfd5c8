//! Gives clients copies of the frames that they may see.
//!
//! Each fast-path thread has a `tap`, which copies what any filter passes. The first thread, which knows
//! whose connection each frame is, hands them to each capture's `sender`. Nothing on the way waits: a
//! frame for which there is no room is missed, and counted.

mod sender;
mod tap;

use std::collections::HashSet;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tasio_queues::ClientId;
use tasio_queues::capture::{Filter, FrameDirection};
use tasio_slowpath::{Account, Resource, SlowPath};
use tasio_wire::FourTuple;

use self::sender::RecordSender;
pub(crate) use self::tap::Tap;
use self::tap::{Copied, TapShared, passes};
use crate::machine::Machine;

/// How many captures one user may have, and all those together who are not trusted.
const MAX_FOR_ONE: usize = 4;
const MAX_UNTRUSTED: usize = 16;

/// How many of its user's connections a capture remembers.
const MAX_KNOWN: usize = 1 << 16;

/// The other threads do not wake the first for their copies.
const MAX_SLEEP: Duration = Duration::from_millis(2);

/// The most copies that are handed on in one pass.
const BATCH: usize = 1024;

/// How long a service that stops waits for its captures' last records to go.
const EXIT_WAIT: Duration = Duration::from_millis(200);

struct Capture {
    client: ClientId,
    user: u32,
    filter: Filter,
    /// A connection's last frames come when it has been forgotten, and is nobody's.
    known: HashSet<FourTuple>,
    sender: RecordSender,
}

impl Capture {
    fn may_see(&mut self, copy: &Copied, paths: &SlowPath<Machine>) -> bool {
        if paths.env.accounts.trusts(self.user) {
            return true;
        }
        let Some(names) = copy.names else { return false };
        let mut owns = |end: FourTuple| match paths.user_of(&end) {
            None => self.known.contains(&end),
            Some(owner) if owner == self.user => {
                if self.known.len() == MAX_KNOWN {
                    self.known.clear();
                }
                self.known.insert(end);
                true
            }
            Some(_) => {
                self.known.remove(&end);
                false
            }
        };
        match copy.direction {
            FrameDirection::In => owns(names),
            FrameDirection::Out => owns(names.reversed()),
            FrameDirection::Loopback => owns(names) | owns(names.reversed()),
        }
    }
}

#[derive(Default)]
pub(crate) struct Captures {
    taps: Arc<TapShared>,
    running: Vec<Capture>,
    /// The senders' threads, which can outlast their captures, by user.
    threads: Vec<(u32, Weak<sender::SenderState>)>,
}

impl Captures {
    pub(crate) fn tap(&self) -> Tap {
        Tap::new(self.taps.clone())
    }

    pub(crate) fn has(&self, client: ClientId) -> bool {
        self.running.iter().any(|capture| capture.client == client)
    }

    /// Gives the stream of records, if the user may have another.
    pub(crate) fn start(
        &mut self,
        client: ClientId,
        account: &Arc<Account>,
        filter: Filter,
        paths: &SlowPath<Machine>,
    ) -> Option<UnixStream> {
        self.threads.retain(|(_, thread)| thread.strong_count() != 0);
        let (user, users) = (account.user, self.threads.iter().map(|&(user, _)| user));
        let has_room = users.clone().filter(|&other| other == user).count() < MAX_FOR_ONE
            && (paths.env.accounts.trusts(user)
                || users.filter(|&other| !paths.env.accounts.trusts(other)).count() < MAX_UNTRUSTED);
        let memory = paths.env.accounts.charge(account, Resource::Memory, sender::MAX_WAITING as u64);
        let charges =
            [memory.filter(|_| has_room)?, paths.env.accounts.charge(account, Resource::Descriptors, 1)?];
        let (sender, stream) = RecordSender::open(charges).ok()?;
        // Other threads go on copying for a moment after the last capture has ended.
        while self.running.is_empty() && self.taps.copies.pop().is_some() {}
        self.threads.push((user, Arc::downgrade(&sender.shared)));
        self.running.push(Capture { client, user, filter, known: HashSet::new(), sender });
        self.post_filters();
        Some(stream)
    }

    pub(crate) fn end(&mut self, client: ClientId, paths: &SlowPath<Machine>) {
        if self.has(client) {
            self.deliver_all(paths);
            self.running.retain(|capture| capture.client != client);
            self.post_filters();
        }
    }

    fn post_filters(&self) {
        self.taps.post(self.running.iter().map(|capture| capture.filter).collect());
    }

    pub(crate) fn max_sleep(&self) -> Option<Duration> {
        let wait = if self.taps.copies.is_empty() { MAX_SLEEP } else { Duration::ZERO };
        self.running.first().map(|_| wait)
    }

    /// Hands on all the copies that wait now.
    pub(crate) fn deliver_all(&mut self, paths: &SlowPath<Machine>) {
        (0..=self.taps.copies.len() / BATCH).for_each(|_| self.deliver(paths));
    }

    /// Hands on a batch of the copies that wait.
    #[cold]
    pub(crate) fn deliver(&mut self, paths: &SlowPath<Machine>) {
        let missed = self.taps.missed.swap(0, Relaxed);
        self.running.iter_mut().for_each(|capture| capture.sender.missed += missed);
        for copy in std::iter::from_fn(|| self.taps.copies.pop()).take(BATCH).map(Arc::new) {
            for capture in &mut self.running {
                if passes(&capture.filter, copy.names) && capture.may_see(&copy, paths) {
                    capture.sender.send(&copy);
                }
            }
        }
    }
}

impl Drop for Captures {
    fn drop(&mut self) {
        self.running.clear();
        let began = std::time::Instant::now();
        while self.threads.iter().any(|(_, thread)| thread.strong_count() != 0) && began.elapsed() < EXIT_WAIT
        {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
