//! What a running service can be told from another thread, and how it then stops or changes.

use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};

use tasio_dataplane::Cause;

use super::Service;
use crate::{Config, Error};

/// How often a service that is draining looks for its last connection's end.
pub(super) const DRAIN_POLL: Duration = Duration::from_millis(10);

/// What a service can be told.
pub enum Directive {
    /// Take the rules, the limits and the time for draining from these settings.
    Reload(Box<Config>),
    /// Leave new connections to the kernel, and stop once the open ones have ended or time is up.
    Drain,
    /// Reset the open connections, and stop.
    Stop,
}

/// Gives a service its directives. Dropping it stops the service.
pub struct Remote(mpsc::Sender<Directive>, Arc<OwnedFd>);

/// The service's end of a [`Remote`].
pub struct Directives {
    queue: mpsc::Receiver<Directive>,
    /// An eventfd, which is watched edge-triggered and never read.
    pub(super) bell: Arc<OwnedFd>,
}

impl Remote {
    /// Makes both ends. Directives wait until the service runs.
    pub fn pair() -> Result<(Self, Directives), Error> {
        let bell =
            eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(super::setup_failure)?;
        let bell = Arc::new(bell);
        let (sender, queue) = mpsc::channel();
        Ok((Self(sender, bell.clone()), Directives { queue, bell }))
    }

    /// Gives a directive, which a service that has stopped ignores.
    pub fn send(&self, directive: Directive) {
        let _ = self.0.send(directive);
        let _ = rustix::io::write(&self.1, &1u64.to_ne_bytes());
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        self.send(Directive::Stop);
    }
}

/// The time in which a service that is about to stop lets its connections finish.
#[derive(Clone, Copy)]
pub(super) struct Drain {
    until: std::time::Instant,
    polled_at: std::time::Instant,
}

impl Service {
    pub(super) fn take_directives(&mut self) {
        while let Some(Ok(directive)) = self.directives.as_ref().map(|given| given.queue.try_recv()) {
            match directive {
                Directive::Reload(config) => self.reload(*config),
                Directive::Drain if self.drain.is_none() => self.begin_draining(),
                Directive::Drain => {}
                Directive::Stop => self.stopping = true,
            }
        }
    }

    fn reload(&mut self, config: Config) {
        let unchanged = self.config.adopt(config);
        self.paths.set_policy(self.config.policy());
        self.publish_terms();
        self.update_syn_rules();
        tracing::info!("reloaded the rules and limits");
        if !unchanged.is_empty() {
            tracing::warn!("these keys change only at a restart: {}", unchanged.join(", "));
        }
    }

    fn begin_draining(&mut self) {
        let time = self.config.drain_time();
        self.drain = Some(Drain { until: self.io.now + time, polled_at: self.io.now });
        self.paths.begin_draining();
        self.give_back_all(Cause::Operator);
        if self.paths.has_open_connections() {
            let time = humantime::format_duration(time);
            tracing::info!("draining: new connections go to the kernel, and open ones have {time} to finish");
        }
    }

    /// Stops the service if it has drained, or has had its time.
    pub(super) fn follow_drain(&mut self) {
        let is_due = |drain: &&mut Drain| self.io.now - drain.polled_at >= DRAIN_POLL;
        let Some(drain) = self.drain.as_mut().filter(is_due) else { return };
        drain.polled_at = self.io.now;
        let is_late = self.io.now >= drain.until;
        let is_busy = self.paths.has_open_connections();
        if is_late && is_busy && !self.stopping {
            tracing::warn!("the time for draining is over: resetting the connections that are still open");
        }
        self.stopping |= is_late || !is_busy;
    }
}
