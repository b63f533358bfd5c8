//! Whether tasio helps, and why not: the counts, `compare`, `doctor --pid`, and the summary of a program that does not exit.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::rig::{Host, Launch, PYTHON, Process, Stack, eventually, source};

fn talker(role: &str) -> String {
    format!("{PYTHON} talkers.py {role}")
}

/// A host with an echo server under tasio.
fn scene(stack: Stack) -> Option<(Host, Process)> {
    let host = Host::on(stack)?;
    host.plain("install -t .").arg(source("programs/talkers.py")).succeed();
    let server = host.program(&talker("serve")).start();
    server.await_line("listening");
    Some((host, server))
}

fn counter(host: &Host, option: &str) -> Process {
    let client = host.program(&talker(&format!("count {option}"))).start();
    client.await_line("done 1");
    client
}

fn again(client: &Process, turn: u32) {
    client.signal(Signal::USR1);
    client.await_line(&format!("done {turn}"));
}

fn row_of(host: &Host, table: &str, process: &Process) -> Value {
    let stat = host.stat();
    stat[table].as_array().unwrap().iter().find(|row| row["pid"] == process.id()).cloned().unwrap_or_default()
}

fn moved(row: &Value) -> Value {
    json!(["messages_sent", "bytes_sent", "messages_received", "bytes_received"].map(|name| &row[name]))
}

fn diagnosis(host: &Host, process: &Process) -> String {
    host.tasio(&format!("doctor --pid {}", process.id())).start().finish().stdout
}

#[test]
fn every_message_is_counted_once_for_its_connection_its_process_and_the_totals() {
    for stack in [Stack::Auto, Stack::Unspliced] {
        let Some((host, server)) = scene(stack) else { return };
        let client = counter(&host, "");
        again(&client, 2);
        let expected = json!([2000, 200_000, 2000, 200_000]);
        assert_eq!(
            ["processes", "open_connections"].map(|table| moved(&row_of(&host, table, &client))),
            [expected.clone(), expected]
        );
        // The server has left the connection to its child.
        assert_eq!(row_of(&host, "processes", &server)["fallbacks"], json!({}));
        client.signal(Signal::KILL);
        eventually("the totals have both ends, which have gone", || {
            host.counter("/clients") == 1
                && moved(&host.stat()["traffic"]) == json!([4000, 400_000, 4000, 400_000])
        });
    }
}

#[test]
fn an_ordinary_user_sees_nothing_of_anothers_traffic() {
    let Some((host, _server)) = scene(Stack::Auto) else { return };
    host.hand_to_nobody();
    let _client = counter(&host, "");
    assert!(host.counter("/traffic/messages_sent") >= 1000);
    let seen: Value = serde_json::from_str(&host.tasio_as(65534, "stat --json").succeed()).unwrap();
    assert_eq!(moved(&seen["traffic"]), json!([0, 0, 0, 0]));
}

#[test]
fn a_process_has_its_own_takeovers_and_give_backs_and_the_doctor_follows_them() {
    let Some((host, _server)) = scene(Stack::Auto) else { return };
    let client = counter(&host, "");
    again(&client, 2);
    let spliced = diagnosis(&host, &client);
    assert!(
        spliced.contains("to 127.0.0.1:7000 (4000 messages, 390.6 KiB) is accelerated: it is spliced"),
        "{spliced}"
    );
    host.tasio("off").succeed();
    again(&client, 3);
    let row = row_of(&host, "processes", &client);
    assert_eq!(
        [&row["takeovers"], &row["give_backs"], &row["messages_sent"]],
        [&json!(1), &json!({"switched_off": 1}), &json!(3000)]
    );
    let off = diagnosis(&host, &client);
    assert!(
        off.contains("is the kernel's: `tasio off` was in force") && off.contains("remedy: `tasio on`"),
        "{off}"
    );
}

#[test]
fn a_refused_option_is_named_even_with_no_service_and_after_a_kill() {
    let Some((mut host, _server)) = scene(Stack::Auto) else { return };
    let client =
        host.tasio(&format!("run --summary -- {}", talker(&format!("count {}", libc::TCP_MAXSEG)))).start();
    client.await_line("done 1");
    host.service.take().unwrap().signal(Signal::KILL);
    eventually("the service has gone", || !host.has_service());
    let found = diagnosis(&host, &client);
    assert!(
        found.contains("PROBLEM service")
            && found.contains("(2000 messages")
            && found.contains("honour: TCP_MAXSEG"),
        "{found}"
    );
    client.signal(Signal::KILL);
    eventually("the summary has come", || client.stderr().contains("cannot honour: TCP_MAXSEG"));
}

