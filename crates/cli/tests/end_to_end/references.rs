//! Large values that go to a spliced peer by reference.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;

use rustix::net::sockopt::socket_cookie;
use rustix::process::Signal;
use serde_json::Value;
use tasio_queues::control::Request;
use tasio_queues::{Blob, BlobFile, BlobId, OfferId, Reference, Ring, Stage};

use crate::rig::{Bare, Host, Launch, PYTHON, Process, Stack, eventually, source};

const SIZE: u64 = 512 << 10;
const ROOT: u32 = 0;
const STRANGER: u32 = 60_001;

fn shared_host() -> Option<Host> {
    let host = Host::on(Stack::Spliced)?;
    host.hand_to_nobody();
    host.plain("install -t .").arg(source("programs/values.py")).succeed();
    Some(host)
}

/// Only root has zIO.
fn start(host: &Host, user: u32, role: &str) -> Process {
    let report = if user == ROOT { "--report report" } else { "" };
    host.tasio_as(user, &format!("run --zio-policy always {report} -- {PYTHON} values.py {role}")).start()
}

fn serve(host: &Host, arguments: &str) -> Process {
    let server = start(host, ROOT, &format!("serve {arguments}"));
    server.await_line("listening");
    server
}

/// Stops the server, and gives the sum of a counter over all of root's processes.
fn finish(host: &Host, server: Process) -> impl Fn(&str) -> u64 + use<> {
    start(host, STRANGER, "stop_the_server").succeed();
    server.succeed();
    let reports = std::fs::read_to_string(host.path("report")).unwrap();
    let reports = Vec::from_iter(reports.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    move |counter| reports.iter().filter_map(|report| report["zio"][counter].as_u64()).sum()
}

#[test]
fn a_value_that_is_served_again_and_again_is_copied_by_neither_end() {
    let Some(host) = shared_host() else { return };
    let server = serve(&host, "");
    start(&host, ROOT, "many_connections_share_one_blob").succeed();
    let count = finish(&host, server);
    for counter in ["referenced_bytes", "borrowed_bytes"] {
        assert!(count(counter) > 200 * SIZE * 85 / 100, "{counter}: {}", count(counter));
    }
}

macro_rules! cases {
    ($($case:ident,)*) => {$(
        #[test]
        fn $case() {
            for reader in [ROOT, STRANGER] {
                let Some(host) = shared_host() else { return };
                let _server = serve(&host, "");
                start(&host, reader, stringify!($case)).succeed();
            }
        }
    )*};
}

mod with_bytes_unread {
    use super::*;

    cases! {
        later_changes_do_not_show,
        peeks_and_small_reads_cross_holes,
        the_writer_closes,
        the_writer_is_killed,
        the_writers_child_ends_the_stream,
        the_readers_child_reads,
        the_reader_shuts_down,
        a_program_without_tasio_reads_while_the_writer_sleeps,
    }

    #[test]
    fn the_service_is_killed_or_paused() {
        for signal in [Signal::KILL, Signal::STOP] {
            let Some(host) = shared_host() else { return };
            let _server = serve(&host, "");
            let reader = start(&host, STRANGER, "the_service_goes");
            reader.await_line("ready");
            host.service.as_ref().unwrap().signal(signal);
            host.write("go", "");
            reader.succeed();
        }
    }
}

cases! {
    only_the_bytes_sent_can_be_seen,
}

#[test]
fn a_blob_that_goes_unused_is_dropped_by_both_ends_and_the_service() {
    let Some(host) = shared_host() else { return };
    let server = serve(&host, "");
    let reader = start(&host, STRANGER, "an_idle_blob_is_dropped");
    reader.await_line("dropped");
    let maps = format!("/proc/{}/maps", server.id());
    eventually("the writer has none", || !std::fs::read_to_string(&maps).unwrap().contains("tasio-blob"));
    let descriptors = format!("ls -l /proc/{}/fd/", host.service.as_ref().unwrap().id());
    eventually("the service has none", || {
        !host.plain(&descriptors).start().finish().stdout.contains("tasio-blob")
    });
}

#[test]
fn a_writer_with_a_limit_on_file_size_or_on_memory_copies() {
    for (file_size, configuration) in [("100000", ""), ("", "limits.memory = '1G'")] {
        let Some(mut host) = shared_host() else { return };
        host.service = None;
        host.write("tasio.toml", configuration);
        host.serve("--config tasio.toml");
        let server = serve(&host, file_size);
        start(&host, STRANGER, "nothing_comes_by_reference").succeed();
        assert_eq!(finish(&host, server)("referenced_bytes"), 0);
    }
}

fn publish(writer: &Bare, id: u64, len: usize) -> bool {
    writer.is_granted(Request::Publish(BlobId(id)), &[BlobFile::create(&vec![7; len]).unwrap().as_fd()])
}

#[test]
fn a_reference_outside_what_was_granted_ends_that_connection_only() {
    let Some(host) = shared_host() else { return };
    let server = host.tenant(STRANGER, "echo_without_blocking");
    server.await_line("listening");
    let offer = OfferId { slot: 3, serial: 1 };
    let forgeries = [
        Reference { offer, offset: 1 },
        Reference { offer, offset: u32::MAX },
        Reference { offer: OfferId { serial: 2, ..offer }, offset: 0 },
        Reference { offer: OfferId { slot: 200, ..offer }, offset: 0 },
    ];
    host.as_user(STRANGER + 1, || {
        let mut honest = TcpStream::connect("127.0.0.1:7000").unwrap();
        let writer = Bare::attach(&host.path("tasio.sock"));
        assert!(publish(&writer, 5, Blob::MIN_LEN));
        for forgery in forgeries {
            let mut own = TcpStream::connect("127.0.0.1:7000").unwrap();
            let (side, _, memory) = writer.offer(&own);
            memory.end(side).reach(Stage::JOINED | Stage::READY);
            eventually("the reader has taken over", || memory.end(side.other()).has(Stage::READY));
            let (ring, references) = (memory.ring(side), memory.references(side));
            let lock = ring.try_lock().unwrap();
            assert!(lock.open(1, 0, Ring::CAPACITY) && lock.allow_holes());
            references.offer(offer, BlobId(5));
            lock.commit(ring.tail(), lock.reserve(ring.tail(), 100)).unwrap();
            own.write_all(b"x").unwrap();
            writer.wake_peer(&own, &memory, side);
            eventually("the reader has the blob", || references.is_accepted(offer));
            for reference in [Reference { offer, offset: 0 }, forgery] {
                let hole = lock.reserve(ring.tail(), Blob::MIN_LEN.try_into().unwrap());
                references.record(ring.unread().end(), hole, reference);
                lock.commit(ring.tail(), hole).unwrap();
            }
            writer.wake_peer(&own, &memory, side);
            assert_eq!(own.read_to_end(&mut Vec::new()).unwrap_err().kind(), ErrorKind::ConnectionReset);
            honest.write_all(b"ping").and_then(|()| honest.read_exact(&mut [0; 4])).unwrap();
        }
    });
}

#[test]
fn a_blob_goes_only_to_its_writers_peers_and_counts_for_as_long_as_a_stranger_keeps_it() {
    let Some(host) = shared_host() else { return };
    let attach = |user| host.as_user(user, || Bare::attach(&host.path("tasio.sock")));
    let [writer, reader, outsider] = [STRANGER, STRANGER + 1, STRANGER + 1].map(attach);
    let listener = host.as_user(STRANGER, || TcpListener::bind("127.0.0.1:7000").unwrap());
    let far = host.as_user(STRANGER + 1, || TcpStream::connect("127.0.0.1:7000").unwrap());
    let near = host.as_user(STRANGER, || listener.accept().unwrap().0);
    let _ends = [writer.offer(&near), reader.offer(&far)];
    let ask = |id| Request::MapBlob(socket_cookie(&far).unwrap(), BlobId(id));

    let mut hoard = Vec::<File>::new();
    for id in (1 << 63..).take(100).take_while(|&id| publish(&writer, id, Blob::MAX_LEN)) {
        assert!(outsider.is_refused(ask(id), &[]) && reader.is_refused(ask(id + 1), &[]));
        hoard.push(reader.memory(ask(id), &[]));
        writer.tell(Request::Withdraw(id));
    }
    assert_eq!(hoard.len() * Blob::MAX_LEN, 256 << 20);
    assert_eq!(host.counter("/limits_reached/blobs"), 1);
    hoard.pop();
    eventually("there is room again", || publish(&writer, 1 << 63, Blob::MAX_LEN));
}
