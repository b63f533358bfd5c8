//! The mirror against a real kernel, in a network namespace that ends with the test.

use std::fmt::Write as _;
use std::io::Write as _;
use std::net::Ipv4Addr;
use std::process::Command;
use std::{env, panic, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::thread::{CapabilitySet, CapabilitySets, UnshareFlags, set_capabilities, unshare_unsafe};

use super::*;

const NEAR: u32 = 7;
const FAR_MAC: Mac = Mac([2, 0, 0, 0, 0, 2]);

fn ip(text: &str) -> Ip {
    text.parse::<IpAddr>().unwrap().into()
}

fn shell(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Runs `test` on a host whose interface `near` has 10.9.0.1/24 and fd00::1/64. At the cable's other end,
/// `far` answers ARP for 10.9.0.2.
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
             ip route add local 10.9.0.2 dev far table 9; ip rule add iif far table 9
             cd /proc/sys/net/ipv4/conf; echo 1 >far/accept_local; echo 0 >all/rp_filter; echo 0 >far/rp_filter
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
        assert_eq!(netlink.route(None, ip("10.9.0.5")), Some(direct));
        assert_eq!(netlink.route(None, ip("10.8.0.1")), None);

        shell("ip route add 10.8.0.0/16 via 10.9.0.5 mtu 1400; ip route add fd01::/64 via fd00::5");
        expect(netlink, NetworkChange::Routes);
        assert_eq!(netlink.route(None, ip("10.8.0.1")), Some(Route { mtu: 1400, ..direct }));
        let v6 = Route { source: ip("fd00::1"), next_hop: ip("fd00::5"), ..direct };
        assert_eq!(netlink.route(None, ip("fd01::1")), Some(v6));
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
            assert_eq!(netlink.route(None, ip(address)), None, "{address}");
        }
    });
}

#[test]
fn a_rule_or_a_lost_link_ends_a_cached_route() {
    on_a_new_host(|netlink| {
        let (other, second) = (ip("10.9.0.5"), ip("10.9.0.3"));
        shell("ip address add 10.9.0.3/24 dev near");
        expect(netlink, NetworkChange::Addresses);
        assert_eq!(netlink.route(Some(second), other).map(|route| route.source), Some(second));

        shell("ip rule add from 10.9.0.3 prohibit");
        expect(netlink, NetworkChange::Routes);
        assert_eq!(netlink.route(Some(second), other), None);
        assert!(netlink.route(None, other).is_some());

        let down = LinkState { is_up: false, ..netlink.link(NEAR).unwrap() };
        shell("ip link set near down");
        expect(netlink, NetworkChange::Link { interface: NEAR, link: Some(down) });
        assert_eq!(netlink.route(None, other), None);
        shell("ip link del near");
        expect(netlink, NetworkChange::Link { interface: NEAR, link: None });
    });
}

#[test]
fn the_route_cache_is_bounded() {
    on_a_new_host(|netlink| {
        for host in (0x0a08_0000..).take(MAX_CACHED_ROUTES + 10) {
            netlink.route(None, Ipv4Addr::from_bits(host).into());
        }
        assert_eq!(netlink.routes.len(), 10);
    });
}

#[test]
fn using_a_neighbour_resolves_it_and_revives_it() {
    on_a_new_host(|netlink| {
        let far = ip("10.9.0.2");
        netlink.use_neighbour(NEAR, far).unwrap();
        expect(netlink, neighbour("10.9.0.2", Some(FAR_MAC)));
        assert_eq!(netlink.neighbour(NEAR, far), Some(FAR_MAC));

        shell("ip neighbour change 10.9.0.2 dev near nud stale");
        netlink.use_neighbour(NEAR, far).unwrap();
        assert!(shell("ip neighbour show 10.9.0.2 dev near").contains("DELAY"));

        shell("ip neighbour del 10.9.0.2 dev near");
        expect(netlink, neighbour("10.9.0.2", None));
        assert_eq!(netlink.neighbour(NEAR, far), None);
    });
}

#[test]
fn a_neighbour_that_does_not_answer_is_reported() {
    on_a_new_host(|netlink| {
        shell("echo 10 >/proc/sys/net/ipv4/neigh/near/retrans_time_ms");
        for _ in 0..2 {
            netlink.use_neighbour(NEAR, ip("10.9.0.77")).unwrap();
            expect(netlink, neighbour("10.9.0.77", None));
        }
    });
}

#[test]
fn a_permanent_neighbour_stays_permanent() {
    on_a_new_host(|netlink| {
        for address in ["10.9.0.8", "fd00::8"] {
            shell(&format!("ip neighbour add {address} lladdr {FAR_MAC} dev near nud permanent"));
            netlink.use_neighbour(NEAR, ip(address)).unwrap();
            assert!(shell(&format!("ip neighbour show {address}")).contains("PERMANENT"));
            expect(netlink, neighbour(address, Some(FAR_MAC)));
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
        assert!(netlink.route(None, ip("10.9.0.2")).is_some());
        let error = netlink.use_neighbour(NEAR, ip("10.9.0.2")).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::PermissionDenied);
    });
}
