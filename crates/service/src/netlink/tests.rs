//! The mirror against a real kernel, in a network namespace that ends with the test.

use std::fmt::Write as _;
use std::io::Write as _;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::{env, panic, thread};

use netlink_packet_core::NlasIterator;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::netlink::NETFILTER;
use rustix::thread::{CapabilitySet, CapabilitySets, UnshareFlags, set_capabilities, unshare_unsafe};
use tasio_wire::IpEndpoint;

use super::*;

const NEAR: u32 = 7;
const FAR_MAC: Mac = Mac([2, 0, 0, 0, 0, 2]);

fn ip(text: &str) -> Ip {
    text.parse::<IpAddr>().unwrap().into()
}

fn end(text: &str) -> IpEndpoint {
    text.parse::<SocketAddr>().unwrap().into()
}

fn tuple(local: &str, remote: &str) -> FourTuple {
    FourTuple { local: end(local), remote: end(remote) }
}

/// The route of a socket of root's that is not bound.
fn route_to(netlink: &mut Netlink, address: &str) -> Option<Route> {
    let remote = IpEndpoint { ip: ip(address), port: 80 };
    netlink.route(FourTuple { local: IpEndpoint::default(), remote }, 0, false)
}

fn shell(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Runs `test` on a host whose interface `near` has 10.9.0.1/24 and fd00::1/64.
fn on_a_new_host(test: fn(&mut Netlink)) {
    let inside = move || {
        // SAFETY: a new network namespace leaves the table of descriptors shared.
        if unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.is_err() {
            assert!(env::var_os("CI").is_none(), "this test needs root");
            // The test harness would hide what `eprintln!` prints.
            return io::stderr().write_all(b"skipped: this test needs root\n").unwrap();
        }
        shell(&format!(
            "ip link add near index {NEAR} type veth peer name far address {FAR_MAC}
             for name in lo near far; do ip link set $name addrgenmode none up; done
             ip address add 10.9.0.1/24 dev near; ip address add fd00::1/64 dev near nodad
             until [ $(ip link | grep -c 'state UP') = 2 ]; do sleep 0.01; done"
        ));
        test(&mut Netlink::open().unwrap());
    };
    thread::spawn(inside).join().unwrap_or_else(|panic| panic::resume_unwind(panic));
}

fn expect(netlink: &mut Netlink, change: NetworkChange) {
    loop {
        let patience = Timespec { tv_sec: 20, tv_nsec: 0 };
        assert_eq!(poll(&mut [PollFd::new(netlink, PollFlags::IN)], Some(&patience)), Ok(1), "no {change:?}");
        if netlink.poll_changes().unwrap().contains(&change) {
            return;
        }
    }
}

fn neighbour(address: &str, mac: Option<Mac>) -> NetworkChange {
    NetworkChange::Neighbour { interface: NEAR, ip: ip(address), mac }
}

#[test]
fn addresses_of_both_families_are_followed() {
    on_a_new_host(|netlink| {
        let address = |text, prefix| Address { interface: NEAR, ip: ip(text), prefix };
        let on_near = |netlink: &Netlink| -> Vec<_> {
            netlink.addresses().iter().copied().filter(|address| address.interface == NEAR).collect()
        };
        assert_eq!(on_near(netlink), [address("10.9.0.1", 24), address("fd00::1", 64)]);

        shell("ip address del fd00::1/64 dev near; ip address add 10.7.0.1 peer 10.7.0.2/32 dev near");
        expect(netlink, NetworkChange::Addresses);
        assert_eq!(on_near(netlink), [address("10.9.0.1", 24), address("10.7.0.1", 32)]);
    });
}

#[test]
fn routes_give_the_source_the_next_hop_and_the_mtu() {
    on_a_new_host(|netlink| {
        let direct = Route { interface: NEAR, source: ip("10.9.0.1"), next_hop: ip("10.9.0.5"), mtu: 1500 };
        assert_eq!(route_to(netlink, "10.9.0.5"), Some(direct));
        assert_eq!(route_to(netlink, "10.8.0.1"), None);

        shell("ip route add 10.8.0.0/16 via 10.9.0.5 mtu 1400; ip route add fd01::/64 via fd00::5");
        expect(netlink, NetworkChange::Routes);
        assert_eq!(route_to(netlink, "10.8.0.1"), Some(Route { mtu: 1400, ..direct }));
        let v6 = Route { source: ip("fd00::1"), next_hop: ip("fd00::5"), ..direct };
        assert_eq!(route_to(netlink, "fd01::1"), Some(v6));
    });
}

#[test]
fn only_another_single_host_has_a_route() {
    on_a_new_host(|netlink| {
        shell(
            "ip route add default via 10.9.0.5; ip route add blackhole 10.1.0.1; ip route add prohibit 10.1.0.2",
        );
        expect(netlink, NetworkChange::Routes);
        for address in
            ["10.9.0.1", "127.0.0.1", "10.9.0.255", "224.0.0.1", "10.1.0.1", "10.1.0.2", "::1", "0.0.0.0"]
        {
            assert_eq!(route_to(netlink, address), None, "{address}");
        }
    });
}

#[test]
fn a_rule_on_the_source_or_a_lost_link_ends_a_route() {
    on_a_new_host(|netlink| {
        let from_second = tuple("10.9.0.3:4000", "10.9.0.5:80");
        shell("ip address add 10.9.0.3/24 dev near");
        expect(netlink, NetworkChange::Addresses);
        assert_eq!(netlink.route(from_second, 0, true).map(|route| route.source), Some(ip("10.9.0.3")));

        shell("ip rule add from 10.9.0.3 prohibit");
        expect(netlink, NetworkChange::Routes);
        assert_eq!(netlink.route(from_second, 0, true), None);
        assert_eq!(netlink.route(from_second, 0, false).map(|route| route.source), Some(ip("10.9.0.1")));

        let down = LinkState { is_up: false, ..netlink.link(NEAR).unwrap() };
        shell("ip link set near down");
        expect(netlink, NetworkChange::Link { interface: NEAR, link: Some(down) });
        assert_eq!(route_to(netlink, "10.9.0.5"), None);
        shell("ip link del near");
        expect(netlink, NetworkChange::Link { interface: NEAR, link: None });
    });
}

/// Adds a rule that sends what it selects through a gateway, in both families. Gives a test of whether it selects a
/// user's connection between two ports.
fn divert(netlink: &mut Netlink, selector: &str) -> impl FnMut(u32, u16, u16) -> [bool; 2] {
    shell(&format!(
        "ip route add default via 10.9.0.6 table 7; ip route add default via fd00::6 table 7
         for family in -4 -6; do ip $family rule add {selector} table 7; done"
    ));
    |user, local_port, remote_port| {
        [("10.9.0.1", "10.9.0.5"), ("[fd00::1]", "[fd00::5]")].map(|(local, remote)| {
            let tuple = tuple(&format!("{local}:{local_port}"), &format!("{remote}:{remote_port}"));
            netlink.route(tuple, user, true).unwrap().next_hop != tuple.remote.ip
        })
    }
}

#[test]
fn a_route_heeds_a_rule_on_the_user() {
    on_a_new_host(|netlink| {
        let mut is_diverted = divert(netlink, "uidrange 1000-1000");
        assert_eq!(is_diverted(1000, 4000, 80), [true; 2]);
        assert_eq!(is_diverted(1001, 4000, 80), [false; 2]);
    });
}

#[test]
fn a_route_heeds_a_rule_on_the_ports() {
    on_a_new_host(|netlink| {
        let mut is_diverted = divert(netlink, "ipproto tcp sport 4000 dport 80");
        assert_eq!(is_diverted(0, 4000, 80), [true; 2]);
        assert_eq!(is_diverted(0, 4001, 80), [false; 2]);
        assert_eq!(is_diverted(0, 4000, 81), [false; 2]);
    });
}

#[test]
fn a_neighbour_is_followed_until_it_is_forgotten() {
    on_a_new_host(|netlink| {
        for address in ["10.9.0.8", "fd00::8"] {
            shell(&format!("ip neighbour add {address} lladdr {FAR_MAC} dev near"));
            expect(netlink, neighbour(address, Some(FAR_MAC)));
            assert_eq!(netlink.neighbour(NEAR, ip(address)), Some(FAR_MAC));

            shell(&format!("ip neighbour del {address} dev near"));
            expect(netlink, neighbour(address, None));
            assert_eq!(netlink.neighbour(NEAR, ip(address)), None);
        }
    });
}

#[test]
fn lost_announcements_are_made_up_for() {
    on_a_new_host(|netlink| {
        shell(&format!("ip neighbour add 10.9.0.8 lladdr {FAR_MAC} dev near"));
        expect(netlink, neighbour("10.9.0.8", Some(FAR_MAC)));
        rustix::net::sockopt::set_socket_recv_buffer_size(&*netlink, 0).unwrap();

        let mut batch = String::new();
        for host in 10..200 {
            writeln!(batch, "neighbour add 10.9.0.{host} lladdr {FAR_MAC} dev near").unwrap();
        }
        batch += "neighbour del 10.9.0.8 dev near\nneighbour del 10.9.0.10 dev near\naddress add 10.7.0.1 dev near";
        shell(&format!("echo '{batch}' | ip -batch -"));

        let changes = netlink.poll_changes().unwrap();
        for change in
            [neighbour("10.9.0.8", None), neighbour("10.9.0.199", Some(FAR_MAC)), NetworkChange::Addresses]
        {
            assert!(changes.contains(&change), "no {change:?}");
        }
        netlink.poll_changes().unwrap();
        assert_eq!(netlink.neighbour(NEAR, ip("10.9.0.10")), None);
    });
}

#[test]
fn reading_needs_no_privilege() {
    on_a_new_host(|_| {
        let none = CapabilitySet::empty();
        set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })
            .unwrap();
        let mut netlink = Netlink::open().unwrap();
        assert!(route_to(&mut netlink, "10.9.0.2").is_some());
    });
}

