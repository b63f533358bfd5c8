//! The echo servers. Each is a process of its own, which runs until it is killed.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::tcp::worker::{self, Address, Duty, Interface, Task};

/// The length of a request, and of its reply.
pub(super) const MESSAGE: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Server {
    /// That of `tasio-bench tcp`, on the kernel's sockets.
    Epoll,
    LowLevel,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Job {
    pub(super) server: Server,
    pub(super) address: Address,
}

pub(crate) fn run(job: &str) -> Result<()> {
    let Job { server, address } = serde_json::from_str(job)?;
    match server {
        Server::Epoll => as_worker(Interface::Sockets, address),
        Server::LowLevel => as_worker(Interface::Direct, address),
    }
}

fn as_worker(interface: Interface, address: Address) -> Result<()> {
    let (listen, task) = (vec![address], Task::Serve(Duty::Echo(MESSAGE)));
    worker::run(&serde_json::to_string(&worker::Job { interface, listen, connect: Vec::new(), task })?)
}
