//! Connections within the host, under the default policy and with checked traffic, as services come and go.

use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;

use crate::command::assert_one_line;
use crate::rig::{Host, Launch, PYTHON, Process, Stack, eventually, source};
use crate::watching::{ALICE, BOB};

/// An echo server, and a client that keeps three connections to it busy.
pub(crate) struct Traffic {
    pub(crate) server: Process,
    pub(crate) client: Process,
}

impl Traffic {
    fn start(host: &Host) -> Self {
        Self::launch(host, [0, 0], |user, line| host.tasio_as(user, line))
    }

    /// `tasio` makes the command for a user and its arguments.
    fn launch(host: &Host, [server, client]: [u32; 2], tasio: impl Fn(u32, &str) -> Command) -> Self {
        let programs = ["holder", "chatter"].map(|name| source(&format!("programs/{name}.py")));
        host.plain("install -t .").args(programs).succeed();
        let server = tasio(server, &format!("run -- {PYTHON} holder.py serve 7000")).start();
        server.await_line("listening");
        Self { server, client: tasio(client, &format!("run -- {PYTHON} chatter.py 7000")).start() }
    }

    /// Waits until three more rounds in a row have gone this way.
    #[track_caller]
    pub(crate) fn await_rounds(&self, way: &str) {
        let (known, rounds) = (self.client.stdout().len(), format!("{way}\n").repeat(3));
        eventually(&format!("the traffic is `{way}`"), || {
            assert!(!self.client.has_exited() && !self.server.has_exited(), "a program has failed");
            self.client.stdout()[known..].contains(&rounds)
        });
    }

    #[track_caller]
    fn do_chores(&self) {
        self.client.signal(Signal::USR1);
        self.client.await_line("chores done");
    }

    #[track_caller]
    pub(crate) fn finish(self) {
        self.client.signal(Signal::USR2);
        self.client.succeed();
        assert!(!self.server.has_exited(), "{}", self.server.stderr());
    }
}

/// A host on which any user can run tasio. Its service is root's, with only the capabilities of the packaged unit.
pub(crate) fn shared_host(config: &str) -> Option<Host> {
    let mut host = Host::new()?;
    host.tcp_policy = None;
    host.hand_to_nobody();
    host.shell("chmod 1777 .");
    host.write("tasio.toml", config);
    let unit = include_str!("../../../../packaging/tasio.service");
    let kept = unit.lines().find_map(|line| line.strip_prefix("CapabilityBoundingSet=")).unwrap();
    let kept = kept.replace(' ', "").replace("CAP_", ",+").to_lowercase();
    let line = format!("setpriv --no-new-privs --bounding-set -all{kept} ./tasio serve --config tasio.toml");
    host.adopt_service(host.plain(&line).start());
    Some(host)
}

pub(crate) fn spliced_ends(stat: &Value) -> usize {
    stat["open_connections"].as_array().unwrap().iter().filter(|row| row["path"] == "spliced").count()
}

/// Waits until this service has taken up the traffic's listener and all its ends.
#[track_caller]
fn await_listed(stat: impl Fn() -> Option<Value>) {
    eventually("the service lists the traffic", || {
        stat().is_some_and(|stat| spliced_ends(&stat) == 6 && stat["listening"][0]["accelerated"] == true)
    });
}

pub(crate) fn stat_by(command: &mut Command) -> Option<Value> {
    serde_json::from_str(&command.start().finish().stdout).ok()
}

#[test]
fn connections_outlive_a_service_that_is_stopped_or_killed_and_take_up_the_next() {
    let Some(mut host) = shared_host("drain = '1h'") else { return };
    let traffic = Traffic::start(&host);
    for signal in [Signal::TERM, Signal::KILL, Signal::INT] {
        await_listed(|| Some(host.stat()));
        traffic.await_rounds("spliced");
        let service = host.service.take().unwrap();
        service.signal(signal);
        assert_eq!(service.finish().status.success(), signal != Signal::KILL);
        traffic.await_rounds("spliced");
        if signal == Signal::KILL {
            traffic.do_chores();
        }
        host.serve("--config tasio.toml");
    }
    await_listed(|| Some(host.stat()));
    traffic.finish();
}

#[test]
fn a_paused_service_holds_up_no_call() {
    let Some(host) = shared_host("") else { return };
    let (traffic, service) = (Traffic::start(&host), host.service.as_ref().unwrap());
    traffic.await_rounds("spliced");
    service.signal(Signal::STOP);
    traffic.await_rounds("spliced");
    traffic.do_chores();
    service.signal(Signal::CONT);
    await_listed(|| Some(host.stat()));
    traffic.await_rounds("spliced");
    traffic.finish();
}