/// Adds IPsec policies, and then reads them.
fn ipsec_with(policies: &[&str]) -> Ipsec {
    for policy in policies {
        shell(&format!("ip xfrm policy add {policy}"));
    }
    Ipsec::open().unwrap()
}

fn covers(ipsec: &mut Ipsec, local: &str, remote: &str) -> bool {
    ipsec.covers(Some(end(local)), end(remote))
}

#[test]
fn an_ipsec_policy_covers_a_connection_in_either_direction() {
    on_a_new_host(|_| {
        let ipsec = &mut ipsec_with(&[
            "src 10.9.0.1 dst 10.1.0.0/16 dir out tmpl proto esp",
            "src 10.2.0.0/16 dst 10.9.0.1 dir in tmpl proto esp",
            "src 10.9.0.1 dst 10.3.0.0/16 dir fwd tmpl proto esp",
        ]);
        for remote in ["10.1.2.3:80", "10.2.2.3:80"] {
            assert!(covers(ipsec, "10.9.0.1:4000", remote));
            assert!(!covers(ipsec, "10.9.0.3:4000", remote));
            assert!(!covers(ipsec, remote, "10.9.0.1:4000"));
            assert!(ipsec.covers(None, end(remote)));
        }
        assert!(!ipsec.covers(None, end("10.3.2.3:80")));
    });
}

