//! The service's settings. Each is a key of its configuration file and, but for the tables, a flag
//! of `tasio serve`.

mod policy;
mod scaling;

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::net::IpAddr;
use std::num::NonZeroU8;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use ipnet::IpNet;
use rustix::process::{Resource, geteuid, getrlimit};
use rustix::thread::CpuSet;
use serde::Deserialize;
use serde::de::{self, Deserializer};
use tasio_nic::Device;
use tasio_queues::Congestion;
use tasio_slowpath::{Capacity, OwnedAddress, Scaling};

use crate::{Error, cpus};
pub use policy::{LimitKeys, RuleKeys};
pub use scaling::ScalingKeys;
pub(crate) use scaling::{Background, Policy};

/// The descriptors and mappings that are charged to no user: the service's own, and a message's worth.
const KEPT_BACK: u64 = 512;

/// The settings.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Config {
    /// The device. With none, the service joins programs on this host only.
    #[serde(deserialize_with = "one")]
    pub device: Option<DeviceName>,
    /// The addresses that the service owns.
    #[serde(deserialize_with = "many")]
    pub ip: Vec<Cidr>,
    /// The routers through which they reach other networks.
    #[serde(deserialize_with = "many")]
    pub gateway: Vec<Gateway>,
    /// The congestion control of a socket that chooses none.
    #[serde(deserialize_with = "one")]
    pub congestion: Option<Congestion>,
    /// How often a rate is set anew.
    #[serde(alias = "control_interval", deserialize_with = "joined")]
    pub control_interval: Option<ControlInterval>,
    /// The CPUs that it may use.
    #[serde(deserialize_with = "joined")]
    pub cores: Option<Cores>,
    /// When each of them is used, and what becomes of the others.
    pub scaling: ScalingKeys,
    /// For tests: this many threads, among which flow groups move without pause.
    #[serde(skip)]
    pub shuffle_groups: Option<NonZeroU8>,
    /// Whether same-host connections go through the fast path too.
    #[serde(alias = "no_splice")]
    pub no_splice: bool,
    /// Which connections are allowed.
    pub rule: Vec<RuleKeys>,
    /// How much each user may have.
    pub limits: LimitKeys,
    /// What differs from that for particular users.
    #[serde(deserialize_with = "policy::by_user")]
    pub users: BTreeMap<u32, LimitKeys>,
}

