//! TCP sockets shaped like those of [`std::net`].
//!
//! ```
//! use std::io::{Read, Write};
//! use tasio::net::{TcpListener, TcpStream}; // was: use std::net::{TcpListener, TcpStream};
//!
//! let listener = TcpListener::bind("127.0.0.1:0")?;
//! let mut client = TcpStream::connect(listener.local_addr()?)?;
//! let (mut server, _) = listener.accept()?;
//!
//! client.write_all(b"hello")?;
//! drop(client);
//! let mut text = String::new();
//! server.read_to_string(&mut text)?;
//! assert_eq!(text, "hello");
//! # std::io::Result::Ok(())
//! ```
//!
//! They have no descriptor to give out, since the kernel's would not see an accelerated connection's bytes.

mod listener;
mod stream;

#[doc(no_inline)]
pub use std::net::{
    AddrParseError, IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, SocketAddrV4, SocketAddrV6,
    ToSocketAddrs, UdpSocket,
};

pub use listener::{Incoming, TcpListener};
#[cfg(feature = "tokio")]
pub(crate) use stream::Carrier;
pub use stream::TcpStream;
