//! What the service holds for one attached process.

use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tasio_queues::control::Party;
use tasio_queues::{Consumer, ContextMemory, KickSet, WaiterId};
use tasio_slowpath::Charge;

use crate::containers::Container;
use crate::first_thread::ClientStats;
use crate::users::User;

/// A client with no work for this long is no longer polled.
pub(crate) const QUIET_AFTER: Duration = Duration::from_millis(5);

pub(crate) struct Client {
    pub(crate) user: Rc<User>,
    pub(crate) container: Option<Rc<Container>>,
    pub(crate) _charge: Charge,
    pub(crate) socket: OwnedFd,
    pub(crate) greeted: bool,
    /// That of the process which first sent a message. A forked child's socket was made by its parent.
    pub(crate) pid: Option<u32>,
    /// Who sent the latest request, if it came by the socket. A worker that has dropped root is still
    /// root's client, and must not see what root may.
    pub(crate) asker: Option<u32>,
    pub(crate) queues: Option<ClientQueues>,
    pub(crate) waiters: Vec<(WaiterId, [Charge; 2])>,
}

impl Client {
    /// This user, in the client's container.
    pub(crate) fn party_of(&self, user: u32) -> Party {
        Party { user, container: self.container.as_ref().map_or(0, |container| container.id) }
    }

    /// Whose the client is.
    pub(crate) fn party(&self) -> Party {
        self.party_of(self.user.account.user)
    }
}

pub(crate) struct ClientQueues {
    pub(crate) context: Arc<ContextMemory>,
    /// The eventfds that the client writes, the first thread's first. They are watched edge-triggered, and never read.
    pub(crate) bells: Vec<OwnedFd>,
    pub(crate) commands: Consumer,
    pub(crate) stats: ClientStats,
    /// Whether the latest request came through the mailbox, where its answer then goes.
    pub(crate) answers_by_mailbox: bool,
    /// When it last had work, if it is being polled.
    pub(crate) active_at: Option<Instant>,
    _charges: [Charge; 2],
}

impl ClientQueues {
    pub(crate) fn new(
        context: Arc<ContextMemory>,
        file: OwnedFd,
        bells: Vec<OwnedFd>,
        _charges: [Charge; 2],
    ) -> Self {
        let (commands, stats) = (Consumer::default(), ClientStats::new(file.into()));
        Self { context, bells, commands, stats, answers_by_mailbox: false, active_at: None, _charges }
    }

    /// The counts are only the client's word, so none may be so large that the others' are lost.
    pub(crate) fn add_fallbacks_to(&self, sums: &mut [u64]) {
        for (sum, count) in sums.iter_mut().zip(&self.context.fallbacks) {
            *sum = sum.saturating_add(count.load(Relaxed).min(u32::MAX.into()));
        }
    }

    /// The kicks for the first thread's own flows.
    #[inline]
    pub(crate) fn kicks(&self) -> KickSet<'_> {
        self.context.kicks(0).expect("every context has the first set")
    }

    pub(crate) fn has_work(&self) -> bool {
        !self.kicks().is_empty() || self.has_commands()
    }

    pub(crate) fn has_commands(&self) -> bool {
        self.commands.waiting(&self.context.commands) != Ok(0) || self.context.mailbox.has_request()
    }

    /// Asks the client to ring from now on, unless it has work already.
    pub(crate) fn announce_sleep(&self) -> bool {
        self.context.sleeper().announce();
        !self.has_work()
    }
}