#[test]
fn the_doctor_knows_a_process_without_the_libraries_and_one_that_is_gone() {
    let host = Host::without_network();
    let plain = host.plain("sleep 60").start();
    assert!(diagnosis(&host, &plain).contains("does not have libtasio_sock.so"));
    let gone = host.tasio("doctor --pid 2147483647").start().finish();
    let said = gone.stdout + &gone.stderr;
    assert!(
        gone.status.code() == Some(1) && said.lines().count() == 1 && said.contains("no such process"),
        "{said}"
    );
}

#[test]
fn a_peer_under_another_users_own_service_is_called_that() {
    let Some(mut host) = Host::new() else { return };
    host.tcp_policy = None;
    host.hand_to_nobody();
    host.plain("install -t .").arg(source("programs/talkers.py")).succeed();
    let server = host.plain(&talker("serve")).start();
    server.await_line("listening");
    let client = host.tasio_as(65534, &format!("run --no-zio --summary -- {}", talker("count"))).start();
    client.await_line("done 1");
    let mut turns = 2..;
    eventually("it has been offered", || {
        again(&client, turns.next().unwrap());
        diagnosis(&host, &client).contains("is another user's")
    });
    client.signal(Signal::TERM);
    eventually("the summary has come", || {
        client.stderr().contains("1 went through the kernel: the other end is another user's")
    });
}

#[test]
fn a_summary_covers_a_program_that_a_signal_ends_and_a_daemon() {
    let Some((host, _server)) = scene(Stack::Spliced) else { return };
    let start = |role| host.tasio(&format!("run --no-zio --summary -- {}", talker(role))).start();
    let killed = start("count");
    killed.await_line("done 1");
    killed.signal(Signal::KILL);
    eventually("its summary has come", || {
        killed.stderr() == "tasio: accelerated 1 of 1 connection, in 1 process\n"
    });
    let daemon = start("daemon");
    eventually("the helper waits", || daemon.stderr().contains("left processes running"));
    host.write("go", "");
    eventually("its summary has come", || {
        daemon.stderr().ends_with("tasio: accelerated 1 of 1 connection, in 2 processes\n")
    });
    assert_eq!(daemon.stderr().lines().count(), 2);
}

#[test]
fn a_comparison_measures_both_ways_and_finds_no_difference_where_nothing_is_switched() {
    let Some((host, _server)) = scene(Stack::Auto) else { return };
    let gains = host.program(&talker("flood gains")).start();
    let cannot = host
        .program(&talker("flood cannot"))
        .env("TASIO_TCP_POLICY", "auto")
        .env("TASIO_SOCKET", host.path("other"))
        .start();
    [&gains, &cannot].into_iter().for_each(|client| client.await_line("flooding"));
    let compare = |socket: &str| {
        let outcome =
            host.tasio("compare --seconds 3 --json").env("TASIO_SOCKET", host.path(socket)).start().finish();
        assert!(outcome.status.success() && outcome.stderr.contains("slice 12 of 12"), "{}", outcome.stderr);
        serde_json::from_str::<Value>(&outcome.stdout).unwrap()["programs"][0].clone()
    };
    let [switched, alone] = ["tasio.sock", "other"].map(compare);
    assert_eq!([&switched["process"], &switched["accelerated"]], [&json!("gains"), &json!(1)]);
    assert!(
        ["off", "on"].iter().all(|way| switched["cpu_us_per_message"][way]["median"].as_f64() > Some(0.0))
    );
    assert!(row_of(&host, "processes", &gains)["give_backs"]["switched_off"].as_u64() >= Some(3));
    assert!(alone["process"] == "cannot" && alone["accelerated"] == 0, "{alone}");
    // A busy machine can starve it for a slice.
    assert!(alone["verdict"] == "no_difference" || alone["verdict"] == "too_little_traffic", "{alone}");
    assert!(!gains.has_exited() && !cannot.has_exited());
}

#[test]
fn the_switch_is_as_before_however_a_comparison_ends() {
    let Some((host, _server)) = scene(Stack::Auto) else { return };
    let _client = counter(&host, "");
    let is_off = || host.stat()["switched_off"] == true;
    for (command, signal) in [("off", Signal::INT), ("on", Signal::KILL)] {
        host.tasio(command).succeed();
        let comparison = host.tasio("compare --seconds 36").start();
        eventually("it has changed the switch", || is_off() != (command == "off"));
        let second = host.tasio("compare").start().finish();
        assert!(second.stderr.contains("another `tasio compare`"), "{}", second.stderr);
        comparison.signal(signal);
        assert!(!comparison.finish().status.success());
        eventually("it is back", || is_off() == (command == "off"));
    }
    let comparison = host.tasio("compare --seconds 12").start();
    eventually("it has begun", is_off);
    host.tasio("off").succeed();
    assert!(comparison.finish().stderr.contains("someone has run `tasio on` or `off`") && is_off());
}
