//! Starting a thread for each CPU, all at one address.

use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::{io, thread};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use crate::files::RootDirectory;
use crate::worker::Worker;
use crate::{Config, Error, Site, tls};

/// Threads that serve until the process ends.
#[derive(Debug)]
pub struct Server {
    address: SocketAddr,
    /// Each thread says that it is ready, or why it has ended.
    reports: Receiver<Result<(), Error>>,
}

impl Server {
    /// Returns once every thread listens.
    pub fn start(config: &Config) -> Result<Self, Error> {
        let files = RootDirectory::new(&config.root)?;
        let tls = config.identity.as_ref().map(tls::configure).transpose()?;
        let site = Arc::new(Site { files, tls, limits: config.limits });
        let address =
            check_unused(config.listen).map_err(|cause| Error::Listen { address: config.listen, cause })?;
        let threads = thread::available_parallelism().map_or(1, usize::from);
        let (report, reports) = mpsc::channel();
        for _ in 0..threads {
            let (site, report) = (site.clone(), report.clone());
            let thread = thread::Builder::new().name("tasio-stream".into());
            thread.spawn(move || serve(&site, address, &report)).map_err(Error::Worker)?;
        }
        reports.iter().take(threads).try_for_each(|outcome| outcome)?;
        let scheme = if site.tls.is_some() { "https" } else { "http" };
        tracing::info!(threads, "serving {} at {scheme}://{address}/", config.root.display());
        Ok(Self { address, reports })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Waits for a thread to fail.
    pub fn wait(self) -> Error {
        self.reports.iter().find_map(Result::err).expect("a thread ends only by failing")
    }
}

fn serve(site: &Site, address: SocketAddr, report: &Sender<Result<(), Error>>) {
    let work = || {
        let worker = Worker::new(site, address)?;
        let _ = report.send(Ok(()));
        Err(Error::Worker(worker.run()))
    };
    let panicked = |_| Err(Error::Worker(io::Error::other("it panicked")));
    let _ = report.send(catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(panicked));
}

/// Checks that nobody listens at `address`, and resolves port 0. The threads use `SO_REUSEPORT`, so their own binds
/// would succeed beside a second server.
fn check_unused(address: SocketAddr) -> io::Result<SocketAddr> {
    let family = if address.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
    let probe = net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    sockopt::set_socket_reuseaddr(&probe, true)?;
    sockopt::set_ip_freebind(&probe, true)?;
    net::bind(&probe, &address)?;
    Ok(net::getsockname(&probe)?.try_into()?)
}
