//! The service's settings. Each is a key of its configuration file and, but for the tables, a flag
//! of `tasio serve`.

mod clashes;
mod effective;
mod file;
mod policy;
mod scaling;
mod values;
mod warnings;

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU8;
use std::time::Duration;

use clap::Args;
use rustix::process::{Resource, geteuid, getrlimit};
use serde::Deserialize;
use tasio_nic::{Device, Xdp, XdpAttachment, XdpMode};
use tasio_slowpath::{Capacity, Scaling};
use tasio_spin::WaitPolicy;
use tracing::Level;

use self::file::{joined, many, one};
use self::policy::{LimitKeys, RuleKeys};
pub(crate) use self::scaling::{Background, PolicyName, ScalingKeys};
use self::values::{Cidr, CongestionName, ControlInterval, Cores, Gateway, LogLevel, XdpModeName};
pub use self::values::{DeviceName, DrainTime, MetricsAddress, WaitName};

/// How long open connections are given to finish when the service is asked to stop.
const DRAIN: Duration = Duration::from_secs(5);

/// The descriptors and mappings that are charged to no user: the service's own, and a message's worth.
const KEPT_BACK: u64 = 512;

/// The settings. The comment on each flag is its text in `tasio serve --help`.
#[derive(Clone, Debug, Default, PartialEq, Args, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Config {
    /// xdp:IFACE, dpdk:DEVICE, or link:PATH to another service; without one, only this host's programs are joined
    #[arg(long)]
    #[serde(deserialize_with = "one")]
    pub device: Option<DeviceName>,
    /// auto, driver, generic or zero-copy; auto takes driver if it can, and otherwise generic [default: auto]
    #[arg(long, value_name = "MODE")]
    #[serde(alias = "xdp_mode", deserialize_with = "one")]
    xdp_mode: Option<XdpModeName>,
    /// An address that the service owns; without any, xdp shares the host's
    #[arg(long, value_name = "CIDR")]
    #[serde(deserialize_with = "many")]
    pub(crate) ip: Vec<Cidr>,
    /// The router for addresses given with --ip; one for each family
    #[arg(long, value_name = "IP")]
    #[serde(deserialize_with = "many")]
    gateway: Vec<Gateway>,
    /// cubic, reno, dctcp, dctcp-rate or timely, for sockets that choose none [default: cubic]
    #[arg(long, value_name = "NAME")]
    #[serde(deserialize_with = "one")]
    congestion: Option<CongestionName>,
    /// How often dctcp-rate and timely set a rate, such as 200us [default: two round trips]
    #[arg(long, value_name = "TIME")]
    #[serde(alias = "control_interval", deserialize_with = "joined")]
    control_interval: Option<ControlInterval>,
    /// The CPUs that the service may use, such as 0,2-3. With a device, it takes as many as the load needs
    #[arg(long, value_name = "LIST")]
    #[serde(deserialize_with = "joined")]
    pub(crate) cores: Option<Cores>,
    /// When each of them is used, and what becomes of the others.
    #[arg(skip)]
    pub(crate) scaling: ScalingKeys,
    /// For tests: runs this many fast-path threads, and moves the device's queues among them without pause.
    #[arg(long, hide = true, value_name = "THREADS", requires = "cores")]
    #[serde(skip)]
    pub(crate) shuffle_queues: Option<NonZeroU8>,
    /// auto spins while that pays, poll never sleeps, and sleep never spins [default: auto]
    #[arg(long, value_name = "POLICY")]
    #[serde(deserialize_with = "one")]
    wait: Option<WaitName>,
    /// Sends same-host connections through the fast path too
    #[arg(long)]
    #[serde(alias = "no_splice", deserialize_with = "file::switch")]
    pub no_splice: bool,
    /// How long open connections have to finish after SIGTERM [default: 5s]
    #[arg(long, value_name = "TIME")]
    #[serde(deserialize_with = "joined")]
    pub(crate) drain: Option<DrainTime>,
    /// Serves Prometheus metrics at /metrics here; a port alone is on 127.0.0.1
    #[arg(long, value_name = "[IP:]PORT")]
    #[serde(deserialize_with = "joined")]
    pub metrics: Option<MetricsAddress>,
    /// error, warn, info or debug [default: info]
    #[arg(long, value_name = "LEVEL")]
    #[serde(deserialize_with = "joined")]
    pub(crate) log: Option<LogLevel>,
    /// Which connections are allowed.
    #[arg(skip)]
    rule: Vec<RuleKeys>,
    /// How much each user may have.
    #[arg(skip)]
    limits: LimitKeys,
    /// What differs from that for particular users.
    #[arg(skip)]
    #[serde(deserialize_with = "policy::by_user")]
    users: BTreeMap<u32, LimitKeys>,
}

