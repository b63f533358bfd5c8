//! One service of root's, and programs in other network, pid, mount and user namespaces.

use std::process::Command;
use std::time::Duration;

use serde_json::Value;

use crate::rig::{Host, Launch, PYTHON, Process, eventually, source};
use crate::takeover::{Traffic, shared_host, spliced_ends, stat_by};
use crate::watching::{ALICE, BOB};

const SERVER: &str = "10.7.0.1";
/// The machine's NAT leads from here to the server.
const CLUSTER: &str = "10.7.9.1";

/// The host of the service, with a bridge.
fn machine(config: &str) -> Option<Host> {
    let machine = shared_host(config)?;
    machine.namespace().set("ipv4/ip_forward", "1").unwrap();
    machine.shell(&format!(
        "chmod 755 .; ip link add br0 up type bridge; ip address add 10.7.0.254/24 dev br0
        nft 'table ip cluster {{
            chain in {{ type nat hook prerouting priority -100; ip daddr {CLUSTER} dnat to {SERVER}; }}
            chain own {{ type nat hook output priority -100; ip daddr {CLUSTER} dnat to {SERVER}; }}
            chain out {{ type nat hook postrouting priority 100; ct status dnat masquerade; }}
            chain on {{ type filter hook forward priority 0; ct state invalid drop; }}
        }}'; ip route add {CLUSTER} dev br0"
    ));
    machine
        .plain("install -t .")
        .args(["holder", "chatter"].map(|name| source(&format!("programs/{name}.py"))))
        .succeed();
    Some(machine)
}

/// Namespaces that a process keeps open.
struct Container<'a> {
    machine: &'a Host,
    /// It is `unshare`, whose child is the container's first process.
    _keeper: Process,
    pid: String,
    /// The flags with which `nsenter` joins it.
    entry: &'static str,
}

impl<'a> Container<'a> {
    fn start(machine: &'a Host, launcher: &str, entry: &'static str) -> Self {
        let keeper = machine
            .plain(&format!("{launcher} --pid --kill-child --mount-proc sh -c"))
            .arg("ip link set lo up; echo ready; exec sleep 600")
            .start();
        keeper.await_line("ready");
        let pid = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", keeper.id())).unwrap();
        Self { machine, _keeper: keeper, pid: pid.trim().into(), entry }
    }

    fn on_host_network(machine: &'a Host) -> Self {
        Self::start(machine, "unshare", "--pid --mount")
    }

    fn with_own_network(machine: &'a Host) -> Self {
        Self::start(machine, "unshare --net", "--pid --mount --net")
    }

    fn rootless(machine: &'a Host, user: u32) -> Self {
        let launcher =
            format!("setpriv --reuid={user} --regid={user} --clear-groups unshare --map-root-user --net");
        Self::start(machine, &launcher, "--pid --mount --net --user")
    }

    /// Gives it an `eth0` that has this last byte, whose other end is in the machine under this name.
    fn wire(self, link: &str, host: u8) -> Self {
        let pid = &self.pid;
        self.machine.shell(&format!(
            "ip link add {link} up type veth peer name eth0 netns {pid}
            nsenter --net --target {pid} sh -ec 'ip address add 10.7.0.{host}/24 dev eth0; ip link set eth0 up
                ip address add fd07::{host}/64 dev eth0 nodad; ip route add default via 10.7.0.254'"
        ));
        self
    }

    fn bridged(self, host: u8) -> Self {
        let wired = self.wire(&format!("port{host}"), host);
        wired.machine.shell(&format!("ip link set port{host} master br0"));
        wired
    }

    /// A command inside, as a user of the container's.
    fn run(&self, user: u32, line: &str) -> Command {
        let become_user = if user == 0 {
            String::new()
        } else {
            format!("setpriv --reuid={user} --regid={user} --clear-groups")
        };
        let folder = self.machine.path("");
        self.machine.plain(&format!(
            "nsenter {} --target {} env --chdir {} {become_user} {line}",
            self.entry,
            self.pid,
            folder.display()
        ))
    }

    fn tasio(&self, user: u32, arguments: &str) -> Command {
        self.run(user, &format!("./tasio {arguments}"))
    }

    fn stat(&self, user: u32) -> Value {
        stat_by(&mut self.tasio(user, "stat --json")).unwrap()
    }
}

/// `server` and `client` make the command for `tasio`'s arguments.
fn traffic(server: impl Fn(&str) -> Command, client: impl Fn(&str) -> Command, address: &str) -> Traffic {
    let server = server(&format!("run -- {PYTHON} holder.py serve 7000")).env("BOTH_FAMILIES", "1").start();
    server.await_line("listening");
    Traffic { server, client: client(&format!("run -- {PYTHON} chatter.py 7000 {address}")).start() }
}

