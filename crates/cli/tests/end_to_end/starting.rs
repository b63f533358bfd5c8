//! `tasio run` as pid 1, across pid namespaces, without `/proc`, and while the system's service is down.

use std::process::Command;

use serde_json::Value;

use crate::rig::{Host, Launch, NOBODY, PYTHON, Stack, eventually, source, tasio};

/// Runs the rest of a command line as pid 1.
const AS_INIT: &str = "unshare --pid --fork --kill-child --mount-proc";

/// It makes one connection to itself, and so has two ends to count.
const TALK: &str = "
import select, socket
server = socket.create_server(('127.0.0.1', 0))
select.select([server], [], [], 0)
near = socket.create_connection(server.getsockname())
near.send(b'x')
assert server.accept()[0].recv(1) == b'x'
";

/// It fails if it has a child of any kind, or a `SIGCHLD` waits for it.
const CHILDLESS: &str = "
import os, signal, sys
assert signal.SIGCHLD not in signal.sigpending()
try:
    sys.exit(f'there is a child: {os.waitpid(-1, os.WNOHANG | 0x40000000)}')
except ChildProcessError:
    pass
";

/// A shell script in a mount namespace of its own, with an empty `/run` and `/dev/shm`. It has the command in
/// `$tasio`, and the two programs above in `$talk` and `$childless`.
fn script(host: &Host, text: &str) -> Command {
    host.write("talk.py", TALK);
    host.write("childless.py", CHILDLESS);
    let mut command = host.plain("unshare --mount sh -ec");
    command
        .arg(format!("mount -t tmpfs none /run; mount -t tmpfs none /dev/shm\n{text}"))
        .env("tasio", tasio());
    command.env("talk", format!("{PYTHON} talk.py")).env("childless", format!("{PYTHON} childless.py"));
    command
}

/// All that a script prints, which must succeed.
#[track_caller]
fn said_by(host: &Host, text: &str) -> String {
    let outcome = script(host, &format!("exec 2>&1\n{text}")).start().finish();
    assert!(outcome.status.success(), "{}{}", outcome.stdout, outcome.stderr);
    outcome.stdout
}

#[track_caller]
fn assert_says(said: &str, words: &str) {
    assert!(said.contains(words), "{words:?} is not in:\n{said}");
}

#[test]
fn a_program_that_is_pid_1_gets_no_child_even_from_a_nested_run() {
    let Some(host) = Host::new() else { return };
    let said = said_by(&host, &format!("{AS_INIT} $tasio run --summary -- $childless"));
    assert_says(&said, "the program is pid 1");
    said_by(&host, &format!("{AS_INIT} $tasio run -- sh -c '$tasio run --summary -- true; exec $childless'"));
}

#[test]
fn a_subreaper_that_blocks_sigchld_finds_no_trace_of_the_service_or_the_helper() {
    let Some(host) = Host::new() else { return };
    let reap = "import ctypes, os, sys; ctypes.CDLL(None).prctl(36, 1, 0, 0, 0); os.execvp('env', sys.argv)";
    host.write("reap.py", reap);
    let said =
        said_by(&host, &format!("{PYTHON} reap.py --block-signal=CHLD $tasio run --summary -- $childless"));
    assert_says(&said, "accelerated 0 of 0");
    assert!(host.has_service());
}

#[test]
fn a_program_keeps_the_first_place_in_a_pid_namespace_that_was_made_for_its_children() {
    let Some(host) = Host::new() else { return };
    for preparation in ["", "mount -t tmpfs none /proc"] {
        let run = "unshare --pid $tasio run --summary --no-zio -- sh -c 'sh -c \"echo pid \\$\\$\"; :'";
        assert_says(&said_by(&host, &format!("{preparation}\n{run}")), "pid 1\n");
    }
}

#[test]
fn pid_1_uses_a_service_outside_its_namespace_and_prints_its_own_summary() {
    let Some(host) = Host::on(Stack::Spliced) else { return };
    // `sleep` closes its standard error before it exits.
    let said = said_by(
        &host,
        &format!("{AS_INIT} $tasio run --summary -- sh -c '$talk; $talk; exec sleep 0'; ls /dev/shm"),
    );
    let lines = Vec::from_iter(said.lines());
    assert_eq!(lines[0], "tasio: accelerated 4 of 4 connections, in 3 processes");
    assert!(lines.len() == 2 && lines[1].starts_with("tasio: zIO"), "{said}");
    let said =
        said_by(&host, &format!("mount -o remount,ro /dev/shm; {AS_INIT} $tasio run --summary -- $talk"));
    assert_says(&said, "accelerated 2 of 2 connections, in 1 process");
}

#[test]
fn a_summary_never_goes_to_a_file_that_the_program_has_put_in_place_of_its_standard_error() {
    let Some(host) = Host::on(Stack::Spliced) else { return };
    said_by(&host, &format!("{AS_INIT} $tasio run --summary -- sh -c 'exec $talk 2>data'"));
    assert_eq!(std::fs::read_to_string(host.path("data")).unwrap(), "");
}

#[test]
fn a_program_that_may_have_no_more_processes_runs_and_has_its_summary() {
    let Some(host) = Host::on(Stack::Spliced) else { return };
    host.hand_to_nobody();
    let said = said_by(&host, &format!("{NOBODY} prlimit --nproc=0 ./tasio run --summary --no-zio -- $talk"));
    assert_eq!(said, "tasio: accelerated 2 of 2 connections, in 1 process\n");
}

