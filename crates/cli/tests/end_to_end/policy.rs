//! Rules, limits and defences, with real users of root's service and a real peer.

use crate::rig::{Host, Launch, Network, PEER_IP, PYTHON, TASIO_IP, eventually, source};

const LIMITED: u32 = 60_001;
const OTHER: u32 = 60_002;

fn under(config: &str) -> Option<Host> {
    let mut host = Host::new()?;
    host.write("tasio.toml", config);
    host.hand_to_nobody();
    host.serve("--config tasio.toml");
    Some(host)
}

#[test]
fn a_denied_connect_fails_and_is_not_left_to_the_kernel() {
    let Some(host) = under(&format!("[[rule]]\naction = 'deny'\nport = '7001-7002'\nuser = {LIMITED}"))
    else {
        return;
    };
    assert_eq!(host.tenant(LIMITED, "knock 7000 7002").succeed(), "ok EINPROGRESS\nEPERM EPERM\n");
    assert_eq!(host.tenant(OTHER, "knock 7002").succeed(), "ok EINPROGRESS\n");
    // The kernel has opened both ends of the four that were allowed, and no more.
    assert_eq!((host.counter("/connections/denied"), host.kernel_connections()), (2, 4 * 2));
}

#[test]
fn a_denied_peer_on_the_wire_gets_no_answer() {
    let Some(Network { mut host, peer }) = Network::veth() else { return };
    peer.plain("ethtool -K eth0 tx off tso off gso off").succeed();
    host.write(
        "tasio.toml",
        format!("[[rule]]\naction = 'deny'\ndirection = 'in'\npeer = '{PEER_IP}'\nport = 7001"),
    );
    host.serve("--device xdp:eth0 --config tasio.toml");
    let listen = "import select, socket, time\n\
        listeners = [socket.create_server(('', port)) for port in (7000, 7001)]\n\
        select.select(listeners, [], [], 0.1); print('listening'); time.sleep(100)";
    let server = host.program(&format!("{PYTHON} -c")).arg(listen).start();
    server.await_line("listening");
    let connect = |port: u16| {
        let program = format!("import socket; socket.create_connection(('{TASIO_IP}', {port}))");
        peer.plain(&format!("{PYTHON} -c")).arg(program).start()
    };
    let denied = connect(7001);
    connect(7000).succeed();
    eventually("the SYN is dropped", || host.stat().pointer("/drops/denied").is_some());
    assert!(!denied.has_exited());
}

/// A slow machine only makes the transfer longer, so only the upper bound is checked here.
#[test]
fn a_users_connections_together_stay_within_its_bandwidth() {
    let Some(host) = under(&format!("no-splice = true\n[users.{LIMITED}]\nbandwidth = '16mbit'")) else {
        return;
    };
    host.write("read", "");
    let sink = host.tenant(OTHER, "sink 4 500000");
    sink.await_line("listening");
    let output = host.tenant(LIMITED, "source 4 500000").succeed();
    let seconds: f64 = output.lines().last().unwrap().parse().unwrap();
    sink.succeed();
    assert!(16e6 / seconds <= 16e6 * 1.05, "2 MB took {seconds} s");
    assert_eq!(host.kernel_connections(), 0);
}

#[test]
fn a_reader_that_stops_holds_the_service_to_its_memory_limit_and_loses_nothing() {
    let Some(host) = under("no-splice = true\n[limits]\nmemory = '8 MiB'") else { return };
    let sink = host.tenant(LIMITED, "sink 40 1000000");
    sink.await_line("listening");
    let sender = host.tenant(OTHER, "source 40 1000000");
    sender.await_line("held up");
    let status =
        std::fs::read_to_string(format!("/proc/{}/status", host.service.as_ref().unwrap().id())).unwrap();
    let shared = status.lines().find_map(|line| line.strip_prefix("RssShmem:")).unwrap();
    let kibibytes: u64 = shared.trim_end_matches("kB").trim().parse().unwrap();
    assert!(kibibytes <= 2 * 8 * 1024, "the two users have {kibibytes} KiB");
    host.write("read", "");
    sink.succeed();
    sender.succeed();
    assert_eq!((host.stat().pointer("/drops/no_memory"), host.kernel_connections()), (None, 0));
}

#[test]
fn a_user_with_almost_no_memory_loses_only_speed() {
    for memory in ["64K", "200K", "320K", "520K", "700K"] {
        let Some(host) = under(&format!("[limits]\nmemory = '{memory}'")) else { return };
        host.write("stop", "");
        host.tenant(LIMITED, "victim").succeed();
    }
}

#[test]
fn linux_connects_by_a_cookie_while_a_flood_fills_the_table() {
    let Some(Network { host, peer }) = Network::owning("") else { return };
    let script = source("programs/flood.py");
    let server = host.program(PYTHON).arg(&script).arg("serve").start();
    server.await_line("listening");
    eventually("the table is full", || {
        peer.plain(PYTHON).arg(&script).args(["flood", TASIO_IP, "10.9.0.99"]).succeed();
        host.counter("/tcp/syn_cookies_sent") != 0
    });
    peer.plain(PYTHON).arg(&script).args(["visit", TASIO_IP]).succeed();
    server.succeed();
    assert_eq!(host.counter("/tcp/syn_cookies_accepted"), 1);
}
