//! The fast-path threads beyond the first, as the first sees them.
//!
//! Each has one of the device's queues, or a `relay` if there are too few, and two `lane`s for its mail.

mod lane;
mod relay;
mod worker;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Instant;

use tasio_nic::{Device, DeviceCounters};
use tasio_slowpath::{Core, Parcel, SlowPath};

use self::lane::{Alarm, Lane};
use self::relay::Outlet;
use self::worker::Worker;
use crate::capture::Captures;
use crate::cpus;
use crate::machine::Machine;

/// What a worker shares with the first thread.
struct Mailbox {
    to_core: Lane<Parcel>,
    from_core: Lane<Parcel>,
    alarm: Arc<Alarm>,
    /// Its queue's. The worker only ever tries this lock.
    counters: Mutex<DeviceCounters>,
    must_stop: AtomicBool,
    has_failed: AtomicBool,
}

struct Thread {
    mailbox: Arc<Mailbox>,
    outlet: Option<Outlet>,
    handle: JoinHandle<()>,
}

pub(crate) struct Threads {
    /// The first thread's.
    alarm: Arc<Alarm>,
    others: Vec<Thread>,
    /// Whether the threads have queues of their own.
    have_queues: bool,
}

impl Threads {
    /// Starts a thread on each of `cpus`. `started` is the zero of the protocol's clock.
    pub(crate) fn start(
        cpus: &[usize],
        paths: &SlowPath<Machine>,
        device: &mut dyn Device,
        captures: &Captures,
        started: Instant,
    ) -> io::Result<Self> {
        let mut queues = device.take_queues().into_iter();
        if queues.len() != 0 && queues.len() != cpus.len() {
            return Err(io::Error::other("the device has more than one queue, but not one for each thread"));
        }
        let mut threads = Self { alarm: Alarm::new()?, others: Vec::new(), have_queues: queues.len() != 0 };
        for &cpu in cpus {
            let (first, alarm) = (threads.alarm.clone(), Alarm::new()?);
            let (queue, outlet) = queues.next().map(|queue| (queue, None)).unwrap_or_else(|| {
                let (relay, outlet) = relay::pair(device, &alarm, &first);
                (Box::new(relay), Some(outlet))
            });
            let mailbox = Arc::new(Mailbox {
                to_core: Lane::new(&first, &alarm, Parcel::default),
                from_core: Lane::new(&alarm, &first, Parcel::default),
                alarm,
                counters: Mutex::default(),
                must_stop: false.into(),
                has_failed: false.into(),
            });
            let (core, waiters, shared) =
                (Core::new(paths.config()), paths.host.waiters.share(), mailbox.clone());
            let worker = Worker::new(core, queue, waiters, captures.tap(), mailbox.clone(), started)?;
            let handle = std::thread::Builder::new()
                .name(format!("tasio-{}", threads.others.len() + 1))
                .spawn(move || {
                    // The CPU was available a moment ago. If it has just gone, any other will do.
                    let _ = cpus::confine(None, &[cpu]);
                    shared
                        .has_failed
                        .store(catch_unwind(AssertUnwindSafe(|| worker.run())).is_err(), Ordering::Release);
                    first.ring();
                })?;
            threads.others.push(Thread { mailbox, outlet, handle });
        }
        Ok(threads)
    }

    /// Becomes readable, by an edge, when a sleep of the first thread must end.
    pub(crate) fn alarm(&self) -> BorrowedFd<'_> {
        self.alarm.as_fd()
    }

    pub(crate) fn have_queues(&self) -> bool {
        self.have_queues
    }

    /// Says whether there was any.
    #[inline]
    pub(crate) fn take_mail(&self, paths: &mut SlowPath<Machine>) -> bool {
        (1..).zip(&self.others).fold(false, |had_mail, (from, thread)| {
            had_mail | thread.mailbox.from_core.receive_all(|parcel| paths.handle_mail(from, parcel))
        })
    }

    /// Says whether any went.
    #[inline]
    pub(crate) fn send_mail(&self, paths: &mut SlowPath<Machine>) -> bool {
        (1..).zip(&self.others).fold(false, |sent, (to, thread)| {
            sent | (paths.has_mail(to)
                && thread.mailbox.to_core.send_with(|parcel| _ = paths.poll_mail(to, parcel)))
        })
    }

    /// Sends the frames of threads that have no queue, and says whether any went.
    #[inline]
    pub(crate) fn relay(&mut self, mut device: Option<&mut (dyn Device + 'static)>, turn: usize) -> bool {
        // They take turns at being first, or one could keep a full device to itself.
        let first = turn % self.others.len();
        let (before, after) = self.others.split_at_mut(first);
        let outlets = after.iter_mut().chain(before).filter_map(|thread| thread.outlet.as_mut());
        outlets.fold(false, |sent, outlet| sent | outlet.forward(device.as_deref_mut()))
    }

    /// Asks the others to wake the first thread, and says whether it has no work from them or for them.
    pub(crate) fn announce_sleep(&self, paths: &SlowPath<Machine>) -> bool {
        self.alarm.sleeper.announce();
        let has_work = |(index, Thread { mailbox, outlet, .. }): (usize, &Thread)| {
            !mailbox.from_core.is_empty()
                || paths.has_mail(index) && mailbox.to_core.has_room()
                || outlet.as_ref().is_some_and(Outlet::has_work)
        };
        !((1..).zip(&self.others).any(has_work) || paths.wants_to_steer() || self.has_failed())
    }

    pub(crate) fn cancel_sleep(&self) {
        self.alarm.sleeper.cancel();
    }

    /// Whether one has panicked, and its connections are stuck.
    pub(crate) fn has_failed(&self) -> bool {
        self.others.iter().any(|thread| thread.mailbox.has_failed.load(Ordering::Acquire))
    }

    /// What each one's queue has carried.
    pub(crate) fn counters(&self) -> impl Iterator<Item = DeviceCounters> {
        self.others.iter().filter_map(|thread| thread.mailbox.counters.lock().ok().map(|counters| *counters))
    }

    /// Asks them to send what they can, and end.
    pub(crate) fn stop(&self) {
        for Thread { mailbox, .. } in &self.others {
            mailbox.must_stop.store(true, Ordering::Release);
            mailbox.alarm.ring();
        }
    }

    /// Whether they have ended, and their last frames have been relayed.
    pub(crate) fn have_stopped(&self) -> bool {
        self.others
            .iter()
            .all(|thread| thread.handle.is_finished() && thread.outlet.as_ref().is_none_or(Outlet::is_empty))
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.stop();
        self.others.drain(..).for_each(|thread| _ = thread.handle.join());
    }
}
