//! A service that is missing, killed or started on demand, and clients that are killed.

use std::fs;
use std::process::Command;

use rustix::process::Signal;

use crate::rig::{Host, LIBRARIES, Launch, NOBODY, PYTHON, Process, Stack, eventually, source, tasio};

fn with_role<'a>(command: &'a mut Command, role: &str) -> &'a mut Command {
    command.arg(source("programs/outage.py")).arg(role)
}

fn play(host: &Host, role: &str) -> Process {
    with_role(&mut host.program(PYTHON), role).start()
}

fn descriptors_of(pid: impl std::fmt::Display) -> Vec<String> {
    let links = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    links.filter_map(|link| fs::read_link(link.path()).ok()).map(|to| to.display().to_string()).collect()
}

#[test]
fn the_library_alone_uses_a_service_if_there_is_one() {
    let Some(mut host) = Host::new() else { return };
    let talk = |host: &Host| {
        let preload = tasio().with_file_name(LIBRARIES[1]);
        let outcome = with_role(host.plain(PYTHON).env("LD_PRELOAD", preload), "talk_once").start().finish();
        outcome.stdout + &outcome.stderr
    };
    assert_eq!(talk(&host), "on the kernel\n");
    assert!(!host.has_service());
    host.serve("");
    assert_eq!(talk(&host), "accelerated\n");
    host.service = None;
    assert_eq!(talk(&host), "on the kernel\n");
}

#[test]
fn a_stopped_service_leaves_a_new_program_on_the_kernel() {
    let Some(host) = Host::on(Stack::Spliced) else { return };
    let service = host.service.as_ref().unwrap();
    service.signal(Signal::STOP);
    let outcome = play(&host, "talk_once").finish();
    service.signal(Signal::CONT);
    assert_eq!(outcome.stdout, "on the kernel\n");
    assert!(outcome.stderr.contains("does not answer"), "{}", outcome.stderr);
}

#[test]
fn blocked_calls_on_spliced_connections_carry_on_when_the_service_is_killed_or_paused() {
    for signal in [Signal::KILL, Signal::STOP] {
        let Some(host) = Host::on(Stack::Spliced) else { return };
        let program = play(&host, "blocked_calls_carry_on");
        program.await_line("blocked");
        let service = host.service.as_ref().unwrap();
        service.signal(signal);
        eventually("the signal has acted", || signal == Signal::STOP || service.has_exited());
        program.signal(Signal::USR1);
        program.succeed();
    }
}

#[test]
fn blocked_calls_on_unspliced_connections_return_when_the_service_is_killed() {
    let Some(mut host) = Host::on(Stack::Unspliced) else { return };
    let program = play(&host, "blocked_calls_fail");
    program.await_line("blocked");
    host.service = None;
    program.succeed();
}

#[test]
fn a_listener_carries_on_and_is_accelerated_again() {
    let Some(mut host) = Host::on(Stack::Spliced) else { return };
    let program = play(&host, "listener_across_services");
    for (turn, signal) in [Signal::KILL, Signal::TERM].into_iter().enumerate() {
        program.await_line(&format!("accelerated {turn}"));
        let service = host.service.take().unwrap();
        service.signal(signal);
        service.finish();
        program.signal(Signal::USR1);
        program.await_line(&format!("on the kernel {turn}"));
        host.serve("");
        program.signal(Signal::USR1);
    }
    program.succeed();
}

#[test]
fn a_child_forked_after_the_service_died_uses_a_spliced_connection() {
    fork_after_the_outage(Stack::Spliced, "fork_with_a_splice_after_the_outage");
}

#[test]
fn a_child_forked_after_the_service_died_sees_an_unspliced_connection_reset_and_carries_on() {
    fork_after_the_outage(Stack::Unspliced, "fork_after_the_outage");
}

fn fork_after_the_outage(stack: Stack, role: &str) {
    let Some(mut host) = Host::on(stack) else { return };
    let program = play(&host, role);
    program.await_line("connected");
    host.service = None;
    program.signal(Signal::USR1);
    program.succeed();
}

fn killed_clients_leave_nothing(stack: Stack) {
    let Some(host) = Host::on(stack) else { return };
    let server = play(&host, "echo_for_ever");
    server.await_line("listening");
    let holdings = || ["/clients", "/listeners", "/sockets", "/flows"].map(|path| host.counter(path));
    let idle = holdings();
    let kill_some = || {
        let clients = [(); 6].map(|()| play(&host, "hold_everything"));
        for client in &clients {
            client.await_line("holding");
        }
        drop(clients);
        eventually("the service lets go", || holdings() == idle);
    };
    let footprint =
        || [descriptors_of(host.service.as_ref().unwrap().id()).len() as u64, host.counter("/arenas")];
    kill_some();
    let [descriptors, arenas] = footprint();
    kill_some();
    kill_some();
    eventually("the service shrinks", || matches!(footprint(), [d, a] if d <= descriptors && a <= arenas));
    match stack {
        Stack::Unspliced => assert_eq!(host.kernel_connections(), 0),
        _ => assert!(host.counter("/connections/spliced") >= 3 * 6 * 2),
    }
}

