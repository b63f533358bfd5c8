//! The settings as the service understands them, defaults included, in a form that reads back the same.

use std::num::NonZeroU8;
use std::time::Duration;

use tasio_slowpath::{Direction, Limits, Rule, Scaling};
use toml::{Table, Value};

use super::{Background, Config, PolicyName};

/// A table of the keys that have a value.
fn table<const N: usize>(keys: [(&str, Option<Value>); N]) -> Table {
    keys.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect()
}

fn text(value: impl ToString) -> Option<Value> {
    Some(value.to_string().into())
}

fn time(time: Duration) -> Option<Value> {
    text(humantime::format_duration(time))
}

fn list<T: Into<Value>>(items: impl Iterator<Item = T>) -> Option<Value> {
    Some(Vec::from_iter(items)).filter(|items| !items.is_empty()).map(Value::from)
}

fn number(number: u64) -> Value {
    i64::try_from(number).map_or_else(|_| number.to_string().into(), Value::from)
}

fn rule(rule: &Rule) -> Table {
    let ports = rule.ports.iter().map(|ports| match (*ports.start(), *ports.end()) {
        (first, last) if first == last => number(first.into()),
        (first, last) => format!("{first}-{last}").into(),
    });
    table([
        ("action", text(if rule.allows { "allow" } else { "deny" })),
        ("direction", rule.direction.and_then(|way| text(if way == Direction::In { "in" } else { "out" }))),
        ("peer", list(rule.peers.iter().map(ToString::to_string))),
        ("port", list(ports)),
        ("user", list(rule.users.iter().copied())),
    ])
}

fn limits(limits: &Limits) -> Value {
    let or_unlimited = |limit: Option<Value>| limit.or(text("unlimited"));
    Value::Table(table([
        ("bandwidth", or_unlimited(limits.bandwidth.and_then(|rate| text(format!("{rate} B/s"))))),
        ("connections", or_unlimited(limits.connections.map(number))),
        ("memory", or_unlimited(limits.memory.map(number))),
    ]))
}

impl Config {
    /// Every key that is in effect.
    pub fn effective(&self) -> Table {
        let policy = self.policy();
        let users: Table = policy.users.iter().map(|(user, own)| (user.to_string(), limits(own))).collect();
        let cpus = self.cores.as_ref().map(|cores| Vec::from_iter(cores.0.iter().map(ToString::to_string)));
        table([
            ("device", self.device.as_ref().and_then(text)),
            ("xdp-mode", self.xdp_mode().and_then(text)),
            ("ip", list(self.ip.iter().map(|cidr| cidr.0.to_string()))),
            ("gateway", list(self.gateway.iter().map(|gateway| gateway.0.to_string()))),
            ("congestion", text(self.congestion.unwrap_or_default().0.name())),
            ("control-interval", self.control_interval.and_then(|interval| time(interval.0))),
            ("cores", cpus.and_then(|cpus| text(cpus.join(",")))),
            ("wait", text(self.wait_policy().name())),
            ("no-splice", Some(self.no_splice.into())),
            ("drain", time(self.drain_time())),
            ("metrics", self.metrics.and_then(|address| text(address.0))),
            ("log", text(self.log_level().as_str().to_lowercase())),
            ("scaling", self.cores.as_ref().map(|_| self.effective_scaling().into())),
            ("rule", list(policy.rules.iter().map(rule))),
            ("limits", Some(limits(&policy.limits))),
            ("users", (!users.is_empty()).then(|| users.into())),
        ])
    }

    fn effective_scaling(&self) -> Table {
        let Scaling { add_below, remove_above, delay, .. } = self.scaling.thresholds(NonZeroU8::MIN, 0);
        let policy = self.scaling.policy.map(|policy| match policy {
            PolicyName::Energy => "energy".into(),
            PolicyName::Consolidation => "consolidation".into(),
        });
        let background = self.scaling.background.as_ref().and_then(|job| match job {
            Background::Cgroup(path) => text(path.display()),
            Background::Process(pid) => Some(pid.as_raw_pid().into()),
        });
        table([
            ("add-below", Some(add_below.into())),
            ("remove-above", Some(remove_above.into())),
            ("delay", time(delay)),
            ("policy", policy),
            ("background", background),
        ])
    }
}
