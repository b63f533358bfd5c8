//! The host's firewall, NAT and IPsec policies hold with a service on its interface.

use super::conversation::Conversation;
use super::sharing::await_obstacle;
use super::*;

impl Host {
    /// Adds a chain on this hook to the host's firewall.
    fn add_chain(&self, kind: &str, hook: &str, rules: &str) {
        self.write("rules", format!("table inet {kind} {{ chain on_{hook} {{ type {kind} hook {hook} priority 0; {rules}; }}; }}\n"));
        self.plain("nft -f rules").succeed();
    }
}

fn await_giving_back(host: &Host) {
    host.await_no_flows();
}

#[test]
fn a_port_that_the_firewall_closes_is_closed_either_way() {
    let Some(Network { host, peer }) = Network::facing_linux("") else { return };
    for (hook, server, client, address) in
        [("input", &host, &peer, TASIO_IP), ("output", &peer, &host, PEER_IP)]
    {
        host.add_chain("filter", hook, "tcp dport 7000 reject with tcp reset");
        let _listener = play(server, "listen", address, "echo");
        assert!(play(client, "connect", address, "echo").finish().stderr.contains("ConnectionRefusedError"));
    }
}

#[test]
fn a_new_rule_stops_connections_that_are_carried_already() {
    for hook in ["input", "output"] {
        let Some(Network { host, peer }) = Network::facing_linux("") else { return };
        let mut talk = Conversation::start(&host, Network::HOST, &peer, Network::PEER);
        host.add_chain("filter", hook, "meta l4proto tcp counter drop");
        await_giving_back(&host);
        let taken_over = host.counter("/connections/taken_over");
        talk.send();
        eventually("the rule has dropped ten segments", || {
            let rules = host.shell("nft list ruleset");
            rules.split_once("packets ").unwrap().1.split(' ').next().unwrap().len() > 1
        });
        assert_eq!(host.counter("/connections/taken_over"), taken_over);
        host.shell("nft flush ruleset");
        talk.await_echoes();
        talk.await_carried(&host);
    }
}

#[test]
fn a_strict_stateful_firewall_passes_what_is_given_back() {
    let Some(Network { host, peer }) = Network::facing_linux("") else { return };
    for hook in ["input", "output"] {
        let rules = "policy drop; meta l4proto != tcp accept; ct state established accept; tcp flags syn accept; counter";
        host.add_chain("filter", hook, rules);
    }
    host.shell("echo 0 >/proc/sys/net/netfilter/nf_conntrack_tcp_loose");
    let mut talk = Conversation::start(&host, Network::HOST, &peer, Network::PEER);
    for _ in 0..3 {
        // This is far past any window that conntrack has seen.
        for _ in 0..100 {
            talk.exchange();
        }
        host.tasio("off").succeed();
        await_giving_back(&host);
        talk.exchange();
        host.tasio("on").succeed();
        talk.await_carried(&host);
    }
    let rules = host.shell("nft list ruleset");
    assert_eq!(rules.matches("counter packets 0 ").count(), 2, "{rules}");
}

#[test]
fn translated_connections_stay_with_the_kernel() {
    let Some(Network { host, peer }) = Network::facing_linux("") else { return };
    host.add_chain("nat", "postrouting", "tcp dport 7001 masquerade to :30000-30010");
    host.add_chain("nat", "input", "tcp dport 7001 snat to :30000-30010");
    let mut talk = Conversation::open(&host, Network::HOST, &peer, Network::PEER);
    await_obstacle(&host, &mut talk, "nat");
    assert_eq!(host.counter("/connections/taken_over"), 0);
}

#[test]
fn a_new_ipsec_policy_lets_nothing_more_out_in_clear() {
    let Some(Network { host, peer }) = Network::facing_linux("") else { return };
    let mut talk = Conversation::start(&host, Network::HOST, &peer, Network::PEER);
    for address in Network::PEER {
        host.shell(&format!("ip xfrm policy add dst {address} proto tcp dir out tmpl proto esp"));
    }
    await_giving_back(&host);
    let received = peer.kernel_counter("TcpInSegs");
    talk.send();
    eventually("the kernel tries again and again", || {
        host.kernel_counter("TcpExtTCPTimeouts") + host.kernel_counter("TcpExtTCPWinProbe") >= 8
    });
    assert_eq!(peer.kernel_counter("TcpInSegs"), received);
    host.shell("ip xfrm policy flush");
    talk.await_echoes();
    talk.await_carried(&host);
}

#[test]
fn an_owned_address_carries_no_connect_that_an_ipsec_policy_covers() {
    let Some(Network { host, peer }) = Network::facing_linux(Network::OWNING) else { return };
    for address in Network::PEER {
        converse((&peer, "echo"), (&host, "expect_echo"), address);
        host.shell(&format!("ip xfrm policy add dst {address} proto tcp dport 7000 dir out action block"));
        let _listener = play(&peer, "listen", address, "echo");
        let connected = host.counter("/connections/connected");
        assert!(play(&host, "connect", address, "expect_echo").finish().stderr.contains("PermissionError"));
        assert_eq!(host.counter("/connections/connected"), connected);
    }
}
