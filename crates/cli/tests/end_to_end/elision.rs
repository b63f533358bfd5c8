//! The two libraries together: large messages that are never copied in the program.

use serde_json::Value;

use crate::rig::{Host, Launch, PYTHON, Process, Stack, eventually, source};

const MESSAGE: u64 = 512 << 10;

fn serve(host: &Host, role: &str) -> Process {
    let mut command = host.tasio(&format!("run --zio-policy always --report report -- {PYTHON}"));
    let server = command.arg(source("programs/bulk.py")).args(role.split(' ')).start();
    server.await_line("listening");
    server
}

fn visit(host: &Host, role: &str) {
    host.tasio(&format!("run --no-zio -- {PYTHON}"))
        .arg(source("programs/bulk.py"))
        .args(role.split(' '))
        .succeed();
}

/// The bytes that the server borrowed, and those that it sent by reference.
fn finish(host: &Host, server: Process) -> [u64; 2] {
    server.succeed();
    let report: Value = serde_json::from_slice(&std::fs::read(host.path("report")).unwrap()).unwrap();
    assert_eq!((&report["tcp"]["kernel"], &report["zio"]["off"]), (&0.into(), &Value::Null));
    ["borrowed_bytes", "referenced_bytes"].map(|counter| report["zio"][counter].as_u64().unwrap())
}

fn run(host: &Host, server: &str, client: &str) -> [u64; 2] {
    let server = serve(host, server);
    visit(host, client);
    finish(host, server)
}

#[test]
fn an_echo_copies_next_to_nothing_in_either_direction() {
    let Some(host) = Host::on(Stack::Unspliced) else { return };
    let skipped = run(&host, "echo", "ask 50");
    assert!(skipped.iter().all(|&bytes| bytes > 45 * MESSAGE), "{skipped:?}");
}

#[test]
fn nothing_is_borrowed_from_a_splices_ring_or_under_a_limit_on_memory() {
    let Some(host) = Host::on(Stack::Spliced) else { return };
    assert_eq!(run(&host, "echo", "ask 10"), [0, 0]);
    let Some(mut host) = Host::new() else { return };
    host.write("tasio.toml", "no-splice = true\nlimits.memory = '1G'");
    host.serve("--config tasio.toml");
    assert_eq!(run(&host, "echo", "ask 10"), [0, 0]);
}

#[test]
fn one_buffer_goes_to_many_listeners_by_reference() {
    let Some(host) = Host::on(Stack::Unspliced) else { return };
    let [_, referenced] = run(&host, "fan_out 20", "feed 20 30");
    assert!(referenced > 20 * 30 * (48 << 10), "{referenced}");
}

#[test]
fn a_program_may_keep_more_than_the_cap_beyond_the_connection_and_the_service() {
    let Some(mut host) = Host::on(Stack::Unspliced) else { return };
    let server = serve(&host, "hoard 400");
    visit(&host, "pour 400");
    server.await_line("hoarded");
    eventually("the arenas have been retired", || host.counter("/arenas") == 0);
    host.service = None;
    host.write("look", "");
    let [borrowed, _] = finish(&host, server);
    assert!(borrowed > 100 * MESSAGE, "{borrowed}");
}
