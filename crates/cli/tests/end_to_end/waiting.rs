//! When a program's threads spin, and when they sleep.

use std::fs;

use crate::rig::{Cgroup, Host, Launch, PYTHON, Stack, source};

const CALLS: [&str; 3] = ["recv", "poll", "epoll"];

/// How often `programs/waits.py` sleeps under this policy.
fn sleeps(host: &Host, policy: &str, arguments: &str) -> u32 {
    let spliced = host.counter("/connections/spliced");
    let mut command = host.tasio(&format!("run --wait {policy} -- {PYTHON}"));
    let said = command.arg(source("programs/waits.py")).args(arguments.split(' ')).succeed();
    assert!(host.counter("/connections/spliced") > spliced);
    said.trim().parse().unwrap()
}

#[test]
fn long_waits_are_slept_through_unless_the_policy_is_to_poll() {
    let Some(host) = Host::on(Stack::Spliced) else { return };
    for call in CALLS {
        let [auto, sleep, poll] =
            ["auto", "sleep", "poll"].map(|policy| sleeps(&host, policy, &format!("{call} 10000 40")));
        // A page fault can put any thread to sleep, and a thread that shares its CPU may not run before the reply.
        assert!(auto >= 10 && sleep >= 10 && poll < 10, "{call}: {auto}, {sleep} and {poll}");
    }
}

#[test]
fn spinning_never_uses_up_a_cpu_quota() {
    let Some(host) = Host::on(Stack::Spliced) else { return };
    let Some(cgroup) = Cgroup::with_quota(95) else { return };
    sleeps(&host, "auto", &format!("recv 15 30000 {}", cgroup.path().display()));
    let stat = fs::read_to_string(cgroup.path().join("cpu.stat")).unwrap();
    assert!(stat.contains("nr_throttled 0\n") && !stat.contains("nr_periods 0\n"), "{stat}");
}
