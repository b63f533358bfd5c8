//! Batches of events, and flow control that is the program's own.
//!
//! This is the interface of IX. A [`Poller`] reports what has happened to its sockets. A
//! connection's [`Input`] lends the received bytes until the program releases them, and its
//! [`Output`] takes replies and says when it has no more room. Nothing but [`Poller::poll`] waits
//! for the network.
//!
//! The same program serves ordinary clients, and runs with no service. The kernel then carries
//! those connections.
//!
//! An echo server, which stops reading from a client that does not read its replies:
//!
//! ```
//! use tasio::low::{EventKind, Poller};
//!
//! let mut poller = Poller::new()?;
//! let listener = poller.listen("127.0.0.1:0", 0)?;
//! # let address = poller.local_addr(listener)?;
//! # let client = std::thread::spawn(move || {
//! #     let mut client = std::net::TcpStream::connect(address)?;
//! #     std::io::Write::write_all(&mut client, b"hello")?;
//! #     client.shutdown(std::net::Shutdown::Write)?;
//! #     std::io::read_to_string(client)
//! # });
//! let mut events = Vec::new();
//! loop {
//!     poller.poll(&mut events, None)?;
//!     for event in &events {
//!         match event.kind {
//!             EventKind::Received | EventKind::Sent => {
//!                 let (mut input, mut output) = poller.stream(event.id)?;
//!                 while !input.is_empty() && !output.is_full() {
//!                     let sent = output.try_write(input.front());
//!                     input.release(sent);
//!                 }
//!             }
//!             EventKind::Closed(_) => poller.close(event.id),
//!             _ => {}
//!         }
//!     }
//! #   if events.iter().any(|event| matches!(event.kind, EventKind::Closed(_))) { break }
//! }
//! # assert_eq!(client.join().unwrap()?, "hello");
//! # Ok::<(), std::io::Error>(())
//! ```

pub(crate) mod acceptor;
mod buffer;
mod buffer_cache;
mod flight;
#[cfg(feature = "in-process")]
mod in_process;
mod input;
mod output;
mod poller;
pub(crate) mod reactor;
pub(crate) mod stream;
mod waiters;
mod waker;

pub use buffer::{Block, Buffer, RawBuffer};
pub use input::Input;
pub use output::Output;
pub use poller::Poller;
pub use waker::Waker;

/// Names a listener or a connection of one [`Poller`], which never uses it for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id {
    key: usize,
    serial: u64,
}

/// Something that has happened to a connection.
#[derive(Debug)]
#[non_exhaustive]
pub struct Event {
    /// The connection.
    pub id: Id,
    /// The program's own name for it.
    pub token: u64,
    /// What happened.
    pub kind: EventKind,
}

/// What can happen to a connection. Those of one connection in one batch come in this order.
#[derive(Debug)]
#[non_exhaustive]
pub enum EventKind {
    /// A listener has accepted it. It has the listener's token until [`Poller::set_token`], and no
    /// other event in this batch.
    Incoming,
    /// [`Poller::connect`] has succeeded.
    Connected,
    /// Its [`Input`] has grown. Bytes that are left there are not reported again.
    Received,
    /// Its [`Output`] was full, or had no [room](Output::room). All that was written has now gone into the
    /// stream, and it is worth trying again.
    Sent,
    /// It has ended, and stays until [`Poller::close`].
    ///
    /// `Ok` says that the peer has sent its last byte. It comes only after the batch that reported
    /// that byte, and while the output is not full, so a server that closes now has answered all
    /// that it could. The connection can still be written to, and may yet fail.
    ///
    /// An error is the last event. The death of a service that carries the connection is
    /// [`ConnectionReset`](std::io::ErrorKind::ConnectionReset).
    Closed(std::io::Result<()>),
}
