//! Transmission control blocks, and the table that finds them by four-tuple.

use std::collections::HashMap;
use std::ops::{Index, IndexMut};

use slab::Slab;
use tasio_dataplane::{LastNumbers, TcbId};
use tasio_fastpath::{Instant, Medium};
use tasio_wire::{FourTuple, Ip, Mac};

use super::handshake::Handshake;
use super::throttle::Throttle;
use crate::accounts::Charge;
use crate::timers::SocketId;

/// A transmission control block: one TCP connection, from its first SYN to the end of TIME-WAIT.
pub(super) struct Tcb {
    pub(super) tuple: FourTuple,
    pub(super) medium: Medium,
    /// Unknown while a SYN waits for its next hop to answer.
    pub(super) remote_mac: Option<Mac>,
    /// The entry of the neighbour table that this connection uses.
    pub(super) next_hop: Option<Ip>,
    /// The client's side: absent until a passive open completes, and again in TIME-WAIT.
    pub(super) socket: Option<SocketId>,
    pub(super) phase: Phase,
    pub(super) challenges: Throttle,
    /// For its place in TIME-WAIT, or for being taken over.
    pub(super) charge: Option<Charge>,
}

pub(super) enum Phase {
    Opening(Handshake),
    Synchronized,
    /// With the time when it began.
    TimeWait(LastNumbers, Instant),
}

impl Tcb {
    pub(super) fn new(tuple: FourTuple, medium: Medium, mac: Option<Mac>, handshake: Handshake) -> Self {
        Self {
            tuple,
            medium,
            remote_mac: mac,
            next_hop: None,
            socket: None,
            phase: Phase::Opening(handshake),
            challenges: Throttle::default(),
            charge: None,
        }
    }
}

#[derive(Default)]
pub(super) struct TcbTable {
    all: Slab<Tcb>,
    /// Peers choose these keys, so the hash is the standard library's: SipHash, with a secret key.
    by_tuple: HashMap<FourTuple, TcbId>,
}

impl TcbTable {
    pub(super) fn len(&self) -> usize {
        self.all.len()
    }

    pub(super) fn get(&self, id: TcbId) -> Option<&Tcb> {
        self.all.get(id.0)
    }

    pub(super) fn find(&self, tuple: &FourTuple) -> Option<TcbId> {
        self.by_tuple.get(tuple).copied()
    }

    pub(super) fn ids(&self, wanted: impl Fn(&Tcb) -> bool) -> Vec<TcbId> {
        self.all.iter().filter(|(_, tcb)| wanted(tcb)).map(|(index, _)| TcbId(index)).collect()
    }

    pub(super) fn insert(&mut self, tcb: Tcb) -> TcbId {
        self.by_tuple.insert(tcb.tuple, TcbId(self.all.vacant_key()));
        TcbId(self.all.insert(tcb))
    }

    pub(super) fn remove(&mut self, id: TcbId) -> Tcb {
        let tcb = self.all.remove(id.0);
        self.by_tuple.remove(&tcb.tuple);
        tcb
    }
}

impl Index<TcbId> for TcbTable {
    type Output = Tcb;

    fn index(&self, id: TcbId) -> &Tcb {
        &self.all[id.0]
    }
}

impl IndexMut<TcbId> for TcbTable {
    fn index_mut(&mut self, id: TcbId) -> &mut Tcb {
        &mut self.all[id.0]
    }
}
