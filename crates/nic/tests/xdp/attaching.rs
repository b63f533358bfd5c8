//! Opening the device, and failing to.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::{env, io};

use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};
use tasio_nic::{Device, Error, Xdp, XdpMode};
use tasio_wire::FourTuple;

use crate::hosts::{HOST_IP, Host, Hosts, OWNED_IP, PEER_IP};
use crate::{SERVER, connect, expect_syn};

fn open_with(host: &Host, effective: CapabilitySet) -> Result<Xdp, Error> {
    host.run(|| {
        let sets = CapabilitySets { effective, permitted: effective, inheritable: CapabilitySet::empty() };
        set_capabilities(None, sets).unwrap();
        Xdp::open("eth0", None)
    })
}

fn refusal(host: &Host, name: &str) -> String {
    host.run(|| Xdp::open(name, None)).err().expect("the device opened").to_string()
}

#[test]
fn an_unusable_interface_is_named() {
    let Some(hosts) = Hosts::join("") else { return };
    for name in ["eth7", "", "eth0\0", "a-name-too-long-for-linux"] {
        let expected =
            format!("cannot attach to {name}: no such interface (`ip link` lists this host's interfaces)");
        assert_eq!(refusal(&hosts.host, name), expected);
    }
    assert!(refusal(&hosts.host, "lo").contains("not an Ethernet interface"));
}

#[test]
fn the_three_capabilities_in_the_error_are_needed_and_enough() {
    let Some(hosts) = Hosts::join("") else { return };
    let needed = CapabilitySet::NET_ADMIN | CapabilitySet::NET_RAW | CapabilitySet::BPF;
    let mut device = open_with(&hosts.host, needed).unwrap();
    device.own(OWNED_IP.into()).unwrap();
    connect(&hosts, &mut device);
    drop(device);

    for missing in needed.iter().chain([needed]) {
        let error = open_with(&hosts.host, needed - missing).err().expect("the device opened");
        let names = Vec::from_iter(missing.iter_names().map(|(name, _)| format!("CAP_{name}")));
        assert_eq!(error.fault(), format!("cannot attach to eth0: this process lacks {}", names.join(", ")));
    }
}

#[test]
fn a_chosen_mode_is_used_or_refused_in_the_driver_s_own_words() {
    let Some(hosts) = Hosts::join("") else { return };
    let open =
        |mode| hosts.host.run(|| Xdp::open("eth0", mode).map(|device| device.attachment().cloned().unwrap()));
    for mode in [XdpMode::Generic, XdpMode::Driver] {
        assert_eq!(open(Some(mode)).unwrap().mode, mode);
    }
    hosts.peer.shell("ip link set eth0 mtu 9000");
    let fallen_back = open(None).unwrap();
    assert!(fallen_back.mode == XdpMode::Generic && fallen_back.reason.contains("Peer MTU is too large"));
    assert!(open(Some(XdpMode::Driver)).unwrap_err().fault().ends_with(&fallen_back.reason));
}

#[test]
fn the_zero_copy_mode_is_refused_wherever_the_host_depends_on_the_interface() {
    let Some(hosts) = Hosts::join("") else { return };
    for (change, clue) in [
        ("true", "has an address"),
        ("ip address flush dev eth0; ip link add top link eth0 type macvlan", "another interface"),
        ("ip link delete top; ip link add top type bridge; ip link set eth0 master top", "a bridge"),
        ("ip link delete top; ip route add 10.7.0.0/16 dev eth0", "a route"),
        ("ip route flush dev eth0", "the driver refuses the zero-copy mode"),
    ] {
        hosts.host.shell(change);
        let error =
            hosts.host.run(|| Xdp::open("eth0", Some(XdpMode::ZeroCopy))).err().expect("the device opened");
        assert!(error.fault().contains(clue), "{error}");
    }
}

#[test]
fn a_second_service_is_refused_and_the_first_unharmed() {
    let Some(hosts) = Hosts::join("") else { return };
    let mut first = hosts.open();
    assert!(refusal(&hosts.host, "eth0").contains("another XDP program or socket is attached"));
    connect(&hosts, &mut first);
}

#[test]
fn a_driver_without_xdp_gets_the_generic_mode() {
    let Some(hosts) = Hosts::join("") else { return };
    hosts.host.shell(&format!(
        "ip address flush dev eth0; ip link set eth0 arp off; ip link add top link eth0 type macvlan
         ip address add {HOST_IP}/24 dev top; ip link set top up"
    ));
    let mut device = hosts.host.run(|| Xdp::open("top", None)).unwrap();
    assert_eq!((device.attachment().unwrap().mode, device.queues()), (XdpMode::Generic, 1));
    device.steering().unwrap().claim(FourTuple::new(SERVER, (PEER_IP, 4000).into())).unwrap();
    expect_syn(&mut device, &hosts.peer.start_connecting(4000, SERVER));
}

#[test]
fn a_killed_service_detaches_and_can_restart_at_once() {
    const VICTIM: &str = "TASIO_TEST_VICTIM";
    if env::var_os(VICTIM).is_some() {
        let _device = Xdp::open("eth0", None).unwrap();
        eprintln!("attached");
        io::stdin().read_line(&mut String::new()).unwrap();
        return;
    }
    let Some(hosts) = Hosts::join("") else { return };
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["a_killed_service", "--nocapture"]).env(VICTIM, "1");
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut victim = hosts.host.run(|| command.spawn()).unwrap();
    assert_eq!(BufReader::new(victim.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap(), "attached");
    assert!(hosts.host.shell("ip link show eth0").contains("xdp"));

    victim.kill().unwrap();
    let mut device = hosts.open();
    victim.wait().unwrap();
    connect(&hosts, &mut device);

    drop(device);
    hosts.host.wait_until("! ip link show eth0 | grep -q xdp");
}
