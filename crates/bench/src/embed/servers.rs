//! The echo servers. Each is a process of its own, which runs until it is killed.

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use tasio::low::Poller;

use super::low_level;
use super::tokio::{Runner, on_kernel, on_tasio};
use crate::tcp::worker::{self, Address, Duty, Interface, Task};

/// The length of a request, and of its reply.
pub(super) const MESSAGE: usize = 64;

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
    let Address::Tcp(tcp) = address else { bail!("the servers speak only TCP") };
    match server {
        Server::Epoll => epoll(address),
        Server::OnKernel(runner) => on_kernel(runner, tcp),
        Server::OnTasio(runner) => on_tasio(runner, tcp),
        Server::LowLevel => low_level::poll(Poller::new()?, tcp),
        Server::InProcess => low_level::poll(worker::in_process_poller()?, tcp),
        Server::Stealing => low_level::serve(tcp),
    }
}

fn epoll(address: Address) -> Result<()> {
    let (interface, listen, task) = (Interface::Sockets, vec![address], Task::Serve(Duty::Echo(MESSAGE)));
    worker::run(&serde_json::to_string(&worker::Job { interface, listen, connect: Vec::new(), task })?)
}
