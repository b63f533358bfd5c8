//! Whether a kernel socket that a client once showed still listens, by sock_diag(7).
//!
//! The service cannot keep the socket and look, since that would keep it open after its program's close.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use foldhash::HashMap;
use netlink_packet_core::Parseable;
use netlink_packet_sock_diag::inet::nlas::Nla;
use netlink_packet_sock_diag::inet::{ExtensionFlags, InetRequest, InetResponse, SocketId, StateFlags};
use netlink_packet_sock_diag::{AF_INET, AF_INET6, IPPROTO_TCP, SockDiagMessage, TCP_LISTEN};
use rustix::io::Errno;
use rustix::net::netlink::SOCK_DIAG;
use tasio_fastpath::Instant;
use tasio_slowpath::{ListenRequest, ListenerStatus};

use super::sockets::{ANY_COOKIE, cookie_of};
use tasio_nic::netlink::Requests;

/// One list serves for all the listeners that are asked about together. Any user can make the list
/// long, so it is also kept for a multiple of the time that it took.
const LIST_KEPT: Duration = Duration::from_millis(500);
const LIST_KEPT_TIMES: u32 = 50;

/// A listening socket, as the kernel has it.
struct Found {
    address: SocketAddr,
    ipv6_only: bool,
    interface: u32,
}

impl Found {
    /// Gives its cookie too.
    fn decode(payload: &[u8]) -> Option<(u64, Self)> {
        let InetResponse { header, nlas } = InetResponse::parse(payload).ok()?;
        let id = header.socket_id;
        let found = Self {
            address: SocketAddr::new(id.source_address, id.source_port),
            ipv6_only: nlas.contains(&Nla::SkV6Only(true)),
            interface: id.interface_id,
        };
        (header.state == TCP_LISTEN).then_some((cookie_of(&id)?, found))
    }

    fn status(&self, shown: &ListenRequest) -> ListenerStatus {
        if (self.address, self.ipv6_only) != (shown.address, shown.ipv6_only) {
            ListenerStatus::Gone
        } else if self.interface != 0 {
            ListenerStatus::BoundToDevice
        } else {
            ListenerStatus::Listening
        }
    }
}

/// Asks for the listener that would take a connection to `address`. In a dump, port 0 asks for all.
fn request(address: SocketAddr) -> SockDiagMessage {
    let (family, blank) =
        if address.is_ipv4() { (AF_INET, SocketId::new_v4()) } else { (AF_INET6, SocketId::new_v6()) };
    let (source_address, source_port) = (address.ip(), address.port());
    SockDiagMessage::InetRequest(InetRequest {
        family,
        protocol: IPPROTO_TCP,
        extensions: ExtensionFlags::empty(),
        states: StateFlags::LISTEN,
        socket_id: SocketId { source_address, source_port, cookie: ANY_COOKIE, ..blank },
    })
}

/// The listening TCP sockets of the service's network namespace.
pub(crate) struct KernelListeners {
    requests: Requests,
    /// All of them by cookie, as they were when `listed`.
    list: HashMap<u64, Found>,
    listed: Instant,
    kept_until: Instant,
}

impl KernelListeners {
    /// Fails if the kernel lacks sock_diag for TCP, or a sandbox forbids it.
    pub(crate) fn open() -> io::Result<Self> {
        let requests = Requests::open(Some(SOCK_DIAG))?;
        let never = Instant::default();
        let mut listeners = Self { requests, list: Default::default(), listed: never, kept_until: never };
        listeners.dump([0_u8; 4].into())?;
        Ok(listeners)
    }

    /// See [`Host::status`](tasio_slowpath::Host::status).
    pub(crate) fn status(
        &mut self,
        listener: &ListenRequest,
        shown: Instant,
        now: Instant,
    ) -> Option<ListenerStatus> {
        let answers = self.requests.ask(request(listener.address), 0, Found::decode).unwrap_or_default();
        if let Some((_, found)) = answers.iter().find(|(cookie, _)| *cookie == listener.cookie) {
            return Some(found.status(listener));
        }
        // That lookup is cheap, but finds only one socket of an `SO_REUSEPORT` group.
        if now >= self.kept_until {
            self.make_list(now).ok()?;
        }
        let found = self.list.get(&listener.cookie);
        (shown < self.listed).then(|| found.map_or(ListenerStatus::Gone, |found| found.status(listener)))
    }

    fn make_list(&mut self, now: Instant) -> Result<(), Errno> {
        let began = std::time::Instant::now();
        let (v4, v6) = (self.dump([0_u8; 4].into())?, self.dump([0_u8; 16].into())?);
        self.list = v4.into_iter().chain(v6).collect();
        self.listed = now;
        self.kept_until = now + LIST_KEPT.max(began.elapsed() * LIST_KEPT_TIMES);
        Ok(())
    }

