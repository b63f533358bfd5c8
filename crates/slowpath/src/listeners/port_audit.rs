//! A listener has its port only while its kernel socket does. A client need not say when that ends.

use std::time::Duration;

use super::{Listener, Listeners};
use crate::env::Env;
use crate::host::{Host, ListenerId};
use crate::timers::Timer;

/// How often the kernel is asked about each listener.
const AUDIT: Duration = Duration::from_secs(1);

impl Listener {
    /// Whether some connection would fit both.
    fn overlaps(&self, other: &Self) -> bool {
        let probes = [self, other].map(|listener| listener.kernel.address.ip().to_canonical());
        probes.into_iter().any(|ip| self.fit(ip.into()).is_some() && other.fit(ip.into()).is_some())
    }
}

impl Listeners {
    /// The kernel never lets two users listen for the same connections. So another user's listener
    /// that would compete with a new one has closed its kernel socket, and kept that from us.
    pub(super) fn displace_rivals(&mut self, env: &mut Env<impl Host>, new: &Listener) {
        let is_rival = |old: &Listener| old.account.user != new.account.user && old.overlaps(new);
        let rivals = self.on_port(new.kernel.address.port()).filter(|(_, old)| is_rival(old));
        for id in rivals.map(|(id, _)| id).collect::<Vec<_>>() {
            self.shut(env, id);
        }
    }

    /// All listeners are due together, so that an idle service wakes once for them.
    pub(super) fn schedule_audit(&mut self, env: &mut Env<impl Host>, id: ListenerId) {
        if self.next_audit <= env.now() {
            self.next_audit = env.now() + AUDIT;
        }
        if env.host.sees_listeners() {
            env.timers.start(Timer::Audit(id), self.next_audit);
        }
    }

    /// Only new connections are kept from a listener that fails, and only until it passes. The kernel's
    /// list can miss a socket, and one that is shut down can listen again without the library.
    pub(crate) fn audit(&mut self, env: &mut Env<impl Host>, id: ListenerId) {
        let listener = self.get_mut(id);
        if listener.shut {
            return;
        }
        let status = env.host.status(&listener.kernel, listener.shown, env.now());
        if let Some(status) = status.filter(|&status| status != listener.status) {
            listener.status = status;
            self.note_accepting(id);
        }
        self.schedule_audit(env, id);
    }
}
