//! Several fast-path threads, and the policies for the CPUs that they do not need.

use std::fs;
use std::time::Duration;

use rustix::process::Signal;
use rustix::thread::{CpuSet, Pid, sched_getaffinity};

use crate::rig::{
    Cgroup, Host, Launch, Network, PEER_IP, PYTHON, Process, TASIO_IP, eventually, skip, source,
};
use crate::wire::in_every_arrangement;

pub(crate) fn cpus_of(thread: Option<u32>) -> Vec<usize> {
    let set = sched_getaffinity(thread.and_then(|id| Pid::from_raw(id.cast_signed()))).unwrap();
    (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect()
}

/// The flags for three threads whose queues never rest.
pub(crate) fn shuffling() -> String {
    shuffling_among(3)
}

pub(crate) fn shuffling_among(threads: usize) -> String {
    let cpus: Vec<_> = cpus_of(None).iter().take(threads).map(usize::to_string).collect();
    format!("--cores {} --shuffle-queues {threads}", cpus.join(","))
}

pub(crate) fn linked(flags: &str) -> Option<Network> {
    let mut network = Network { host: Host::new()?, peer: Host::new()? };
    network.host.serve(&format!("{} {flags}", network.link_flags(Network::HOST)));
    network.peer.serve(&network.link_flags(Network::PEER));
    Some(network)
}

/// A server on the first host, and its load on the second.
fn crowd(hosts: [&Host; 2], address: &str) -> [Process; 2] {
    [(hosts[0], "serve", "listening"), (hosts[1], "load", "loading")].map(|(host, role, ready)| {
        let process = host.program(PYTHON).arg(source("programs/crowd.py")).args([role, address]).start();
        process.await_line(ready);
        host.has_service();
        process
    })
}

fn end(load: Process) {
    load.signal(Signal::USR1);
    load.succeed();
}

fn migrate_under_traffic(network: &Network, hosts: [&Host; 2], address: &str, moves: u64) {
    let [_server, load] = crowd(hosts, address);
    for tenth in 1..=10 {
        eventually("the queues move", || {
            load.has_exited() || network.host.counter("/cores/migrations") >= moves * tenth / 10
        });
    }
    end(load);
    assert!(network.host.counter("/cores/migrated_flows") >= moves, "{}", network.host.stat());
    assert_eq!(network.host.kernel_connections() != 0, network.host.shares_addresses);
    network.host.await_no_flows();
}

/// A thread that is kept waiting draws probes. Each is a duplicate, unless a segment was lost.
fn assert_nothing_lost_or_reordered(from: &Host, to: &Host) {
    let repeated = from.counter("/tcp/retransmissions");
    let stat = to.stat();
    assert_eq!([&stat["tcp"]["out_of_order"], &stat["frames"]["receive_dropped"]], [0; 2], "{stat}");
    let mut drops = stat["drops"].as_object().unwrap().clone();
    let mut take = |reason| drops.remove(reason).map_or(0, |count| count.as_u64().unwrap());
    assert!(repeated <= take("duplicate"), "{repeated} for {stat}");
    // A probe may repeat a FIN. The second ACK then finds the connection gone, as may the reset that answers it.
    assert!(take("no_connection") <= repeated + to.counter("/tcp/retransmissions"), "{repeated} for {stat}");
    assert!(drops.is_empty(), "{stat}");
}

#[test]
fn ten_thousand_migrations_lose_and_reorder_nothing() {
    let Some(network) = linked(&shuffling()) else { return };
    migrate_under_traffic(&network, [&network.host, &network.peer], TASIO_IP, 10_000);
    assert_nothing_lost_or_reordered(&network.host, &network.peer);
    assert_nothing_lost_or_reordered(&network.peer, &network.host);
}

#[test]
fn connections_that_are_opened_to_linux_migrate_too() {
    for network in Network::of_both_kinds(&shuffling()) {
        migrate_under_traffic(&network, [&network.peer, &network.host], PEER_IP, 2000);
    }
}

#[test]
fn connections_end_in_every_way_on_any_thread() {
    for network in Network::of_both_kinds(&shuffling()) {
        for (one, other) in [
            ("ask_then_half_close", "answer_after_the_end"),
            ("die_with_data_queued", "read_late"),
            ("close_unread", "expect_reset"),
        ] {
            in_every_arrangement(&network, one, other);
        }
        network.host.await_no_flows();
    }
}

#[test]
fn a_service_that_stops_resets_the_connections_of_all_its_threads() {
    let Some(mut network) = linked(&shuffling()) else { return };
    let [_server, load] = crowd([&network.host, &network.peer], TASIO_IP);
    eventually("the queues are spread", || network.host.counter("/cores/migrated_flows") > 200);
    load.signal(Signal::STOP);
    let service = network.host.service.take().unwrap();
    service.signal(Signal::INT);
    service.succeed();
    network.peer.await_no_flows();
}

#[test]
fn idle_threads_sleep() {
    let Some(network) = linked(&shuffling()) else { return };
    migrate_under_traffic(&network, [&network.host, &network.peer], TASIO_IP, 100);
    let tasks = format!("/proc/{}/task", network.host.service.as_ref().unwrap().id());
    let wakings = || -> u64 {
        let states = fs::read_dir(&tasks)
            .unwrap()
            .map(|task| fs::read_to_string(task.unwrap().path().join("status")).unwrap());
        let lines: String = states.collect();
        lines.lines().filter_map(|line| line.split_once("ctxt_switches:")?.1.trim().parse::<u64>().ok()).sum()
    };
    eventually("a fifth of a second passes with hardly a waking", || {
        let before = wakings();
        std::thread::sleep(Duration::from_millis(200));
        wakings() - before < 5
    });
}

fn with_policy(scaling: &str, cpu: usize) -> Option<Network> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, format!("cores = {cpu}\n[scaling]\n{scaling}")).unwrap();
    linked(&format!("--config {}", file.path().display()))
}

