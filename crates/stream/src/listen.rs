//! Where the server listens.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::str::FromStr;

use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use crate::Error;

/// The value of `--listen`. With port 0, the kernel picks one.
#[derive(Clone, Copy, Debug)]
pub enum Listen {
    /// One address, or a wildcard.
    Address(SocketAddr),
    /// All of the host's addresses, of both families.
    Port(u16),
}

impl FromStr for Listen {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let port = text.strip_prefix(':').unwrap_or(text).parse().map(Self::Port);
        port.or_else(|_| text.parse().map(Self::Address))
            .map_err(|_| "give a port up to 65535, or an address and a port like 10.0.0.7:443 or [::1]:443")
    }
}

impl Listen {
    /// The addresses that each thread is to listen at, of which there is at least one. Nobody else listens there.
    pub(crate) fn resolve(self) -> Result<Vec<SocketAddr>, Error> {
        let mut addresses = match self {
            Self::Address(address) => vec![address],
            Self::Port(port) => wildcards(port),
        };
        let mut port = addresses[0].port();
        for address in &mut addresses {
            address.set_port(port);
            *address = check_unused(*address).map_err(|cause| Error::Listen { address: *address, cause })?;
            port = address.port();
        }
        Ok(addresses)
    }
}

/// A host may lack IPv6, or keep IPv4 out of its IPv6 sockets.
fn wildcards(port: u16) -> Vec<SocketAddr> {
    let ipv4 = (Ipv4Addr::UNSPECIFIED, port).into();
    let ipv6 = (Ipv6Addr::UNSPECIFIED, port).into();
    match socket_for(ipv6).and_then(sockopt::ipv6_v6only) {
        Ok(false) => vec![ipv6],
        Ok(true) => vec![ipv6, ipv4],
        Err(_) => vec![ipv4],
    }
}

/// Checks that nobody listens at `address`, and resolves port 0. The threads use `SO_REUSEPORT`, so their own binds
/// would succeed beside a second server.
fn check_unused(address: SocketAddr) -> io::Result<SocketAddr> {
    let probe = socket_for(address)?;
    sockopt::set_socket_reuseaddr(&probe, true)?;
    sockopt::set_ip_freebind(&probe, true)?;
    net::bind(&probe, &address)?;
    Ok(net::getsockname(&probe)?.try_into()?)
}

fn socket_for(address: SocketAddr) -> rustix::io::Result<OwnedFd> {
    let family = if address.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
    net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)
}
