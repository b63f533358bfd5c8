//! `tasio stat` and the metrics: what they show, and to whom.

use std::os::fd::{AsFd, AsRawFd};

use rustix::process::Signal;
use serde_json::{Value, json};
use tasio_control::{self as control, ReplyTimeout, discovery};
use tasio_queues::ABI_VERSION;
use tasio_queues::control::Request;

use crate::command::assert_one_line;
use crate::cores::{linked, shuffling};
use crate::rig::{Host, Launch, Network, PEER_IP, PYTHON, Stack, TASIO_IP, eventually, source};

pub(crate) const ALICE: u32 = 60_001;
pub(crate) const BOB: u32 = 60_002;

fn rows(stat: &Value, key: &str) -> Vec<Value> {
    stat[key].as_array().unwrap().clone()
}

#[test]
fn each_connection_is_listed_once_with_its_process_from_whichever_core_has_it() {
    let Some(network) = linked(&shuffling()) else { return };
    let server = network.host.holder(None, "serve 7000");
    let child: u32 = server.stdout().lines().next().unwrap().parse().unwrap();
    let holder = network.peer.holder(None, &format!("hold {TASIO_IP} 7000 300"));
    holder.signal(Signal::USR1);
    for _ in 0..5 {
        let mut found = rows(&network.host.stat(), "open_connections");
        found.retain(|row| row["state"] == "established" && row["pid"] == child);
        found.dedup_by_key(|row| row["remote"].clone());
        assert!((300..=301).contains(&found.len()), "{} are listed", found.len());
        for row in found {
            assert_eq!([&row["process"], &row["path"], &row["local"]], ["server", "device", "10.9.0.1:7000"]);
            assert!(row["remote"].as_str().unwrap().starts_with(PEER_IP) && row["rtt_us"].is_u64(), "{row}");
        }
    }
    let listener = json!({"process": "server", "pid": child, "user": 0, "address": "0.0.0.0:7000",
        "accelerated": true, "waiting": 0});
    holder.await_line("1 ok");
    assert_eq!(rows(&network.host.stat(), "listening"), [listener]);
}

#[test]
fn retransmissions_are_shown_on_their_connection() {
    let Some(network) = Network::owning("") else { return };
    let _server = network.host.holder(None, "serve 7000");
    let holder = network.peer.holder(None, &format!("hold {TASIO_IP} 7000 1"));
    network.peer.shell(
        "nft add table ip t; nft 'add chain ip t c { type filter hook input priority 0; policy drop; }'",
    );
    holder.signal(Signal::USR1);
    eventually("the reply is sent again", || {
        let row = &network.host.stat()["open_connections"][0];
        row["retransmissions"] != 0 && row["unacknowledged"] == "secret 7000".len()
    });
}

#[test]
fn a_user_sees_only_their_own_and_root_sees_all() {
    let Some(host) = Host::on(Stack::Spliced) else { return };
    host.hand_to_nobody();
    let _server = host.holder(Some(ALICE), "serve 7000");
    let _holders = [(ALICE, 2), (BOB, 3)]
        .map(|(user, count)| host.holder(Some(user), &format!("hold 127.0.0.1 7000 {count}")));
    let seen_by = |user| {
        let stat: Value = serde_json::from_str(&host.tasio_as(user, "stat --json").succeed()).unwrap();
        ["open_connections", "listening", "processes"].map(|key| {
            assert!(user == 0 || rows(&stat, key).iter().all(|row| row["user"] == user), "{stat}");
            rows(&stat, key).len()
        })
    };
    assert_eq!([ALICE, BOB, 60_003, 0].map(seen_by), [[7, 1, 2], [3, 0, 1], [0, 0, 0], [10, 1, 3]]);
    assert!(rows(&host.stat(), "open_connections").iter().all(|row| row["path"] == "spliced"));
}

