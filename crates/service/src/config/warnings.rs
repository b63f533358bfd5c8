//! Settings that are valid, and cannot do what was meant.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use tasio_queues::ContextMemory;
use tasio_slowpath::{Direction, Rule};

use super::{Config, Cores};

/// What a rule matches in each of its four keys. A value's first part keeps the two families of addresses apart.
type Conditions = [Vec<RangeInclusive<(bool, u128)>>; 4];

fn conditions(rule: &Rule) -> Conditions {
    let numbers = |first: u32, last: u32| (false, first.into())..=(false, last.into());
    let address = |ip: IpAddr| match ip {
        IpAddr::V4(ip) => (false, ip.to_bits().into()),
        IpAddr::V6(ip) => (true, ip.to_bits()),
    };
    let or_all = |given: Vec<_>, all: &[_]| if given.is_empty() { all.to_vec() } else { given };
    let direction = rule.direction.map(|only| u32::from(only == Direction::Out));
    // Nothing connects to port 0.
    let ports = rule.ports.iter().map(|ports| numbers((*ports.start()).max(1).into(), (*ports.end()).into()));
    let peers = rule.peers.iter().map(|net| address(net.network())..=address(net.broadcast()));
    [
        vec![numbers(direction.unwrap_or(0), direction.unwrap_or(1))],
        or_all(rule.users.iter().map(|&user| numbers(user, user)).collect(), &[numbers(0, u32::MAX)]),
        or_all(ports.collect(), &[numbers(1, u16::MAX.into())]),
        or_all(peers.collect(), &[numbers(0, u32::MAX), (true, 0)..=(true, u128::MAX)]),
    ]
}

/// Whether some connection meets `own` from this key on, and none of the `earlier`. If one does, one does that is at the
/// start of one of its ranges, or just past the end of an earlier one.
fn can_match(own: &Conditions, earlier: &[&Conditions], key: usize) -> bool {
    let Some(ranges) = own.get(key) else { return earlier.is_empty() };
    let has =
        |ranges: &[RangeInclusive<_>], value: &(bool, u128)| ranges.iter().any(|range| range.contains(value));
    let ends = earlier.iter().flat_map(|rule| &rule[key]).map(|range| *range.end());
    let past_ends = ends.filter_map(|(family, end)| Some((family, end.checked_add(1)?)));
    ranges.iter().map(|range| *range.start()).chain(past_ends).filter(|value| has(ranges, value)).any(
        |value| {
            can_match(
                own,
                &Vec::from_iter(earlier.iter().copied().filter(|rule| has(&rule[key], &value))),
                key + 1,
            )
        },
    )
}

impl Config {
    /// One line for each setting that is probably a mistake.
    pub fn warnings(&self) -> Vec<String> {
        let (policy, mut warnings) = (self.policy(), Vec::new());
        let rules = Vec::from_iter(policy.rules.iter().map(conditions));
        for (index, own) in rules.iter().enumerate() {
            if !can_match(own, &Vec::from_iter(&rules[..index]), 0) {
                let why = if can_match(own, &[], 0) {
                    "the rules before it decide all of its connections, so move it above them"
                } else {
                    "nothing connects to port 0"
                };
                warnings.push(format!("[[rule]] number {} can never match: {why}", index + 1));
            }
        }
        let least = ContextMemory::touched(1) as u64;
        let own_limits = policy.users.iter().filter(|(_, own)| own.memory != policy.limits.memory);
        let tables = own_limits.map(|(user, own)| (format!("users.{user}"), own));
        for (table, limits) in [("limits".into(), &policy.limits)].into_iter().chain(tables) {
            if let Some(bytes) = limits.memory.filter(|bytes| (1..least).contains(bytes)) {
                warnings.push(format!(
                    "`memory` in [{table}] is {bytes} bytes, and one process needs {} KiB: give a unit, as in \"512M\"",
                    least.div_ceil(1024)
                ));
            }
        }
        warnings.extend(self.cores.as_ref().and_then(missing_cpus));
        warnings
    }
}

fn missing_cpus(cores: &Cores) -> Option<String> {
    let list = std::fs::read_to_string("/sys/devices/system/cpu/online").ok()?;
    let Cores(online) = list.parse().ok()?;
    let mut missing = cores.0.iter().filter(|cpu| !online.contains(cpu));
    let first = missing.next()?;
    let which = match missing.count() {
        0 => format!("CPU {first}, which does"),
        more => format!("CPU {first} and {more} more that do"),
    };
    Some(format!("`cores` names {which} not exist: this host has {}", list.trim()))
}

#[cfg(test)]
mod tests {
    use super::super::tests::read;

    #[test]
    fn a_rule_is_named_if_those_before_it_leave_it_nothing() {
        for (rules, is_dead) in [
            (&["", "port = 80"][..], true),
            (&["port = 80", ""], false),
            (&["port = 0"], true),
            (&["direction = 'in'", "direction = 'out'", "user = 7"], true),
            (&["port = '1-79'", "port = '80-90'", "port = [5, '70-90']"], true),
            (&["port = '1-79'", "port = '81-90'", "port = '70-90'"], false),
            (&["peer = '10.0.0.0/9'", "peer = '10.128.0.0/9'", "peer = '10.1.2.3/8'"], true),
            (&["peer = '0.0.0.0/0'", ""], false),
            (&["peer = '::/0'", "peer = '10.0.0.1'"], false),
            (&["peer = ['0.0.0.0/0', '::/0']", ""], true),
            (&["user = 1\nport = 80", "user = 2\nport = 81", "user = [1, 2]\nport = 80"], false),
        ] {
            let text =
                String::from_iter(rules.iter().map(|keys| format!("[[rule]]\naction = 'deny'\n{keys}\n")));
            let warnings = read(&text).unwrap().warnings();
            let is_last = |line: &String| line.contains(&format!("number {} can never", rules.len()));
            assert_eq!(Vec::from_iter(warnings.iter().map(is_last)), vec![true; is_dead.into()], "{rules:?}");
        }
    }

    #[test]
    fn so_are_a_size_too_small_for_one_process_and_cpus_that_are_not_there() {
        let warnings = read(
            "cores = '0,1020-1022'\nlimits.memory = 512\nusers.7.memory = '1G'\nusers.8.connections = 1",
        );
        let [memory, cores] = &warnings.unwrap().warnings()[..] else { panic!("there are not two warnings") };
        assert!(
            memory.contains("[limits] is 512 bytes") && cores.contains("CPU 1020 and 2 more"),
            "{memory}, {cores}"
        );
    }
}