/// `name` makes the value of `background` from the job's process id.
fn consolidate(name: impl FnOnce(u32) -> String) {
    let all = cpus_of(None);
    if all.len() < 2 {
        return skip("it needs two CPUs");
    }
    let shell = Host::without_network();
    let job = shell.plain("sh -c").arg("trap 'sleep 600 & echo $! >child; echo born' USR1; echo ready; while :; do sleep 600 & wait; done").start();
    job.await_line("ready");
    let scaling = format!("policy = 'consolidation'\nbackground = {}", name(job.id()));
    let Some(mut network) = with_policy(&scaling, all[0]) else { return };
    eventually("an idle service needs no CPU", || cpus_of(Some(job.id())) == all);

    let flood = || network.peer.program("iperf3 -c 10.9.0.1 -t 25").start();
    let sink = network.host.program("iperf3 -s --forceflush").start();
    sink.await_line("Server listening on 5201 (test #1)");
    let source = flood();
    eventually("the job has left the service's CPU", || cpus_of(Some(job.id())) == all[1..]);
    job.signal(Signal::USR1);
    job.await_line("born");
    let child = fs::read_to_string(shell.path("child")).unwrap().trim().parse().unwrap();
    drop(source);
    eventually("the job and its new child have it back", || {
        [job.id(), child].map(|id| cpus_of(Some(id)) == all) == [true; 2]
    });

    sink.await_line("Server listening on 5201 (test #2)");
    let _source = flood();
    eventually("they have left it again", || cpus_of(Some(child)) == all[1..]);
    let service = network.host.service.take().unwrap();
    service.signal(Signal::QUIT);
    service.succeed();
    assert_eq!([cpus_of(Some(job.id())), cpus_of(Some(child))], [all.clone(), all]);
}

#[test]
fn a_background_process_yields_a_needed_cpu_and_has_it_back_after_the_load_or_at_exit() {
    consolidate(|id| id.to_string());
}

#[test]
fn so_does_a_background_cgroup() {
    let Some(cgroup) = Cgroup::new() else { return };
    consolidate(|id| {
        fs::write(cgroup.path().join("cgroup.procs"), id.to_string()).unwrap();
        format!("{:?}", cgroup.path())
    });
}

#[test]
fn a_background_job_that_does_not_exist_is_refused() {
    let host = Host::without_network();
    for (job, clue) in [("2147483646", "a running process's id"), ("'no/such.slice'", "no such cgroup")] {
        host.write(
            "tasio.toml",
            format!("cores = '0-1000'\n[scaling]\npolicy = 'consolidation'\nbackground = {job}"),
        );
        let outcome = host.tasio("serve --config tasio.toml").start().finish();
        assert!(!outcome.status.success() && outcome.stderr.contains(clue), "{}", outcome.stderr);
    }
}

/// Runs a service under the energy policy, with a folder in place of the kernel's CPUs.
fn save_energy(prepare: impl FnOnce(&Host, usize)) -> Option<(Network, usize)> {
    let (mut network, cpu) = (Network { host: Host::new()?, peer: Host::new()? }, cpus_of(None)[0]);
    fs::create_dir(network.host.path("cpus")).unwrap();
    prepare(&network.host, cpu);
    network.host.write(
        "tasio.toml",
        format!("cores = {cpu}\nscaling = {{ policy = 'energy', add-below = 0.95, remove-above = 1.97 }}"),
    );
    let script = format!(
        "mount --bind cpus /sys/devices/system/cpu && exec {} serve --config tasio.toml {}",
        crate::rig::tasio().display(),
        network.link_flags(Network::HOST)
    );
    network.host.adopt_service(network.host.plain("unshare --mount sh -c").arg(script).start());
    network.peer.serve(&network.link_flags(Network::PEER));
    Some((network, cpu))
}

#[test]
fn the_frequency_follows_the_load_and_its_limits_are_put_back() {
    let file = |cpu, limit| format!("cpus/cpu{cpu}/cpufreq/scaling_{limit}_freq");
    let prepare = |host: &Host, cpu| {
        fs::create_dir_all(host.path(&file(cpu, "min")).parent().unwrap()).unwrap();
        host.write(&file(cpu, "min"), "1000000");
        host.write(&file(cpu, "max"), "3000000");
    };
    let Some((mut network, cpu)) = save_energy(prepare) else { return };
    let service = network.host.service.take().unwrap();
    let limits =
        || ["min", "max"].map(|limit| fs::read_to_string(network.host.path(&file(cpu, limit))).unwrap());
    eventually("it idles at the lowest", || limits() == ["1000000"; 2]);
    let sink = network.host.program("iperf3 -s --forceflush").start();
    sink.await_line("Server listening on 5201 (test #1)");
    let source = network.peer.program("iperf3 -c 10.9.0.1 -t 25").start();
    eventually("it rises to the highest", || limits() == ["3000000"; 2]);
    drop(source);
    eventually("it falls again", || limits() == ["1000000"; 2]);
    service.signal(Signal::TERM);
    service.succeed();
    assert_eq!(limits(), ["1000000", "3000000"]);
}

#[test]
fn a_missing_cpufreq_is_reported_once_and_the_service_runs() {
    let Some((network, _)) = save_energy(|_, _| ()) else { return };
    let [_server, load] = crowd([&network.host, &network.peer], TASIO_IP);
    eventually("the load is measured", || network.host.stat()["cores"]["busy"][0].as_f64() > Some(0.0));
    end(load);
    assert_eq!(network.host.service.unwrap().stderr().matches("no cpufreq driver").count(), 1);
}