#[test]
fn a_client_that_has_dropped_root_is_shown_what_its_new_user_may_see() {
    let Some(host) = Host::on(Stack::Spliced) else { return };
    let (_server, _holder) = (host.holder(None, "serve 7000"), host.holder(None, "hold 127.0.0.1 7000 1"));
    let socket = discovery::connect(&host.path("tasio.sock")).unwrap();
    control::send(socket.as_fd(), &Request::Hello(ABI_VERSION), &[]).unwrap();
    let ask = |user, request| {
        host.as_user(user, || control::send(socket.as_fd(), &request, &[]).unwrap());
        let (_, [answer, ..]) = control::await_reply(socket.as_fd(), ReplyTimeout::Long).unwrap();
        answer
    };
    let listed = |user| {
        let (mut count, mut next) = (0, Some(0));
        while let Some(from) = next {
            let page = ask(user, Request::Connections(from)).unwrap();
            let page = std::fs::read(format!("/proc/self/fd/{}", page.as_raw_fd())).unwrap();
            let found: Vec<Value>;
            (found, next) = serde_json::from_slice(&page).unwrap();
            count += found.len();
        }
        count
    };
    assert_eq!([0, ALICE].map(listed), [2, 0]);
    assert_eq!(
        [ALICE, 0].map(|user| ask(user, Request::Capture(Default::default())).is_some()),
        [false, true]
    );
}

#[test]
fn what_a_library_leaves_to_the_kernel_by_itself_is_counted_and_outlasts_it() {
    let Some(host) = Host::on(Stack::Spliced) else { return };
    let server = host.holder(None, "serve 7000");
    host.plain(&format!("{PYTHON} holder.py visit 127.0.0.1 7000 1")).succeed();
    assert_eq!(host.counter("/fallbacks/peer_on_kernel"), 1);
    drop(server);
    eventually("the server has gone", || host.counter("/clients") == 0);
    assert_eq!(host.counter("/fallbacks/peer_on_kernel"), 1);
}

#[test]
fn a_hostile_name_stays_text_in_json_in_tables_and_in_the_metrics() {
    const NAME: &str = "a\"\\\n\x1b[2J\u{9b}";
    let Some(mut host) = Host::new() else { return };
    host.serve("--metrics 9417");
    let server = host.program(PYTHON).arg(source("programs/holder.py")).args(["serve", "7000", NAME]).start();
    server.await_line("listening");
    let _holder = host.holder(None, "hold 127.0.0.1 7000 2");
    assert_eq!(host.stat()["listening"][0]["process"], NAME);
    let fetch =
        |path: &str| host.plain(&format!("curl -si http://127.0.0.1:9417{path}")).succeed().replace('\r', "");
    let shown = [host.tasio("stat --json").succeed(), host.tasio("stat").succeed(), fetch("/metrics")];
    assert!(shown.concat().chars().all(|character| character == '\n' || !character.is_control()));
    assert!(shown[1].contains(r#"a"\\\n\u{1b}[2J\u{9b}  127.0.0.1:7000"#), "{}", shown[1]);
    let series = r#"tasio_open_connections{path="spliced",process="a\"\\\\\\n\\u{1b}[2J\\u{9b}"} 2"#;
    assert!(shown[2].lines().any(|line| line == series), "{}", shown[2]);
    assert!(fetch("/").starts_with("HTTP/1.1 404"));
}

#[test]
fn metrics_are_off_unless_asked_for_and_a_taken_port_is_named() {
    let Some(host) = Host::on(Stack::Spliced) else { return };
    assert_eq!(host.plain("ss -Hltn").succeed(), "");
    let _server = host.holder(None, "serve 7000");
    let second = host.tasio("serve --metrics 7000").env("TASIO_SOCKET", host.path("second")).start().finish();
    assert_one_line(&second, 1, &["127.0.0.1:7000", "in use"]);
}

#[test]
fn top_needs_a_terminal_and_gives_it_back_as_it_was() {
    const DRIVE: &str = "import os, pty, sys, termios\n\
        pid, terminal = pty.fork()\n\
        pid or (termios.tcsetwinsize(0, (24, 80)), os.execv(sys.argv[1], ['tasio', 'top']))\n\
        seen = b''\n\
        while b'quit' not in seen: seen += os.read(terminal, 9999)\n\
        assert not termios.tcgetattr(terminal)[3] & termios.ECHO and b'fallbacks' in seen\n\
        os.write(terminal, b'q') if sys.argv[2] == 'key' else os.kill(pid, 15)\n\
        assert os.waitpid(pid, 0)[1] == 0 and termios.tcgetattr(terminal)[3] & termios.ECHO";
    let mut host = Host::without_network();
    host.serve("");
    assert_one_line(&host.tasio("top").start().finish(), 1, &["terminal", "tasio stat"]);
    for ending in ["key", "signal"] {
        host.plain(&format!("{PYTHON} -c")).arg(DRIVE).arg(crate::rig::tasio()).arg(ending).succeed();
    }
}