impl Config {
    /// Reads a TOML file.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let action = format!("read {}", path.display());
        let bytes = std::fs::read(path)
            .map_err(|error| Error::new(&action, error, "check the path given to --config"))?;
        let text = String::from_utf8(bytes)
            .map_err(|_| Error::new(&action, "it is not UTF-8", "save it as UTF-8"))?;
        toml::from_str(&text).map_err(|error| {
            let line = error.span().map_or(1, |span| text[..span.start].matches('\n').count() + 1);
            let cause = format!("line {line}: {}", error.message().replace('\n', ", "));
            Error::new(action, cause, "`tasio serve --help` lists the keys")
        })
    }

    /// The slow path's share of the settings.
    pub(crate) fn for_slow_path(
        &self,
        device: Option<&dyn Device>,
        scaling: Option<Scaling>,
        secret: [u8; 16],
    ) -> Result<tasio_slowpath::Config, Error> {
        let default = tasio_slowpath::Config::default();
        Ok(tasio_slowpath::Config {
            mac: device.map_or(default.mac, |device| device.mac()),
            mtu: device.and_then(|device| device.mtu().try_into().ok()).unwrap_or(default.mtu),
            addresses: self.ip.iter().map(|owned| owned.0).collect(),
            gateways: self.gateway.iter().map(|gateway| gateway.0).collect(),
            splice: !self.no_splice,
            congestion: self.congestion.unwrap_or_default(),
            control_interval: self.control_interval.map(|interval| interval.0),
            policy: self.policy(),
            capacity: Capacity::new(descriptors_to_spare()),
            scaling,
            owner: geteuid().as_raw(),
            secret,
        })
    }

    fn policy(&self) -> tasio_slowpath::Policy {
        policy::assemble(&self.rule, self.limits, &self.users)
    }

    /// Checks that the settings go together.
    pub(crate) fn check(&self) -> Result<(), Error> {
        self.scaling.policy().and(self.scaling.thresholds(NonZeroU8::MIN))?;
        if self.cores.is_none() && self.scaling != ScalingKeys::default() {
            return Err(Error::new("use [scaling]", "the service has no CPUs of its own", "add --cores"));
        }
        match (&self.device, self.ip.first()) {
            (Some(link @ DeviceName::Link(_)), None) => Err(Error::new(
                format!("use {link}"),
                "a link has no address of its own",
                "add one, as in --ip 10.0.0.1/24",
            )),
            (Some(dpdk @ DeviceName::Dpdk(_)), None) => Err(Error::new(
                format!("use {dpdk}"),
                "DPDK cannot share the kernel's addresses",
                "add one, as in --ip 10.0.0.1/24",
            )),
            (None, Some(ip)) => {
                Err(Error::new(format!("own {ip}"), "there is no device to reach it by", "add --device"))
            }
            _ => self.gateway.iter().try_for_each(|gateway| self.check_gateway(gateway.0)),
        }
    }

    fn check_gateway(&self, gateway: IpAddr) -> Result<(), Error> {
        let fail = |cause, remedy| Err(Error::new(format!("use the gateway {gateway}"), cause, remedy));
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
            Ok(())
        }
    }
}

/// How many descriptors the service can hold for clients. Many have a mapping too, and a process that
/// has run out of those cannot even allocate.
fn descriptors_to_spare() -> u64 {
    let mappings = std::fs::read_to_string("/proc/sys/vm/max_map_count").ok();
    let mappings = mappings.and_then(|text| text.trim().parse().ok()).unwrap_or(65_530);
    let most = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(mappings);
    most - KEPT_BACK.min(most / 2)
}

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
        match text.trim().split_once(':').filter(|(_, name)| !name.is_empty()) {
            Some(("xdp", interface)) => Ok(Self::Xdp(interface.into())),
            Some(("link", path)) => Ok(Self::Link(path.into())),
            Some(("dpdk", device)) if cfg!(feature = "dpdk") => Ok(Self::Dpdk(device.into())),
            Some(("dpdk", _)) => {
                Err("this build has no DPDK: build with `--features dpdk`, or use xdp:IFACE".into())
            }
            _ => Err("a device is xdp:IFACE, dpdk:DEVICE or link:PATH".into()),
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
pub struct Cidr(pub(crate) OwnedAddress);

impl FromStr for Cidr {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parts = text
            .trim()
            .split_once('/')
            .and_then(|(ip, prefix)| IpNet::new(host(ip)?, prefix.parse().ok()?).ok());
        let net =
            parts.ok_or("give a host's address and its prefix length, like 10.0.0.1/24 or fd00::1/64")?;
        Ok(Self(OwnedAddress { ip: net.addr(), prefix: net.prefix_len() }))
    }
}

impl Cidr {
    fn net(self) -> IpNet {
        IpNet::new_assert(self.0.ip, self.0.prefix)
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

impl Display for Cidr {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/{}", self.0.ip, self.0.prefix)
    }
}

/// A router's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gateway(IpAddr);

impl FromStr for Gateway {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(Self(host(text).ok_or("give a router's address, like 10.0.0.254 or fe80::1")?))
    }
}

/// The time between two settings of a flow's rate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ControlInterval(Duration);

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
pub struct Cores(Vec<usize>);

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
        let mut available =
            cpus::confine(None, &self.0).and_then(|()| cpus::allowed(None)).map_err(|_| {
                Error::new(
                    format!("run on CPUs {:?}", self.0),
                    "none of them is available",
                    "give --cores some that `lscpu` lists",
                )
            })?;
        available.sort_by_key(|cpu| self.0.iter().position(|listed| listed == cpu));
        Ok(available)
    }
}

