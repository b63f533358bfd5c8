//! Sets the service's cores up, and keeps them going from the first thread.

use std::num::NonZeroU8;
use std::time::{Duration, Instant};

use tasio_slowpath::Scaling;
use tasio_wire::FlowGroup;

use crate::steward::Steward;
use crate::{Config, Error, Service};

/// How long the other threads may take to reset their connections, as the service stops.
const MAX_FAREWELL: Duration = Duration::from_secs(1);

/// What the settings make of the CPUs.
#[derive(Default)]
pub(super) struct Layout {
    /// One for each fast-path thread, unless there is just one that is not measured.
    pub(super) cpus: Vec<usize>,
    pub(super) scaling: Option<Scaling>,
    pub(super) steward: Option<Steward>,
}

impl Layout {
    /// Keeps the calling thread to the service's CPUs, and starts the policy.
    pub(super) fn new(config: &Config) -> Result<Self, Error> {
        let Some(mut cpus) = config.cores.as_ref().map(crate::Cores::pin).transpose()? else {
            return Ok(Self::default());
        };
        // Only connections through a device are divided among threads.
        let most = if config.device.is_some() { FlowGroup::COUNT } else { 1 };
        let threads = config.shuffle_groups.map_or(cpus.len(), |threads| threads.get().into()).min(most);
        let policy = config.scaling.policy();
        let Some(cores) =
            u8::try_from(threads).ok().and_then(NonZeroU8::new).filter(|_| threads > 1 || policy.is_some())
        else {
            return Ok(Self::default());
        };
        let (steward, speeds) = policy.map(|policy| Steward::start(&policy, &cpus)).transpose()?.unzip();
        let (speeds, shuffle) = (speeds.unwrap_or_default(), config.shuffle_groups.is_some());
        cpus = cpus.into_iter().cycle().take(threads).collect();
        Ok(Self {
            cpus,
            scaling: Some(Scaling { speeds, shuffle, ..config.scaling.thresholds(cores) }),
            steward,
        })
    }
}

impl Service {
    /// Takes the other threads' mail, and does what that calls for before any frame is taken or mail sent.
    #[inline]
    pub(super) fn hear_threads(&mut self) -> bool {
        let Some(threads) = &self.threads else { return false };
        let had_mail = threads.take_mail(&mut self.paths);
        if let Some(table) = self.paths.poll_steering()
            && let Some(device) = self.device.as_mut().filter(|_| threads.have_queues())
        {
            // Frames that still come to the wrong queue are passed on.
            device.steer(&table);
        }
        self.answer_infos();
        self.answer_pages();
        had_mail
    }

    /// Ends a turn that took `received` frames from the device, and sends the other threads their mail.
    #[inline]
    pub(super) fn tell_threads(&mut self, received: Option<usize>) -> bool {
        let Some(threads) = &self.threads else { return false };
        let capacity = self.device.as_ref().map_or(0, |device| device.receive_capacity());
        let own_queue = self.device.as_mut().filter(|_| threads.have_queues());
        self.paths.handle_queue(received, capacity, || own_queue.is_none_or(|queue| queue.has_drained()));
        threads.send_mail(&mut self.paths)
    }

    pub(super) fn follow_allotment(&mut self) {
        if let Some(allotment) = self.paths.poll_allotment() {
            tracing::debug!("the load needs {allotment:?}");
            self.steward.iter().for_each(|steward| steward.tell(allotment));
        }
    }

    /// Sends every peer a reset.
    pub(crate) fn say_farewell(&mut self) {
        let until = Instant::now() + MAX_FAREWELL;
        self.paths.reset_all();
        self.settle();
        while self.threads.as_ref().is_some_and(|threads| !threads.have_stopped()) && self.now < until {
            if self.paths.inventory().control_blocks == 0 {
                self.threads.iter().for_each(|threads| threads.stop());
            }
            if !self.turn() {
                std::thread::sleep(Duration::from_millis(1));
                self.paths.reset_all();
            }
            self.advance_clock(Instant::now());
        }
        while self.transmit() {}
        self.captures.deliver_all(&self.paths);
    }
}
