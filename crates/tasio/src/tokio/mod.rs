//! TCP sockets shaped like those of [`tokio::net`], for either of tokio's runtimes.
//!
//! ```
//! use tasio::tokio::{TcpListener, TcpStream}; // was: use tokio::net::{TcpListener, TcpStream};
//! use tokio::io::{AsyncReadExt, AsyncWriteExt};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> std::io::Result<()> {
//! let listener = TcpListener::bind("127.0.0.1:0").await?;
//! let mut client = TcpStream::connect(listener.local_addr()?).await?;
//! let (mut server, _) = listener.accept().await?;
//!
//! client.write_all(b"hello").await?;
//! client.shutdown().await?;
//! let mut text = String::new();
//! server.read_to_string(&mut text).await?;
//! assert_eq!(text, "hello");
//! # Ok(())
//! # }
//! ```
//!
//! As with tokio's own, a socket belongs to the runtime in which it was made, and making one panics
//! outside a runtime that has I/O enabled. While it has accelerated sockets, a runtime has one more task,
//! which wakes theirs. There is no other thread.
//!
//! # Cancellation
//!
//! A future that is dropped before it is done has read, written and accepted nothing: bytes move only in
//! the poll that reports them. A dropped `connect` closes its connection.

#[cfg(feature = "axum")]
mod axum;
mod descriptors;
mod driver;
mod kernel;
mod listener;
mod owned;
mod reactor;
mod stream;
pub mod tcp;
mod wakers;
mod watched;

pub use listener::TcpListener;
pub use stream::TcpStream;
#[doc(no_inline)]
pub use tokio::net::{ToSocketAddrs, UdpSocket, lookup_host};
