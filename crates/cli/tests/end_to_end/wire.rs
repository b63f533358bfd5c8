//! TCP, ARP, neighbour discovery and ICMP against Linux, through AF_XDP, on addresses that the service owns or shares.

mod conversation;
#[cfg(feature = "dpdk")]
mod dpdk;
mod host_rules;
mod ipv6;
mod outages;
mod restarts;
mod routers;
mod sharing;

use rustix::process::Signal;

use crate::rig::{Host, Launch, Network, PEER_IP, PYTHON, Process, TASIO_IP, eventually, source};

/// Starts one of the roles in `endings.py`.
fn play(host: &Host, side: &str, address: &str, role: &str) -> Process {
    let mut command = host.program(PYTHON);
    command.envs(host.shares_addresses.then_some(("AWAIT_TAKEOVER", "1")));
    let process = command.arg(source("programs/endings.py")).args([side, address, role]).start();
    if side == "listen" {
        process.await_line("listening");
        // An answer shows that the service has caught up with its clients.
        host.has_service();
    }
    process
}

fn converse((server, serves): (&Host, &str), (client, calls): (&Host, &str), address: &str) {
    let listener = play(server, "listen", address, serves);
    play(client, "connect", address, calls).succeed();
    listener.succeed();
}

/// tasio takes each role, as the side that connects and as the side that listens.
pub(crate) fn in_every_arrangement(Network { host, peer }: &Network, one: &str, other: &str) {
    for (ours, theirs) in [(one, other), (other, one)] {
        converse((host, ours), (peer, theirs), TASIO_IP);
        converse((peer, theirs), (host, ours), PEER_IP);
    }
    host.assert_all_carried();
}

fn against_linux(one: &str, other: &str) {
    for network in Network::of_both_kinds("") {
        in_every_arrangement(&network, one, other);
        network.host.await_no_flows();
    }
}

#[test]
fn a_half_closed_connection_carries_the_answer() {
    against_linux("ask_then_half_close", "answer_after_the_end");
}

#[test]
fn data_queued_at_exit_arrives() {
    against_linux("exit_with_data_queued", "read_late");
}

#[test]
fn data_queued_by_a_killed_process_arrives() {
    against_linux("die_with_data_queued", "read_late");
}

#[test]
fn a_zero_linger_resets() {
    against_linux("linger_zero", "expect_reset");
}

#[test]
fn closing_with_unread_data_resets() {
    against_linux("close_unread", "expect_reset");
}

#[test]
fn data_for_a_closed_socket_is_answered_by_a_reset() {
    against_linux("close_at_once", "write_after_the_end");
}

#[test]
fn a_closed_window_reopens() {
    against_linux("fill_the_window", "reopen_the_window");
}

#[test]
fn loss_changes_no_byte() {
    for network in Network::of_both_kinds("") {
        network.lose(2);
        in_every_arrangement(&network, "echo", "expect_echo");
        assert!(network.host.counter("/tcp/retransmissions") > 0);
        assert!(network.host.counter("/tcp/out_of_order") > 0);
    }
}

#[test]
fn a_peer_without_options_is_understood() {
    for network in Network::of_both_kinds("") {
        for option in ["timestamps", "sack", "window_scaling"] {
            network.peer.shell(&format!("echo 0 >/proc/sys/net/ipv4/tcp_{option}"));
        }
        in_every_arrangement(&network, "echo", "expect_echo");
    }
}

fn times_out_when_the_cable_is_cut(role: &str) {
    for network in Network::of_both_kinds("") {
        let _peer = play(&network.peer, "listen", PEER_IP, "go_quiet");
        let ours = play(&network.host, "connect", PEER_IP, role);
        ours.await_line("connected");
        network.lose(100);
        ours.signal(Signal::USR1);
        ours.succeed();
        network.host.assert_all_carried();
    }
}

#[test]
fn keepalive_finds_a_cut_cable() {
    times_out_when_the_cable_is_cut("time_out_by_keepalive");
}

#[test]
fn the_user_timeout_finds_a_cut_cable() {
    times_out_when_the_cable_is_cut("time_out_unacknowledged");
}

#[test]
fn a_closed_port_refuses_in_both_directions() {
    let Some(Network { host, peer }) = Network::owning("") else { return };
    for (client, address) in [(&host, PEER_IP), (&peer, TASIO_IP)] {
        assert!(play(client, "connect", address, "echo").finish().stderr.contains("ConnectionRefusedError"));
    }
    assert_eq!(host.kernel_connections(), 0);
}

#[test]
fn a_shared_address_still_serves_the_kernel_s_programs() {
    let Some(Network { host, peer }) = Network::facing_linux("") else { return };
    let mut command = host.plain(PYTHON);
    let listener = command.arg(source("programs/endings.py")).args(["listen", TASIO_IP, "echo"]).start();
    listener.await_line("listening");
    play(&peer, "connect", TASIO_IP, "expect_echo").succeed();
    assert_eq!((host.kernel_connections(), host.counter("/tcp/segments_received")), (1, 0));
}

#[test]
fn owned_addresses_are_found_and_answer_ping_and_tcp() {
    let Some(Network { host, peer }) = Network::facing_linux(Network::OWNING) else { return };
    for (owned, theirs) in Network::OWNED.into_iter().zip(Network::PEER) {
        peer.plain(PYTHON).arg(source("programs/ping.py")).arg(owned).succeed();
        assert!(peer.plain(&format!("ip neighbour show {owned}")).succeed().contains("lladdr"));
        converse((&host, "echo"), (&peer, "expect_echo"), owned);
        converse((&peer, "echo"), (&host, "expect_echo"), theirs);
    }
    assert_eq!(host.kernel_connections(), 0);
}

#[test]
fn a_peer_with_its_offloads_on_is_explained_to_a_service_that_owns_its_address() {
    let Some(Network { mut host, peer }) = Network::veth() else { return };
    host.serve(&format!("--device xdp:eth0 {}", Network::OWNING));
    assert!(!host.tasio("stat").succeed().contains("ethtool"));
    let owned = Network::OWNED[0];
    let _ends = (play(&host, "listen", owned, "echo"), play(&peer, "connect", owned, "expect_echo"));
    host.await_log("ethtool -K");
    assert!(host.tasio("stat").succeed().contains("ethtool -K"));
}

#[test]
fn bursts_of_connections_keep_their_names_and_leave_none_over() {
    let Some(Network { host, peer }) = Network::owning("--congestion dctcp-rate --no-splice") else {
        return;
    };
    let churn = |side: &Host, role| {
        side.program(PYTHON).arg(source("programs/churn.py")).args([role, PEER_IP]).start()
    };
    let server = churn(&peer, "serve");
    server.await_line("listening");
    assert!(churn(&host, "dial").succeed().starts_with("dctcp-rate\0"));
    server.succeed();
    assert_eq!(host.kernel_connections(), 0);
    eventually("the service has let go of every socket", || host.counter("/sockets") == 0);
}
