//! IPv6 between hosts.

use super::*;
use crate::servers::exercise_redis;

const HOST: &str = Network::HOST[1];
const PEER: &str = Network::PEER[1];
const OWNED: &str = Network::OWNED[1];

#[test]
fn redis_and_its_clients_share_the_kernel_s_address() {
    let Some(Network { host, peer }) = Network::facing_linux("") else { return };
    exercise_redis(&host, &peer, HOST);
    exercise_redis(&peer, &host, PEER);
}

#[test]
fn redis_and_its_clients_use_an_owned_address() {
    let Some(Network { host, peer }) = Network::facing_linux(Network::OWNING) else { return };
    exercise_redis(&host, &peer, OWNED);
    exercise_redis(&peer, &host, PEER);
}

#[test]
fn two_services_find_each_other_on_a_link() {
    let Some(Network { host, peer }) = Network::linked() else { return };
    converse((&host, "echo"), (&peer, "expect_echo"), HOST);
    assert!(host.counter("/tcp/bytes_sent") >= 2 << 20);
}

#[test]
fn a_wildcard_listener_takes_its_own_families_and_the_kernel_refuses_the_other() {
    let Some(Network { host, peer }) = Network::facing_linux("") else { return };
    for (bound, taken, refused) in [
        ("::", HOST, Some(TASIO_IP)),
        ("0.0.0.0", TASIO_IP, Some(HOST)),
        ("both", HOST, None),
        ("both", TASIO_IP, None),
    ] {
        let listener = play(&host, "listen", bound, "echo");
        if let Some(address) = refused {
            assert!(
                play(&peer, "connect", address, "echo").finish().stderr.contains("ConnectionRefusedError")
            );
        }
        play(&peer, "connect", taken, "expect_echo").succeed();
        listener.succeed();
    }
    host.assert_all_carried();
}

#[test]
fn linux_cannot_take_an_owned_address() {
    let Some(Network { host: _host, peer }) = Network::facing_linux(Network::OWNING) else { return };
    peer.shell(&format!(
        "echo 1 >/proc/sys/net/ipv6/conf/eth0/accept_dad; ip address add {OWNED}/64 dev eth0"
    ));
    let is_settled = || !peer.shell("ip address show dev eth0 tentative -dadfailed").contains(OWNED);
    eventually("the peer has probed for the address", is_settled);
    assert!(peer.shell("ip address show dev eth0 dadfailed").contains(OWNED));
}
