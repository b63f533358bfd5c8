//! What the host's routes and policies say of one connection, and what has been learnt of each peer's frames.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use tasio_slowpath::Host;
use tasio_wire::{FourTuple, Ip, Mac};

use super::obstacle::Obstacle;
use crate::machine::Machine;

/// A peer whose frames have not come through is left to the kernel for a time between these, which doubles.
const SHUNNED_FOR: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(600)];

/// Peers choose their addresses, so the table starts afresh at this size.
const MAX_SHUNNED: usize = 4096;

/// The interface that the service shares, as it was at the start.
#[derive(Clone, Copy)]
pub(crate) struct SharedLink {
    pub(crate) interface: u32,
    pub(crate) mac: Mac,
    /// The longest packet that the device carries.
    pub(crate) mtu: u16,
}

/// A connection's way through the device.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Path {
    pub(super) next_hop: Ip,
    pub(super) mac: Mac,
    pub(super) mtu: u16,
}

impl SharedLink {
    /// The way that the kernel would send this user's connection, if the service can do just the same.
    pub(super) fn path(self, host: &mut Machine, tuple: FourTuple, user: u32) -> Result<Path, Obstacle> {
        let is_ours = tuple.remote.ip.is_routable() && host.is_local(tuple.local.ip);
        let route = is_ours
            .then(|| host.netlink.route(tuple, user, true))
            .flatten()
            .ok_or(Obstacle::OtherInterface)?;
        let link = host.netlink.link(self.interface).filter(|link| link.mac == Some(self.mac));
        let link = link.ok_or(Obstacle::OtherInterface)?;
        if route.interface != self.interface {
            let is_on_top =
                host.netlink.link(route.interface).is_some_and(|it| it.lower == Some(self.interface));
            return Err(if is_on_top || link.has_master {
                Obstacle::UpperInterface
            } else {
                Obstacle::OtherInterface
            });
        }
        if host.ipsec.as_mut().is_some_and(|ipsec| ipsec.covers(Some(tuple.local), tuple.remote)) {
            return Err(Obstacle::Ipsec);
        }
        let mac = host.netlink.neighbour(self.interface, route.next_hop).ok_or(Obstacle::NoNeighbour)?;
        let mtu = u16::try_from(route.mtu).unwrap_or(u16::MAX).min(self.mtu);
        Ok(Path { next_hop: route.next_hop, mac, mtu })
    }
}

#[derive(Default)]
pub(super) struct ShunnedPeers(HashMap<Ip, (Obstacle, Instant, Duration)>);

impl ShunnedPeers {
    pub(super) fn check(&self, peer: Ip, now: Instant) -> Result<(), Obstacle> {
        match self.0.get(&peer) {
            Some(&(obstacle, since, time)) if now < since + time => Err(obstacle),
            _ => Ok(()),
        }
    }

    /// Forgets a peer's past failures, once a connection to it has worked.
    pub(super) fn forgive(&mut self, peer: Ip, now: Instant) {
        if self.check(peer, now).is_ok() {
            self.0.remove(&peer);
        }
    }

    pub(super) fn add(&mut self, peer: Ip, obstacle: Obstacle, now: Instant) {
        if self.0.len() >= MAX_SHUNNED {
            self.0.clear();
        }
        let time = match self.0.get(&peer) {
            Some(&(_, since, time)) if now < since + time => return,
            Some(&(_, since, time)) if now < since + time + SHUNNED_FOR[1] => {
                (2 * time).clamp(SHUNNED_FOR[0], SHUNNED_FOR[1])
            }
            // One such frame may only have been on its way in while its connection was frozen.
            _ if obstacle == Obstacle::StrayFrame => Duration::ZERO,
            _ => SHUNNED_FOR[0],
        };
        self.0.insert(peer, (obstacle, now, time));
    }
}
