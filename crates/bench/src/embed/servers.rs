//! The echo servers. Each is a process of its own, which runs until it is killed.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tasio::low::Poller;

use super::tokio::{Runner, on_kernel, on_tasio};
use super::{MESSAGE, low_level};
use crate::tcp::worker::{self, Address, Interface, ServerKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Server {
    /// That of `tasio-bench tcp`, on the kernel's sockets.
    Epoll,
    OnKernel(Runner),
    OnTasio(Runner),
    LowLevel,
    InProcess,
    Stealing,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Job {
    pub(super) server: Server,
    pub(super) address: Address,
}

pub(crate) fn run(job: &str) -> Result<()> {
    let Job { server, address } = serde_json::from_str(job)?;
    let tcp = address.tcp()?;
    match server {
        Server::Epoll => {
            worker::Job::server(Interface::Sockets, vec![address], ServerKind::Echo(MESSAGE)).run()
        }
        Server::OnKernel(runner) => on_kernel(runner, tcp),
        Server::OnTasio(runner) => on_tasio(runner, tcp),
        Server::LowLevel => low_level::poll(Poller::new()?, tcp),
        Server::InProcess => low_level::poll(worker::in_process_poller()?, tcp),
        Server::Stealing => low_level::serve(tcp),
    }
}