#[test]
fn killed_clients_with_spliced_connections_leave_nothing_behind() {
    killed_clients_leave_nothing(Stack::Spliced);
}

#[test]
fn killed_clients_with_unspliced_connections_leave_nothing_behind() {
    killed_clients_leave_nothing(Stack::Unspliced);
}

/// A command line that goes through `tasio run` as an ordinary user.
fn as_nobody(host: &Host, line: &str) -> Command {
    host.plain(&format!("{NOBODY} ./tasio run -- {line}"))
}

fn talk_as_nobody(host: &Host) -> Process {
    host.plain("cp -r").args([source("programs"), source("cases")]).arg(".").succeed();
    as_nobody(host, &format!("{PYTHON} programs/outage.py talk_once")).start()
}

#[test]
fn an_ordinary_user_gets_a_detached_service_that_leaves_when_unused() {
    let Some(host) = Host::new() else { return };
    host.hand_to_nobody();
    let line =
        format!("exec 7>inherited; exec taskset 1 {NOBODY} ./tasio run -- sh -c 'echo up; exec sleep 600'");
    let first = host.plain("sh -c").arg(line).env("SECRET", "1").start();
    first.await_line("up");
    let pid = host.counter("/pid");
    let about = |file: &str| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
    let field = |status: &str, name: &str| {
        status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim().to_string()
    };
    let status = about("status");
    assert!(field(&status, "Uid:").starts_with("65534"));
    assert_ne!(field(&status, "PPid:"), first.id().to_string());
    assert_ne!(field(&status, "NSsid:"), field(&fs::read_to_string("/proc/self/status").unwrap(), "NSsid:"));
    assert!(
        field(&status, "Cpus_allowed_list:") != "0"
            || rustix::thread::sched_getaffinity(None).unwrap().count() == 1
    );
    assert!(!about("environ").contains("SECRET") && !about("maps").contains("libtasio"));
    assert!(!descriptors_of(pid).iter().any(|file| file.ends_with("inherited") || file.contains("/#")));
    assert_eq!(talk_as_nobody(&host).succeed(), "accelerated\n");
    assert_eq!(host.counter("/pid"), pid);
    drop(first);
    eventually("the service exits", || about("cmdline").is_empty());
}

#[test]
fn a_program_with_no_socket_yet_is_not_attached_and_keeps_its_service_running() {
    let Some(host) = Host::new() else { return };
    let mut command = host.tasio("run -- sh -c");
    command.arg(format!("sleep 0; echo up; until [ -e go ]; do sleep 0.1; done; {PYTHON} \"$0\" talk_once"));
    let program = command.arg(source("programs/outage.py")).start();
    program.await_line("up");
    let before = host.stat();
    assert_eq!(before["processes"], serde_json::json!([]));
    // An unused service stays for three seconds.
    std::thread::sleep(std::time::Duration::from_secs(5));
    assert_eq!(host.stat()["pid"], before["pid"]);
    host.write("go", "");
    assert_eq!(program.succeed(), "up\naccelerated\n");
}

#[test]
fn programs_that_start_together_share_one_service() {
    let Some(host) = Host::new() else { return };
    let start = || with_role(&mut host.tasio(&format!("run -- {PYTHON}")), "talk_once").start();
    for program in [(); 6].map(|()| start()) {
        assert_eq!(program.succeed(), "accelerated\n");
    }
    assert_eq!(host.counter("/connections/spliced"), 6);
}

#[test]
fn an_ordinary_user_may_use_root_s_service() {
    let Some(host) = Host::on(Stack::Spliced) else { return };
    host.hand_to_nobody();
    assert_eq!(talk_as_nobody(&host).succeed(), "accelerated\n");
    assert_eq!(host.counter("/connections/spliced"), 1);
}

#[test]
fn a_service_in_another_namespace_splices_too() {
    let Some((host, other)) = Host::new().zip(Host::on(Stack::Spliced)) else { return };
    let mut command = host.tasio(&format!("run -- {PYTHON}"));
    let outcome =
        with_role(command.env("TASIO_SOCKET", other.path("tasio.sock")), "talk_once").start().finish();
    assert_eq!((&*outcome.stdout, &*outcome.stderr), ("accelerated\n", ""));
}
