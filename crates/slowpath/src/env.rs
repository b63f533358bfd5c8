//! What all the parts of the slow path use.

use std::collections::VecDeque;
use std::time::Duration;

use tasio_dataplane::{Core, Outgoing, TcbId, Timers};
use tasio_fastpath::{Instant, Medium};
use tasio_wire::Headers;

use crate::accounts::Accounts;
use crate::config::Config;
use crate::counters::Counters;
use crate::host::ListenerId;
use crate::tcp::ForKernel;
use crate::timers::{SocketId, Timer};

/// Work that a part leaves for another, which it cannot call. It is done before the slow path returns to its caller.
pub(crate) enum Deferred {
    /// Resets a handshake whose socket or listener has closed.
    Reset(TcbId),
    /// Resets a connection that is no longer on offer.
    Withdraw(SocketId),
    /// Frees the arenas of a listener that has gone, as soon as they are empty.
    Disown(ListenerId),
}

/// The slow path's surroundings.
pub struct Env<H> {
    /// The machine.
    pub host: H,
    /// The first thread's flows, and the way to all others.
    pub core: Core,
    /// What each user holds and may hold.
    pub accounts: Accounts,
    pub(crate) config: Config,
    pub(crate) timers: Timers<Timer, 2>,
    pub(crate) counters: Counters,
    pub(crate) deferred: VecDeque<Deferred>,
    pub(crate) for_kernel: VecDeque<ForKernel>,
    /// Whether new connections are left to the kernel, because the service is about to stop.
    pub(crate) is_draining: bool,
    /// Whether the device has gone for good.
    pub(crate) has_lost_device: bool,
}

impl<H> Env<H> {
    pub(crate) fn new(config: Config, host: H) -> Self {
        Self {
            host,
            core: config.first_core(),
            accounts: Accounts::new(config.policy.clone(), config.capacity, config.owner),
            config,
            timers: Timers::default(),
            counters: Counters::default(),
            deferred: VecDeque::new(),
            for_kernel: VecDeque::new(),
            is_draining: false,
            has_lost_device: false,
        }
    }

    #[inline]
    pub(crate) fn now(&self) -> Instant {
        self.core.now()
    }

    /// Starts a timer, or moves it if it is running.
    pub(crate) fn set_timer(&mut self, timer: Timer, wait: Duration) {
        self.timers.set(timer, self.now() + wait);
    }

    /// Starts a timer unless it is running.
    pub(crate) fn start_timer(&mut self, timer: Timer, wait: Duration) {
        self.timers.start(timer, self.now() + wait);
    }

    /// Sends a segment with no data, from the device's address.
    pub(crate) fn send_segment(&mut self, medium: Medium, headers: Headers) {
        self.core.send(medium, Outgoing::Segment(Headers { local_mac: self.config.mac, ..headers }));
    }

    /// Sends a frame on to its connection's flow.
    pub(crate) fn forward_frame(&mut self, tcb: TcbId, frame: &[u8]) {
        if let Err(reason) = self.core.forward(tcb, frame) {
            self.drop_frame(reason);
        }
    }

    pub(crate) fn drop_frame(&mut self, reason: &'static str) {
        *self.counters.dropped.entry(reason).or_default() += 1;
    }
}
