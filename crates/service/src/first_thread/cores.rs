//! Chooses the CPUs of the service's cores, and stops the cores at the end.

use std::io;
use std::num::NonZeroU8;
use std::time::{Duration, Instant};

use tasio_nic::Device;
use tasio_queues::Context;
use tasio_slowpath::Scaling;

use super::Service;
use crate::core_policy::CorePolicy;
use crate::event_source::EventSource;
use crate::threads::Threads;
use crate::worker::Worker;
use crate::{Config, Error, cpus};

const MAX_THREADS: usize = Context::MAX_SHARDS - 1;

/// With more shards than threads the load divides more evenly, but a thread that has many takes longer over a pass.
const SHARDS_PER_THREAD: usize = 4;
const ENOUGH_SHARDS: usize = 64;

/// How long the other threads may take to reset their connections, as the service stops.
const MAX_RESET_TIME: Duration = Duration::from_secs(1);

/// The most shards that this many threads have a use for.
pub(super) fn most_shards(threads: usize) -> usize {
    if threads == 1 { 1 } else { (threads * SHARDS_PER_THREAD).min(ENOUGH_SHARDS).max(threads) }
}

/// What the settings make of the CPUs.
pub(super) struct Layout {
    /// The service's CPUs, in the order in which they are taken. It is empty unless they were listed.
    cpus: Vec<usize>,
    /// How many threads carry flows. If there are several, the first thread is not among them.
    pub(super) threads: usize,
    core_policy: CorePolicy,
}

impl Layout {
    /// Keeps the calling thread to the service's CPUs.
    pub(super) fn new(config: &Config) -> Result<Self, Error> {
        let cpus = config.cores.as_ref().map(|listed| listed.pin()).transpose()?.unwrap_or_default();
        // Only connections through a device are divided among threads.
        let most = if config.device.is_some() { MAX_THREADS } else { 1 };
        let threads = config.shuffle_queues.map_or(cpus.len(), |threads| threads.get().into()).clamp(1, most);
        Ok(Self { cpus, threads, core_policy: CorePolicy::default() })
    }

    /// Settles how many threads and shards the device gets, and starts the policy. One thread with no policy is not measured.
    pub(super) fn fit(
        &mut self,
        config: &Config,
        device: Option<&dyn Device>,
    ) -> Result<Option<Scaling>, Error> {
        let queues = match device.map_or(1, Device::queues) {
            _ if self.threads == 1 => 0,
            1 => most_shards(self.threads),
            queues if queues < self.threads => {
                tracing::info!(
                    "the device has {queues} queues, so only that many of the cores carry its flows"
                );
                self.threads = queues;
                queues
            }
            queues => queues,
        };
        let is_measured = queues != 0 || config.scaling.policy.is_some();
        let cores = u8::try_from(self.threads).ok().and_then(NonZeroU8::new).filter(|_| is_measured);
        let Some((cores, queues)) = cores.zip(queues.try_into().ok()) else { return Ok(None) };
        let speeds;
        (self.core_policy, speeds) = CorePolicy::start(&config.scaling, &self.cpus)?;
        let shuffle = config.shuffle_queues.is_some();
        Ok(Some(Scaling { speeds, shuffle, ..config.scaling.thresholds(cores, queues) }))
    }
}

impl Service {
    /// Gives the device's queues to worker threads if there are to be any, and otherwise to this one.
    pub(super) fn start_threads(&mut self) -> io::Result<()> {
        let Layout { cpus, threads, .. } = &self.layout;
        if let Some(device) = self.device.take_if(|_| *threads > 1) {
            let split = device.split();
            let cpus = Vec::from_iter(cpus.iter().copied().cycle().take(*threads));
            self.device = split.rest;
            self.threads = Some(Threads::start(&cpus, split.queues, &self.io, &self.paths, &self.captures)?);
        } else if self.io.meter.is_some() {
            cpus::confine(None, &cpus[..1])?;
        }
        self.device.as_deref().map_or(Ok(()), |device| self.io.watch_queue(device, EventSource::Device))
    }

    pub(super) fn follow_allotment(&mut self) {
        let Some(allotment) = self.paths.poll_allotment() else { return };
        tracing::debug!("the load needs {allotment:?}");
        self.layout.core_policy.tell(allotment);
        if self.threads.is_some() {
            // The control work keeps off the workers' CPUs while there are others.
            let cpus = &self.layout.cpus;
            let spare = cpus.get(allotment.cores.max(1).into()..).filter(|spare| !spare.is_empty());
            let _ = cpus::confine(None, spare.unwrap_or(cpus));
        }
    }

    /// Sends every peer a reset.
    pub(super) fn reset_all(&mut self) {
        let until = Instant::now() + MAX_RESET_TIME;
        self.paths.reset_all();
        self.settle();
        while self.io.now < until
            && self.threads.as_mut().is_some_and(|threads| {
                self.paths.inventory().control_blocks != 0 || !threads.poll_stop(&self.paths)
            })
        {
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
