//! What a running service can be told from another thread, and how it then stops or changes.

use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};

use crate::{Config, Error, Service};

/// How often a service that is draining looks for its last connection's end.
pub(super) const DRAIN_LOOK: Duration = Duration::from_millis(10);

/// What a service can be told.
pub enum Order {
    /// Take the rules, the limits and the time for draining from these settings.
    Reload(Box<Config>),
    /// Leave new connections to the kernel, and stop once the open ones have ended or time is up.
    Drain,
    /// Reset the open connections, and stop.
    Stop,
}

/// Gives a service its orders. Dropping it stops the service.
pub struct Remote(mpsc::Sender<Order>, Arc<OwnedFd>);

/// The service's end of a [`Remote`].
pub struct Orders {
    queue: mpsc::Receiver<Order>,
    /// An eventfd, which is watched edge-triggered and never read.
    pub(super) bell: Arc<OwnedFd>,
}

impl Remote {
    /// Makes both ends. Orders wait until the service runs.
    pub fn pair() -> Result<(Self, Orders), Error> {
        let bell =
            eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(super::setup_failure)?;
        let (bell, (sender, queue)) = (Arc::new(bell), mpsc::channel());
        Ok((Self(sender, bell.clone()), Orders { queue, bell }))
    }

    /// Gives an order, which a service that has stopped ignores.
    pub fn send(&self, order: Order) {
        let _ = self.0.send(order);
        let _ = rustix::io::write(&self.1, &1u64.to_ne_bytes());
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        self.send(Order::Stop);
    }
}

/// A service's last while.
#[derive(Clone, Copy)]
pub(crate) struct Drain {
    until: std::time::Instant,
    looked: std::time::Instant,
}

impl Service {
    pub(super) fn take_orders(&mut self) {
        while let Some(order) = self.orders.as_ref().and_then(|orders| orders.queue.try_recv().ok()) {
            match order {
                Order::Reload(config) => self.reload(*config),
                Order::Drain if self.drain.is_none() => self.begin_draining(),
                Order::Drain => {}
                Order::Stop => self.stopping = true,
            }
        }
    }

    fn reload(&mut self, config: Config) {
        let unchanged = self.config.adopt(config);
        self.paths.set_policy(self.config.policy());
        tracing::info!("reloaded the rules and limits");
        if !unchanged.is_empty() {
            tracing::warn!("these keys change only at a restart: {}", unchanged.join(", "));
        }
    }

    fn begin_draining(&mut self) {
        let time = self.config.drain_time();
        self.drain = Some(Drain { until: self.now + time, looked: self.now });
        self.paths.begin_draining();
        if self.paths.has_open_connections() {
            let time = humantime::format_duration(time);
            tracing::info!("draining: new connections go to the kernel, and open ones have {time} to finish");
        }
    }

    /// Stops the service if it has drained, or has had its time.
    pub(super) fn follow_drain(&mut self) {
        let Some(drain) = self.drain.as_mut().filter(|drain| self.now - drain.looked >= DRAIN_LOOK) else {
            return;
        };
        drain.looked = self.now;
        let (is_late, is_busy) = (self.now >= drain.until, self.paths.has_open_connections());
        if is_late && is_busy && !self.stopping {
            tracing::warn!("the time for draining is over: resetting the connections that are still open");
        }
        self.stopping |= is_late || !is_busy;
    }
}
