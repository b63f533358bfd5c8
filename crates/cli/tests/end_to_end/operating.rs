//! A service's life under an operator: its file, signals, its log and its supervisor.

use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;

use rustix::process::Signal;
use tasio_control::{self as control, ReplyTimeout, discovery};
use tasio_queues::control::Request;

use crate::rig::{Host, Launch, Network, PATIENCE, PYTHON, Process, TASIO_IP, eventually};

fn signal_service(host: &Host, signal: Signal) {
    host.service.as_ref().unwrap().signal(signal);
}

/// Has a holder use its connections and try another, for the `turn`th time.
#[track_caller]
fn expect(holder: &Process, turn: u32, outcome: &str) {
    holder.signal(Signal::USR1);
    eventually("the holder has tried", || holder.stdout().contains(&format!("\n{turn} ")));
    assert!(holder.stdout().ends_with(&format!("{turn} {outcome}\n")), "{}", holder.stdout());
}

#[test]
fn a_drain_carries_open_connections_to_their_end_and_leaves_new_ones_to_the_kernel() {
    let Some(Network { mut host, peer }) = Network::facing_linux("--drain 1h --no-splice") else { return };
    let _server = host.holder(None, "serve 7000");
    let holders =
        [peer.holder(None, &format!("hold {TASIO_IP} 7000 2")), host.holder(None, "hold 127.0.0.1 7000 2")];
    assert_eq!(host.kernel_connections(), 2);
    signal_service(&host, Signal::TERM);
    host.await_log("have 1h to finish");
    for holder in &holders {
        expect(holder, 1, "ok");
    }
    let stat = host.stat();
    eventually("only the local flows are left", || host.counter("/flows") == 4);
    assert!(stat["fallbacks"]["draining"].as_u64() >= Some(1), "{stat}");
    assert_eq!([&stat["draining"], &stat["listening"][0]["accelerated"]], [true, false]);
    for holder in holders {
        assert!(host.has_service());
        holder.signal(Signal::USR2);
        holder.succeed();
    }
    let outcome = host.service.take().unwrap().finish();
    assert!(outcome.status.success() && !outcome.stderr.contains("resetting"), "{}", outcome.stderr);
    peer.holder(None, &format!("visit {TASIO_IP} 7000 100")).succeed();
}

#[test]
fn a_drain_waits_for_a_connection_that_was_closed_before_it_was_accepted() {
    let Some(mut host) = Host::new() else { return };
    host.serve("--drain 1h --no-splice");
    let job = "import signal, socket\n\
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])\n\
        listener = socket.create_server(('', 7000))\n\
        with socket.create_connection(('127.0.0.1', 7000)) as client: client.send(b'job')\n\
        print('sent'); signal.sigwait([signal.SIGUSR1]); assert listener.accept()[0].recv(9) == b'job'";
    let program = host.program(&format!("{PYTHON} -c")).arg(job).start();
    program.await_line("sent");
    signal_service(&host, Signal::TERM);
    host.await_log("draining");
    program.signal(Signal::USR1);
    program.succeed();
    host.service.take().unwrap().succeed();
}

#[test]
fn settings_that_came_from_a_pipe_are_not_reloaded_as_none() {
    let mut host = Host::without_network();
    host.adopt_service(
        host.plain("bash -c").arg("exec \"$0\" serve --config <(echo)").arg(crate::rig::tasio()).start(),
    );
    signal_service(&host, Signal::HUP);
    host.await_log("nothing to reload");
}

#[test]
fn a_drain_ends_at_its_time_or_at_a_second_signal() {
    for (time, second) in [("100ms", None), ("1h", Some(Signal::TERM)), ("1h", Some(Signal::INT))] {
        let Some(Network { mut host, peer }) = Network::owning(&format!("--drain {time}")) else {
            return;
        };
        let _server = host.holder(None, "serve 7000");
        let holder = peer.holder(None, &format!("hold {TASIO_IP} 7000 1"));
        signal_service(&host, Signal::TERM);
        host.await_log("draining");
        if let Some(signal) = second {
            signal_service(&host, signal);
        }
        host.service.take().unwrap().succeed();
        expect(&holder, 1, "ECONNRESET");
    }
}

