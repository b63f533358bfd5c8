//! A thread that runs a core beyond the first, and has no control work.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::event::epoll;
use tasio_dataplane::SecondaryCore;
use tasio_fastpath::Medium;
use tasio_nic::DeviceCounters;

use crate::event_source::EventSource;
use crate::waiters::Waiters;
use crate::worker::{Worker, WorkerIo};

/// How often a thread that does not sleep polls its queue's descriptors, and publishes its counters.
const REFRESH: Duration = Duration::from_millis(5);

/// What the thread shares with the first one.
#[derive(Default)]
pub(super) struct ThreadStatus {
    /// Its queue's counters. The thread only ever tries this lock.
    pub(super) counters: Mutex<DeviceCounters>,
    pub(super) must_stop: AtomicBool,
    pub(super) has_failed: AtomicBool,
}

pub(super) struct SecondaryThread {
    pub(super) io: WorkerIo,
    pub(super) driver: SecondaryCore<Waiters>,
    pub(super) status: Arc<ThreadStatus>,
    pub(super) refreshed_at: Instant,
}

impl SecondaryThread {
    pub(super) fn run(mut self) {
        self.advance_clock(Instant::now());
        self.run_until_stopped();
        while self.transmit() {}
    }
}

impl Worker for SecondaryThread {
    type Driver = SecondaryCore<Waiters>;

    const BUSY_POLL: Duration = REFRESH;
    const IDLE_POLL: Duration = REFRESH;

    fn parts(&mut self) -> (&mut WorkerIo, &mut Self::Driver) {
        (&mut self.io, &mut self.driver)
    }

    fn waiters(&mut self) -> &mut Waiters {
        &mut self.driver.notifier
    }

    fn must_stop(&self) -> bool {
        self.status.must_stop.load(Ordering::Acquire)
    }

    fn handle_events(&mut self, events: &[epoll::Event]) {
        let Some(queue) = &mut self.io.device else { return };
        if events.iter().any(|event| EventSource::from(event.data) == EventSource::Device) {
            queue.handle_readable();
        }
        if self.io.now - self.refreshed_at >= REFRESH {
            self.refreshed_at = self.io.now;
            self.driver.notifier.forget();
            if let Ok(mut counters) = self.status.counters.try_lock() {
                *counters = queue.counters();
            }
        }
    }

    fn announce_sleep(&mut self, timeout: &mut Option<Duration>) -> bool {
        if timeout.is_none_or(|timeout| timeout > 2 * REFRESH) {
            self.waiters().forget();
        }
        let can_send = self.driver.core.wants_to_transmit(Medium::Wire)
            && self.io.device.as_mut().is_some_and(|queue| queue.next_frame().is_some());
        !can_send && !self.must_stop()
    }
}
