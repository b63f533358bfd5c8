//! Two hosts on a veth pair, each a network namespace that ends with the test.

use std::fs::File;
use std::io::{self, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, panic, process, thread};

use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};
use tasio_nic::{Device, Xdp};
use tasio_wire::{FourTuple, Mac};

use crate::support::PATIENCE;

pub(crate) const HOST_IP: Ipv4Addr = Ipv4Addr::new(10, 9, 0, 1);
pub(crate) const PEER_IP: Ipv4Addr = Ipv4Addr::new(10, 9, 0, 2);
/// The peer sends to this address at the host's interface, without asking by ARP.
pub(crate) const OWNED_IP: Ipv4Addr = Ipv4Addr::new(10, 9, 0, 8);
pub(crate) const HOST_V6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 1);
pub(crate) const PEER_V6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 2);
pub(crate) const HOST_MAC: Mac = Mac([2, 0, 0, 0, 0, 1]);
pub(crate) const PEER_MAC: Mac = Mac([2, 0, 0, 0, 0, 2]);

pub(crate) struct Host(File);

impl Host {
    fn new() -> Option<Self> {
        let create = || {
            // SAFETY: a new network namespace leaves the table of descriptors shared.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.ok()?;
            Some(Self(File::open("/proc/thread-self/ns/net").unwrap()))
        };
        thread::spawn(create).join().unwrap()
    }

    /// Runs `work` on a thread of this host. The sockets that it opens stay this host's.
    pub(crate) fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let inside = || {
            move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join()).unwrap_or_else(|panic| panic::resume_unwind(panic))
    }

    pub(crate) fn shell(&self, script: &str) -> String {
        let output = self.run(|| Command::new("sh").args(["-ec", script]).output().unwrap());
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    pub(crate) fn wait_until(&self, script: &str) {
        let start = Instant::now();
        while self.shell(&format!("if {script}; then echo yes; fi")).is_empty() {
            assert!(start.elapsed() < PATIENCE, "never true: {script}");
            thread::sleep(Duration::from_millis(10));
        }
    }

    /// Sends a SYN from `port`, or from any port if that is zero, and does not wait for the answer.
    pub(crate) fn start_connecting(&self, port: u16, to: SocketAddr) -> TcpStream {
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let (family, any) = match to {
            SocketAddr::V4(_) => (AddressFamily::INET, SocketAddr::from(([0; 4], port))),
            SocketAddr::V6(_) => (AddressFamily::INET6, SocketAddr::from(([0_u16; 8], port))),
        };
        let socket = self.run(|| rustix::net::socket_with(family, SocketType::STREAM, flags, None)).unwrap();
        sockopt::set_socket_reuseaddr(&socket, true).unwrap();
        rustix::net::bind(&socket, &any).unwrap();
        assert_eq!(rustix::net::connect(&socket, &to), Err(rustix::io::Errno::INPROGRESS));
        let stream = TcpStream::from(socket);
        stream.set_nonblocking(false).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        stream
    }
}

/// A connection between the two kernels. The server, the tuple and the cookie are the host's.
pub(crate) struct Connection {
    pub(crate) client: TcpStream,
    pub(crate) server: TcpStream,
    pub(crate) tuple: FourTuple,
    pub(crate) cookie: u64,
}

pub(crate) struct Hosts {
    /// The one whose `eth0` the device under test shares.
    pub(crate) host: Host,
    pub(crate) peer: Host,
}

impl Hosts {
    /// Gives `None`, for the test to be skipped, without the privileges. `options` go to `ip link add`.
    pub(crate) fn join(options: &str) -> Option<Self> {
        let Some((host, peer)) = Host::new().zip(Host::new()) else {
            assert!(env::var_os("CI").is_none(), "this test needs root");
            // The test harness would hide what `eprintln!` prints.
            io::stderr().write_all(b"skipped: this test needs root\n").unwrap();
            return None;
        };
        let peer_path = format!("/proc/{}/fd/{}", process::id(), peer.0.as_raw_fd());
        host.shell(&format!(
            "ip link add eth0 {options} type veth peer name eth0 {options} netns {peer_path}"
        ));
        for (side, ip, mac) in [(&host, HOST_IP, HOST_MAC), (&peer, PEER_IP, PEER_MAC)] {
            side.shell(&format!(
                "ip link set eth0 address {mac} up; ip link set lo up; ip address add {ip}/24 dev eth0
                 ethtool -K eth0 tx off tso off gso off"
            ));
        }
        for side in [&host, &peer] {
            side.wait_until("ip link show eth0 | grep -q 'state UP'");
        }
        peer.shell(&format!("ip neighbour add {OWNED_IP} lladdr {HOST_MAC} dev eth0"));
        Some(Self { host, peer })
    }

    /// Like [`Self::join`], with IPv6 as well.
    pub(crate) fn join_both_families() -> Option<Self> {
        let hosts = Self::join("")?;
        for (side, ip) in [(&hosts.host, HOST_V6), (&hosts.peer, PEER_V6)] {
            side.shell(&format!("ip address add {ip}/64 dev eth0 nodad"));
        }
        Some(hosts)
    }

    /// Has the two kernels make a connection to this address of the host.
    pub(crate) fn establish(&self, address: SocketAddr) -> Connection {
        let listener = self.host.run(|| TcpListener::bind(address)).unwrap();
        let client = self.peer.run(|| TcpStream::connect_timeout(&address, PATIENCE)).unwrap();
        let (server, remote) = listener.accept().unwrap();
        server.set_read_timeout(Some(PATIENCE)).unwrap();
        let cookie = sockopt::socket_cookie(&server).unwrap();
        Connection { client, server, tuple: FourTuple::new(address, remote), cookie }
    }

    /// Opens the host's device, which owns [`OWNED_IP`].
    pub(crate) fn open(&self) -> Xdp {
        let mut device = open(&self.host);
        device.own(OWNED_IP.into()).unwrap();
        device
    }
}

pub(crate) fn open(host: &Host) -> Xdp {
    host.run(|| Xdp::open("eth0", None)).unwrap()
}