impl Config {
    /// These settings, with those of `flags` in place of any that it has.
    fn under(self, flags: Self) -> Self {
        Self {
            device: flags.device.or(self.device),
            xdp_mode: flags.xdp_mode.or(self.xdp_mode),
            ip: if flags.ip.is_empty() { self.ip } else { flags.ip },
            gateway: if flags.gateway.is_empty() { self.gateway } else { flags.gateway },
            congestion: flags.congestion.or(self.congestion),
            control_interval: flags.control_interval.or(self.control_interval),
            cores: flags.cores.or(self.cores),
            shuffle_queues: flags.shuffle_queues,
            wait: flags.wait.or(self.wait),
            no_splice: flags.no_splice || self.no_splice,
            drain: flags.drain.or(self.drain),
            metrics: flags.metrics.or(self.metrics),
            log: flags.log.or(self.log),
            ..self
        }
    }

    /// The slow path's share of the settings.
    pub(crate) fn for_slow_path(
        &self,
        device: Option<&dyn Device>,
        scaling: Option<Scaling>,
        secret: [u8; 16],
    ) -> tasio_slowpath::Config {
        let default = tasio_slowpath::Config::default();
        tasio_slowpath::Config {
            mac: device.map_or(default.mac, |device| device.mac()),
            mtu: device.and_then(|device| device.mtu().try_into().ok()).unwrap_or(default.mtu),
            addresses: self.ip.iter().map(|owned| owned.0).collect(),
            gateways: self.gateway.iter().map(|gateway| gateway.0).collect(),
            splice: !self.no_splice,
            congestion: self.congestion.unwrap_or_default().0,
            control_interval: self.control_interval.map(|interval| interval.0),
            policy: self.policy(),
            capacity: Capacity::new(descriptors_to_spare()),
            buffer_memory: crate::memory::for_buffers().unwrap_or(default.buffer_memory),
            scaling,
            owner: geteuid().as_raw(),
            secret,
        }
    }

    pub(crate) fn xdp_mode(&self) -> Option<XdpMode> {
        self.xdp_mode?.0
    }

    /// Attaches to the `xdp` device for a moment, if one is named.
    pub fn try_attaching(&self) -> Option<Result<XdpAttachment, crate::Error>> {
        let Some(DeviceName::Xdp(interface)) = &self.device else { return None };
        Xdp::open(interface, self.xdp_mode()).map(|device| device.attachment().cloned()).transpose()
    }

    pub(crate) fn drain_time(&self) -> Duration {
        self.drain.map_or(DRAIN, |time| time.0)
    }

    /// Whether the service would share the kernel's addresses on a device.
    pub fn shares_addresses(&self) -> bool {
        matches!(self.device, Some(DeviceName::Xdp(_))) && self.ip.is_empty()
    }

    /// How the service's threads wait for work.
    pub fn wait_policy(&self) -> WaitPolicy {
        self.wait.map(|name| name.0).unwrap_or_default()
    }

    /// The least level of what is logged.
    pub fn log_level(&self) -> Level {
        self.log.map_or(Level::INFO, |level| level.0)
    }

