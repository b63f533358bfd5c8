//! The kernel's IPsec policies, which nothing that the service sends passes through.

use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::{AsFd, BorrowedFd};

use ipnet::IpNet;
use netlink_packet_core::NlasIterator;
use rustix::net::netlink::XFRM;
use tasio_nic::netlink::{Requests, Socket};
use tasio_wire::IpEndpoint;
use zerocopy::FromBytes;
use zerocopy::network_endian::U16;

use super::{RawMessage, TCP};

const XFRM_MSG_GETPOLICY: u16 = 0x15;
const XFRMA_TMPL: u16 = 5;
const POLICY_IN: u8 = 0;
const POLICY_OUT: u8 = 1;
const ALLOW: u8 = 0;

/// `struct xfrm_userpolicy_info`.
#[derive(FromBytes)]
#[repr(C)]
struct PolicyInfo {
    destination: [u8; 16],
    source: [u8; 16],
    /// Each is a port and its mask.
    destination_port: [U16; 2],
    source_port: [U16; 2],
    family: u16,
    destination_prefix: u8,
    source_prefix: u8,
    protocol: u8,
    _lifetimes_and_order: [u8; 115],
    direction: u8,
    action: u8,
    _flags: [u8; 6],
}

/// What one end of a connection must be, for a policy to apply.
struct Selector {
    network: IpNet,
    port: u16,
    mask: u16,
}

impl Selector {
    fn new(family: u16, address: [u8; 16], prefix: u8, [port, mask]: [U16; 2]) -> Option<Self> {
        let is_v4 = i32::from(family) == libc::AF_INET;
        let ip =
            if is_v4 { IpAddr::from(*address.first_chunk::<4>()?) } else { Ipv6Addr::from(address).into() };
        Some(Self { network: IpNet::new(ip, prefix).ok()?, port: port.get(), mask: mask.get() })
    }

    fn covers(&self, end: IpEndpoint) -> bool {
        self.network.contains(&IpAddr::from(end.ip)) && (end.port ^ self.port) & self.mask == 0
    }
}

/// A policy that transforms or blocks TCP. One that exempts some traffic from it is not heeded, which is the safe error.
struct Policy {
    local: Selector,
    remote: Selector,
}

impl Policy {
    fn decode(payload: &[u8]) -> Option<Self> {
        let (info, attributes) = PolicyInfo::read_from_prefix(payload).ok()?;
        let transforms =
            NlasIterator::new(attributes).map_while(Result::ok).any(|it| it.kind() == XFRMA_TMPL);
        ((transforms || info.action != ALLOW) && [0, TCP].contains(&info.protocol)).then_some(())?;
        let source = Selector::new(info.family, info.source, info.source_prefix, info.source_port)?;
        let destination =
            Selector::new(info.family, info.destination, info.destination_prefix, info.destination_port)?;
        match info.direction {
            POLICY_IN => Some(Self { local: destination, remote: source }),
            POLICY_OUT => Some(Self { local: source, remote: destination }),
            _ => None,
        }
    }
}

/// A mirror of the policies. Its descriptor is readable when they have changed.
pub(crate) struct Ipsec {
    events: Socket,
    requests: Requests,
    /// They are missing if they must be read again.
    policies: Option<Vec<Policy>>,
}

impl Ipsec {
    /// Fails without `CAP_NET_ADMIN`, or if the kernel has no IPsec.
    pub(crate) fn open() -> io::Result<Self> {
        Ok(Self {
            events: Socket::subscribe_to_ipsec()?,
            requests: Requests::open(Some(XFRM))?,
            policies: None,
        })
    }

    /// Whether any policy has changed since this was last asked.
    pub(crate) fn take_change(&mut self) -> bool {
        let has_changed = self.events.take_announcements();
        if has_changed {
            self.policies = None;
        }
        has_changed
    }

    /// Whether a policy covers a connection to `remote`, from `local` or else from anywhere. If they cannot be read,
    /// one is taken to.
    pub(crate) fn covers(&mut self, local: Option<IpEndpoint>, remote: IpEndpoint) -> bool {
        if self.policies.is_none() {
            self.policies =
                self.requests.dump(RawMessage(XFRM_MSG_GETPOLICY, Vec::new()), Policy::decode).ok();
        }
        let applies =
            |policy: &Policy| policy.remote.covers(remote) && local.is_none_or(|it| policy.local.covers(it));
        self.policies.as_ref().is_none_or(|policies| policies.iter().any(applies))
    }
}

impl AsFd for Ipsec {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.descriptor.as_fd()
    }
}