#[test]
fn programs_that_start_while_the_service_is_paused_gain_once_it_goes_on() {
    let Some(host) = shared_host("") else { return };
    let service = host.service.as_ref().unwrap();
    service.signal(Signal::STOP);
    let traffic = Traffic::start(&host);
    traffic.await_rounds("kernel");
    service.signal(Signal::CONT);
    traffic.await_rounds("spliced");
    traffic.finish();
}

#[test]
fn off_gives_every_connection_back_and_on_takes_them_over_again() {
    let Some(host) = shared_host("metrics = '9417'") else { return };
    let traffic = Traffic::start(&host);
    for _ in 0..3 {
        traffic.await_rounds("spliced");
        assert_eq!(host.tasio("off").succeed(), "");
        traffic.await_rounds("kernel");
        let stat = host.stat();
        assert_eq!([&stat["switched_off"], &stat["listening"][0]["accelerated"]], [true, false]);
        assert_eq!(spliced_ends(&stat), 0);
        assert!(host.tasio("doctor").start().finish().stdout.contains("run `tasio on`"));
        let metrics = host.plain("curl -s http://127.0.0.1:9417/metrics").succeed();
        assert!(metrics.lines().any(|line| line == "tasio_switched_off 1"), "{metrics}");
        host.tasio("on").succeed();
    }
    traffic.await_rounds("spliced");
    traffic.finish();
}

#[test]
fn a_user_switches_only_their_own_and_cannot_undo_root_s_off() {
    let Some(host) = shared_host("") else { return };
    let traffic = Traffic::launch(&host, [ALICE, ALICE], |user, line| host.tasio_as(user, line));
    traffic.await_rounds("spliced");
    host.tasio_as(BOB, "off").succeed();
    let is_off = |user| stat_by(&mut host.tasio_as(user, "stat --json")).unwrap()["switched_off"] == true;
    assert_eq!([ALICE, BOB, 0].map(is_off), [false, true, false]);
    traffic.await_rounds("spliced");
    host.tasio_as(ALICE, "off").succeed();
    traffic.await_rounds("kernel");
    host.tasio_as(ALICE, "on").succeed();
    traffic.await_rounds("spliced");
    host.tasio("off").succeed();
    assert_one_line(&host.tasio_as(ALICE, "on").start().finish(), 1, &["every user", "root"]);
    traffic.await_rounds("kernel");
    let visit = format!("run --summary --no-zio -- {PYTHON} holder.py visit 127.0.0.1 7000 5000000");
    let summary = host.tasio_as(BOB, &visit).start().finish().stderr;
    assert!(summary.ends_with("1 went through the kernel: `tasio off` was in force\n"), "{summary}");
    traffic.finish();
}

#[test]
fn a_switch_with_no_service_says_so_and_starts_none() {
    let host = Host::without_network();
    for command in ["off", "on"] {
        assert_one_line(&host.tasio(command).start().finish(), 1, &["reach a service", "tasio.sock"]);
    }
    assert!(!host.has_service());
}

#[test]
fn a_service_of_another_release_is_named_and_leaves_connections_to_the_kernel() {
    // This is what a service does with a greeting that is not of its own release.
    const HANG_UP: &str = "import socket\n\
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)\n\
        listener.bind('tasio.sock'); listener.listen(); print('listening')\n\
        while True: listener.accept()[0].recv(999)";
    let Some(mut host) = Host::new() else { return };
    host.tcp_policy = None;
    let service = host.plain(&format!("{PYTHON} -c")).arg(HANG_UP).start();
    service.await_line("listening");
    assert_one_line(&host.tasio("off").start().finish(), 1, &["another release", "restart it"]);
    let _server = host.holder(None, "serve 7000");
    let visit = format!("run --summary --no-zio -- {PYTHON} holder.py visit 127.0.0.1 7000 100000000");
    let outcome = host.tasio(&visit).start().finish();
    let reason = "1 went through the kernel: the service is of another release";
    assert!(outcome.status.success() && outcome.stderr.contains(reason), "{}", outcome.stderr);
}

#[test]
fn two_users_are_spliced_by_root_s_service_and_either_can_end_that() {
    let Some(host) = shared_host("") else { return };
    let traffic = Traffic::launch(&host, [ALICE, BOB], |user, line| host.tasio_as(user, line));
    for user in [ALICE, BOB] {
        traffic.await_rounds("spliced");
        assert_eq!(spliced_ends(&stat_by(&mut host.tasio_as(user, "stat --json")).unwrap()), 3);
        host.tasio_as(user, "off").succeed();
        traffic.await_rounds("kernel");
        host.tasio_as(user, "on").succeed();
    }
    traffic.do_chores();
    assert_eq!(host.counter("/tcp/segments_sent"), 0);
    traffic.finish();
}