#[test]
fn an_ipsec_policy_covers_only_its_protocol_and_ports() {
    on_a_new_host(|_| {
        let ipsec = &mut ipsec_with(&[
            "src 0.0.0.0/0 dst 10.1.0.1 proto tcp dport 80 dir out tmpl proto esp",
            "src 10.2.0.1 dst 0.0.0.0/0 proto tcp dport 4000 dir in tmpl proto esp",
            "src 0.0.0.0/0 dst 10.3.0.1 proto udp dir out tmpl proto esp",
        ]);
        assert!(covers(ipsec, "10.9.0.1:4000", "10.1.0.1:80"));
        assert!(!covers(ipsec, "10.9.0.1:80", "10.1.0.1:81"));
        assert!(covers(ipsec, "10.9.0.1:4000", "10.2.0.1:80"));
        assert!(!covers(ipsec, "10.9.0.1:4001", "10.2.0.1:4000"));
        assert!(!covers(ipsec, "10.9.0.1:4000", "10.3.0.1:80"));
    });
}

#[test]
fn an_ipsec_policy_covers_only_its_family() {
    on_a_new_host(|_| {
        let ipsec = &mut ipsec_with(&["src ::/0 dst fd01::/64 dir out tmpl proto esp"]);
        assert!(covers(ipsec, "[fd00::1]:4000", "[fd01::5]:80"));
        assert!(!covers(ipsec, "[fd00::1]:4000", "[fd02::5]:80"));

        let ipsec = &mut ipsec_with(&["src ::/0 dst ::/0 dir out tmpl proto esp"]);
        assert!(covers(ipsec, "[fd00::1]:4000", "[fd02::5]:80"));
        assert!(!covers(ipsec, "10.9.0.1:4000", "10.9.0.5:80"));
    });
}

#[test]
fn an_ipsec_policy_without_a_template_covers_only_what_it_blocks() {
    on_a_new_host(|_| {
        let ipsec = &mut ipsec_with(&[
            "src 10.9.0.1 dst 10.1.0.1 dir out action allow",
            "src 10.9.0.1 dst 10.2.0.1 dir out action block",
        ]);
        assert!(!covers(ipsec, "10.9.0.1:4000", "10.1.0.1:80"));
        assert!(covers(ipsec, "10.9.0.1:4000", "10.2.0.1:80"));
    });
}

