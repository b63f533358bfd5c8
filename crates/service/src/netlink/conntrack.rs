//! A connection's entry in conntrack, which misses all that the service carries.

use std::io;
use std::net::IpAddr;
use std::path::Path;

use netlink_packet_core::{DefaultNla, Emitable, NLA_F_NESTED, NlasIterator};
use rustix::io::Errno;
use rustix::net::netlink::NETFILTER;
use tasio_nic::netlink::Requests;
use tasio_wire::FourTuple;

use super::{RawMessage, TCP};

// The numbers are those of linux/netfilter/nfnetlink_conntrack.h.
const UPDATE: u16 = 0x100;
const GET: u16 = 0x101;
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_STATUS: u16 = 3;
const CTA_PROTOINFO: u16 = 4;
const CTA_HELP: u16 = 5;
const CTA_TUPLE_IP: u16 = 1;
const CTA_TUPLE_PROTO: u16 = 2;
const CTA_PROTO_NUM: u16 = 1;
const CTA_PROTO_PORTS: [u16; 2] = [2, 3];
const CTA_PROTOINFO_TCP: u16 = 1;
const CTA_PROTOINFO_TCP_FLAGS: [u16; 2] = [4, 5];

/// `IPS_SRC_NAT`, `IPS_DST_NAT` and `IPS_SEQ_ADJUST`.
const REWRITES: u32 = 0x70;
const BE_LIBERAL: u8 = 0x08;

/// The length of `struct nfgenmsg`.
const HEADER_LEN: usize = 4;

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let attribute = DefaultNla::new(kind, value.into());
    let mut bytes = vec![0; attribute.buffer_len()];
    attribute.emit(&mut bytes);
    bytes
}

fn nested(kind: u16, parts: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | NLA_F_NESTED, &parts.concat())
}

/// The kernel finds an entry by either of its directions.
fn message(kind: u16, tuple: FourTuple, more: &[u8]) -> RawMessage {
    let address = |place: u16, ip| match IpAddr::from(ip) {
        IpAddr::V4(ip) => attribute(1 + place, &ip.octets()),
        IpAddr::V6(ip) => attribute(3 + place, &ip.octets()),
    };
    let addresses = nested(CTA_TUPLE_IP, &[address(0, tuple.local.ip), address(1, tuple.remote.ip)]);
    let protocol = [
        attribute(CTA_PROTO_NUM, &[TCP]),
        attribute(CTA_PROTO_PORTS[0], &tuple.local.port.to_be_bytes()),
        attribute(CTA_PROTO_PORTS[1], &tuple.remote.port.to_be_bytes()),
    ];
    let name = nested(CTA_TUPLE_ORIG, &[addresses, nested(CTA_TUPLE_PROTO, &protocol)]);
    RawMessage(kind, [&[super::family_of(tuple.local.ip).into(), 0, 0, 0], name.as_slice(), more].concat())
}

fn needs_segments(payload: &[u8]) -> Option<()> {
    let status = |value: &[u8]| value.first_chunk().map_or(0, |&bytes| u32::from_be_bytes(bytes));
    NlasIterator::new(payload.get(HEADER_LEN..)?)
        .map_while(Result::ok)
        .any(|it| it.kind() == CTA_HELP || it.kind() == CTA_STATUS && status(it.value()) & REWRITES != 0)
        .then_some(())
}

/// It is empty if the kernel has no netlink for netfilter.
pub(crate) struct Conntrack(Option<Requests>);

impl Conntrack {
    pub(crate) fn open() -> Self {
        Self(Requests::open(Some(NETFILTER)).ok())
    }

    /// Having no entry is no error, and nor is having no conntrack.
    fn ask(&mut self, request: RawMessage) -> io::Result<Vec<()>> {
        match self
            .0
            .as_mut()
            .ok_or(Errno::NOSYS)
            .and_then(|requests| requests.ask(request, 0, needs_segments))
        {
            Err(error) if error == Errno::NOENT || !Path::new("/proc/net/stat/nf_conntrack").exists() => {
                Ok(Vec::new())
            }
            answers => Ok(answers?),
        }
    }

    /// Whether netfilter must see the connection's every segment: for NAT, a SYN proxy or a helper.
    pub(crate) fn needs_segments(&mut self, tuple: FourTuple) -> io::Result<bool> {
        Ok(!self.ask(message(GET, tuple, &[]))?.is_empty())
    }

    /// Stops conntrack from checking the connection's sequence numbers, as a flow table does.
    pub(crate) fn make_liberal(&mut self, tuple: FourTuple) -> io::Result<()> {
        let flags = CTA_PROTOINFO_TCP_FLAGS.map(|direction| attribute(direction, &[BE_LIBERAL, BE_LIBERAL]));
        self.ask(message(UPDATE, tuple, &nested(CTA_PROTOINFO, &[nested(CTA_PROTOINFO_TCP, &flags)])))
            .map(drop)
    }
}
