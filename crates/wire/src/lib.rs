//! Reads and writes the frames that tasio exchanges, with no I/O and no allocation.
//!
//! [`parse`] checks a received frame and copies its header values out, once, since a frame may lie in
//! memory that another process writes. Values are named from this host's side: `local` is the
//! destination of a received frame and the source of an emitted one.
//!
//! ```
//! use tasio_wire::{Flags, FourTuple, Headers, Packet, parse};
//!
//! let tuple = FourTuple::new("10.0.0.1:80".parse()?, "10.0.0.2:5000".parse()?);
//! let headers = Headers { tuple, flags: Flags::ACK, ..Headers::default() };
//!
//! let mut frame = [0; 1514];
//! frame[headers.size()..][..5].copy_from_slice(b"hello");
//! let len = headers.emit(&mut frame, 5);
//!
//! let Ok(Packet::Tcp(segment)) = parse(&frame[..len]) else { panic!() };
//! assert_eq!(segment.headers.tuple, tuple.reversed());
//! assert_eq!(segment.payload, b"hello");
//! # Ok::<(), std::net::AddrParseError>(())
//! ```

mod address;
mod arp;
pub mod checksum;
mod ethernet;
mod group;
mod icmp;
mod ip;
mod malformed;
mod ndp;
mod options;
mod packet;
mod peek;
mod seq;
mod sink;
mod tcp;

pub use address::{FourTuple, Ip, IpEndpoint, Mac};
pub use arp::{Arp, ArpOperation};
pub use ethernet::ETHERNET_HEADER_LEN;
pub use group::FlowGroup;
pub use icmp::{EchoRequest, IcmpError, IcmpErrorKind};
pub use ip::Ecn;
pub use malformed::Malformed;
pub use ndp::{Ndp, NdpKind};
pub use options::{SackBlock, SackBlocks, TcpOptions, Timestamps};
pub use packet::{Packet, parse};
pub use peek::peek_tuple;
pub use seq::Seq;
pub use sink::{FrameSink, Offloads};
pub use tcp::{Flags, Headers, Segment};
