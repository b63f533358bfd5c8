//! Two hosts and the cable between them, and a third behind the second.

use super::{Host, Launch, eventually};

pub(crate) const TASIO_IP: &str = "10.9.0.1";
pub(crate) const PEER_IP: &str = "10.9.0.2";

pub(crate) struct Network {
    /// The one at [`TASIO_IP`].
    pub(crate) host: Host,
    pub(crate) peer: Host,
}

/// Joins two hosts by a veth pair, whose IPv6 addresses will be usable at once.
fn cable([(one, its_name), (other, other_name)]: [(&Host, &str); 2], queues: u8) {
    for side in [one, other] {
        side.shell("echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad");
    }
    // With equal indices at its ends, the kernel takes up to a second to notice a carrier.
    let queues = format!("numtxqueues {queues} numrxqueues {queues}");
    let add = format!(
        "ip link add {its_name} index 20{} {queues} type veth peer name {other_name} {queues}",
        &its_name[3..]
    );
    one.plain(&format!("{add} netns")).arg(other.namespace().path()).succeed();
}

impl Host {
    pub(crate) fn shell(&self, script: &str) -> String {
        self.plain("sh -ec").arg(script).succeed()
    }

    /// Brings an interface up with its addresses. Taking it down drops the IPv6 one.
    pub(crate) fn bring_up(&self, name: &str, [v4, v6]: [&str; 2]) {
        self.shell(&format!(
            "ip link set {name} up; ip address replace {v4}/24 dev {name}; ip address replace {v6}/64 dev {name} nodad"
        ));
    }

    fn turn_offloads_off(&self) {
        self.namespace().turn_off_offloads().unwrap();
    }

    /// Waits until the service has logged these words.
    #[track_caller]
    pub(crate) fn await_log(&self, words: &str) {
        eventually(&format!("the service logs {words:?}"), || {
            self.service.as_ref().unwrap().stderr().contains(words)
        });
    }
}

impl Network {
    /// Each one's IPv4 and IPv6 address.
    pub(crate) const HOST: [&str; 2] = [TASIO_IP, "fd09::1"];
    pub(crate) const PEER: [&str; 2] = [PEER_IP, "fd09::2"];
    pub(crate) const FAR: [&str; 2] = ["10.8.0.1", "fd08::1"];

    /// Addresses on the cable that no kernel has, and the flags that give them to the service.
    pub(crate) const OWNED: [&str; 2] = ["10.9.0.77", "fd09::77"];
    pub(crate) const OWNING: &str = "--ip 10.9.0.77/24 --ip fd09::77/64";

    /// The flags of the service that has these addresses on the link device.
    pub(crate) fn link_flags(&self, [v4, v6]: [&str; 2]) -> String {
        format!("--device link:{} --ip {v4}/24 --ip {v6}/64", self.host.path("cable").display())
    }

    /// Two services on a link device.
    pub(crate) fn linked() -> Option<Self> {
        let mut network = Self { host: Host::new()?, peer: Host::new()? };
        network.host.serve(&network.link_flags(Self::HOST));
        network.peer.serve(&network.link_flags(Self::PEER));
        Some(network)
    }

    /// Two kernels on a veth pair, as it is when new.
    pub(crate) fn veth() -> Option<Self> {
        Self::veth_with_queues(1)
    }

    pub(crate) fn veth_with_queues(queues: u8) -> Option<Self> {
        let (host, peer) = (Host::new()?, Host::new()?);
        cable([(&host, "eth0"), (&peer, "eth0")], queues);
        host.bring_up("eth0", Self::HOST);
        peer.bring_up("eth0", Self::PEER);
        Some(Self { host, peer })
    }

    /// A service on AF_XDP, with plain Linux for its peer. It shares the kernel's addresses, unless the flags give others.
    pub(crate) fn facing_linux(flags: &str) -> Option<Self> {
        let mut network = Self::veth()?;
        network.peer.turn_offloads_off();
        network.host.serve(&format!("--device xdp:eth0 {flags}"));
        network.host.shares_addresses = !flags.contains("--ip");
        Some(network)
    }

    /// The same, but [`Self::HOST`] belongs to the service and not to the kernel.
    pub(crate) fn owning(flags: &str) -> Option<Self> {
        let (mut network, [v4, v6]) = (Self::veth()?, Self::HOST);
        network.peer.turn_offloads_off();
        network.host.shell("ip address flush dev eth0 scope global");
        network.host.serve(&format!("--device xdp:eth0 --ip {v4}/24 --ip {v6}/64 {flags}"));
        Some(network)
    }

    /// The service facing Linux with each kind of address in turn: its own, and then the kernel's.
    pub(crate) fn of_both_kinds(flags: &str) -> impl Iterator<Item = Self> {
        [Self::owning, Self::facing_linux].into_iter().map_while(move |make| make(flags))
    }

    /// Makes the peer a router, and gives the host beyond it. The router is `fe80::2` as well.
    pub(crate) fn add_far_host(&self) -> Host {
        let (far, gateways) = (Host::new().unwrap(), ["10.8.0.2", "fd08::2"]);
        cable([(&self.peer, "eth1"), (&far, "eth0")], 1);
        self.peer.bring_up("eth1", gateways);
        self.peer.shell(
            "ip address add fe80::2/64 dev eth0 nodad
             cd /proc/sys/net; echo 1 >ipv4/ip_forward; echo 1 >ipv6/conf/all/forwarding",
        );
        far.bring_up("eth0", Self::FAR);
        far.turn_offloads_off();
        far.shell(&format!("for via in {}; do ip route add default via $via; done", gateways.join(" ")));
        far
    }

    /// Has the router drop this share of the TCP segments that it forwards, either way.
    pub(crate) fn lose_in_transit(&self, percent: u32) {
        let rule = format!("meta l4proto tcp numgen random mod 100 < {percent} drop");
        self.peer.write(
            "rules",
            format!(
                "table inet loss {{ chain transit {{ type filter hook forward priority 0; {rule}; }}; }}\n"
            ),
        );
        self.peer.plain("nft -f rules").succeed();
    }

    /// Drops this share of the TCP segments in each direction, at the peer's end of the veth pair.
    pub(crate) fn lose(&self, percent: u32) {
        let chain = |hook, fate| {
            format!(
                "chain {hook}_loss {{ type filter hook {hook} device eth0 priority 0; \
                 ip protocol tcp numgen random mod 100 <= {} {fate}; }}\n",
                percent - 1
            )
        };
        // Linux would be told of a drop on the way out, and send the segment again at once.
        let chains = chain("ingress", "drop") + &chain("egress", "fwd to lo");
        self.peer.write("rules", format!("table netdev loss {{\n{chains}}}\n"));
        self.peer.plain("nft -f rules").succeed();
    }
}
