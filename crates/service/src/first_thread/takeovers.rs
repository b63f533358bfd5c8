//! The first thread's part in taking over connections through the device.

use std::io;
use std::time::{Duration, Instant};

use tasio_dataplane::Cause;
use tasio_queues::control::Audience;
use tasio_queues::control::{Pairing, PeerPath, Refusal, Traffic};
use tasio_queues::{ClientId, SpliceMemory};

use super::Service;
use crate::deferred_close::Passed;
use crate::event_source::EventSource;
use crate::takeover::{Obstacle, Offer, Parts, SharedLink, Takeovers};
use crate::worker::Worker;

/// How long a service that is stopping waits for a thaw that its program is holding up.
const MAX_THAW_WAIT: Duration = Duration::from_secs(5);

impl Service {
    /// The interface whose addresses the service shares with the kernel, if there is one.
    pub(super) fn shared_link(&self) -> Option<SharedLink> {
        let device = self.device.as_ref().filter(|_| self.config.shares_addresses())?;
        Some(SharedLink {
            interface: device.interface()?,
            mac: device.mac(),
            mtu: device.mtu().try_into().ok()?,
        })
    }

    pub(super) fn open_takeovers(&mut self) -> io::Result<()> {
        let link = self.shared_link();
        let queues = self.device.as_ref().map_or(1, |device| device.queues());
        let Some((link, steering)) = link.zip(self.device.as_mut().and_then(|device| device.steering()))
        else {
            return Ok(());
        };
        let takeovers = Takeovers::open(link, queues, steering)?;
        self.io.watch_edges(&takeovers, EventSource::Waker)?;
        self.takeovers = Some(takeovers);
        self.watch_firewall()
    }

    pub(super) fn with_takeovers<T>(
        &mut self,
        work: impl FnOnce(&mut Takeovers, &mut Parts<'_>) -> T,
    ) -> Option<T> {
        let takeovers = self.takeovers.as_mut()?;
        let steering = self.device.as_mut().and_then(|device| device.steering());
        let mut parts =
            Parts { paths: &mut self.paths, steering, now: self.io.now, started: self.io.started };
        // The name of a flow that has gone may be given to another.
        takeovers.take_news(&mut parts);
        let outcome = work(takeovers, &mut parts);
        takeovers.take_news(&mut parts);
        Some(outcome)
    }

    /// Makes the service the other end of an offered connection, if it can carry that.
    pub(super) fn offer_to_device(&mut self, offer: Offer) -> Result<Option<Pairing>, Refusal> {
        let Some(user) = self.user_of(offer.client).filter(|_| self.takeovers.is_some()) else {
            return Ok(None);
        };
        // The connection may be newer than the last that was heard of routes and neighbours.
        self.handle_netlink();
        self.with_takeovers(Takeovers::handle_time);
        if self.takeovers.as_ref().is_some_and(|takeovers| takeovers.has(offer.cookie)) {
            return Err(Refusal::Local);
        } else if offer.traffic == Traffic::Bulk {
            return Ok(None);
        }
        let granted = self.with_takeovers(|takeovers, parts| takeovers.grant(parts, offer, &user.account));
        let path = PeerPath::Device(offer.traffic);
        let pairing = Pairing {
            side: SpliceMemory::CLIENT,
            peer_cookie: 0,
            audience: Audience::Trusted,
            path,
            is_out_of_reach: false,
        };
        Ok(granted.and_then(Result::ok).map(|()| pairing))
    }

    pub(super) fn handle_freeze(&mut self, id: ClientId, cookie: u64, passed: Passed) {
        // A rule that was added before the client's last call must count.
        self.handle_firewall();
        self.with_takeovers(|takeovers, parts| takeovers.handle_socket(parts, id, cookie, passed));
    }

    pub(super) fn give_back_all(&mut self, cause: Cause) {
        self.with_takeovers(|takeovers, parts| takeovers.give_back_all(parts, cause, |_| true));
    }

    /// Gives every connection back, and waits until the kernel has them.
    pub(super) fn thaw_all(&mut self) {
        self.is_thawing_all = true;
        self.give_back_all(Cause::Operator);
        let mut progress = (usize::MAX, Instant::now());
        while let Some(takeovers) = self.takeovers.as_mut().filter(|takeovers| takeovers.len() != 0)
            && self.io.now - progress.1 < MAX_THAW_WAIT
        {
            if takeovers.len() < progress.0 {
                progress = (takeovers.len(), self.io.now);
            }
            takeovers.abandon_stranded();
            if !self.pass() {
                self.sleep(Some(Duration::from_millis(1)));
            }
            self.advance_clock(Instant::now());
            self.poll_events_if_due(Duration::ZERO);
        }
        // The device's queues may still have frames that were claimed.
        let until = self.io.now + Duration::from_millis(100);
        while self.takeovers.is_some() && Instant::now() < until {
            if self.threads.is_some() {
                self.sleep(Some(Duration::from_millis(2)));
            }
            if !self.pass() {
                break;
            }
        }
    }

    /// What an operator should know of the connections that stay with the kernel.
    pub(super) fn advice(&self) -> Vec<&'static str> {
        let Some(link) = self.shared_link() else { return Vec::new() };
        let is_port = self.paths.env.host.netlink.link(link.interface).is_some_and(|link| link.has_master);
        let met = self.takeovers.iter().flat_map(|takeovers| takeovers.counters.refused.keys().copied());
        let evident = [
            is_port.then_some(Obstacle::UpperInterface),
            self.takeovers.is_none().then_some(Obstacle::NoPrivilege),
        ];
        let mut advice =
            Vec::from_iter(met.chain(evident.into_iter().flatten()).filter_map(Obstacle::advice));
        advice.sort_unstable();
        advice.dedup();
        advice
    }
}