fn between(server: &Container<'_>, client: &Container<'_>, [one, other]: [u32; 2], address: &str) -> Traffic {
    traffic(|line| server.tasio(one, line), |line| client.tasio(other, line), address)
}

#[test]
fn containers_are_spliced_over_a_bridge_in_both_families_and_through_nat() {
    for (address, users) in [(SERVER, [0, 0]), ("fd07::1", [ALICE, ALICE]), (CLUSTER, [ALICE, BOB])] {
        let Some(machine) = machine("") else { return };
        let [server, client] = [1, 2].map(|host| Container::with_own_network(&machine).bridged(host));
        let chatter = between(&server, &client, users, address);
        chatter.await_rounds("spliced");
        assert_eq!(spliced_ends(&machine.stat()), 6, "{address}");
        let spliced = machine.counter("/connections/spliced");
        client
            .tasio(users[1], &format!("run -- {PYTHON} holder.py visit {address} 7000 100000000"))
            .succeed();
        assert!(machine.counter("/connections/spliced") > spliced, "{address}");
    }
}

#[test]
fn the_host_is_spliced_with_a_container_through_nat_and_with_one_on_its_own_network() {
    let Some(machine) = machine("") else { return };
    let (bridged, sharing) =
        (Container::with_own_network(&machine).bridged(1), Container::on_host_network(&machine));
    let on_host = |line: &str| machine.tasio_as(ALICE, line);
    traffic(|line| bridged.tasio(0, line), on_host, CLUSTER).await_rounds("spliced");
    traffic(|line| sharing.tasio(ALICE, line), on_host, "127.0.0.1").await_rounds("spliced");
}

#[test]
fn rootless_containers_are_spliced_inside_and_with_others() {
    let Some(machine) = machine("") else { return };
    let alone = Container::rootless(&machine, ALICE);
    let inside = between(&alone, &alone, [0, 0], "127.0.0.1");
    inside.await_rounds("spliced");
    assert_eq!(spliced_ends(&machine.stat()), 6);

    let [server, client] =
        [(ALICE, 1), (BOB, 2)].map(|(user, host)| Container::rootless(&machine, user).bridged(host));
    between(&server, &client, [0, 0], CLUSTER).await_rounds("spliced");
}

#[test]
fn a_user_namespace_trusts_no_unknown_user_s_socket_in_a_directory_that_anyone_can_write() {
    let Some(machine) = machine("") else { return };
    let container = Container::rootless(&machine, ALICE);
    machine.shell("chmod 1777 .");
    assert!(container.tasio(0, "run -- true").start().finish().stderr.contains("is another user's"));
}

#[test]
fn networks_that_look_alike_stay_apart() {
    let Some(machine) = machine("") else { return };
    let [one, other] = ["one", "two"].map(|network| {
        machine.shell(&format!("ip link add name {network} up type bridge"));
        [1, 2].map(|host| {
            let container = Container::with_own_network(&machine).wire(&format!("{network}{host}"), host);
            machine.shell(&format!("ip link set {network}{host} master {network}"));
            container
                .run(0, "sh -c")
                .arg("echo 20000 20003 >/proc/sys/net/ipv4/ip_local_port_range")
                .succeed();
            container
        })
    });
    // In each network one end lacks the library, so the two that have it only look like a pair.
    let plain = |container: &Container<'_>, line: &str| container.run(0, line.trim_start_matches("run -- "));
    let first = traffic(|line| one[0].tasio(0, line), |line| plain(&one[1], line), SERVER);
    let second = traffic(|line| plain(&other[0], line), |line| other[1].tasio(0, line), SERVER);
    for _ in 0..3 {
        first.await_rounds("kernel");
        second.await_rounds("kernel");
    }
    assert_eq!(machine.counter("/connections/spliced"), 0);
}

/// Its sequence numbers are the true ones, which is the best that a forger could do.
#[test]
fn a_socket_in_a_user_s_own_namespace_is_believed_only_once_root_has_wired_that_to_the_host() {
    let Some(machine) = machine("") else { return };
    let server = Container::with_own_network(&machine);
    let client = Container::rootless(&machine, BOB);
    machine.shell(&format!(
        "ip link add eth0 netns {0} type veth peer name eth0 netns {1}
        nsenter --net --target {0} sh -ec 'ip address add {SERVER}/24 dev eth0; ip link set eth0 up'
        nsenter --net --target {1} sh -ec 'ip address add 10.7.0.2/24 dev eth0; ip link set eth0 up'",
        server.pid, client.pid
    ));
    let unwired = between(&server, &client, [0, 0], SERVER);
    (0..3).for_each(|_| unwired.await_rounds("kernel"));
    assert_eq!(machine.counter("/connections/spliced"), 0);

    machine.shell(&format!("ip link add wire type veth peer name wire netns {}", client.pid));
    client.tasio(0, &format!("run -- {PYTHON} holder.py visit {SERVER} 7000 100000000")).succeed();
    assert_ne!(machine.counter("/connections/spliced"), 0);
}

