//! IXCP's two policies for what the service does not need: slow it down, or give it to another job.
//!
//! Both take system calls that can block, so they have a thread of their own.

mod consolidation;
mod energy;
mod job;

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use tasio_slowpath::Allotment;

use self::consolidation::Consolidation;
use self::energy::Energy;
use crate::Error;
use crate::config::{PolicyName, ScalingKeys};

/// How often an allotment is enforced again, for the threads that a job has gained.
const REPEAT: Duration = Duration::from_millis(500);

/// Dropping one puts back all that it has changed.
trait Enforcer: Send {
    fn enforce(&mut self, allotment: Allotment);
}

/// The default does nothing.
#[derive(Default)]
pub(crate) struct CorePolicy(Option<(Sender<Allotment>, JoinHandle<()>)>);

impl CorePolicy {
    /// Starts following a policy on `cpus`. Gives the speeds that they can be set to.
    pub(crate) fn start(keys: &ScalingKeys, cpus: &[usize]) -> Result<(Self, Vec<u32>), Error> {
        let (enforcer, speeds): (Box<dyn Enforcer>, _) = match (keys.policy, &keys.background) {
            (Some(PolicyName::Consolidation), Some(job)) => {
                (Box::new(Consolidation::new(job, cpus)?), Vec::new())
            }
            (Some(PolicyName::Energy), _) => match Energy::new(energy::CPUS.as_ref(), cpus) {
                Ok((energy, speeds)) => (Box::new(energy), speeds),
                Err(error) => {
                    tracing::warn!("{error}");
                    return Ok(Default::default());
                }
            },
            _ => return Ok(Default::default()),
        };
        let (sender, allotments) = mpsc::channel();
        let failure = |error| Error::new("start a thread", error, "check the limit on processes");
        let builder = std::thread::Builder::new().name("tasio-policy".into());
        let thread = builder.spawn(move || run(enforcer, &allotments)).map_err(failure)?;
        Ok((Self(Some((sender, thread))), speeds))
    }

    pub(crate) fn tell(&self, allotment: Allotment) {
        if let Some((sender, _)) = &self.0 {
            let _ = sender.send(allotment);
        }
    }
}

fn run(mut enforcer: Box<dyn Enforcer>, allotments: &Receiver<Allotment>) {
    let Ok(mut allotment) = allotments.recv() else { return };
    loop {
        allotment = allotments.try_iter().last().unwrap_or(allotment);
        enforcer.enforce(allotment);
        match allotments.recv_timeout(REPEAT) {
            Ok(next) => allotment = next,
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

impl Drop for CorePolicy {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}
