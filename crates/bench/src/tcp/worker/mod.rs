//! The servers and load generators. Each is a process of its own, with one thread.
//!
//! A load generator takes its steps when told to, so that several keep time together and can be
//! measured between steps. It prints a line after each, and then waits for a line.
//!
//! | Told | It does | It prints |
//! |---|---|---|
//! | | starts | `null` |
//! | `null` | opens its connections, and uses each | `null` |
//! | a [`Window`] | makes its load | a [`Tally`] |
//! | `null` | exits | |

mod audience;
mod buffered;
mod direct;
mod in_process;
mod load;
mod network;
mod protocols;
mod server;
mod sockets;
mod tuples;
mod viewers;

use std::io;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
pub(super) use tasio_queues::system::monotonic_time as now;

pub(super) use self::audience::{FILE_NAME, file_contents};
use self::buffered::BufferedNetwork;
pub(crate) use self::buffered::Interface;
pub(crate) use self::in_process::{CONFIG_VARIABLE, in_process_poller};
pub(crate) use self::load::{ECHO, Load, Pace};
pub(crate) use self::network::Address;
use self::protocols::{Echo, Store};
pub(crate) use self::protocols::{Protocol, verify};
pub(super) use self::tuples::STAGES;
pub(crate) use self::viewers::{CHUNK, Contents, REQUESTS, Viewing};

#[derive(Serialize, Deserialize)]
pub(crate) struct Job {
    pub(crate) interface: Interface,
    pub(crate) listen: Vec<Address>,
    pub(crate) connect: Vec<Address>,
    pub(crate) task: Task,
}

impl Job {
    pub(crate) fn server(interface: Interface, listen: Vec<Address>, task: Task) -> Self {
        Self { interface, listen, connect: Vec::new(), task }
    }

    pub(crate) fn client(interface: Interface, connect: Vec<Address>, task: Task) -> Self {
        Self { interface, listen: Vec::new(), connect, task }
    }

    pub(crate) fn run(self) -> Result<()> {
        let net = BufferedNetwork::new(self.interface, &self.listen)?;
        match self.task {
            Task::Echo(size) => server::reply(net, Echo(size)),
            Task::Store => server::reply(net, Store::new()),
            Task::Stage(index) => server::forward(net, index, &self.connect[0]),
            Task::Load(load) => load::run(net, load, &self.connect),
            Task::Audience(listeners) => audience::run(net, listeners, &self.connect[0]),
            Task::Viewers(viewing) => viewers::run(net, viewing, &self.connect[0]),
        }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Task {
    Echo(usize),
    Store,
    /// This stage of the pipeline.
    Stage(usize),
    Load(Load),
    /// So many listeners fetch a file over HTTP, again and again.
    Audience(usize),
    Viewers(Viewing),
}

/// The time that counts, on the clock of [`now`]. The load starts earlier, to warm up.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Window {
    pub(super) begin: Duration,
    pub(super) end: Duration,
}

impl Window {
    fn contains(self, time: Duration) -> bool {
        (self.begin..self.end).contains(&time)
    }
}

/// What a load generator saw in the window.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Tally {
    /// Replies, or for an audience or viewers bytes.
    pub(super) received: u64,
    /// How many connections received anything.
    pub(super) served: usize,
    /// Figures that one process alone can give, by name.
    pub(super) figures: Vec<(String, f64)>,
}

/// Reports a step, and waits to be told the next.
fn report<T: DeserializeOwned>(outcome: impl Serialize) -> Result<T> {
    println!("{}", serde_json::to_string(&outcome)?);
    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

/// The length of the HTTP response's head at the front of `input`, if all of it is there. Its status must be 200.
fn head_len(input: &[u8]) -> Result<Option<usize>> {
    let Some(end) = input.windows(4).position(|bytes| bytes == b"\r\n\r\n") else { return Ok(None) };
    ensure!(input.get(8..13) == Some(b" 200 "), "the server said {}", input[..end].escape_ascii());
    Ok(Some(end + 4))
}

/// The element at `index`, for which the table grows if it must.
fn entry<T: Default>(table: &mut Vec<T>, index: usize) -> &mut T {
    if index >= table.len() {
        table.resize_with(index + 1, T::default);
    }
    &mut table[index]
}
