//! DPDK's virtual devices, against Linux and between two services.

use std::fs;
use std::time::Duration;

use super::conversation::Conversation;
use super::*;
use crate::command::assert_one_line;
use crate::rig::NOBODY;
use crate::servers::exercise_redis;

const AF_PACKET: &str = "net_af_packet0,iface=eth0";

/// Three threads, whose queues keep moving.
fn shuffling() -> String {
    let cpus = rustix::thread::sched_getaffinity(None).unwrap();
    format!("--cores {} --shuffle-queues 3", (0..).find(|&cpu| cpus.is_set(cpu)).unwrap())
}

fn flags(device: &str, [v4, v6]: [&str; 2]) -> String {
    format!("--device dpdk:{device} --ip {v4}/24 --ip {v6}/64")
}

fn on_af_packet(more: &str) -> Option<Network> {
    let mut network = Network::veth()?;
    network.peer.namespace().turn_off_offloads().unwrap();
    network.host.shell("ip address flush dev eth0");
    network.host.serve(&format!("{} {more}", flags(AF_PACKET, Network::HOST)));
    Some(network)
}

#[test]
fn a_capture_has_the_finished_frames_of_every_queue() {
    let Some(network) = on_tap(&shuffling()) else { return };
    crate::capture::check_a_visit(&network, TASIO_IP);
}

/// The kernel's end of the tap is the peer's `eth0`.
fn on_tap(more: &str) -> Option<Network> {
    let mut network = Network { host: Host::new()?, peer: Host::new()? };
    let mut serve =
        network.host.tasio(&format!("serve {} {more}", flags("net_tap0,iface=eth0", Network::HOST)));
    network.peer.shell("echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad");
    network.host.adopt_service(serve.start());
    network.host.shell(&format!("ip link set eth0 netns {}", network.peer.namespace().path()));
    network.peer.bring_up("eth0", Network::PEER);
    Some(network)
}

/// The flags of a memif's server, which is the host, and of its client.
fn memif_flags(network: &Network) -> [String; 2] {
    let socket = network.host.path("memif");
    [("server", Network::HOST), ("client", Network::PEER)].map(|(role, addresses)| {
        flags(&format!("net_memif0,role={role},socket={},socket-abstract=no", socket.display()), addresses)
    })
}

fn await_arrival(host: &Host, number: usize) {
    eventually("the link is up", || {
        host.service.as_ref().unwrap().stderr().matches(" is up").count() >= number
    });
}

/// The client starts first.
fn on_memif(more: &str) -> Option<Network> {
    let mut network = Network { host: Host::new()?, peer: Host::new()? };
    let [server, client] = memif_flags(&network);
    network.peer.serve(&client);
    network.host.serve(&format!("{server} {more}"));
    await_arrival(&network.peer, 1);
    Some(network)
}

fn echo_in_both_families(Network { host, peer }: &Network) {
    for (ours, theirs) in Network::HOST.into_iter().zip(Network::PEER) {
        converse((host, "echo"), (peer, "expect_echo"), ours);
        converse((peer, "echo"), (host, "expect_echo"), theirs);
    }
    assert_eq!(host.kernel_connections(), 0);
}

fn status(host: &Host, field: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{}/status", host.service.as_ref().unwrap().id())).unwrap();
    status.lines().find_map(|line| line.strip_prefix(field)).unwrap().trim().into()
}

#[test]
fn af_packet_changes_no_byte_under_loss_and_dpdk_says_nothing() {
    let Some(network) = on_af_packet("") else { return };
    network.lose(2);
    echo_in_both_families(&network);
    assert!(network.host.counter("/tcp/retransmissions") > 0);
    assert!(network.host.shell("ip maddress show dev eth0").contains("ff02::1:ff00:1\n"));
    let log = network.host.service.as_ref().unwrap().stderr();
    assert!(log.lines().count() == 1 && log.contains("ready on"), "{log}");
}

#[test]
fn starting_dpdk_leaves_the_service_on_its_cpus() {
    let Some(network) = on_af_packet("") else { return };
    let ours = network.host.shell("sed -n 's/^Cpus_allowed_list://p' /proc/self/status");
    assert_eq!(status(&network.host, "Cpus_allowed_list:"), ours.trim());
}

#[test]
fn several_queues_carry_connections_whose_groups_keep_moving() {
    for network in [on_af_packet(&shuffling()), on_tap(&shuffling())].into_iter().flatten() {
        echo_in_both_families(&network);
        assert_eq!(network.host.counter("/cores/threads"), 3);
    }
}

/// A tap does not vouch for checksums, so Linux checks each that the driver has finished.
#[test]
fn linux_accepts_what_a_tap_has_summed_and_cut() {
    let Some(network) = on_tap("") else { return };
    // The driver cuts no segments of the full size.
    network.peer.shell("ip link set eth0 mtu 1486");
    echo_in_both_families(&network);
    let (segments, frames) =
        (network.host.counter("/tcp/segments_sent"), network.host.counter("/frames/sent"));
    assert!(segments > frames + 500, "{segments} segments in {frames} frames");
    let errors = network.peer.plain("nstat -asz TcpInCsumErrors IpInHdrErrors").succeed();
    assert_eq!(Vec::from_iter(errors.lines().filter_map(|line| line.split_whitespace().nth(1))), ["0", "0"]);
}

