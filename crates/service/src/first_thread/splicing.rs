//! The terms on which the service splices, `tasio off`, and the kernel listeners that rules apply to.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;

use tasio_dataplane::Cause;
use tasio_queues::ClientId;
use tasio_queues::Terms;
use tasio_queues::control::{Party, Refusal, SocketName};
use tasio_slowpath::{Resource, loopback_if_unspecified};

use super::Service;
use crate::deferred_close::Passed;
use crate::splices::Declared;

/// At this many, the switches of containers that have no process attached are forgotten.
const MAX_SWITCHED_OFF: usize = 4096;

/// For whom `tasio off` is in force.
#[derive(Default)]
pub(super) struct SwitchedOff {
    for_all: bool,
    parties: HashSet<Party>,
    /// The switches that `tasio compare` holds: a party's, or with none that for all. Each has its holder, and whether it is off.
    trials: HashMap<Option<Party>, (ClientId, bool)>,
}

impl SwitchedOff {
    pub(super) fn covers(&self, party: Party) -> bool {
        [None, Some(party), Some(Party { user: 0, ..party })].into_iter().any(|whose| {
            let is_set = || whose.map_or(self.for_all, |party| self.parties.contains(&party));
            self.trials.get(&whose).map_or_else(is_set, |&(_, is_off)| is_off)
        })
    }
}

impl Service {
    /// The terms that hold for every user.
    pub(super) fn terms(&self) -> Terms {
        let mut terms = Terms::empty();
        terms.set(Terms::DEVICE, self.config.device.is_some() && !self.config.ip.is_empty());
        terms.set(Terms::TAKES_OVER, self.takeovers.is_some());
        terms.set(Terms::NO_SPLICE, self.config.no_splice);
        terms.set(Terms::RULES, self.paths.env.accounts.has_rules());
        terms
    }

    pub(super) fn terms_for(&self, party: Party) -> Terms {
        let mut terms = self.terms();
        terms.set(Terms::OFF, self.switched_off.covers(party));
        terms.set(Terms::PACED, self.paths.env.accounts.policy().limits_of(party.user).bandwidth.is_some());
        terms
    }

    /// Tells the clients, and those who have yet to attach, what the terms now are.
    pub(super) fn publish_terms(&self) {
        self.control_listener.set_passive(self.terms().is_passive());
        for client in self.clients.values() {
            if let Some(queues) = &client.queues {
                queues.context.set_terms(self.terms_for(client.party()));
            }
        }
    }

    /// Whether this party could stop the service anyway.
    pub(super) fn is_operator(&self, party: Party) -> bool {
        party.container == 0 && self.paths.env.accounts.trusts(party.user)
    }

    /// `tasio on` and `tasio off`. A container's root switches that container.
    pub(super) fn switch(&mut self, asker: Party, is_on: bool) {
        if self.switched_off.parties.len() >= MAX_SWITCHED_OFF {
            let live = HashSet::<_>::from_iter(self.clients.values().map(|client| client.party().container));
            self.switched_off.parties.retain(|party| party.container == 0 || live.contains(&party.container));
        }
        let is_operator = self.is_operator(asker);
        if is_operator {
            self.switched_off.for_all = !is_on;
            self.switched_off.parties.clear();
        } else if is_on {
            self.switched_off.parties.remove(&asker);
        } else {
            self.switched_off.parties.insert(asker);
        }
        // Whoever has switched for good must not find that undone by the next slice of a trial.
        let overruled = self.switched_off.trials.extract_if(|&whose, _| is_operator || whose == Some(asker));
        Vec::from_iter(overruled).into_iter().for_each(|(_, (holder, _))| self.detach(holder));
        self.apply_switches();
    }

    /// Sets the asker's switch for as long as this client stays.
    pub(super) fn try_switch(&mut self, id: ClientId, asker: Party, is_on: bool) -> Result<(), Refusal> {
        let whose = Some(asker).filter(|&asker| !self.is_operator(asker));
        let trial = self.switched_off.trials.entry(whose).or_insert((id, !is_on));
        if trial.0 != id {
            return Err(Refusal::Backlog);
        }
        trial.1 = !is_on;
        self.apply_switches();
        Ok(())
    }

    pub(super) fn end_trials(&mut self, id: ClientId) {
        if self.switched_off.trials.extract_if(|_, &mut (holder, _)| holder == id).count() != 0 {
            self.apply_switches();
        }
    }

    fn apply_switches(&mut self) {
        self.publish_terms();
        let ends = self.splices.ends_from(0).map(|(_, end)| end);
        for end in ends.filter(|end| self.switched_off.covers(end.offer.holder)) {
            end.map().inspect(|memory| memory.seal());
        }
        let switched_off = std::mem::take(&mut self.switched_off);
        self.with_takeovers(|takeovers, parts| {
            takeovers.give_back_all(parts, Cause::Operator, |offer| switched_off.covers(offer.holder))
        });
        self.switched_off = switched_off;
    }

    pub(super) fn declare(&mut self, id: ClientId, name: SocketName, proof: Passed) -> Result<(), Refusal> {
        let account = self.user_of(id).ok_or(Refusal::Unknown)?.account.clone();
        let found = self.kernel_sockets.as_mut().and_then(|kernel| kernel.listener(name.local, name.cookie));
        let found = found.ok_or(Refusal::Unsuitable)?;
        if !self.check_proof(proof, &found).unwrap_or_else(|| self.is_owner(id, &found, false)) {
            return Err(Refusal::Unsuitable);
        }
        let charge =
            self.paths.env.accounts.charge(&account, Resource::Handles, 1).ok_or(Refusal::Exhausted)?;
        self.splices.declare(
            id,
            name.cookie,
            Declared { address: name.local, ipv6_only: found.ipv6_only, charge },
        );
        Ok(())
    }

    /// Applies the rules of the listeners that the kernel could give this connection to.
    pub(super) fn check_listeners(
        &mut self,
        bound: Option<SocketAddr>,
        to: SocketAddr,
    ) -> Result<(), Refusal> {
        self.splices.listeners_for(loopback_if_unspecified(to)).try_for_each(|(cookie, listener)| {
            // A client can keep a declaration after its socket has closed, and the port may be another user's by now.
            let kernel = self.kernel_sockets.as_mut();
            let is_listening =
                || kernel.is_none_or(|kernel| kernel.listener(listener.address, cookie).is_some());
            self.paths.check_kernel_listener(bound, to, listener.charge.account().user, is_listening)
        })
    }
}
