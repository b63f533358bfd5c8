//! Links that go down, shrink and vanish under open connections.

use super::*;

/// Four open connections: tasio has accepted one and opened one, in each family.
pub(super) struct Conversation<'a> {
    host: &'a Host,
    /// On tasio. They send a message on each signal, and check its echo.
    talker: Process,
    _echoer: Process,
    rounds: u32,
}

impl<'a> Conversation<'a> {
    pub(super) fn start(host: &'a Host, ours: [&str; 2], peer: &Host, theirs: [&str; 2]) -> Self {
        let start = |side: &Host, role, addresses: [&str; 2]| {
            let process = side
                .program(PYTHON)
                .arg(source("programs/conversation.py"))
                .arg(role)
                .args(addresses)
                .start();
            process.await_line("listening");
            side.has_service();
            process
        };
        let (echoer, talker) = (start(peer, "echo", ours), start(host, "talk", theirs));
        for process in [&echoer, &talker] {
            process.signal(Signal::USR1);
        }
        talker.await_line("connected");
        let mut conversation = Self { host, talker, _echoer: echoer, rounds: 0 };
        conversation.exchange();
        conversation
    }

    fn send(&mut self) {
        self.rounds += 1;
        self.talker.signal(Signal::USR1);
    }

    /// Sends, and waits until each connection has timed out about twice.
    fn send_in_vain(&mut self) {
        let before = self.host.counter("/tcp/timeouts");
        self.send();
        eventually("the messages time out", || self.host.counter("/tcp/timeouts") >= before + 8);
    }

    #[track_caller]
    fn await_echoes(&self) {
        self.talker.await_line(&format!("echoed {}", self.rounds));
        assert_eq!(self.host.kernel_connections(), 0);
    }

    #[track_caller]
    pub(super) fn exchange(&mut self) {
        self.send();
        self.await_echoes();
    }
}

/// Waits until the service is seen asleep, which one in a busy loop never is.
fn await_sleep(host: &Host) {
    let status = format!("/proc/{}/status", host.service.as_ref().unwrap().id());
    eventually("the service sleeps", || std::fs::read_to_string(&status).unwrap().contains("S (sleeping)"));
}

fn survives_an_outage_at_either_end(flags: &str, ours: [&str; 2]) {
    let Some(Network { host, peer }) = Network::facing_linux(flags) else { return };
    let mut talk = Conversation::start(&host, ours, &peer, Network::PEER);
    for (side, addresses) in [(&host, Network::HOST), (&peer, Network::PEER)] {
        side.shell("ip link set eth0 down");
        host.await_log("xdp:eth0 is down");
        talk.send_in_vain();
        await_sleep(&host);
        side.bring_up("eth0", addresses);
        talk.await_echoes();
    }
    assert!(host.counter("/frames/send_dropped") > 0);
    converse((&host, "echo"), (&peer, "expect_echo"), ours[1]);
    assert_eq!(host.kernel_connections(), 0);
}

#[test]
fn shared_addresses_survive_an_outage_at_either_end() {
    survives_an_outage_at_either_end("", Network::HOST);
}

#[test]
fn owned_addresses_survive_an_outage_at_either_end() {
    survives_an_outage_at_either_end(Network::OWNING, Network::OWNED);
}

#[test]
fn open_connections_keep_to_a_smaller_mtu() {
    for (flags, ours) in [("", Network::HOST), (Network::OWNING, Network::OWNED)] {
        let Some(Network { host, peer }) = Network::facing_linux(flags) else { return };
        let mut talk = Conversation::start(&host, ours, &peer, Network::PEER);
        // A veth with XDP lets through whatever fits a page, so the peer enforces it.
        peer.write("rules", "table inet narrow { chain in { type filter hook input priority 0; meta length > 1300 drop; }; }\n");
        peer.shell("nft -f rules; ip link set eth0 mtu 1300");
        host.shell("ip link set eth0 mtu 1300");
        talk.exchange();
    }
}

#[test]
fn a_deleted_interface_ends_its_connections_and_leaves_the_host_served() {
    let Some(Network { host, peer }) = Network::facing_linux("") else { return };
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
