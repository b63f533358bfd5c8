//! Chooses the CPUs of the service's cores, and stops the cores at the end.

use std::num::NonZeroU8;
use std::time::{Duration, Instant};

use tasio_slowpath::Scaling;
use tasio_wire::FlowGroup;

use super::Service;
use crate::core_policy::CorePolicy;
use crate::worker::Worker;
use crate::{Config, Error};

/// How long the other threads may take to reset their connections, as the service stops.
const MAX_RESET_TIME: Duration = Duration::from_secs(1);

/// What the settings make of the CPUs.
#[derive(Default)]
pub(super) struct Layout {
    /// One for each fast-path thread, unless there is just one that is not measured.
    pub(super) cpus: Vec<usize>,
    pub(super) scaling: Option<Scaling>,
    pub(super) core_policy: CorePolicy,
}

impl Layout {
    /// Keeps the calling thread to the service's CPUs, and starts the policy.
    pub(super) fn new(config: &Config) -> Result<Self, Error> {
        let Some(listed) = &config.cores else { return Ok(Self::default()) };
        let cpus = listed.pin()?;
        // Only connections through a device are divided among threads.
        let most = if config.device.is_some() { FlowGroup::COUNT } else { 1 };
        let threads = config.shuffle_groups.map_or(cpus.len(), |threads| threads.get().into()).min(most);
        let is_measured = threads > 1 || config.scaling.policy.is_some();
        let Some(cores) = u8::try_from(threads).ok().and_then(NonZeroU8::new).filter(|_| is_measured) else {
            return Ok(Self::default());
        };
        let (core_policy, speeds) = CorePolicy::start(&config.scaling, &cpus)?;
        let shuffle = config.shuffle_groups.is_some();
        let scaling = Some(Scaling { speeds, shuffle, ..config.scaling.thresholds(cores) });
        Ok(Self { cpus: cpus.into_iter().cycle().take(threads).collect(), scaling, core_policy })
    }
}

impl Service {
    pub(super) fn follow_allotment(&mut self) {
        if let Some(allotment) = self.paths.poll_allotment() {
            tracing::debug!("the load needs {allotment:?}");
            self.core_policy.tell(allotment);
        }
    }

    /// Sends every peer a reset.
    pub(super) fn reset_all(&mut self) {
        let until = Instant::now() + MAX_RESET_TIME;
        self.paths.reset_all();
        self.settle();
        while !self.threads.have_stopped() && self.io.now < until {
            if self.paths.inventory().control_blocks == 0 {
                self.threads.stop();
            }
            if !self.pass() {
                std::thread::sleep(Duration::from_millis(1));
                self.paths.reset_all();
            }
            self.advance_clock(Instant::now());
        }
        while self.transmit() {}
        self.captures.deliver_all(&self.paths);
    }
}