    fn dump(&mut self, family: IpAddr) -> Result<Vec<(u64, Found)>, Errno> {
        self.requests.dump(request(SocketAddr::new(family, 0)), Found::decode)
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::{AsFd, AsRawFd, OwnedFd};
    use std::os::unix::net::UnixDatagram;

    use rustix::net::{self, AddressFamily, Shutdown, SocketFlags, SocketType, sockopt};
    use tasio_control as control;
    use tasio_control::discovery::namespace_of;
    use tasio_queues::control::Request;
    use tasio_rig::Namespace;

    use super::*;
    use crate::kernel_socket::KernelSocket;

    /// Runs a test in a network of its own, or else says that it was skipped.
    fn in_private(test: impl FnOnce(&mut dyn FnMut(&ListenRequest) -> ListenerStatus) + Send) {
        let Some(namespace) = Namespace::new().unwrap() else {
            assert!(std::env::var_os("CI").is_none(), "this test needs root");
            return io::Write::write_all(&mut io::stderr(), b"skipped: this test needs root\n").unwrap();
        };
        let run = || {
            namespace.enter().unwrap();
            let (mut kernel, mut now) = (KernelListeners::open().unwrap(), Instant::default());
            test(&mut |listener| {
                now = now + Duration::from_secs(600);
                kernel.status(listener, Instant::default(), now).unwrap()
            });
        };
        std::thread::scope(|scope| scope.spawn(run).join().unwrap());
    }

    fn listen(address: &str, ipv6_only: bool) -> (OwnedFd, ListenRequest) {
        let address: SocketAddr = address.parse().unwrap();
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket = net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None).unwrap();
        let _ = sockopt::set_ipv6_v6only(&socket, ipv6_only);
        sockopt::set_socket_reuseport(&socket, true).unwrap();
        sockopt::set_ip_freebind(&socket, true).unwrap();
        net::bind(&socket, &address).and_then(|()| net::listen(&socket, 1)).unwrap();
        let shown = KernelSocket::inspect(socket.as_fd(), namespace_of(socket.as_fd())).unwrap().listener();
        (socket, shown.unwrap())
    }

    #[test]
    fn each_listener_of_a_group_stands_until_it_is_shut_down_whatever_its_address() {
        let v4 = ["0.0.0.0:80", "127.0.0.1:80", "192.0.2.1:80", "[::ffff:127.0.0.1]:80", "[::]:80"];
        let v6 = ["[::]:80", "[::1]:80", "[2001:db8::1]:80"];
        in_private(|status| {
            for (address, ipv6_only) in v4.map(|it| (it, false)).into_iter().chain(v6.map(|it| (it, true))) {
                let group = [(); 4].map(|()| listen(address, ipv6_only));
                for (ended, (socket, _)) in group.iter().enumerate() {
                    let mut expected = [ListenerStatus::Listening; 4];
                    expected[..ended].fill(ListenerStatus::Gone);
                    assert_eq!(group.each_ref().map(|(_, shown)| status(shown)), expected, "{address}");
                    net::shutdown(socket, Shutdown::Read).unwrap();
                }
                assert_eq!(status(&group[3].1), ListenerStatus::Gone);
            }
        });
    }

    #[test]
    fn a_listener_stands_in_flight_but_not_once_it_has_moved() {
        in_private(|status| {
            let ((socket, shown), (here, there)) =
                (listen("0.0.0.0:0", false), UnixDatagram::pair().unwrap());
            control::send(here.as_fd(), &Request::Sync, &[socket.as_fd()]).unwrap();
            drop(socket);
            assert_eq!(status(&shown), ListenerStatus::Listening);

            let (_, [Some(socket), ..]) = control::receive::<Request>(there.as_fd()).unwrap() else {
                panic!("the socket was lost")
            };
            let (fd, name) = (socket.as_raw_fd(), c"lo".as_ptr().cast());
            // SAFETY: the value is a name, with its length.
            assert_eq!(unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_BINDTODEVICE, name, 3) }, 0);
            assert_eq!(status(&shown), ListenerStatus::BoundToDevice);

            net::shutdown(&socket, Shutdown::Read).unwrap();
            net::bind(&socket, &SocketAddr::from(([127, 0, 0, 2], shown.address.port()))).unwrap();
            net::listen(&socket, 1).unwrap();
            assert_eq!(status(&shown), ListenerStatus::Gone);
        });
    }

    #[test]
    fn a_list_says_nothing_of_a_listener_that_is_newer() {
        in_private(|_| {
            let (mut kernel, then) = (KernelListeners::open().unwrap(), Instant::default() + LIST_KEPT);
            kernel.make_list(then).unwrap();
            let group = [(); 2].map(|()| listen("0.0.0.0:80", false));
            let statuses = group.each_ref().map(|(_, shown)| kernel.status(shown, then, then));
            assert!(statuses.contains(&None) && statuses.contains(&Some(ListenerStatus::Listening)));
        });
    }
}