#[test]
fn stat_and_ss_both_list_spliced_connections_and_their_listener() {
    let Some(host) = shared_host("") else { return };
    let traffic = Traffic::start(&host);
    traffic.await_rounds("spliced");
    let (stat, server) = (host.stat(), traffic.server.stdout());
    let server: u32 = server.lines().next().unwrap().parse().unwrap();
    let listed = host.plain("ss -Htn state established").succeed();
    let rows = stat["open_connections"].as_array().unwrap();
    assert_eq!((rows.len(), listed.lines().count()), (6, 6));
    for row in rows {
        let owner = if row["local"] == "127.0.0.1:7000" { server } else { traffic.client.id() };
        assert!(row["pid"] == owner && row["path"] == "spliced" && row["state"] == "established", "{row}");
        let ends = ["local", "remote"].map(|key| row[key].as_str().unwrap());
        assert!(listed.lines().any(|line| line.split_whitespace().skip(2).eq(ends)), "{row} in {listed}");
    }
    let listener = &stat["listening"][0];
    assert!(listener["address"] == "0.0.0.0:7000" && listener["pid"] == server, "{stat}");
    traffic.finish();
}

#[test]
fn a_short_connection_is_left_to_the_kernel_and_the_summary_says_why() {
    let Some(host) = Host::on(Stack::Auto) else { return };
    let _server = host.holder(None, "serve 7000");
    let visit = format!("run --summary --no-zio -- {PYTHON} holder.py visit 127.0.0.1 7000 10");
    let summary = host.tasio(&visit).start().finish().stderr;
    assert!(
        summary.contains("accelerated 0 of 1") && summary.contains("too little was exchanged"),
        "{summary}"
    );
    assert_eq!(host.counter("/connections/spliced"), 0);
}

#[test]
fn rules_deny_a_connect_within_the_host_from_the_start_or_from_a_reload() {
    for (direction, user) in [("out", BOB), ("in", ALICE)] {
        let rule =
            format!("[[rule]]\naction = 'deny'\ndirection = '{direction}'\nport = 7000\nuser = {user}");
        let visit = |host: &Host| host.holder(Some(BOB), "visit 127.0.0.1 7000 1").finish().stderr;

        let Some(host) = shared_host(&rule) else { return };
        let _server = host.holder(Some(ALICE), "serve 7000");
        assert!(visit(&host).contains("PermissionError"), "{direction}");
        assert_eq!((host.counter("/connections/denied"), host.kernel_connections()), (1, 0));

        let Some(host) = shared_host("") else { return };
        let traffic = Traffic::launch(&host, [ALICE, BOB], |user, line| host.tasio_as(user, line));
        // This one has been running, with too little traffic to have had any dealings with the service.
        let holder = host.holder(Some(BOB), "hold 127.0.0.1 7000 1");
        traffic.await_rounds("spliced");
        host.write("tasio.toml", &rule);
        host.service.as_ref().unwrap().signal(Signal::HUP);
        host.await_log("reloaded");
        assert!(visit(&host).contains("PermissionError"), "{direction}");
        holder.signal(Signal::USR1);
        holder.await_line("1 EPERM");
        traffic.await_rounds("spliced");
        traffic.finish();
    }
}

#[test]
fn connections_beyond_a_user_s_limit_stay_with_the_kernel() {
    let Some(host) = shared_host(&format!("[users.{BOB}]\nconnections = 2")) else { return };
    let traffic = Traffic::launch(&host, [ALICE, BOB], |user, line| host.tasio_as(user, line));
    eventually("two connections are spliced, and the third is refused", || {
        let stat = host.stat();
        spliced_ends(&stat) == 4 && stat["limits_reached"]["connections"].is_u64()
    });
    traffic.await_rounds("mixed");
    assert_eq!(spliced_ends(&host.stat()), 4);
    traffic.finish();
}

/// The writer is one user's, and the reader, which has this role, another's.
fn idle_peer(host: &Host, role: &str) -> [Process; 2] {
    host.plain("install -t .").arg(source("programs/idle_peer.py")).succeed();
    let start = |user, role| host.tasio_as(user, &format!("run -- {PYTHON} idle_peer.py {role}")).start();
    let writer = start(ALICE, "write");
    writer.await_line("listening");
    [writer, start(BOB, role)]
}

#[test]
fn an_idle_stranger_s_bytes_can_be_read_after_a_shutdown_and_it_still_gains() {
    let Some(host) = shared_host("") else { return };
    let [writer, reader] = idle_peer(&host, "shut_down");
    for turn in 0..5 {
        reader.await_line(&format!("shut down {turn}"));
        writer.signal(Signal::USR1);
        eventually("the writer has closed", || {
            !host.shell("ss -Htnp").contains(&format!("pid={},", writer.id()))
        });
        reader.signal(Signal::USR1);
    }
    reader.succeed();
}