/// `net_vhost` finishes the checksums that virtio leaves it, and passes long segments on uncut.
#[test]
fn virtio_is_left_long_segments_in_both_families() {
    let Some((mut host, mut peer)) = Host::new().zip(Host::new()) else { return };
    let socket = host.path("vhost");
    peer.serve(&flags(&format!("net_vhost0,iface={},tso=1", socket.display()), Network::PEER));
    host.serve(&flags(&format!("net_virtio_user0,path={}", socket.display()), Network::HOST));
    for ours in Network::HOST {
        let frames = host.counter("/frames/sent");
        let segments = host.counter("/tcp/segments_sent");
        converse((&host, "echo"), (&peer, "expect_echo"), ours);
        assert!(host.counter("/tcp/segments_sent") - segments > host.counter("/frames/sent") - frames + 200);
    }
    assert_eq!((host.kernel_connections(), peer.stat()["drops"].get("bad_tcp_checksum")), (0, None));
}

#[test]
fn an_idle_service_backs_off_and_wakes_less_still_with_an_interrupt() {
    for (network, most_a_second) in [(on_af_packet(""), 1500), (on_tap(""), 100)] {
        let Some(Network { host, peer }) = network else { return };
        let sleeps = || status(&host, "voluntary_ctxt_switches:").parse::<u128>().unwrap();
        eventually("the service sleeps, and seldom wakes", || {
            let (before, began) = (sleeps(), std::time::Instant::now());
            std::thread::sleep(Duration::from_millis(250));
            (1..most_a_second * began.elapsed().as_millis() / 1000).contains(&(sleeps() - before))
        });
        peer.plain(PYTHON).arg(source("programs/ping.py")).arg(TASIO_IP).succeed();
    }
}

#[test]
fn redis_runs_between_two_services_on_a_memif() {
    let Some(Network { host, peer }) = on_memif("") else { return };
    exercise_redis(&host, &peer, TASIO_IP);
    assert!(host.counter("/tcp/bytes_sent") > 8 << 20);
}

#[test]
fn a_memif_s_one_queue_serves_several_threads() {
    on_memif(&shuffling()).iter().for_each(echo_in_both_families);
}

#[test]
fn either_end_of_a_memif_outlives_the_other_and_meets_its_successor() {
    let Some(mut network) = on_memif("") else { return };
    let [server, client] = memif_flags(&network);
    let Network { host, peer } = &mut network;
    let restart = |stays: &Host, ours, goes: &mut Host, theirs, flags: &str| {
        let resets = stays.counter("/tcp/resets_received");
        let talk = Conversation::start(stays, ours, goes, theirs);
        goes.service = None;
        stays.await_log("is down");
        goes.serve(flags);
        eventually("the old connections are reset", || stays.counter("/tcp/resets_received") >= resets + 4);
        drop(talk);
        converse((goes, "echo"), (stays, "expect_echo"), theirs[0]);
    };
    restart(host, Network::HOST, peer, Network::PEER, &client);
    restart(peer, Network::PEER, host, Network::HOST, &server);
}

#[test]
fn a_mistaken_device_gets_one_line_with_its_cause_and_remedy() {
    let Some(Network { host, peer: _peer }) = Network::veth() else { return };
    // DPDK is shown these in place of the machine's own devices.
    host.shell(
        "for n in 0 1 2; do mkdir -p pci/ffff:ff:1f.$n; echo 0x020000 >pci/ffff:ff:1f.$n/class; done
         ln -s ../ixgbe pci/ffff:ff:1f.1/driver; echo 0x010802 >pci/ffff:ff:1f.2/class",
    );
    let mistakes: [(&str, &[&str]); 9] = [
        ("eth0", &["no driver of that name", "net_af_packet0,iface=eth0"]),
        ("net_af_packet0", &["no interface", "iface="]),
        ("net_af_packet0,iface=eth9", &["eth9", "ip link"]),
        ("net_af_packet0,iface=eth0,framesz=65536", &["framesz", "32768"]),
        ("net_memif0,role=king,socket=unused", &["Unknown role: king", "arguments"]),
        ("ffff:ff:1f.0", &["no driver", "dpdk-devbind.py --bind vfio-pci ffff:ff:1f.0"]),
        ("ffff:ff:1f.1", &["ixgbe", "dpdk-devbind.py --bind"]),
        ("ffff:ff:1f.2", &["not a NIC", "--status"]),
        ("ffff:ff:1f.3", &["no such PCI device", "--status"]),
    ];
    for (device, words) in mistakes {
        let mut serve = host.tasio(&format!("serve {}", flags(device, Network::HOST)));
        assert_one_line(&serve.env("SYSFS_PCI_DEVICES", host.path("pci")).start().finish(), 1, words);
    }
    assert_one_line(&host.tasio(&format!("serve --device dpdk:{AF_PACKET}")).start().finish(), 1, &["--ip"]);
    host.hand_to_nobody();
    let mut serve = host.plain(&format!("{NOBODY} ./tasio serve {}", flags(AF_PACKET, Network::HOST)));
    assert_one_line(&serve.start().finish(), 1, &["CAP_NET_RAW"]);
}
