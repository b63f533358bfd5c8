//! Settings that are each valid, and do not go together.

use std::fmt::Display;
use std::net::IpAddr;

use super::{Config, DeviceName};
use crate::Error;

pub(super) struct Clash {
    /// The key that is blamed.
    pub(super) key: &'static str,
    action: String,
    cause: &'static str,
    remedy: &'static str,
}

impl Clash {
    pub(super) fn new(
        key: &'static str,
        action: impl Display,
        cause: &'static str,
        remedy: &'static str,
    ) -> Self {
        Self { key, action: action.to_string(), cause, remedy }
    }

    /// `place` says where the key was given, if in a file.
    pub(super) fn into_error(self, place: &str) -> Error {
        Error::new(self.action + place, self.cause, self.remedy)
    }
}

impl Config {
    pub(crate) fn check(&self) -> Result<(), Error> {
        self.find_clash().map_or(Ok(()), |clash| Err(clash.into_error("")))
    }

    pub(super) fn find_clash(&self) -> Option<Clash> {
        let unaddressed = |device: &DeviceName, cause| {
            Some(Clash::new("device", format!("use {device}"), cause, "add one, as in --ip 10.0.0.1/24"))
        };
        let of_network = match (&self.device, self.ip.first()) {
            (Some(link @ DeviceName::Link(_)), None) => unaddressed(link, "a link has no address of its own"),
            (Some(dpdk @ DeviceName::Dpdk(_)), None) => {
                unaddressed(dpdk, "DPDK cannot share the kernel's addresses")
            }
            (None, Some(ip)) => Some(Clash::new(
                "ip",
                format!("own {ip}"),
                "there is no device to reach it by",
                "add --device",
            )),
            _ => self.gateway.iter().find_map(|gateway| self.clash_of_gateway(gateway.0)),
        };
        self.scaling.find_clash(self.cores.is_some()).or(of_network)
    }

    fn clash_of_gateway(&self, gateway: IpAddr) -> Option<Clash> {
        let fail =
            |cause, remedy| Some(Clash::new("gateway", format!("use the gateway {gateway}"), cause, remedy));
        let in_family = |ip: IpAddr| ip.is_ipv4() == gateway.is_ipv4();
        let owned: Vec<_> =
            self.ip.iter().map(|cidr| cidr.net()).filter(|net| in_family(net.addr())).collect();
        // RFC 4861 section 5.1: the link-local prefix is always on the link.
        let link_local = matches!(gateway, IpAddr::V6(ip) if ip.is_unicast_link_local());
        if self.gateway.iter().any(|other| in_family(other.0) && other.0 != gateway) {
            fail("there is another of its family", "give at most one for IPv4 and one for IPv6")
        } else if owned.is_empty() {
            fail(
                "the service owns no address of its family",
                "add one with --ip, or leave routing to the host",
            )
        } else if owned.iter().any(|net| net.addr() == gateway) {
            fail("it is the service's own address", "give the router's")
        } else if !link_local && !owned.iter().any(|net| net.contains(&gateway)) {
            fail("it is in the network of no --ip", "check both, and the prefix length")
        } else {
            None
        }
    }
}
