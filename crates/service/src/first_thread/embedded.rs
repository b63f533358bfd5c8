//! A service with no thread of its own: its one client runs it a pass at a time, between batches of work.

use std::fs::{File, Permissions};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::Service;
use crate::event_source::EventSource;
use crate::worker::Worker;
use crate::{Config, Error};

/// How often the descriptors are polled, by a thread that does not sleep.
const POLL_GAP: Duration = Duration::from_micros(100);

/// How long closed connections are given to finish, at the end.
const EXIT_WAIT: Duration = Duration::from_secs(1);

/// A service that runs only during these calls. No other process can attach to it.
pub struct Embedded {
    service: Service,
}

impl Embedded {
    /// Opens the device, and lets `attach` connect to a control socket, which then loses its name.
    /// A [sleep](Self::sleep) ends when `waker` is readable.
    pub fn start<T>(
        config: Config,
        waker: BorrowedFd<'_>,
        attach: impl FnOnce(&Path) -> T,
    ) -> Result<(Self, T), Error> {
        if config.cores.is_some() || config.scaling != Default::default() {
            let cause = "an in-process service has only its program's thread";
            return Err(Error::new("use `cores` or `scaling`", cause, "remove them, and pin that thread"));
        }
        if config.metrics.is_some() || config.log.is_some() || config.drain.is_some() {
            let cause = "they belong to `tasio serve`";
            return Err(Error::new("use `metrics`, `log` or `drain`", cause, "remove them"));
        }
        let failure = |error| Error::new("start the service", error, "check that TMPDIR can be written");
        let mut builder = tempfile::Builder::new();
        let private =
            builder.prefix("tasio-").permissions(Permissions::from_mode(0o700)).tempdir().map_err(failure)?;
        let directory = File::open(&private).map_err(failure)?;
        // A socket's path must be short, and the temporary directory's may not be.
        let short = PathBuf::from(format!("/proc/self/fd/{}", directory.as_raw_fd()));
        let socket = if short.is_dir() { &short } else { private.path() }.join("tasio.sock");
        let mut service = Service::start(config, &socket)?;
        let watched = service.io.watch(waker, EventSource::Directives);
        watched.map_err(|error| Error::new("start the service", error, "check the limits on memory"))?;
        let attached = attach(&socket);
        service.control_listener.unlink();
        Ok((Self { service }, attached))
    }

    /// Runs the timers, takes the client's writes, and moves a burst of frames each way. Returns
    /// true if there was any work.
    #[inline]
    pub fn turn(&mut self, now: Instant) -> bool {
        self.run_pass(now, POLL_GAP)
    }

    /// A pass for a client that waits for the answer to a request.
    pub fn answer(&mut self) {
        self.run_pass(Instant::now(), Duration::ZERO);
    }

    #[inline]
    fn run_pass(&mut self, now: Instant, gap: Duration) -> bool {
        let service = &mut self.service;
        service.advance_clock(now.max(service.io.now));
        service.poll_events_if_due(gap);
        // A client that has gone quiet would otherwise be heard only when the descriptors are next polled.
        if service.polled.is_empty() {
            service.start_polling(service.last_client);
        }
        // The last batch's replies leave before the next is taken in, or the peer would wait through both.
        let had_writes = service.take_all_work();
        if had_writes {
            service.settle();
        }
        service.pass() || had_writes
    }

    /// Sleeps until there is work. It must follow a pass that had none.
    pub fn sleep(&mut self, at_most: Duration) {
        self.service.sleep(Some(at_most));
    }
}

impl Drop for Embedded {
    /// No kernel stays behind to deliver what the client wrote before it closed.
    fn drop(&mut self) {
        let deadline = Instant::now() + EXIT_WAIT;
        self.answer();
        self.service.thaw_all();
        while self.service.paths.inventory().flows != 0 && self.service.io.now < deadline {
            if !self.turn(Instant::now()) && self.service.paths.inventory().flows != 0 {
                self.sleep(deadline.saturating_duration_since(self.service.io.now));
            }
        }
        self.service.reset_all();
    }
}