#[test]
fn the_service_resends_an_idle_stranger_s_bytes_for_a_new_holder() {
    let Some(host) = shared_host("") else { return };
    let [_writer, reader] = idle_peer(&host, "hand_on");
    reader.succeed();
}

/// A machine on which nobody names a socket: a mount namespace with an empty `/run` and `/tmp`, and this host's folder.
struct Machine<'a> {
    host: &'a Host,
    keeper: Process,
}

impl<'a> Machine<'a> {
    fn new(host: &'a Host) -> Self {
        host.hand_to_nobody();
        let script = "mount -t tmpfs -o mode=755 none /run; mkdir /run/folder; mount --bind . /run/folder
                      mount -t tmpfs none /tmp; echo ready; exec sleep 600";
        let keeper = host.plain("unshare --mount sh -ec").arg(script).start();
        keeper.await_line("ready");
        Self { host, keeper }
    }

    fn run(&self, line: &str) -> Command {
        let enter = format!("nsenter --mount --target {} env -C /run/folder", self.keeper.id());
        self.host.plain(&format!("{enter} -u TASIO_SOCKET -u TASIO_TCP_POLICY {line}"))
    }

    fn tasio(&self, user: u32, arguments: &str) -> Command {
        self.run(&format!("setpriv --reuid={user} --regid={user} --clear-groups ./tasio {arguments}"))
    }

    fn stat(&self, user: u32) -> Option<Value> {
        stat_by(&mut self.tasio(user, "stat --json"))
    }

    /// Traffic of Alice's, and the pid of the service that was started for it.
    fn start_on_demand(&self) -> (Traffic, i32) {
        let traffic = Traffic::launch(self.host, [ALICE, ALICE], |user, line| self.tasio(user, line));
        await_listed(|| self.stat(ALICE));
        (traffic, self.stat(ALICE).unwrap()["pid"].as_i64().unwrap().try_into().unwrap())
    }
}

fn is_running(pid: i32) -> bool {
    std::fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| !line.is_empty())
}

#[test]
fn programs_move_from_an_on_demand_service_to_root_s() {
    let Some(host) = Host::new() else { return };
    let machine = Machine::new(&host);
    let (traffic, on_demand) = machine.start_on_demand();
    for _ in 0..2 {
        let _system = machine.tasio(0, "serve").start();
        await_listed(|| machine.stat(0));
        assert!(!is_running(on_demand));
        traffic.await_rounds("spliced");
    }
    traffic.finish();
}

#[test]
fn root_s_service_takes_the_programs_of_another_network_namespace() {
    let Some(host) = Host::new() else { return };
    let machine = Machine::new(&host);
    let _system = machine.run("unshare --net ./tasio serve").start();
    eventually("root's service is ready", || machine.stat(0).is_some());
    let traffic = Traffic::launch(&host, [ALICE, ALICE], |user, line| machine.tasio(user, line));
    traffic.await_rounds("spliced");
    eventually("root's service lists the traffic", || {
        machine.stat(ALICE).is_some_and(|stat| spliced_ends(&stat) == 6)
    });
    machine.tasio(ALICE, "off").succeed();
    traffic.await_rounds("kernel");
    traffic.finish();
}

#[test]
fn programs_whose_on_demand_service_was_killed_take_up_the_next() {
    let Some(host) = Host::new() else { return };
    let machine = Machine::new(&host);
    let (traffic, first) = machine.start_on_demand();
    rustix::process::kill_process(rustix::process::Pid::from_raw(first).unwrap(), Signal::KILL).unwrap();
    eventually("it has gone", || !is_running(first));
    traffic.await_rounds("spliced");
    let _starter = machine.tasio(ALICE, "run -- sleep 600").start();
    await_listed(|| machine.stat(ALICE));
    traffic.await_rounds("spliced");
    traffic.finish();
}

#[test]
fn a_process_whose_connections_end_too_soon_to_gain_stops_splicing_them() {
    let Some(host) = Host::on(Stack::Spliced) else { return };
    let spliced = |exchanges: &str| {
        let before = host.counter("/connections/spliced");
        let mut command = host.tasio(&format!("run --tcp-policy auto -- {PYTHON}"));
        command.arg(source("programs/lifetimes.py")).args(["300", exchanges]).succeed();
        host.counter("/connections/spliced") - before
    };
    let [short, long] = ["45", "400"].map(spliced);
    assert!(short < 200 && long > 200, "{short} and {long}");
}
