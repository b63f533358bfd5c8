//! What wakes a queue's thread: its interrupt if it has one, and otherwise a timer that backs off.

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create, timerfd_settime,
};
use tasio_dpdk_sys as sys;

use super::port::Port;
use super::spec::DriverKind;

/// Without an interrupt, the queue is polled after its idle time divided by this, within the two bounds below.
const IDLE_DIVISOR: u32 = 8;
const MIN_SLEEP: Duration = Duration::from_micros(20);
const MAX_SLEEP: Duration = Duration::from_millis(1);

/// The timer always fires at least this often, so that the link's state is polled.
pub(super) const TICK: Duration = Duration::from_millis(100);

pub(super) struct QueueWaker {
    timer: OwnedFd,
    /// An epoll set that holds the queue's interrupt.
    interrupt: Option<OwnedFd>,
    /// The queue's count of frames when it last slept, and the time since which that count has not changed.
    idle: (u64, Instant),
    queue: u16,
    port: Arc<Port>,
}

/// How long a thread sleeps before it polls for frames, after this long without any.
fn sleep_time(idle: Duration, has_interrupt: bool) -> Duration {
    match has_interrupt {
        // `net_tap` shows a frame only once its signal has been handled, which may be after its interrupt.
        true => (idle * 4).clamp(MAX_SLEEP, TICK),
        false => (idle / IDLE_DIVISOR).clamp(MIN_SLEEP, MAX_SLEEP),
    }
}

/// Whether an interrupt is off after this result of disabling it. mlx5 says `EAGAIN` if none was pending.
fn is_disabled(result: c_int) -> bool {
    result == 0 || result == -libc::EAGAIN
}

impl QueueWaker {
    /// A queue must have only one.
    pub(super) fn new(port: Arc<Port>, queue: u16) -> io::Result<Self> {
        let timer =
            timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
        let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        // SAFETY: the port has started, and the queue is ours alone. `net_tap`'s interrupts are always on.
        let works = port.has_interrupts
            && unsafe {
                sys::tasio_queue_interrupt_into(port.id, queue, set.as_raw_fd()) == 0
                    && (is_disabled(sys::rte_eth_dev_rx_intr_disable(port.id, queue))
                        || port.driver == DriverKind::Tap)
            };
        let waker = Self { timer, interrupt: works.then_some(set), idle: (0, Instant::now()), queue, port };
        waker.set_timer(TICK);
        Ok(waker)
    }

    pub(super) fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        [&self.timer].into_iter().chain(&self.interrupt).map(AsFd::as_fd).collect()
    }

    /// Turns the interrupt on or off. It tells only of frames that come while it is on.
    pub(super) fn enable_interrupt(&self, is_on: bool) {
        if self.interrupt.is_some() && self.port.driver != DriverKind::Tap {
            let switch =
                if is_on { sys::rte_eth_dev_rx_intr_enable } else { sys::rte_eth_dev_rx_intr_disable };
            // SAFETY: the port has started, and the queue is ours alone.
            unsafe { switch(self.port.id, self.queue) };
        }
    }

    /// Sets the timer before a sleep. `carried` is the queue's count of frames, and `must_poll` means that frames wait
    /// to be sent, for which there is no interrupt.
    pub(super) fn set(&mut self, carried: u64, must_poll: bool) {
        let now = Instant::now();
        if self.idle.0 != carried {
            self.idle = (carried, now);
        }
        self.set_timer(sleep_time(now - self.idle.1, self.interrupt.is_some() && !must_poll));
    }

    fn set_timer(&self, first: Duration) {
        let [it_value, it_interval] = [first, TICK].map(|time| Timespec::try_from(time).unwrap_or_default());
        let _ =
            timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &Itimerspec { it_interval, it_value });
    }

    /// Leaves neither descriptor readable.
    pub(super) fn clear(&mut self) {
        let expired = rustix::io::read(&self.timer, &mut [0; 8]).is_ok();
        if let Some(set) = &self.interrupt {
            // SAFETY: the set holds this queue's interrupt alone, and the port is open.
            unsafe { sys::tasio_clear_interrupt(set.as_raw_fd()) };
            if !expired {
                self.idle.1 = Instant::now();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_driver_with_no_interrupt_pending_still_has_interrupts() {
        assert_eq!([0, -libc::EAGAIN, -libc::ENOTSUP].map(is_disabled), [true, true, false]);
    }

    #[test]
    fn sleeps_grow_with_the_idle_time_up_to_their_bound() {
        let sleeps = |has_interrupt| {
            [0, 4, 60_000].map(|ms| sleep_time(Duration::from_millis(ms), has_interrupt).as_micros())
        };
        assert_eq!([sleeps(false), sleeps(true)], [[20, 500, 1000], [1000, 16_000, 100_000]]);
    }
}
