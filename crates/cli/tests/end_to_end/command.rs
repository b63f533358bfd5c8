//! The command line: flags, statuses, messages, and what a program inherits from `tasio run`.

use std::fs;
use std::os::unix::process::ExitStatusExt;

use rustix::process::Signal;
use serde_json::Value;

use crate::rig::{Host, LIBRARIES, Launch, NOBODY, Network, Outcome, PYTHON, Stack, source, tasio};

#[track_caller]
pub(crate) fn assert_one_line(outcome: &Outcome, status: i32, words: &[&str]) {
    let said = &outcome.stderr;
    assert_eq!(outcome.status.code(), Some(status), "{said}");
    assert!(said.starts_with("tasio: ") && said.lines().count() == 1, "{said}");
    assert!(words.iter().all(|word| said.contains(word)), "{said}");
}

/// A service with no device touches no network, and keeps `tasio run` from leaving one behind.
fn served() -> Host {
    let mut host = Host::without_network();
    host.serve("");
    host
}

#[test]
fn a_check_warns_of_a_rule_that_can_never_match_and_still_prints_the_settings() {
    let host = Host::without_network();
    host.write("tasio.toml", "[[rule]]\naction = 'deny'\n[[rule]]\naction = 'allow'\nport = 80\n");
    let outcome = host.tasio("serve --config tasio.toml --check").start().finish();
    assert!(outcome.status.success() && outcome.stdout.contains("[[rule]]"));
    assert!(
        outcome.stderr.starts_with("tasio: warning: [[rule]] number 2 can never match"),
        "{}",
        outcome.stderr
    );
}

#[test]
fn a_mistake_gets_one_line_with_its_cause_and_remedy() {
    let host = Host::without_network();
    host.write("unknown.toml", "no-splice = true\ncolour = 1\n");
    host.write("text", "");
    let mistakes: [(&str, i32, &[&str]); 15] = [
        ("frobnicate", 2, &["frobnicate", "tasio help"]),
        ("serve --bogus", 2, &["--bogus", "tasio help"]),
        ("serve --device eth0", 2, &["eth0", "xdp:IFACE"]),
        ("serve --ip 10.0.0", 2, &["10.0.0", "prefix length"]),
        ("serve --ip 10.0.0.1/24", 1, &["add --device"]),
        ("serve --device link:cable", 1, &["--ip"]),
        ("serve --cores 999", 1, &["999", "lscpu"]),
        ("serve --config absent.toml", 1, &["absent.toml", "--config"]),
        ("serve --config unknown.toml", 1, &["line 2", "colour"]),
        ("stat", 1, &["tasio.sock", "tasio serve"]),
        ("run", 2, &["PROGRAM"]),
        ("run --zio-policy never -- true", 2, &["never", "always"]),
        ("run --no-tcp --report absent/report -- true", 125, &["absent/report", "--report"]),
        ("run --no-tcp -- ./text", 126, &["./text", "executable"]),
        ("run --no-tcp -- ./no-such-program", 127, &["no-such-program", "PATH"]),
    ];
    for (arguments, status, words) in mistakes {
        assert_one_line(&host.tasio(arguments).start().finish(), status, words);
    }
    assert!(!host.has_service());
}

#[cfg(not(feature = "dpdk"))]
#[test]
fn a_build_without_dpdk_names_the_feature() {
    let outcome = Host::without_network().tasio("serve --device dpdk:net_null0").start().finish();
    assert_one_line(&outcome, 2, &["no DPDK", "--features dpdk"]);
}

#[test]
fn a_missing_interface_or_privilege_is_named() {
    let Some(Network { host, peer: _peer }) = Network::veth() else { return };
    assert_one_line(&host.tasio("serve --device xdp:eth9").start().finish(), 1, &["eth9", "ip link"]);
    host.hand_to_nobody();
    let outcome = host.plain(&format!("{NOBODY} ./tasio serve --device xdp:eth0")).start().finish();
    assert_one_line(&outcome, 1, &["eth0", "CAP_NET_ADMIN"]);
}

#[test]
fn help_and_the_version_go_to_standard_output() {
    let host = Host::without_network();
    assert!(host.tasio("help").succeed().contains("TASIO_SOCKET"));
    assert!(host.tasio("run --help").succeed().contains("--report"));
    assert_eq!(host.tasio("--version").succeed().trim(), concat!("tasio ", env!("CARGO_PKG_VERSION")));
}

#[test]
fn a_second_service_leaves_the_first_alone() {
    let host = served();
    assert_one_line(&host.tasio("serve").start().finish(), 1, &["already"]);
    assert_eq!(host.counter("/pid"), u64::from(host.service.as_ref().unwrap().id()));
}

#[test]
fn a_service_stops_cleanly_when_asked() {
    for signal in [Signal::TERM, Signal::INT] {
        let mut host = served();
        let service = host.service.take().unwrap();
        service.signal(signal);
        service.succeed();
        assert!(!host.path("tasio.sock").exists());
    }
}

