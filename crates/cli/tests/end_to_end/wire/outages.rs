//! Links that go down, shrink and vanish under open connections.

use super::conversation::Conversation;
use super::*;

/// Waits until the service is seen asleep, which one in a busy loop never is.
fn await_sleep(host: &Host) {
    let status = format!("/proc/{}/status", host.service.as_ref().unwrap().id());
    eventually("the service sleeps", || std::fs::read_to_string(&status).unwrap().contains("S (sleeping)"));
}

#[test]
fn connections_survive_an_outage_at_either_end() {
    for Network { host, peer } in Network::of_both_kinds("") {
        let mut talk = Conversation::start(&host, Network::HOST, &peer, Network::PEER);
        for (side, addresses) in [(&host, Network::HOST), (&peer, Network::PEER)] {
            side.shell("ip link set eth0 down");
            host.await_log("xdp:eth0 is down");
            let before = host.counter("/tcp/timeouts");
            talk.send();
            eventually("the messages time out, or are the kernel's to send", || {
                host.counter("/tcp/timeouts") >= before + 2 * Conversation::CONNECTIONS
                    || (host.shares_addresses && host.counter("/flows") == 0)
            });
            await_sleep(&host);
            if host.shares_addresses || addresses == Network::PEER {
                side.bring_up("eth0", addresses);
            } else {
                side.shell("ip link set eth0 up");
            }
            talk.await_echoes();
            talk.await_carried(&host);
        }
        converse((&host, "echo"), (&peer, "expect_echo"), Network::HOST[1]);
        host.assert_all_carried();
    }
}

#[test]
fn open_connections_keep_to_a_smaller_mtu() {
    for Network { host, peer } in Network::of_both_kinds("") {
        let mut talk = Conversation::start(&host, Network::HOST, &peer, Network::PEER);
        // A veth with XDP lets through whatever fits a page, so the peer enforces it.
        peer.write("rules", "table inet narrow { chain in { type filter hook input priority 0; meta length > 1300 drop; }; }\n");
        peer.shell("nft -f rules; ip link set eth0 mtu 1300");
        host.shell("ip link set eth0 mtu 1300");
        talk.await_carried(&host);
    }
}

#[test]
fn a_deleted_interface_ends_its_connections_and_leaves_the_host_served() {
    let Some(Network { host, peer }) = Network::owning("") else { return };
    let mut talk = Conversation::start(&host, Network::HOST, &peer, Network::PEER);
    host.shell("ip link delete eth0");
    host.await_log("xdp:eth0 has been removed");
    talk.send();
    assert!(talk.talker.finish().stderr.contains("Network is down"));
    await_sleep(&host);
    converse((&host, "echo"), (&host, "expect_echo"), "127.0.0.1");
    assert_eq!((host.counter("/connections/spliced"), host.counter("/flows")), (1, 0));
}

#[test]
fn a_restarted_service_resets_the_idle_connections_of_the_other_end() {
    let Some(mut network) = Network::linked() else { return };
    let flags = network.link_flags(Network::PEER);
    let Network { host, peer } = &mut network;
    let talk = Conversation::start(host, Network::HOST, peer, Network::PEER);
    peer.service = None;
    host.await_log("is down");
    await_sleep(host);
    assert_eq!(host.counter("/flows"), 4);

    peer.serve(&flags);
    eventually("the old connections are reset", || host.counter("/tcp/resets_received") == 4);
    drop(talk);
    converse((peer, "echo"), (host, "expect_echo"), Network::PEER[1]);
}