#[test]
fn a_change_of_ipsec_policy_is_noticed_once() {
    on_a_new_host(|_| {
        let ipsec = &mut ipsec_with(&[]);
        assert!(!ipsec.covers(None, end("10.1.0.1:80")));
        for (change, is_covered) in
            [("add src 10.9.0.1 dst 10.1.0.1 dir out tmpl proto esp", true), ("flush", false)]
        {
            assert!(!ipsec.take_change());
            shell(&format!("ip xfrm policy {change}"));
            assert_eq!(poll(&mut [PollFd::new(ipsec, PollFlags::IN)], Some(&Timespec::default())), Ok(1));
            assert!(ipsec.take_change());
            assert_eq!(ipsec.covers(None, end("10.1.0.1:80")), is_covered);
        }
    });
}

/// Has conntrack follow the host's connections, and redirects port 81 to port 80.
fn track_connections() {
    shell(
        "nft 'add table inet test
         add chain inet test translate { type nat hook output priority -100; }
         add rule inet test translate tcp dport 81 redirect to :80'",
    );
}

/// Connects the host to itself. Gives the tuples of the client and the server, and the sockets.
fn connect(listener: &TcpListener, port: u16) -> ([FourTuple; 2], [TcpStream; 2]) {
    let client = TcpStream::connect((listener.local_addr().unwrap().ip(), port)).unwrap();
    let sockets = [client, listener.accept().unwrap().0];
    let tuples =
        sockets.each_ref().map(|it| FourTuple::new(it.local_addr().unwrap(), it.peer_addr().unwrap()));
    (tuples, sockets)
}

#[test]
fn a_connection_that_conntrack_does_not_know_needs_nothing() {
    on_a_new_host(|_| {
        let mut conntrack = Conntrack::open();
        for unknown in [tuple("10.9.0.1:4000", "10.9.0.5:80"), tuple("[fd00::1]:4000", "[fd00::5]:80")] {
            assert!(!conntrack.needs_segments(unknown).unwrap());
            conntrack.make_liberal(unknown).unwrap();
        }
    });
}

#[test]
fn netfilter_needs_the_segments_of_only_a_translated_connection() {
    on_a_new_host(|_| {
        track_connections();
        let mut conntrack = Conntrack::open();
        for address in ["127.0.0.1:80", "[::1]:80"] {
            let listener = TcpListener::bind(address).unwrap();
            for (port, is_translated) in [(80, false), (81, true)] {
                let (tuples, _sockets) = connect(&listener, port);
                let needs = tuples.map(|tuple| conntrack.needs_segments(tuple).unwrap());
                assert_eq!(needs, [is_translated; 2], "{tuples:?}");
            }
        }
    });
}

#[test]
fn a_tracked_connection_can_be_made_liberal_from_either_end() {
    on_a_new_host(|_| {
        track_connections();
        let mut conntrack = Conntrack::open();
        for address in ["127.0.0.1:80", "[::1]:80"] {
            let listener = TcpListener::bind(address).unwrap();
            for side in 0..2 {
                let (tuples, _sockets) = connect(&listener, 80);
                assert_eq!(liberal_directions(tuples[side]), [false; 2]);
                conntrack.make_liberal(tuples[side]).unwrap();
                assert_eq!(liberal_directions(tuples[side]), [true; 2]);
            }
        }
    });
}

/// Reads `IP_CT_TCP_FLAG_BE_LIBERAL` from a connection's entry, for each direction.
fn liberal_directions(tuple: FourTuple) -> [bool; 2] {
    // The numbers are those of linux/netfilter/nfnetlink_conntrack.h.
    const GET: u16 = 0x101;
    const ORIGINAL_SOURCE_PORT: [u16; 3] = [1, 2, 2];
    const TCP_FLAGS: [[u16; 3]; 2] = [[4, 1, 4], [4, 1, 5]];
    const BE_LIBERAL: u8 = 0x08;
    let find = |attributes: &[u8], path: &[u16]| {
        path.iter().try_fold(attributes.to_vec(), |outer, &kind| {
            let inner = NlasIterator::new(&outer[..]).map_while(Result::ok).find(|it| it.kind() == kind)?;
            Some(inner.value().to_vec())
        })
    };
    let client_port = tuple.local.port.max(tuple.remote.port).to_be_bytes();
    let decode = |payload: &[u8]| {
        let entry = &payload[4..];
        let is_liberal = |path: [u16; 3]| find(entry, &path).unwrap()[0] & BE_LIBERAL != 0;
        (find(entry, &ORIGINAL_SOURCE_PORT)? == client_port).then(|| TCP_FLAGS.map(is_liberal))
    };
    let header = vec![family_of(tuple.local.ip).into(), 0, 0, 0];
    Requests::open(Some(NETFILTER)).unwrap().dump(RawMessage(GET, header), decode).unwrap()[0]
}
