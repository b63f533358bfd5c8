//! The values that are flags as well as keys, and how each is read from text.

use std::fmt::{self, Display};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use ipnet::IpNet;
use rustix::thread::CpuSet;
use tasio_nic::XdpMode;
use tasio_queues::Congestion;
use tasio_spin::WaitPolicy;
use tracing::Level;

use super::file::{choose, nearest};
use crate::{Error, cpus};

/// `xdp:IFACE`, `dpdk:DEVICE` or `link:PATH`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeviceName {
    /// A kernel interface, through AF_XDP.
    Xdp(String),
    /// A PCI address or a virtual device, with its driver's arguments.
    Dpdk(String),
    /// A shared-memory cable to another service.
    Link(PathBuf),
}

impl FromStr for DeviceName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const FORMS: &str = "a device is xdp:IFACE, dpdk:DEVICE or link:PATH";
        match text.trim().split_once(':').filter(|(_, name)| !name.is_empty()) {
            Some(("xdp", interface)) => Ok(Self::Xdp(interface.into())),
            Some(("link", path)) => Ok(Self::Link(path.into())),
            Some(("dpdk", device)) if cfg!(feature = "dpdk") => Ok(Self::Dpdk(device.into())),
            Some(("dpdk", _)) => {
                Err("this build has no DPDK: build with `--features dpdk`, or use xdp:IFACE".into())
            }
            Some((kind, name)) => {
                Err(format!("the nearest is `{}:{name}`; {FORMS}", nearest(kind, ["xdp", "dpdk", "link"])))
            }
            None if text.trim().is_empty() || text.contains(':') => Err(FORMS.into()),
            None => Err(format!("the nearest is `xdp:{}`; {FORMS}", text.trim())),
        }
    }
}

impl Display for DeviceName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Xdp(interface) => write!(out, "xdp:{interface}"),
            Self::Dpdk(device) => write!(out, "dpdk:{device}"),
            Self::Link(path) => write!(out, "link:{}", path.display()),
        }
    }
}

/// An address and the length of its network's prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Cidr(pub(crate) IpNet);

impl FromStr for Cidr {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parts = text.trim().split_once('/');
        let net = parts.and_then(|(ip, prefix)| IpNet::new(host(ip)?, prefix.parse().ok()?).ok());
        Ok(Self(net.ok_or("give a host's address and its prefix length, like 10.0.0.1/24 or fd00::1/64")?))
    }
}

/// An address that one host on a link could have.
fn host(text: &str) -> Option<IpAddr> {
    let ip: IpAddr = text.trim().parse().ok()?;
    let special = match ip {
        IpAddr::V4(ip) => ip.is_broadcast(),
        IpAddr::V6(ip) => ip.to_ipv4_mapped().is_some(),
    };
    (!(special || ip.is_unspecified() || ip.is_loopback() || ip.is_multicast())).then_some(ip)
}

/// A router's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Gateway(pub(super) IpAddr);

impl FromStr for Gateway {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(Self(host(text).ok_or("give a router's address, like 10.0.0.254 or fe80::1")?))
    }
}

/// The time between two settings of a flow's rate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ControlInterval(pub(super) Duration);

impl FromStr for ControlInterval {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let sane = Duration::from_micros(10)..=Duration::from_secs(1);
        let time = humantime::parse_duration(text.trim()).ok().filter(|time| sane.contains(time));
        Ok(Self(time.ok_or("give a time from 10us to 1s with its unit, like 200us or 1ms")?))
    }
}

/// A list of CPUs, such as `0,2-3`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Cores(pub(super) Vec<usize>);

impl FromStr for Cores {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let cpu = |number: &str| number.trim().parse().ok().filter(|&cpu| cpu < CpuSet::MAX_CPU);
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            Some(cpu(first)?..=cpu(last)?).filter(|range| !range.is_empty())
        };
        let ranges: Option<Vec<_>> = text.split(',').map(range).collect();
        Ok(Self(ranges.ok_or("give CPU numbers and ranges, like 0,2-3")?.into_iter().flatten().collect()))
    }
}

impl Cores {
    /// Keeps the calling thread to these CPUs. Gives those that are available, once each and in order.
    pub(crate) fn pin(&self) -> Result<Vec<usize>, Error> {
        let Ok(mut available) = cpus::confine(None, &self.0).and_then(|()| cpus::allowed(None)) else {
            let action = format!("run on CPUs {:?}", self.0);
            let remedy = "give --cores some that `lscpu` lists";
            return Err(Error::new(action, "none of them is available", remedy));
        };
        available.sort_by_key(|cpu| self.0.iter().position(|listed| listed == cpu));
        Ok(available)
    }
}

/// A congestion control.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct CongestionName(pub(super) Congestion);

impl FromStr for CongestionName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse().or_else(|_| choose(text, Congestion::ALL.map(|known| (known.name(), known)))).map(Self)
    }
}

/// The name of a wait policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WaitName(pub WaitPolicy);

impl FromStr for WaitName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        choose(text, WaitPolicy::ALL.map(|policy| (policy.name(), policy))).map(Self)
    }
}

/// A mode of XDP, or none for the best that is safe.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct XdpModeName(pub(crate) Option<XdpMode>);

impl FromStr for XdpModeName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        use XdpMode::{Driver, Generic, ZeroCopy};
        choose(
            text,
            [
                ("auto", None),
                ("driver", Some(Driver)),
                ("generic", Some(Generic)),
                ("zero-copy", Some(ZeroCopy)),
            ],
        )
        .map(Self)
    }
}

/// How long open connections are given to finish.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DrainTime(pub Duration);

impl FromStr for DrainTime {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const DAY: Duration = Duration::from_secs(24 * 60 * 60);
        let time = humantime::parse_duration(text.trim()).ok().filter(|&time| time <= DAY);
        Ok(Self(time.ok_or("give a time of up to a day with its unit, like 0s, 30s or 2min")?))
    }
}

/// Where the metrics are served. A port alone is on the loopback address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MetricsAddress(pub SocketAddr);

impl FromStr for MetricsAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let port = text.trim().parse().map(|port: u16| (Ipv4Addr::LOCALHOST, port).into());
        let address = port.or_else(|_| text.trim().parse());
        let advice = "give a port, or an address and a port like 127.0.0.1:9100 or [::]:9100";
        Ok(Self(address.map_err(|_| advice)?))
    }
}

/// The least level of what is logged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LogLevel(pub(super) Level);

impl FromStr for LogLevel {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let levels =
            [("error", Level::ERROR), ("warn", Level::WARN), ("info", Level::INFO), ("debug", Level::DEBUG)];
        choose(text, levels).map(Self)
    }
}
