//! What the threads say of their load, and what they are told in return.

use tasio_dataplane::{LoadSample, QueueId};

use super::SlowPath;
use crate::host::Host;
use crate::scaling::{Allotment, Migration, Scaler, Usage};

impl<H: Host> SlowPath<H> {
    /// A core has ended a tick.
    pub fn handle_load(&mut self, core: usize, sample: LoadSample) {
        if let Some(scaler) = &mut self.scaler {
            scaler.handle_load(&mut self.env, core, sample);
        }
    }

    /// The next queue to move. It is not moved again before [`Self::handle_migrated`].
    #[inline]
    pub fn poll_migration(&mut self) -> Option<Migration> {
        self.scaler.as_mut()?.poll_migration(&self.env)
    }

    /// A queue has reached its new core.
    pub fn handle_migrated(&mut self, queue: QueueId) {
        if let Some(scaler) = &mut self.scaler {
            scaler.handle_migrated(queue, self.env.core.router.flows_of(queue));
        }
    }

    /// Whether any queue is between two cores.
    pub fn is_migrating(&self) -> bool {
        self.scaler.as_ref().is_some_and(Scaler::is_migrating)
    }

    /// How the cores are being used.
    pub fn usage(&self) -> Usage {
        self.scaler.as_ref().map_or(Usage { active: 1, ..Usage::default() }, Scaler::usage)
    }

    /// What the load needs, at the start and whenever that has changed.
    pub fn poll_allotment(&mut self) -> Option<Allotment> {
        self.scaler.as_mut()?.poll_allotment()
    }
}
