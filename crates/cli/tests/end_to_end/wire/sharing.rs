//! Taking connections over from the kernel on its own addresses, and giving them back.

use std::ops::Range;

use super::conversation::Conversation;
use super::*;
use crate::differential::first_seed;
use crate::rig::NOBODY;

/// Runs cases of `carried.py` in both families as an ordinary user, under the default policy.
fn run_cases(cases: &[&str]) -> Option<Host> {
    run_cases_under(None, cases)
}

fn run_cases_under(tcp_policy: Option<&'static str>, cases: &[&str]) -> Option<Host> {
    let Network { mut host, peer } = Network::facing_linux("")?;
    host.tcp_policy = tcp_policy;
    host.hand_to_nobody();
    host.plain("cp -r -t .").args(["programs", "cases"].map(source)).succeed();
    let echoer = peer
        .plain(PYTHON)
        .env("BOTH_FAMILIES", "1")
        .arg(source("programs/holder.py"))
        .args(["serve", "7000"])
        .start();
    echoer.await_line("listening");
    for (case, address) in cases.iter().flat_map(|case| Network::PEER.map(|address| (case, address))) {
        host.plain(&format!("{NOBODY} ./tasio run -- {PYTHON} programs/carried.py {address} 7000 {case}"))
            .succeed();
    }
    assert_eq!(host.counter("/connections/lost_in_giving_back"), 0);
    Some(host)
}

#[test]
fn giving_back_keeps_options_names_and_bytes() {
    run_cases(&[
        "options_and_names_are_kept",
        "unread_and_unsent_bytes_are_kept",
        "files_and_queue_lengths_work",
    ]);
}

#[test]
fn peeks_and_counts_stay_right_through_thaws() {
    run_cases_under(Some("always"), &["peeks_and_counts_stay_right_through_thaws"]);
}

#[test]
fn a_connection_whose_peer_has_stopped_reading_goes_back_within_its_window() {
    run_cases_under(Some("always"), &["a_stalled_one_goes_back_within_the_window"]);
}

#[test]
fn a_connection_follows_its_descriptor_to_other_processes() {
    run_cases(&["a_child_and_a_new_program_carry_on", "a_passed_descriptor_carries_on"]);
}

#[test]
fn the_kernel_ends_up_with_time_wait() {
    run_cases(&["closing_first_leaves_time_wait"]);
}

#[test]
fn bulk_and_silence_go_back_and_small_messages_return() {
    let Some(host) = run_cases(&["bulk_goes_back", "silence_goes_back"]) else { return };
    assert!(host.counter("/given_back/silent") >= 2);
    assert!(host.counter("/tcp/bytes_sent") < 8 << 20, "it has sent over half: {}", host.stat());
}

#[test]
fn short_connections_and_bulk_are_never_taken_over() {
    let Some(host) = run_cases(&["short_and_bulk_ones_stay"]) else { return };
    assert_eq!(host.counter("/connections/taken_over"), 0);
}

/// Runs `switches.c` on a connection for each number at once, of which tasio accepts half.
pub(super) fn switch(Network { host, peer }: &Network, numbers: Range<u16>, each: u32) -> Vec<Process> {
    let program = host.path(&host.compile("programs/switches.c")).display().to_string();
    let ends = |number: u16| {
        let (roles, address) = if number.is_multiple_of(2) {
            (["accept", "connect"], TASIO_IP)
        } else {
            (["connect", "accept"], PEER_IP)
        };
        let (seed, port) = (first_seed() + u32::from(number), 7100 + number);
        let file = host.path(&format!("counts{number}")).display().to_string();
        [(host, roles[0]), (peer, roles[1])].map(|(side, role)| {
            side.program(&format!("{program} {seed} {each} {role} {address} {port} {file}")).start()
        })
    };
    numbers.flat_map(ends).collect()
}

#[test]
fn ten_thousand_forced_switches_under_loss_lose_no_byte_and_never_stall() {
    let Some(network) = Network::facing_linux("") else { return };
    network.lose(1);
    for round in (0..).take_while(|_| network.host.counter("/connections/taken_over") < 10_000) {
        for end in switch(&network, 10 * round..10 * (round + 1), 200) {
            end.succeed();
        }
    }
    assert!(network.host.counter("/tcp/retransmissions") > 0);
    assert_eq!(network.host.counter("/connections/lost_in_giving_back"), 0);
}