#[test]
fn a_reload_changes_the_rules_and_a_bad_one_changes_nothing() {
    let Some(mut host) = Host::new() else { return };
    host.write("tasio.toml", "");
    host.serve("--config tasio.toml");
    let (_server, holder) = (host.holder(None, "serve 7000"), host.holder(None, "hold 127.0.0.1 7000 1"));
    let reload = |text: &str, logged: &str| {
        host.write("tasio.toml", text);
        signal_service(&host, Signal::HUP);
        host.await_log(logged);
    };
    reload("[[rule]]\naction = 'deny'", "reloaded");
    expect(&holder, 1, "EPERM");
    reload("[[rule]]\naction = 'alow'", "tasio.toml: line 2");
    expect(&holder, 2, "EPERM");
    reload("no-splice = true", "only at a restart: no-splice");
    expect(&holder, 3, "ok");
    assert_eq!(host.counter("/connections/spliced"), 2);
}

#[test]
fn a_reload_frees_a_connection_that_is_under_a_limit_on_bandwidth() {
    let Some(mut host) = Host::new() else { return };
    host.write("tasio.toml", "limits.bandwidth = '100kbit'");
    host.serve("--config tasio.toml --no-splice");
    // At that rate this would take half an hour.
    let (_server, visitor) =
        (host.holder(None, "serve 7000"), host.holder(None, "visit 127.0.0.1 7000 10000000"));
    eventually("it has begun", || host.counter("/tcp/bytes_sent") != 0);
    host.write("tasio.toml", "");
    signal_service(&host, Signal::HUP);
    visitor.succeed();
}

#[test]
fn check_prints_the_settings_and_starts_nothing() {
    let host = Host::without_network();
    host.write(
        "tasio.toml",
        "\u{feff}drain = '1min'\r\nlog = 'warn'\r\n[limits]\r\nmemory = '64K'\r\nbandwidth = '10mbit'\r\n",
    );
    let shown = host.tasio("serve --config tasio.toml --check --log debug").succeed();
    for line in ["drain = \"1m\"", "log = \"debug\"", "memory = 65536", "bandwidth = \"1250000 B/s\""] {
        assert!(shown.lines().any(|found| found == line), "{shown}");
    }
    assert!(!host.path("tasio.sock").exists());
}

#[test]
fn the_packages_example_is_valid_as_it_is_and_with_every_line_in_use() {
    let (host, example) = (Host::without_network(), include_str!("../../../../packaging/tasio.toml"));
    let in_use =
        example.lines().filter_map(|line| line.strip_prefix('#').filter(|rest| !rest.starts_with(' ')));
    host.write("as-it-is", example);
    host.write("in-use", Vec::from_iter(in_use).join("\n"));
    assert_eq!(
        host.tasio("serve --check --config as-it-is").succeed(),
        host.tasio("serve --check").succeed()
    );
    assert!(host.tasio("serve --check --config in-use").succeed().contains("xdp:eth0"));
}

#[test]
fn a_client_cannot_fill_the_log() {
    let mut host = Host::without_network();
    host.serve("");
    for _ in 0..200 {
        let socket = discovery::connect(&host.path("tasio.sock")).unwrap();
        control::send(socket.as_fd(), &Request::Hello(0), &[]).unwrap();
        control::await_reply(socket.as_fd(), ReplyTimeout::Long).unwrap_err();
    }
    assert_eq!(host.counter("/evictions"), 200);
    signal_service(&host, Signal::INT);
    let lines = host.service.take().unwrap().finish().stderr.matches("evicted").count();
    assert!((10..50).contains(&lines), "{lines} lines");
}

#[test]
fn a_log_that_nobody_reads_holds_up_nothing() {
    const FILL: &str = "import os, sys\n\
        unread, log = os.pipe()\n\
        os.set_inheritable(unread, True); os.write(log, bytes(65536)); os.dup2(log, 2)\n\
        os.execv(sys.argv[1], ['tasio', 'serve'])";
    let mut host = Host::without_network();
    host.adopt_service(host.plain("python3 -c").arg(FILL).arg(crate::rig::tasio()).start());
    signal_service(&host, Signal::TERM);
    host.service.take().unwrap().succeed();
}

#[test]
fn systemd_is_told_when_the_service_is_ready_and_when_it_is_stopping() {
    let host = Host::without_network();
    let supervisor = UnixDatagram::bind(host.path("notify")).unwrap();
    supervisor.set_read_timeout(Some(*PATIENCE)).unwrap();
    let service = host.tasio("serve").env("NOTIFY_SOCKET", host.path("notify")).start();
    let heard = |words: &[u8]| {
        let mut message = [0; 64];
        supervisor.recv(&mut message).is_ok() && message.starts_with(words)
    };
    assert!(heard(b"READY=1") && host.has_service());
    service.signal(Signal::TERM);
    assert!(heard(b"STOPPING=1"));
    service.succeed();
}
