//! A server whose workers share out the connections as they become ready, as in ZygOS.
//!
//! An idle worker takes any connection that has a request, so a long request holds up no other
//! connection while a worker is free. One worker at a time has a connection, so its handler needs
//! no lock and its replies stay in order.
//!
//! ```
//! use std::io::{BufRead, BufReader, Write};
//!
//! // Numbers each connection's lines.
//! let server = tasio::server::Server::start("127.0.0.1:0", 4, |_peer| {
//!     let mut count = 0;
//!     move |input, output| {
//!         let bytes = input.peek(1024);
//!         match bytes.iter().position(|&byte| byte == b'\n') {
//!             Some(end) => {
//!                 count += 1;
//!                 write!(output, "{count} ")?;
//!                 output.write(&bytes[..=end]);
//!                 input.release(end + 1);
//!             }
//!             None if bytes.len() == 1024 => return Err(std::io::ErrorKind::InvalidData.into()),
//!             None => {}
//!         }
//!         Ok(())
//!     }
//! })?;
//!
//! let mut client = std::net::TcpStream::connect(server.local_addr())?;
//! client.write_all(b"one\ntwo\n")?;
//! let replies: Vec<_> = BufReader::new(client).lines().take(2).collect::<Result<_, _>>()?;
//! assert_eq!(replies, ["1 one", "2 two"]);
//! # Ok::<(), std::io::Error>(())
//! ```

mod connections;
// These two are public only so that the benchmarks can measure them, and may change in any release.
#[doc(hidden)]
pub mod scheduler;
#[doc(hidden)]
pub mod worker_pool;

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::{fmt, io};

use self::connections::Connections;
use self::worker_pool::WorkerPool;
use crate::error::invalid;
use crate::low::{Input, Output};

/// A listener and its worker threads.
///
/// Dropping it waits for the handlers that are running, and then closes every connection.
#[must_use = "the server stops when it is dropped"]
pub struct Server {
    worker_pool: Arc<WorkerPool<Connections>>,
    workers: Vec<JoinHandle<io::Result<()>>>,
}

impl Server {
    /// Listens, for accelerated and ordinary clients alike, and starts so many `workers`.
    ///
    /// `new_handler` is given each new connection's peer, and makes that connection's handler. A
    /// handler should answer one request, release its bytes, and return, so that other connections
    /// have their turns between the requests of a pipeline. It is called:
    ///
    /// - when the connection opens, and when bytes arrive;
    /// - again, for as long as it releases bytes and some are left;
    /// - not while the output is [full](Output::is_full), but when it has room again;
    /// - when the input [is finished](Input::is_finished) or has [failed](Input::error);
    /// - now and then with nothing new.
    ///
    /// The connection is closed, after all that was written, when the handler returns an error or
    /// releases no more of an input that has ended. If the handler panics the connection is reset,
    /// and the worker goes on.
    pub fn start<F, H>(address: impl ToSocketAddrs, workers: usize, new_handler: F) -> io::Result<Self>
    where
        F: Fn(SocketAddr) -> H + Send + Sync + 'static,
        H: FnMut(&mut Input<'_>, &mut Output<'_>) -> io::Result<()> + Send + 'static,
    {
        if workers == 0 {
            return Err(invalid("a server needs at least one worker"));
        }
        let connections = Connections::bind(address, Box::new(move |peer| Box::new(new_handler(peer))))?;
        let mut server =
            Self { worker_pool: Arc::new(WorkerPool::new(connections, workers)), workers: Vec::new() };
        for worker in 0..workers {
            let worker_pool = server.worker_pool.clone();
            let builder = thread::Builder::new().name(format!("tasio-worker-{worker}"));
            server.workers.push(builder.spawn(move || worker_pool.serve(worker))?);
        }
        Ok(server)
    }

    /// Where it listens.
    pub fn local_addr(&self) -> SocketAddr {
        self.worker_pool.work.address
    }

    /// Serves for ever, unless the workers can no longer wait for events.
    pub fn wait(mut self) -> io::Result<()> {
        self.join()
    }

    fn join(&mut self) -> io::Result<()> {
        let ended = |worker: JoinHandle<_>| {
            worker.join().unwrap_or_else(|_| Err(io::Error::other("a worker panicked")))
        };
        Vec::from_iter(self.workers.drain(..).map(ended)).into_iter().collect()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.worker_pool.stop();
        // A handler may drop its own server, and cannot wait for itself.
        self.workers.retain(|worker| worker.thread().id() != thread::current().id());
        let _ = self.join();
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Server").field("address", &self.local_addr()).finish_non_exhaustive()
    }
}