#[test]
fn a_dual_stack_socket_goes_back_on_a_host_whose_sockets_are_ipv6_only() {
    let Some(Network { host, peer }) = Network::facing_linux("") else { return };
    host.shell("echo 1 >/proc/sys/net/ipv6/bindv6only");
    let mut talk = Conversation::start(&host, Network::HOST, &peer, Network::PEER);
    host.tasio("off").succeed();
    host.await_no_flows();
    talk.exchange();
}

#[test]
fn off_gives_everything_back_and_on_takes_it_over_again() {
    let Some(Network { host, peer }) = Network::facing_linux("") else { return };
    let mut talk = Conversation::start(&host, Network::HOST, &peer, Network::PEER);
    host.tasio("off").succeed();
    host.await_no_flows();
    let sent = host.counter("/tcp/segments_sent");
    talk.exchange();
    assert_eq!(host.counter("/tcp/segments_sent"), sent);
    host.tasio("on").succeed();
    talk.await_carried(&host);
}

/// Talks until the service has found this reason for leaving each connection to the kernel.
pub(super) fn await_obstacle(host: &Host, talk: &mut Conversation, name: &str) {
    eventually(&format!("the service has counted {name}"), || {
        talk.exchange();
        host.stat()["not_taken_over"][name].as_u64() >= Some(Conversation::CONNECTIONS)
    });
}

#[test]
fn a_peer_with_its_offloads_on_is_served_by_the_kernel_and_explained() {
    let Some(Network { mut host, peer }) = Network::veth() else { return };
    host.serve("--device xdp:eth0");
    let mut talk = Conversation::open(&host, Network::HOST, &peer, Network::PEER);
    await_obstacle(&host, &mut talk, "unfinished_checksum");
    assert_eq!(host.counter("/connections/taken_over"), 0);
    for command in ["stat", "doctor"] {
        assert!(
            host.tasio(command)
                .succeed()
                .contains("connections stay with the kernel, as their frames arrive")
        );
    }
}

#[test]
fn connections_go_back_when_the_peer_turns_its_offloads_on() {
    let Some(Network { host, peer }) = Network::facing_linux("") else { return };
    let mut talk = Conversation::start(&host, Network::HOST, &peer, Network::PEER);
    peer.shell("ethtool -K eth0 tx on tso on gso on");
    talk.exchange();
    host.await_no_flows();
    talk.exchange();
}

#[test]
fn a_bridge_works_whichever_interface_the_service_is_given() {
    for device in ["br0", "eth0"] {
        let Some(Network { mut host, peer }) = Network::veth() else { return };
        peer.namespace().turn_off_offloads().unwrap();
        host.shell("ip address flush dev eth0; ip link add br0 type bridge mcast_snooping 0; ip link set eth0 master br0");
        host.bring_up("br0", Network::HOST);
        host.serve(&format!("--device xdp:{device}"));
        let mut talk = Conversation::open(&host, Network::HOST, &peer, Network::PEER);
        if device == "br0" {
            talk.await_carried(&host);
        } else {
            await_obstacle(&host, &mut talk, "upper_interface");
            assert!(host.tasio("stat").succeed().contains("a bridge"));
        }
    }
}

#[test]
fn a_service_that_could_not_give_a_connection_back_leaves_it_and_says_why() {
    let Some(Network { mut host, peer }) = Network::veth() else { return };
    peer.namespace().turn_off_offloads().unwrap();
    host.shell("echo 8000 >/proc/sys/net/ipv4/ip_unprivileged_port_start");
    let mut serve = host.plain("setpriv --bounding-set -net_bind_service");
    host.adopt_service(serve.arg(crate::rig::tasio()).args(["serve", "--device", "xdp:eth0"]).start());
    let _server = host.holder(None, "serve 7000");
    eventually("the service has refused one", || {
        peer.holder(None, &format!("visit {TASIO_IP} 7000 500000")).succeed();
        host.stat()["not_taken_over"]["no_privilege"].as_u64() > Some(0)
    });
    assert_eq!(host.counter("/connections/taken_over"), 0);
    assert!(host.tasio("doctor").succeed().contains("CAP_NET_BIND_SERVICE"));
}