/// A value's items as they would be typed in flags: a list gives several, and a number is its digits.
fn words<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    let word = |value: toml::Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    Ok(match toml::Value::deserialize(input)? {
        toml::Value::Array(items) => items.into_iter().map(word).collect(),
        value => vec![word(value)],
    })
}

fn parse<T: FromStr<Err = String>, E: de::Error>(word: &str) -> Result<T, E> {
    word.parse().map_err(|advice| E::custom(format!("invalid value '{word}': {advice}")))
}

fn one<'de, D: Deserializer<'de>, T: FromStr<Err = String>>(input: D) -> Result<Option<T>, D::Error> {
    parse(&String::deserialize(input)?).map(Some)
}

fn many<'de, D: Deserializer<'de>, T: FromStr<Err = String>>(input: D) -> Result<Vec<T>, D::Error> {
    words(input)?.iter().map(|word| parse(word)).collect()
}

fn joined<'de, D: Deserializer<'de>, T: FromStr<Err = String>>(input: D) -> Result<Option<T>, D::Error> {
    parse(&words(input)?.join(",")).map(Some)
}

#[cfg(test)]
mod tests {
    use super::*;

    pub(super) fn read(text: &str) -> Result<Config, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        Config::read(file.path()).map_err(|error| error.to_string())
    }

    #[test]
    fn a_file_says_what_the_flags_would_however_it_was_saved() {
        let expected = Config {
            device: Some("xdp:eth0".parse().unwrap()),
            ip: vec!["10.0.0.1/24".parse().unwrap()],
            cores: Some(Cores(vec![0, 2, 3])),
            no_splice: true,
            ..Config::default()
        };
        let plain = "device = 'xdp:eth0'\nip = ['10.0.0.1/24']\ncores = '0,2-3'\nno-splice = true\n";
        let other =
            "\u{feff}device = 'xdp:eth0'\r\nip = '10.0.0.1/24'\r\ncores = [0, '2-3']\r\nno_splice = true";
        assert_eq!([read(plain), read(other)], [Ok(expected.clone()), Ok(expected)]);
    }

    #[test]
    fn a_gateway_must_be_the_only_one_of_its_family_and_on_the_link() {
        let check = |gateways: &str| {
            let text = format!("device = 'link:x'\nip = ['10.0.0.1/24', 'fd00::1/64']\ngateway = {gateways}");
            read(&text).unwrap().check().map_err(|error| error.to_string())
        };
        assert_eq!([check("['10.0.0.254', 'fe80::1']"), check("'fd00::2'")], [Ok(()), Ok(())]);
        for (gateways, clue) in [
            ("'10.0.1.1'", "no --ip"),
            ("'fd01::1'", "no --ip"),
            ("'10.0.0.1'", "own address"),
            ("['10.0.0.2', '10.0.0.3']", "another"),
        ] {
            assert!(check(gateways).unwrap_err().contains(clue), "{gateways}");
        }
    }

    #[test]
    fn a_mistake_is_one_line_that_names_its_place() {
        for (text, clue) in [
            ("\ndevise = 'x'", "`device`"),
            ("\nip = '10.0.0.1'", "like 10.0.0.1/24"),
            ("\ncores = '3-1'", "0,2-3"),
            ("\nip = 'fd00::1/129'", "fd00::1/64"),
            ("\ncongestion = 'bbr'", "cubic"),
            ("\ncontrol-interval = 200", "200us"),
            ("\ncontrol-interval = '2s'", "10us to 1s"),
        ] {
            let error = read(text).unwrap_err();
            assert!(error.contains("line 2") && error.contains(clue) && !error.contains('\n'), "{error}");
        }
    }
}
