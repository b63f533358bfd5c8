//! Looks up one of the kernel's TCP sockets by its addresses, through sock_diag(7).

use std::io;
use std::mem::offset_of;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::time::Duration;

use netlink_packet_core::Parseable;
use netlink_packet_sock_diag::inet::nlas::Nla;
use netlink_packet_sock_diag::inet::{ExtensionFlags, InetRequest, InetResponse, SocketId, StateFlags};
use netlink_packet_sock_diag::{
    AF_INET, AF_INET6, IPPROTO_TCP, SockDiagMessage, TCP_ESTABLISHED, TCP_LISTEN, TCP_SYN_RECV,
};
use rustix::net::netlink::SOCK_DIAG;

use tasio_nic::netlink::{Requests, ask_once};

/// Asks for a socket whatever its cookie.
pub(super) const ANY_COOKIE: [u8; 8] = [0xff; 8];

/// A cookie is two words in the machine's byte order, the low one first.
pub(super) fn cookie_of(id: &SocketId) -> Option<u64> {
    let [low, high] =
        [id.cookie.first_chunk()?, id.cookie.last_chunk()?].map(|&word| u64::from(u32::from_ne_bytes(word)));
    Some(high << 32 | low)
}

/// What the kernel says of a socket.
#[derive(Clone, Copy)]
pub(crate) struct Found {
    pub(crate) cookie: u64,
    pub(crate) user: u32,
    pub(crate) inode: u32,
    pub(crate) ipv6_only: bool,
    /// For a listener, how many connections wait for `accept`.
    pub(crate) waiting: u32,
    /// How long ago a connection last got a segment.
    pub(crate) silent_for: Duration,
    state: u8,
}

fn silent_for(attribute: &Nla) -> Option<Duration> {
    let Nla::TcpInfo(info) = attribute else { return None };
    let millis = |offset: usize| Some(u32::from_ne_bytes(*info.get(offset..)?.first_chunk()?));
    let data = millis(offset_of!(libc::tcp_info, tcpi_last_data_recv))?;
    Some(Duration::from_millis(data.min(millis(offset_of!(libc::tcp_info, tcpi_last_ack_recv))?).into()))
}

/// The open connection that has these addresses, in whichever family its socket is. It is looked for in the network
/// namespace of this `sock_diag` socket, which a client may share.
pub(crate) fn find_connection(
    diag_socket: BorrowedFd<'_>,
    local: SocketAddr,
    remote: SocketAddr,
) -> Option<Found> {
    let [local, remote] = [local, remote].map(|end| SocketAddr::new(end.ip().to_canonical(), end.port()));
    let request = request(local, remote, StateFlags::all()).filter(|_| local != remote)?;
    let is_it = |payload: &[u8]| {
        let id = InetResponse::parse(payload).ok()?.header.socket_id;
        let ends = [(id.source_address, id.source_port), (id.destination_address, id.destination_port)];
        (ends.map(|(ip, port)| SocketAddr::new(ip.to_canonical(), port)) == [local, remote]).then_some(())
    };
    ask_once(diag_socket, request, |payload| is_it(payload).and(Found::decode(payload)))
        .filter(|found| [TCP_ESTABLISHED, TCP_SYN_RECV].contains(&found.state))
}

impl Found {
    fn decode(payload: &[u8]) -> Option<Self> {
        let InetResponse { header, nlas } = InetResponse::parse(payload).ok()?;
        Some(Self {
            cookie: cookie_of(&header.socket_id)?,
            user: header.uid,
            inode: header.inode,
            ipv6_only: nlas.contains(&Nla::SkV6Only(true)),
            waiting: header.recv_queue,
            silent_for: nlas.iter().find_map(silent_for).unwrap_or(Duration::MAX),
            state: header.state,
        })
    }
}

/// The TCP sockets of the service's network namespace.
pub(crate) struct KernelSockets(Requests);

impl KernelSockets {
    pub(crate) fn open() -> io::Result<Self> {
        Requests::open(Some(SOCK_DIAG)).map(Self)
    }

    /// The socket for [`find_connection`].
    pub(crate) fn diag_socket(&self) -> BorrowedFd<'_> {
        self.0.descriptor()
    }

    /// The listener at this address that has this cookie.
    pub(crate) fn listener(&mut self, address: SocketAddr, cookie: u64) -> Option<Found> {
        let any = if address.is_ipv4() {
            IpAddr::from(Ipv4Addr::UNSPECIFIED)
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let request = request(address, SocketAddr::new(any, 0), StateFlags::LISTEN)?;
        let is_it = |found: &Found| found.cookie == cookie && found.state == TCP_LISTEN;
        let decode = |payload: &[u8]| Found::decode(payload).filter(is_it);
        // A lookup is cheap, but finds only one socket of an `SO_REUSEPORT` group.
        let first = self.0.ask(request.clone(), 0, decode).unwrap_or_default().pop();
        first.or_else(|| self.0.dump(request, decode).ok()?.pop())
    }
}

fn request(local: SocketAddr, remote: SocketAddr, states: StateFlags) -> Option<SockDiagMessage> {
    let socket_id = SocketId {
        source_address: local.ip(),
        source_port: local.port(),
        destination_address: remote.ip(),
        destination_port: remote.port(),
        interface_id: 0,
        cookie: ANY_COOKIE,
    };
    let family = if local.is_ipv4() { AF_INET } else { AF_INET6 };
    let request =
        InetRequest { family, protocol: IPPROTO_TCP, extensions: ExtensionFlags::INFO, states, socket_id };
    (local.is_ipv4() == remote.is_ipv4()).then_some(SockDiagMessage::InetRequest(request))
}
