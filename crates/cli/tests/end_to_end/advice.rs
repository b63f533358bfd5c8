//! What tasio says of a host, of a program and of a run.

use std::os::unix::process::ExitStatusExt;

use crate::rig::{Host, Launch, Network, Outcome, PYTHON, Stack, eventually, tasio};

/// The first finding on a topic, with its remedy.
#[track_caller]
fn finding(outcome: &Outcome, topic: &str) -> String {
    let findings = outcome.stdout.replace("\n ", " ");
    let found = findings.lines().find(|line| line.split_whitespace().nth(1) == Some(topic));
    found.unwrap_or_else(|| panic!("nothing on {topic} in:\n{findings}")).into()
}

#[test]
fn the_doctor_covers_every_topic_and_gives_a_remedy_for_whatever_is_not_fine() {
    let Some(Network { host, peer: _peer }) = Network::veth() else { return };
    host.hand_to_nobody();
    host.shell(
        "nft add table inet guard; nft 'add chain inet guard in { type filter hook input priority 0; }'",
    );
    assert!(finding(&host.tasio("doctor").start().finish(), "firewall").starts_with("ok"));
    host.shell("nft add rule inet guard in tcp dport 6379 drop");
    let [root, nobody] = [0, 65534].map(|user| host.tasio_as(user, "doctor").start().finish());
    for topic in ["libraries", "service", "userfaultfd", "XDP", "offloads", "firewall", "limits", "DPDK"] {
        for found in [&root, &nobody].map(|outcome| finding(outcome, topic)) {
            assert!(found.starts_with("ok") != found.contains("remedy: "), "{found}");
        }
    }
    assert!(root.status.success() && nobody.status.success() && !host.has_service());
    assert!(finding(&root, "XDP").starts_with("ok") && finding(&nobody, "XDP").contains("CAP_NET_ADMIN"));
    assert!(finding(&root, "firewall").contains("table inet guard: 1 rule"));
    assert!(finding(&nobody, "firewall").contains("sudo"));
}

#[test]
fn the_doctor_fails_for_a_peers_offloads_and_for_missing_libraries() {
    let Some(Network { mut host, peer }) = Network::veth() else { return };
    host.serve(&format!("--device xdp:eth0 {}", Network::OWNING));
    let (_server, _visitor) =
        (host.holder(None, "serve 7000"), peer.holder(None, &format!("visit {} 7000 1", Network::OWNED[0])));
    eventually("the service has noticed", || host.stat()["warnings"][0].is_string());
    let outcome = host.tasio("doctor").start().finish();
    assert!(!outcome.status.success() && outcome.stdout.contains("PROBLEM service"), "{}", outcome.stdout);

    host.plain("install -t .").arg(tasio()).succeed();
    let found = finding(&host.plain("env ./tasio doctor").start().finish(), "libraries");
    assert!(found.starts_with("PROBLEM") && found.contains("--features bundled"), "{found}");
}

#[test]
fn the_doctor_says_whether_a_program_can_gain() {
    let host = Host::without_network();
    host.write("main.c", "int main(void) { return 0; }");
    host.shell(
        "cc -static -o static main.c; cc -Wl,--dynamic-linker=/lib/ld-musl-x86_64.so.1 -o musl main.c
         echo '#!/usr/bin/env -S A=b ./static' >script; echo '#!./loop' >loop; echo text >text; chmod +x script loop text",
    );
    for (program, can_gain, words) in [
        ("redis-server", true, "makes connections"),
        ("true", true, "no connection itself"),
        ("./static", false, "statically linked"),
        ("./script", false, "statically linked"),
        ("./musl", false, "musl"),
        ("./loop", false, "cannot be read"),
        ("./text", false, "cannot be read"),
        ("no-such-program", false, "PATH"),
    ] {
        let outcome = host.tasio(&format!("doctor {program}")).start().finish();
        assert!(outcome.status.success() == can_gain && outcome.stdout.contains(words), "{}", outcome.stdout);
    }
}

#[test]
fn a_summary_adds_up_the_processes_and_comes_last_and_before_the_exit() {
    let Some(host) = Host::on(Stack::Spliced) else { return };
    let _server = host.holder(None, "serve 7000");
    let plain = host.plain(&format!("{PYTHON} holder.py serve 7001")).start();
    plain.await_line("listening");
    host.write(
        "last.c",
        "#include <stdio.h>\n#include <unistd.h>\nint main(void) { printf(\"%d\\n\", getpid()); return 3; }",
    );
    let visits = format!(
        "for port in 7000 7000 7001; do {PYTHON} holder.py visit 127.0.0.1 $port 1; done; exec ./last"
    );
    host.write("script", visits);
    host.shell("cc -o last last.c");
    let script = "\"$0\" run --summary --report report -- sh script >out 2>&1 & wait $!; echo $? $!; cat out";
    let output = host.plain("sh -c").arg(script).arg(tasio()).succeed();
    let lines = Vec::from_iter(output.lines());
    assert_eq!(lines[0], format!("3 {}", lines[1]));
    assert_eq!(lines[2], "tasio: accelerated 2 of 3 connections, in 4 processes");
    assert_eq!(
        lines[3],
        "tasio: 1 went through the kernel: the server on this host is not under tasio, or took no part"
    );
    assert!(lines.len() == 5 && lines[4].starts_with("tasio: zIO"), "{output}");
    assert_eq!(std::fs::read_to_string(host.path("report")).unwrap().lines().count(), 4);
}

#[test]
fn a_summary_says_what_zio_saved() {
    let Some(host) = Host::new() else { return };
    let copy = "import os; data = os.read(os.open('/dev/zero', 0), 4 << 20); copies = [bytearray(data) for _ in range(4)]";
    let outcome = host
        .tasio(&format!("run --summary --no-tcp --zio-policy always -- {PYTHON} -c"))
        .arg(copy)
        .start()
        .finish();
    assert!(
        outcome.stderr.starts_with("tasio: zIO skipped 1") && outcome.stderr.lines().count() == 1,
        "{}",
        outcome.stderr
    );
}

#[test]
fn a_summary_of_a_program_that_is_killed_keeps_its_status() {
    let host = Host::without_network();
    let program = host.tasio("run --summary --no-tcp -- sh -c").arg("kill -9 $$").start();
    eventually("the helper has spoken", || program.stderr().contains("tasio: zIO"));
    assert_eq!(program.finish().status.signal(), Some(libc::SIGKILL));
}

#[test]
fn a_summary_costs_a_program_neither_its_files_nor_its_end() {
    let host = Host::without_network();
    host.write(
        "main.c",
        "#include <stdio.h>\n#include <sys/wait.h>\n#include <unistd.h>\n\
         int main(void) { int ends[2]; while (wait(0) > 0); if (pipe(ends)) return 1; close(ends[0]); dup2(ends[1], 1);\n\
         fputs(\"kept\", fopen(\"file\", \"w\")); printf(\"unread\"); }",
    );
    host.shell("cc -o main main.c");
    let reap = "import ctypes, os, signal, sys; ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)\n\
        signal.signal(signal.SIGPIPE, signal.SIG_DFL); os.execv(sys.argv[1], sys.argv[1:])";
    let mut program = host.plain(&format!("{PYTHON} -c"));
    program.arg(reap).arg(tasio()).args(["run", "--summary", "--no-tcp", "./main"]);
    assert_eq!(program.start().finish().status.signal(), Some(libc::SIGPIPE));
    assert_eq!(std::fs::read_to_string(host.path("file")).unwrap(), "kept");
}
