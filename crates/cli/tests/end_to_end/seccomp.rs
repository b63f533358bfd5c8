//! An inherited seccomp filter never kills a program for a call of tasio's.

use std::collections::BTreeSet;
use std::ffi::c_long;
use std::process::Command;

use serde_json::Value;
use tasio_interpose::seccomp::calls::{COMMAND, COMMON, Call, DAEMON, SOCKETS, SUMMARY, ZIO};

use crate::rig::{Host, LIBRARIES, Launch, Stack, tasio};

/// All that `exchange.c` and its loader call.
const PROGRAMS_OWN: &[c_long] = &[
    libc::SYS_accept,
    libc::SYS_bind,
    libc::SYS_brk,
    libc::SYS_close,
    libc::SYS_connect,
    libc::SYS_epoll_create1,
    libc::SYS_epoll_ctl,
    libc::SYS_execve,
    libc::SYS_exit_group,
    libc::SYS_fstat,
    libc::SYS_getrandom,
    libc::SYS_getsockname,
    libc::SYS_listen,
    libc::SYS_mmap,
    libc::SYS_mprotect,
    libc::SYS_munmap,
    libc::SYS_newfstatat,
    libc::SYS_openat,
    libc::SYS_pread64,
    libc::SYS_prlimit64,
    libc::SYS_read,
    libc::SYS_rseq,
    libc::SYS_sendto,
    libc::SYS_set_robust_list,
    libc::SYS_set_tid_address,
    libc::SYS_socket,
    libc::SYS_write,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_access,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_arch_prctl,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_epoll_wait,
];

/// What it takes to find out.
const PROBING: &[c_long] = &[libc::SYS_clone, libc::SYS_wait4, libc::SYS_exit];

fn numbers(lists: &[&[Call]]) -> BTreeSet<c_long> {
    lists.iter().copied().flatten().map(Call::number).collect()
}

fn jail(kind: &str, calls: impl IntoIterator<Item = c_long>) -> String {
    format!("./jail {kind} {} --", Vec::from_iter(calls.into_iter().map(|call| call.to_string())).join(" "))
}

fn prepare(host: &Host) {
    host.build("programs/jail.c", "jail", "");
    host.build("programs/exchange.c", "exchange", "-fno-builtin");
}

fn run_in(host: &Host, jail: &str, flags: &str) -> Command {
    let mut command = host.plain(jail);
    command.arg(tasio()).args(format!("run --zio-policy always {flags} -- ./exchange").split_whitespace());
    command
}

/// The libraries' paths, as `LD_PRELOAD` takes them.
fn preload() -> String {
    LIBRARIES.map(|name| tasio().with_file_name(name).display().to_string()).join(":")
}

fn report_of(host: &Host, command: &mut Command) -> Value {
    host.write("report", "");
    assert_eq!(command.env("TASIO_REPORT", "report").succeed(), "right\n");
    serde_json::from_str(&std::fs::read_to_string(host.path("report")).unwrap()).unwrap()
}

#[test]
fn a_filter_that_allows_just_the_listed_calls_costs_nothing() {
    let Some(host) = Host::new() else { return };
    prepare(&host);
    let mut allowed = numbers(&[COMMON, COMMAND, SOCKETS, SUMMARY, ZIO, DAEMON]);
    allowed.extend([PROGRAMS_OWN, PROBING].concat());
    let jail = jail("only", allowed);
    let by_command = report_of(&host, &mut run_in(&host, &jail, "--summary"));
    let by_hand = format!("{jail} env LD_PRELOAD={} TASIO_ZIO_POLICY=always ./exchange", preload());
    for report in [by_command, report_of(&host, &mut host.plain(&by_hand))] {
        assert_eq!(report["tcp"]["accelerated"], 2, "{report}");
        assert!(report["zio"]["elided_bytes"].as_u64() > Some(0), "{report}");
    }
}

#[test]
fn no_call_of_ours_kills_the_program() {
    let Some(host) = Host::on(Stack::Spliced) else { return };
    prepare(&host);
    let mut ours = numbers(&[COMMON, COMMAND, SOCKETS, SUMMARY, ZIO, DAEMON]);
    ours.retain(|call| !PROGRAMS_OWN.contains(call) && !PROBING.contains(call));
    for call in ours {
        let jail = jail("kill", [call]);
        assert_eq!(run_in(&host, &jail, "--summary").succeed(), "right\n");
        assert_eq!(
            host.plain(&format!("{jail} env LD_PRELOAD={} ./exchange", preload())).succeed(),
            "right\n"
        );
    }
}

#[test]
fn only_the_part_that_would_be_killed_is_left_out() {
    let Some(host) = Host::on(Stack::Spliced) else { return };
    prepare(&host);
    let outcome =
        run_in(&host, &jail("kill", [libc::SYS_mincore, libc::SYS_memfd_create]), "").start().finish();
    assert_eq!(outcome.stderr, "tasio: a seccomp filter forbids mincore: zIO stays off\n");
    assert_eq!((outcome.stdout.as_str(), host.counter("/connections/spliced")), ("right\n", 1));
}

#[test]
fn no_service_is_started_that_a_filter_would_kill() {
    let Some(host) = Host::new() else { return };
    prepare(&host);
    let outcome = run_in(&host, &jail("kill", [libc::SYS_memfd_create]), "").start().finish();
    assert!(outcome.stderr.contains("a seccomp filter forbids memfd_create"), "{}", outcome.stderr);
    assert_eq!((outcome.stdout.as_str(), host.has_service()), ("right\n", false));
}

#[test]
fn a_filter_with_only_the_program_s_own_calls_is_enough() {
    let Some(host) = Host::on(Stack::Spliced) else { return };
    prepare(&host);
    let inside_tasio = format!("{} ./exchange", jail("only", PROGRAMS_OWN.iter().copied()));
    assert_eq!(host.program(&inside_tasio).succeed(), "right\n");
    let outside_tasio = jail("only", [PROGRAMS_OWN, PROBING].concat());
    assert_eq!(run_in(&host, &outside_tasio, "--summary").succeed(), "right\n");
}

#[test]
fn trying_a_filter_never_takes_the_first_place_in_a_pid_namespace() {
    let Some(host) = Host::on(Stack::Spliced) else { return };
    prepare(&host);
    let mut command = host.plain(&format!("unshare --pid {}", jail("kill", [libc::SYS_reboot])));
    command.arg(tasio()).args(["run", "--", "sh", "-c", "sh -c 'echo $$'; :"]);
    assert_eq!(command.succeed(), "1\n");
}

#[test]
fn a_connection_follows_exec_into_a_harmless_filter() {
    for stack in [Stack::Spliced, Stack::Unspliced] {
        follow_exec(stack);
    }
}

fn follow_exec(stack: Stack) {
    let Some(host) = Host::on(stack) else { return };
    prepare(&host);
    let script = format!(
        "import socket, subprocess
server = socket.create_server(('127.0.0.1', 0))
near = socket.create_connection(server.getsockname())
far = server.accept()[0]
near.send(b'a'); assert far.recv(1) == b'a'; near.send(b'unread ')
subprocess.run('{} echo hello'.split(), stdout=near, check=True)
print(far.recv(12, socket.MSG_WAITALL).decode())",
        jail("kill", [libc::SYS_reboot])
    );
    assert_eq!(host.program(&format!("{} -c", crate::rig::PYTHON)).arg(script).succeed(), "unread hello\n");
    assert!(stack == Stack::Spliced || host.kernel_connections() == 0);
}