    /// Takes the keys that can change while the service runs, and names those that differ and cannot.
    pub(crate) fn adopt(&mut self, new: Self) -> Vec<String> {
        let wanted = new.effective();
        (self.rule, self.limits, self.users, self.drain) = (new.rule, new.limits, new.users, new.drain);
        let kept = self.effective();
        let keys: BTreeSet<_> = wanted.keys().chain(kept.keys()).collect();
        keys.into_iter().filter(|&key| wanted.get(key) != kept.get(key)).cloned().collect()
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

#[cfg(test)]
mod tests {
    use super::*;

    pub(super) fn read(text: &str) -> Result<Config, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        Config::load(Some(file.path()), Config::default()).map_err(|error| error.to_string())
    }

    #[test]
    fn a_file_says_what_the_flags_would_however_it_was_saved() {
        let expected = Config {
            device: Some("xdp:eth0".parse().unwrap()),
            ip: vec!["10.0.0.1/24".parse().unwrap()],
            cores: Some("0,2,3".parse().unwrap()),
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
            read(&text).map(drop)
        };
        assert_eq!([check("['10.0.0.254', 'fe80::1']"), check("'fd00::2'")], [Ok(()), Ok(())]);
        for (gateways, clue) in [
            ("'10.0.1.1'", "no --ip"),
            ("'fd01::1'", "no --ip"),
            ("'10.0.0.1'", "own address"),
            ("['10.0.0.2', '10.0.0.3']", "another"),
        ] {
            assert!(check(gateways).is_err_and(|error| error.contains(clue) && error.contains("line 3")));
        }
    }

    #[test]
    fn the_effective_settings_read_back_as_the_same() {
        let text = "device = 'link:a \"b'\nip = ['10.0.0.1/24', 'fd00::1/64']\ngateway = '10.0.0.9'\ncores = '0,2-3'\n\
            control-interval = '200us'\nmetrics = 9100\ndrain = '1m 30s'\nscaling.policy = 'consolidation'\n\
            scaling.background = 'batch'\n[[rule]]\naction = 'deny'\nport = [1, '5-9']\npeer = '10.0.0.0/8'\n\
            direction = 'in'\nuser = 7\n[limits]\nmemory = '64 KiB'\n[users.7]\nbandwidth = '10mbit'";
        let given = read(text).unwrap();
        let shown = given.effective().to_string();
        for line in
            ["congestion = \"cubic\"", "memory = 65536", "bandwidth = \"1250000 B/s\"", "add-below = 0.2"]
        {
            assert!(shown.lines().any(|found| found == line), "{line} is not in:\n{shown}");
        }
        let again = read(&shown).unwrap();
        assert_eq!((again.policy(), again.effective()), (given.policy(), given.effective()));
    }

    #[test]
    fn a_reload_takes_the_policy_and_names_the_keys_that_must_wait() {
        let mut running = read("cores = 0").unwrap();
        let new = read("no-splice = true\ncongestion = 'cubic'\nlimits.connections = 5").unwrap();
        assert_eq!(running.adopt(new), ["cores", "no-splice", "scaling"]);
        assert_eq!((running.policy().limits.connections, running.no_splice), (Some(5), false));
    }

    #[test]
    fn a_mistake_is_one_line_that_names_its_place() {
        for (text, clue) in [
            ("\ndevise = 'x'", "the nearest is `device`"),
            ("[limits]\nmemmory = 1", "the nearest is `memory`"),
            ("\ndevice = 'xpd:eth0'", "the nearest is `xdp:eth0`"),
            ("\ndevice = 'eth0'", "the nearest is `xdp:eth0`"),
            ("\ncongestion = 'dctpc'", "the nearest is `dctcp`"),
            ("\nxdp-mode = 'zerocopy'", "the nearest is `zero-copy`"),
            ("device = 'xdp:eth0'\nxdp-mode = 'zero-copy'", "--ip"),
            ("\nxdp-mode = 'driver'", "xdp:IFACE"),
            ("\n[rule]\naction = 'deny'", "write [[rule]]"),
            ("\nlog = 'warning'", "the nearest is `warn`"),
            ("\nno-splice = 'ture'", "the nearest is `true`"),
            ("[[rule]]\naction = 'alow'", "the nearest is `allow`"),
            ("[limits]\nmemory = 64K", "quote"),
            ("\ndevice = 'link:x'", "--ip"),
            ("\nmetrics = 'localhost'", "127.0.0.1:9100"),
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