#[test]
fn a_descendant_with_the_program_s_pid_in_another_namespace_does_not_end_the_summary() {
    let Some(host) = Host::on(Stack::Spliced) else { return };
    // Both the program and the inner `sleep` are the first child of their namespace's init.
    host.write("program", format!("{AS_INIT} sh -c 'sleep 0; :'; $talk"));
    let said = said_by(&host, &format!("{AS_INIT} sh -c '$tasio run --summary -- sh program; :'"));
    assert_says(&said, "accelerated 2 of 2");
}

#[test]
fn a_service_in_a_pid_namespace_serves_programs_outside_it() {
    let Some(mut host) = Host::new() else { return };
    host.adopt_service(host.plain(AS_INIT).arg(tasio()).arg("serve").start());
    assert_says(&said_by(&host, "$tasio run --summary -- $talk"), "accelerated 2 of 2");
}

#[test]
fn stat_and_doctor_take_no_pid_of_another_namespace_for_their_own() {
    let Some(host) = Host::on(Stack::Spliced) else { return };
    host.plain("install -t .").arg(source("programs/holder.py")).succeed();
    let script = format!(
        "$0 run -- {} holder.py serve 7000 >out & until grep -q listening out; do sleep 0.01; done; rm out; $0 stat --json",
        PYTHON
    );
    // This `/proc` is still the outer namespace's, and then one in which the server's number is unused or another's.
    for wrapper in ["unshare --pid --fork", AS_INIT] {
        let stat = host.plain(wrapper).args(["sh", "-c", &script]).arg(tasio()).start().finish().stdout;
        let owner = &serde_json::from_str::<Value>(&stat).unwrap()["listening"][0];
        assert!(owner["pid"].is_u64() && owner["process"].is_null(), "{stat}");
    }
    let doctor = host.plain(AS_INIT).arg(tasio()).arg("doctor").start().finish();
    assert_says(&doctor.stdout, "of another pid namespace answers");
}

#[test]
fn everything_works_without_proc() {
    let Some(host) = Host::new() else { return };
    let said = said_by(
        &host,
        "mount -t tmpfs none /proc; unset TASIO_SOCKET; ln -s $tasio link
         ./link run --summary -- sh -c '$talk; $tasio stat; $tasio doctor; :'",
    );
    for words in ["accelerated 2 of 2", "they load", "answers at /tmp/tasio-0/net-"] {
        assert_says(&said, words);
    }
}

#[test]
fn the_system_s_socket_is_left_alone_by_any_name() {
    let Some(host) = Host::new() else { return };
    let said = said_by(
        &host,
        "mkdir /run/tasio bound; mount --bind /run/tasio bound
         ln -s /run/tasio directory; ln -s /run/tasio/tasio.sock link
         for name in /run/tasio/tasio.sock /run//tasio/../tasio/tasio.sock directory/tasio.sock bound/tasio.sock link
         do TASIO_SOCKET=$name $tasio run -- ls -A /run/tasio; done",
    );
    assert_eq!(
        said.lines().map(|line| line.contains("is not running")).collect::<Vec<_>>(),
        [true; 5],
        "{said}"
    );
}

#[test]
fn a_configured_service_keeps_its_socket_while_it_is_down() {
    let Some(mut host) = Host::new() else { return };
    host.write("tasio.toml", "");
    for (flags, is_reserved) in [("--config tasio.toml", true), ("", false)] {
        let service = host.tasio(&format!("serve {flags}")).start();
        eventually("the service is ready", || service.stderr().contains("ready on"));
        host.adopt_service(service);
        host.service = None;
        host.tasio("run -- true").succeed();
        assert_eq!(host.has_service(), !is_reserved);
    }
}

#[test]
fn a_program_that_starts_while_the_system_s_service_is_down_uses_it_once_it_is_up() {
    for naming in ["export TASIO_SOCKET=/run/tasio/tasio.sock", "unset TASIO_SOCKET"] {
        let Some(host) = Host::new() else { return };
        host.write("tasio.toml", "");
        host.plain("install -t .").arg(source("programs/holder.py")).succeed();
        let text = format!(
            "{naming}
             serve() {{ $tasio serve --config tasio.toml & until $tasio stat >/dev/null; do sleep 0.01; done; }}
             serve; kill $!; wait $!
             $tasio run -- {PYTHON} holder.py serve 7000 >log &
             until grep -q listening log; do sleep 0.01; done
             serve
             until $tasio stat --json | grep -q '\"accelerated\":true'; do sleep 0.05; done"
        );
        said_by(&host, &text);
    }
}

#[test]
fn pid_1_survives_its_summary_under_a_filter_of_its_own() {
    let Some(host) = Host::on(Stack::Spliced) else { return };
    host.write(
        "jailed.c",
        "#include <linux/filter.h>
         #include <linux/seccomp.h>
         #include <sys/prctl.h>
         #include <sys/syscall.h>
         #define KILL(call) BPF_JUMP(BPF_JMP | BPF_JEQ, call, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS)
         int main(void) {
             struct sock_filter rules[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), KILL(SYS_unlinkat), KILL(SYS_ppoll),
                                           BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)};
             return prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){6, rules});
         }",
    );
    host.shell("cc -o jailed jailed.c");
    for flag in ["--no-zio", "--no-tcp"] {
        let said = said_by(&host, &format!("{AS_INIT} $tasio run --summary {flag} -- ./jailed; ls /dev/shm"));
        assert!(said.starts_with("tasio: ") && said.lines().count() == 1, "{said}");
    }
}
