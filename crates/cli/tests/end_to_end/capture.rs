//! `tasio capture`.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use pcap_file::pcapng::{Block, PcapNgReader};
use rustix::process::Signal;
use tasio_wire::{Flags, Headers, Packet, parse};

use crate::command::assert_one_line;
use crate::cores::{linked, shuffling};
use crate::rig::{Host, Launch, Network, PEER_IP, Process, Stack, TASIO_IP, eventually};
use crate::watching::{ALICE, BOB};

fn start(command: &mut Command) -> Process {
    let capture = command.start();
    eventually("the capture has begun", || capture.stderr().contains("capturing"));
    capture
}

/// Ends a capture, and gives its segments with their payload. Parsing them checks their checksums.
fn finish(host: &Host, capture: Process, file: &str) -> Vec<(Headers, Vec<u8>)> {
    capture.signal(Signal::INT);
    capture.succeed();
    let (mut reader, mut segments) =
        (PcapNgReader::new(File::open(host.path(file)).unwrap()).unwrap(), Vec::new());
    while let Some(block) = reader.next_block() {
        if let (Block::EnhancedPacket(packet), _) = block.unwrap()
            && let Packet::Tcp(segment) = parse(&packet.data).unwrap()
        {
            segments.push((segment.headers, segment.payload.to_vec()));
        }
    }
    segments
}

fn server_ports(segments: &[(Headers, Vec<u8>)]) -> Vec<u16> {
    let ports = segments.iter().map(|(headers, _)| headers.tuple.local.port.min(headers.tuple.remote.port));
    BTreeSet::from_iter(ports).into_iter().collect()
}

/// The capture must have every byte of some connections, in both directions.
pub(crate) fn check_a_visit(Network { host, peer }: &Network, address: &str) {
    let (_server, capture) = (host.holder(None, "serve 7000"), start(&mut host.tasio("capture -w all")));
    for _ in 0..3 {
        peer.holder(None, &format!("visit {address} 7000 200000")).succeed();
    }
    let segments = finish(host, capture, "all");
    let mut bytes = BTreeSet::new();
    for (headers, payload) in &segments {
        let name = (headers.tuple.local.port, headers.tuple.remote.port);
        bytes.extend((0..).zip(payload).map(|(offset, _)| (name, (headers.seq + offset).0)));
    }
    assert_eq!(bytes.len(), 3 * 2 * 200_000);
    assert!(segments.iter().filter(|(headers, _)| headers.flags.contains(Flags::SYN)).count() >= 6);
    assert_eq!(host.path("all").metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn a_capture_has_every_byte_to_and_from_linux() {
    let Some(network) = Network::owning("") else { return };
    check_a_visit(&network, TASIO_IP);
}

#[test]
fn a_capture_has_every_byte_of_every_thread() {
    let Some(network) = linked(&shuffling()) else { return };
    check_a_visit(&network, TASIO_IP);
}

#[test]
fn a_user_captures_only_their_own_and_filters_narrow_that() {
    let Some(Network { host, peer }) = Network::owning("--no-splice") else { return };
    host.hand_to_nobody();
    host.shell("chmod 1777 .");
    let _servers = [(ALICE, 7001), (BOB, 7002), (BOB, 7003)]
        .map(|(user, port)| host.holder(Some(user), &format!("serve {port}")));
    let wanted: [(_, _, &[u16]); 6] = [
        (0, String::new(), &[7001, 7002, 7003]),
        (0, "--port 7002".into(), &[7002]),
        (0, format!("--host {PEER_IP}"), &[7001, 7002]),
        (ALICE, String::new(), &[7001]),
        (ALICE, "--port 7002".into(), &[]),
        (BOB, String::new(), &[7002, 7003]),
    ];
    let launch = |(index, (user, filter, _)): (usize, &(_, _, _))| {
        start(&mut host.tasio_as(*user, &format!("capture -w {index} {filter}")))
    };
    let captures = Vec::from_iter(wanted.iter().enumerate().map(launch));
    for port in [7001, 7002] {
        peer.holder(None, &format!("visit {TASIO_IP} {port} 100")).succeed();
    }
    host.holder(None, "visit 127.0.0.1 7003 100").succeed();
    host.await_no_flows();
    let mut counts = Vec::new();
    for (index, (capture, (user, filter, ports))) in captures.into_iter().zip(&wanted).enumerate() {
        let segments = finish(&host, capture, &index.to_string());
        assert_eq!(server_ports(&segments), *ports, "{user} {filter}");
        counts.push(segments.len());
    }
    assert_eq!(counts[0], counts[3] + counts[5], "the two users have not seen all of their frames");
}

#[test]
fn a_reader_that_stops_misses_frames_and_holds_up_nobody() {
    let Some(host) = Host::on(Stack::Unspliced) else { return };
    let (_server, capture) =
        (host.holder(None, "serve 7000"), start(&mut host.tasio("capture -w /dev/null")));
    capture.signal(Signal::STOP);
    host.holder(None, "visit 127.0.0.1 7000 20000000").succeed();
    let threads = || std::fs::read_dir(format!("/proc/{}/task", host.counter("/pid"))).unwrap().count();
    let before = threads();
    capture.signal(Signal::TERM);
    capture.signal(Signal::CONT);
    let outcome = capture.finish();
    assert!(
        outcome.status.success()
            && outcome.stderr.ends_with("missed\n")
            && !outcome.stderr.contains(" 0 missed"),
        "{}",
        outcome.stderr
    );
    eventually("its thread has ended", || threads() < before);
}

#[test]
fn a_capture_ends_with_its_count_its_pipe_or_its_service() {
    let Some(mut host) = Host::on(Stack::Unspliced) else { return };
    let _server = host.holder(None, "serve 7000");
    let counted = start(&mut host.tasio("capture -c 3 -w counted"));
    let piped =
        start(host.plain("sh -c").arg("\"$0\" capture | head -c 300 | wc -c").arg(crate::rig::tasio()));
    let lasting = start(&mut host.tasio("capture -w lasting"));
    eventually("the pipe's has ended", || {
        host.holder(None, "visit 127.0.0.1 7000 1000").succeed();
        piped.has_exited()
    });
    assert!(counted.finish().stderr.ends_with(" 3 frames captured, 0 missed\n"));
    assert_eq!(piped.succeed(), "300\n");
    let threads = format!("cat /proc/{}/task/*/comm 2>&1 | grep -c capture", host.counter("/pid"));
    eventually("the service has let go of those two", || host.shell(&threads) == "1\n");
    let too_many = Vec::from_iter((0..3).map(|_| start(&mut host.tasio("capture -w /dev/null"))));
    assert_one_line(&host.tasio("capture -w /dev/null").start().finish(), 1, &["too many"]);
    host.service = None;
    for capture in too_many.into_iter().chain([lasting]) {
        capture.succeed();
    }
    assert_one_line(&host.tasio("capture -w none").start().finish(), 1, &["tasio serve"]);
}
