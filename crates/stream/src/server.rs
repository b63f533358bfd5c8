//! Starting a thread for each CPU, all at one address, and reloading and stopping them.

use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{io, thread};

use crate::access_log::{AccessLog, Queue};
use crate::tls::Acceptor;
use crate::worker::{Stopper, Worker};
use crate::{Config, Error, Privileges, Site};

/// Threads that serve until they are stopped.
pub struct Server {
    address: SocketAddr,
    remote: Remote,
    /// How each thread has ended: with the number of responses that it cut short, or with its failure.
    ends: Receiver<Result<usize, Error>>,
}

/// The means to reload and stop a server, from any thread.
#[derive(Clone)]
pub struct Remote {
    site: Arc<Site>,
    log: Option<Arc<AccessLog>>,
    workers: Vec<Stopper>,
}

impl Server {
    /// Returns once every thread listens.
    pub fn start(config: &Config, privileges: Privileges) -> Result<Self, Error> {
        let site = Arc::new(Site::open(config, privileges)?);
        let addresses = config.listen.resolve()?;

        let threads = thread::available_parallelism().map_or(1, usize::from);
        let queues = Vec::from_iter((0..threads).map(|_| Arc::<Queue>::default()));
        let (end, ends) = mpsc::channel();
        let start_worker = |queue: &Arc<Queue>| {
            let log = config.access_log.is_some().then(|| queue.clone());
            spawn(site.clone(), addresses.clone(), log, end.clone())
        };
        let workers = queues.iter().map(start_worker).collect::<Result<_, _>>()?;
        site.privileges.finish()?;
        let start_log = |path| AccessLog::start(path, site.privileges.clone(), queues).map(Arc::new);
        let log = config.access_log.clone().map(start_log).transpose()?;
        Ok(Self { address: addresses[0], remote: Remote { site, log, workers }, ends })
    }

    /// Loads the certificate as a reload would, and serves nothing.
    pub fn check(config: &Config, privileges: Privileges) -> Result<(), Error> {
        privileges.change_user()?;
        config.identity.clone().map_or(Ok(()), |identity| Acceptor::new(identity, &privileges).map(drop))
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// How many threads serve.
    pub fn threads(&self) -> usize {
        self.remote.workers.len()
    }

    /// The means to reload and stop it.
    pub fn remote(&self) -> Remote {
        self.remote.clone()
    }

    /// Waits until it has stopped, or a thread has failed. Returns how many responses the stop cut short.
    pub fn wait(self) -> Result<usize, Error> {
        let outcome = self.ends.iter().sum();
        if let Some(log) = &self.remote.log {
            log.flush();
        }
        outcome
    }
}

impl Remote {
    /// Reopens the log, and loads the certificate again. After an error the old one stays in use.
    pub fn reload(&self) -> Result<(), Error> {
        if let Some(log) = &self.log {
            log.reopen();
        }
        self.site.tls.as_ref().map_or(Ok(()), |tls| tls.reload(&self.site.privileges))
    }

    /// Stops listening, and gives the responses in progress this long to finish. A second call can only shorten that.
    pub fn stop(&self, within: Duration) {
        let deadline = Instant::now() + within;
        for worker in &self.workers {
            worker.stop_by(deadline);
        }
    }
}

/// Starts a worker's thread, and waits until it listens.
fn spawn(
    site: Arc<Site>,
    addresses: Vec<SocketAddr>,
    log: Option<Arc<Queue>>,
    end: Sender<Result<usize, Error>>,
) -> Result<Stopper, Error> {
    let panicked = || Error::Worker(io::Error::other("it panicked"));
    let (ready, started) = mpsc::channel();
    let serve = move || {
        let listening = Worker::new(&site, &addresses, log);
        match listening.and_then(|worker| site.privileges.finish().map(|()| worker)) {
            Ok((worker, stopper)) => {
                let _ = ready.send(Ok(stopper));
                let outcome = catch_unwind(AssertUnwindSafe(|| worker.run().map_err(Error::Worker)));
                let _ = end.send(outcome.unwrap_or_else(|_| Err(panicked())));
            }
            Err(error) => _ = ready.send(Err(error)),
        }
    };
    thread::Builder::new().name("tasio-stream".into()).spawn(serve).map_err(Error::Worker)?;
    started.recv().map_err(|_| panicked())?
}