#[test]
fn flags_override_the_configuration_file() {
    let mut host = Host::without_network();
    host.write("tasio.toml", "device = 'link:from-file'\nip = ['10.9.0.1/24']\n");
    for (flags, device) in [("", "link:from-file"), ("--device link:from-flag", "link:from-flag")] {
        host.service = None;
        host.serve(&format!("--config tasio.toml {flags}"));
        assert_eq!(host.stat()["device"], device);
        assert!(
            host.tasio("stat").succeed().lines().any(|line| line.split_whitespace().eq(["device", device]))
        );
    }
}

#[test]
fn cores_pin_the_service() {
    let (mut host, allowed) = (Host::without_network(), rustix::thread::sched_getaffinity(None).unwrap());
    let cpu = (0..rustix::thread::CpuSet::MAX_CPU).rfind(|&cpu| allowed.is_set(cpu)).unwrap();
    host.serve(&format!("--cores {cpu}"));
    let status = fs::read_to_string(format!("/proc/{}/status", host.counter("/pid"))).unwrap();
    assert!(status.contains(&format!("Cpus_allowed_list:\t{cpu}\n")), "{status}");
}

#[test]
fn the_program_keeps_the_pid_and_gives_the_status() {
    let host = served();
    let program =
        host.program("sh -c").arg("echo $$ \"$@\"; exit 42").args(["sh", "--no-tcp", "a  b"]).start();
    let (pid, outcome) = (program.id(), program.finish());
    assert_eq!((outcome.status.code(), outcome.stdout), (Some(42), format!("{pid} --no-tcp a  b\n")));
    assert_eq!(outcome.stderr, "");
    assert_eq!(host.program("sh -c").arg("kill $$").start().finish().status.signal(), Some(libc::SIGTERM));
}

#[test]
fn the_program_inherits_signals_and_closed_streams_as_they_were() {
    let host = served();
    let probes = ["grep -E ^Sig(Blk|Ign) /proc/self/status", "test ! -e /proc/self/fd/0"];
    for signals in ["--default-signal", "--ignore-signal=PIPE,CHLD,INT --block-signal=USR1"] {
        for probe in probes {
            let launch = || {
                let mut command = host.plain("sh -c");
                command.arg(format!("exec env {signals} \"$@\" <&-")).arg("sh");
                command
            };
            let expected = launch().args(probe.split(' ')).succeed();
            assert_eq!(launch().arg(tasio()).args(["run", "--"]).args(probe.split(' ')).succeed(), expected);
        }
    }
}

#[test]
fn the_libraries_go_before_an_existing_preload() {
    let host = served();
    let [zio, sockets] = LIBRARIES.map(|name| tasio().with_file_name(name).display().to_string());
    let preload = |flags: &str, existing: &str| {
        host.tasio(&format!("run {flags} -- printenv LD_PRELOAD")).env("LD_PRELOAD", existing).succeed()
    };
    assert_eq!(preload("", "libm.so.6"), format!("{zio}:{sockets}:libm.so.6\n"));
    assert_eq!(preload("--no-zio", ""), format!("{sockets}\n"));
    assert_eq!(preload("--no-tcp", ""), format!("{zio}\n"));
    assert_eq!(preload("", &format!("libm.so.6 {sockets}")), format!("{zio}:{sockets}:libm.so.6\n"));
}

#[test]
fn the_libraries_are_found_in_an_installed_layout_or_missed_aloud() {
    let host = Host::without_network();
    host.plain("install -D -t bin").arg(tasio()).succeed();
    let run = || host.plain("env bin/tasio run --no-tcp -- printenv LD_PRELOAD").start();
    assert_one_line(&run().finish(), 125, &[LIBRARIES[0], "--features bundled", "cargo build"]);
    host.plain("install -D -t lib/tasio").arg(tasio().with_file_name(LIBRARIES[0])).succeed();
    assert!(run().succeed().ends_with("/lib/tasio/libtasio_zio.so\n"));
}

#[test]
fn a_static_program_runs_and_is_told_that_it_gains_nothing() {
    let host = served();
    host.write("static.c", "int main(void) { return 7; }");
    host.plain("cc -static -o static static.c").succeed();
    assert_one_line(&host.program("./static").start().finish(), 7, &["statically linked", "gains nothing"]);
}

#[test]
fn the_report_has_a_line_for_each_process_and_a_reason_for_each_fallback() {
    let Some(host) = Host::on(Stack::Spliced) else { return };
    let report = |file: &str, case: &str| {
        let program =
            host.tasio(&format!("run --report {case} -- {PYTHON}")).arg(source(file)).arg(case).start();
        let pid = program.id();
        program.succeed();
        let text = fs::read_to_string(host.path(case)).unwrap();
        let lines: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert_eq!(lines.last().unwrap()["pid"], pid);
        lines
    };
    let lines = report("cases/processes.py", "posix_spawn_hands_over_a_connection");
    assert_eq!(lines.len(), 2);
    assert_eq!((&lines[1]["tcp"]["accelerated"], &lines[1]["tcp"]["kernel"]), (&2.into(), &0.into()));
    assert!(["elided_bytes", "filled_bytes", "faults"].iter().all(|key| lines[1]["zio"][key].is_u64()));
    let lines = report("cases/options.py", "options_that_only_the_kernel_has_still_take_effect");
    assert_eq!(
        (&lines[0]["tcp"]["kernel"], &lines[0]["tcp"]["fallbacks"]["socket_option"]),
        (&2.into(), &1.into())
    );
}
