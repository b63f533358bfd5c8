//! A Linux router between tasio and its peer.

use super::conversation::Conversation;
use super::*;

/// The host, whose kernel or whose service knows of the router; the far host; and the host's addresses.
fn routed(owns: bool) -> Option<(Network, Host, [&'static str; 2])> {
    let flags = format!("{} --gateway {PEER_IP} --gateway fe80::2", Network::OWNING);
    let network = Network::facing_linux(if owns { &flags } else { "" })?;
    let far = network.add_far_host();
    if !owns {
        network
            .host
            .shell(&format!("for via in {PEER_IP} fe80::2; do ip route add default via $via dev eth0; done"));
    }
    Some((network, far, if owns { Network::OWNED } else { Network::HOST }))
}

fn crosses_a_narrow_and_lossy_router(owns: bool) {
    let Some((network, far, addresses)) = routed(owns) else { return };
    // Neither end knows of this MTU, so the router must tell of it.
    network.peer.shell(&format!(
        "for to in {}; do ip route add $to dev eth1 mtu lock 1300; done",
        Network::FAR.join(" ")
    ));
    network.lose_in_transit(1);
    for (ours, theirs) in addresses.into_iter().zip(Network::FAR) {
        converse((&network.host, "echo"), (&far, "expect_echo"), ours);
        converse((&far, "echo"), (&network.host, "expect_echo"), theirs);
    }
    network.host.assert_all_carried();
    assert!(network.host.counter("/tcp/out_of_order") > 0);
    let reports = network.peer.shell("nstat -as IcmpOutDestUnreachs Icmp6OutPktTooBigs");
    assert!(reports.contains("Unreachs") && reports.contains("TooBigs"), "{reports}");
}

#[test]
fn shared_addresses_cross_a_narrow_and_lossy_router() {
    crosses_a_narrow_and_lossy_router(false);
}

#[test]
fn owned_addresses_cross_a_narrow_and_lossy_router() {
    crosses_a_narrow_and_lossy_router(true);
}

#[test]
fn a_router_s_refusal_reaches_the_program() {
    let Some((Network { host, peer }, _far, _)) = routed(true) else { return };
    for address in ["10.7.0.1", "fd07::1"] {
        peer.shell(&format!("ip route add unreachable {address}"));
        let error = play(&host, "connect", address, "echo").finish().stderr;
        assert!(error.contains("No route to host") || error.contains("Network is unreachable"), "{error}");
    }
    assert_eq!(host.kernel_connections(), 0);
}

#[test]
fn open_connections_follow_the_kernel_to_another_gateway() {
    let Some((Network { host, peer }, far, ours)) = routed(false) else { return };
    let mut talk = Conversation::start(&host, ours, &far, Network::FAR);
    // The router takes no frame for its old MAC address, and tells nobody of the new one.
    peer.shell(
        "ip link set eth0 address 02:00:00:00:00:99; ip address add 10.9.0.3/24 dev eth0
         ip address add fe80::3/64 dev eth0 nodad",
    );
    host.shell("for via in 10.9.0.3 fe80::3; do ip route replace default via $via dev eth0; done");
    talk.await_carried(&host);
    assert!(host.shell("ip neighbour show 10.9.0.3").contains("02:00:00:00:00:99"));
}

#[test]
fn open_connections_follow_a_gateway_that_is_replaced() {
    for owns in [false, true] {
        let Some((Network { host, peer }, far, ours)) = routed(owns) else { return };
        let mut talk = Conversation::start(&host, ours, &far, Network::FAR);
        if !owns {
            // Left to itself, the kernel would go on trusting its entries for half a minute.
            peer.shell(
                "cd /proc/sys/net; echo 1 >ipv4/conf/eth0/arp_notify; echo 1 >ipv6/conf/eth0/ndisc_notify",
            );
        }
        peer.shell("ip link set eth0 address 02:00:00:00:00:99");
        talk.await_carried(&host);
    }
}