fn is_cut_off(machine: &Host, chatter: &Traffic) -> bool {
    let rounds = chatter.client.stdout();
    std::thread::sleep(Duration::from_millis(500));
    chatter.client.stdout() == rounds && spliced_ends(&machine.stat()) == 0
}

#[test]
fn a_change_of_the_firewall_gives_connections_back_and_only_those_that_flow_are_taken_over_again() {
    let Some(machine) = machine("") else { return };
    let [server, client] = [1, 2].map(|host| Container::with_own_network(&machine).bridged(host));
    let chatter = between(&server, &client, [ALICE, BOB], CLUSTER);
    chatter.await_rounds("spliced");
    let spliced = machine.counter("/connections/spliced");
    machine.shell("nft add rule cluster on tcp dport 22 drop");
    eventually("all are spliced anew", || machine.counter("/connections/spliced") >= spliced + 3);
    chatter.await_rounds("spliced");

    machine.shell("nft add rule cluster on tcp dport 7000 drop");
    eventually("the rule has cut the traffic off", || is_cut_off(&machine, &chatter));
    machine.shell("nft flush chain cluster on");
    chatter.await_rounds("spliced");
}

#[test]
fn a_rule_that_the_service_is_not_told_of_bites_when_the_splices_are_renewed() {
    let Some(machine) = machine("") else { return };
    let [server, client] = [1, 2].map(|host| Container::with_own_network(&machine).bridged(host));
    let chatter = between(&server, &client, [ALICE, BOB], CLUSTER);
    chatter.await_rounds("spliced");
    let rule = "table ip own { chain in { type filter hook input priority 0; tcp dport 7000 drop; }; }";
    server.run(0, "nft").arg(rule).succeed();
    std::thread::sleep(Duration::from_secs(15));
    eventually("the rule has cut the traffic off", || is_cut_off(&machine, &chatter));
    server.run(0, "nft flush ruleset").succeed();
    chatter.await_rounds("spliced");
}

#[test]
fn connections_between_containers_go_back_while_no_service_watches_the_firewall() {
    let Some(mut machine) = machine("") else { return };
    let service = machine.service.take().unwrap();
    let [server, client] = [1, 2].map(|host| Container::with_own_network(&machine).bridged(host));
    let chatter = between(&server, &client, [0, 0], CLUSTER);
    chatter.await_rounds("spliced");
    service.signal(rustix::process::Signal::KILL);
    service.finish();
    chatter.await_rounds("kernel");
    let _next = machine.tasio("serve").start();
    chatter.await_rounds("spliced");
}

#[test]
fn a_container_sees_and_switches_only_its_own_whatever_its_users_are() {
    let Some(machine) = machine("") else { return };
    let own = Container::with_own_network(&machine);
    let [sharing, neighbour] = [(); 2].map(|()| Container::on_host_network(&machine));
    let chatters =
        [&own, &sharing].map(|container| between(container, container, [ALICE, ALICE], "127.0.0.1"));
    chatters.iter().for_each(|chatter| chatter.await_rounds("spliced"));
    let on_host = |user| stat_by(&mut machine.tasio_as(user, "stat --json")).unwrap();
    let views =
        [on_host(0), on_host(ALICE), own.stat(0), sharing.stat(ALICE), sharing.stat(BOB), neighbour.stat(0)];
    assert_eq!(views.each_ref().map(spliced_ends), [12, 0, 6, 6, 0, 0]);
    assert_eq!(views[5]["processes"], Value::Array(Vec::new()));

    neighbour.tasio(0, "off").succeed();
    own.tasio(0, "off").succeed();
    chatters[0].await_rounds("kernel");
    chatters[1].await_rounds("spliced");
    own.tasio(0, "on").succeed();
    chatters[0].await_rounds("spliced");
    assert_eq!(
        [&neighbour, &sharing].map(|container| container.stat(0)["switched_off"] == true),
        [true, false]
    );
}

#[test]
fn a_user_s_limit_holds_across_containers() {
    let Some(machine) = machine(&format!("[users.{BOB}]\nconnections = 4")) else { return };
    let [server, client] = [1, 2].map(|host| Container::with_own_network(&machine).bridged(host));
    let _chatter = between(&server, &client, [BOB, BOB], SERVER);
    eventually("a connection is refused", || machine.stat()["limits_reached"]["connections"].is_u64());
    assert!(spliced_ends(&machine.stat()) <= 4);
}
