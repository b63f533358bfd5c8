//! Settings that are each valid, and do not go together.

use std::net::IpAddr;

use tasio_nic::XdpMode;

use super::{Cidr, Config, DeviceName, Gateway};
use crate::Error;

impl Config {
    /// `place` says where the key that is blamed was given, if in a file.
    pub(crate) fn check(&self, place: impl Fn(&str) -> Option<String>) -> Result<(), Error> {
        let fail = |key, action: String, (cause, remedy)| {
            Err(Error::new(action + &place(key).unwrap_or_default(), cause, remedy))
        };
        if let Some(clash) = self.scaling.find_clash(self.cores.is_some()) {
            return fail("scaling", "use [scaling]".into(), clash);
        }
        if let Some((mode, clash)) = self.xdp_mode().and_then(|mode| Some((mode, self.clash_of_mode(mode)?)))
        {
            return fail("xdp-mode", format!("use the {mode} mode"), clash);
        }
        let unaddressed = |device, cause| {
            fail("device", format!("use {device}"), (cause, "add one, as in --ip 10.0.0.1/24"))
        };
        match (&self.device, self.ip.first()) {
            (Some(link @ DeviceName::Link(_)), None) => unaddressed(link, "a link has no address of its own"),
            (Some(dpdk @ DeviceName::Dpdk(_)), None) => {
                unaddressed(dpdk, "DPDK cannot share the kernel's addresses")
            }
            (None, Some(Cidr(ip))) => {
                fail("ip", format!("own {ip}"), ("there is no device to reach it by", "add --device"))
            }
            _ => self.gateway.iter().try_for_each(|&Gateway(gateway)| {
                let clash = self.clash_of_gateway(gateway);
                clash.map_or(Ok(()), |clash| fail("gateway", format!("use the gateway {gateway}"), clash))
            }),
        }
    }

    /// The cause and the remedy, if this mode cannot be used.
    fn clash_of_mode(&self, mode: XdpMode) -> Option<(&'static str, &'static str)> {
        if !matches!(self.device, Some(DeviceName::Xdp(_))) {
            Some((
                "it is a mode of the xdp device",
                "name one, as in --device xdp:IFACE, or leave the mode out",
            ))
        } else if mode == XdpMode::ZeroCopy && self.ip.is_empty() {
            Some((
                "it is unsafe on the host's own addresses",
                "give the service an interface of its own, and an --ip",
            ))
        } else {
            None
        }
    }

    /// The cause and the remedy, if this gateway cannot be used.
    fn clash_of_gateway(&self, gateway: IpAddr) -> Option<(&'static str, &'static str)> {
        let in_family = |ip: IpAddr| ip.is_ipv4() == gateway.is_ipv4();
        let owned: Vec<_> = self.ip.iter().map(|cidr| cidr.0).filter(|net| in_family(net.addr())).collect();
        // RFC 4861 section 5.1: the link-local prefix is always on the link.
        let link_local = matches!(gateway, IpAddr::V6(ip) if ip.is_unicast_link_local());
        Some(if self.gateway.iter().any(|other| in_family(other.0) && other.0 != gateway) {
            ("there is another of its family", "give at most one for IPv4 and one for IPv6")
        } else if owned.is_empty() {
            ("the service owns no address of its family", "add one with --ip, or leave routing to the host")
        } else if owned.iter().any(|net| net.addr() == gateway) {
            ("it is the service's own address", "give the router's")
        } else if !link_local && !owned.iter().any(|net| net.contains(&gateway)) {
            ("it is in the network of no --ip", "check both, and the prefix length")
        } else {
            return None;
        })
    }
}
