//! The rules and the limits, as the configuration file has them.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::num::NonZeroU64;
use std::ops::RangeInclusive;
use std::str::FromStr;

use ipnet::IpNet;
use serde::Deserialize;
use serde::de::{self, Deserializer};
use tasio_slowpath::{Direction, Limits, Policy, Rule};

use super::Config;
use super::file::{choose, joined, parse, required, words};

/// One `[[rule]]`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RuleKeys {
    #[serde(deserialize_with = "required")]
    action: Action,
    #[serde(default, deserialize_with = "joined")]
    direction: Option<Way>,
    #[serde(default, deserialize_with = "some")]
    peer: Vec<Peer>,
    #[serde(default, deserialize_with = "some")]
    port: Vec<Ports>,
    #[serde(default, deserialize_with = "some")]
    user: Vec<User>,
}

/// `[limits]`, or one user's table.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct LimitKeys {
    #[serde(deserialize_with = "joined")]
    bandwidth: Option<Bandwidth>,
    #[serde(deserialize_with = "joined")]
    connections: Option<Count>,
    #[serde(deserialize_with = "joined")]
    memory: Option<Memory>,
}

impl LimitKeys {
    fn over(&self, usual: Limits) -> Limits {
        Limits {
            bandwidth: self.bandwidth.as_ref().map_or(usual.bandwidth, |given| given.0),
            connections: self.connections.as_ref().map_or(usual.connections, |given| given.0),
            memory: self.memory.as_ref().map_or(usual.memory, |given| given.0),
        }
    }
}

impl Config {
    pub(crate) fn policy(&self) -> Policy {
        let rule = |keys: &RuleKeys| Rule {
            allows: keys.action.0,
            direction: keys.direction.as_ref().map(|way| way.0),
            peers: keys.peer.iter().map(|peer| peer.0).collect(),
            ports: keys.port.iter().map(|ports| ports.0.clone()).collect(),
            users: keys.user.iter().map(|user| user.0).collect(),
        };
        let limits = self.limits.over(Limits::default());
        let users = self.users.iter().map(|(&user, own)| (user, own.over(limits))).collect();
        Policy { rules: self.rule.iter().map(rule).collect(), limits, users }
    }
}

/// Reads `[users.NAME]` tables.
pub(super) fn by_user<'de, D: Deserializer<'de>>(input: D) -> Result<BTreeMap<u32, LimitKeys>, D::Error> {
    let mut users = BTreeMap::new();
    for (name, limits) in BTreeMap::<String, LimitKeys>::deserialize(input)? {
        let User(user) = parse(&name)?;
        if users.insert(user, limits).is_some() {
            return Err(de::Error::custom(format!("user {user} has two tables, one of them as '{name}'")));
        }
    }
    Ok(users)
}

/// A condition's values. An empty list could be meant to match everything or nothing.
fn some<'de, D: Deserializer<'de>, T: FromStr<Err = String>>(input: D) -> Result<Vec<T>, D::Error> {
    let words = words(input)?;
    if words.is_empty() {
        return Err(de::Error::custom("the list is empty: leave the key out to match everything"));
    }
    words.iter().flat_map(|word| word.split(',')).map(parse).collect()
}

/// Declares a value, and how its trimmed text is read: with the advice for a mistake, unless `read` gives that.
macro_rules! value {
    ($name:ident($inner:ty), $read:expr $(, $advice:literal)?) => {
        #[derive(Clone, Debug, PartialEq, Eq)]
        struct $name($inner);

        impl FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                Ok(Self($read(text.trim())$(.ok_or($advice))??))
            }
        }
    };
}

value!(Action(bool), |text| choose(text, [("allow", true), ("deny", false)]));
value!(Way(Direction), |text| choose(text, [("in", Direction::In), ("out", Direction::Out)]));
value!(Peer(IpNet), network, "give an address or a network, like 10.0.0.7, 10.0.0.0/8 or fd00::/64");
value!(Ports(RangeInclusive<u16>), ports, "give a port or a range, like 443 or \"8000-8099\"");
value!(User(u32), user, "there is no such user: give a name that `id` knows, or a number");
value!(
    Bandwidth(Option<NonZeroU64>),
    |text| limit(text, bytes_per_second),
    "give a rate of 8kbit or more with its unit, like \"10mbit\" or \"2 MB/s\", or \"unlimited\""
);
value!(
    Count(Option<u64>),
    |text| limit(text, |text| parse_size::parse_size(text).ok()),
    "give a number, like 1000, or \"unlimited\""
);
value!(
    Memory(Option<u64>),
    |text| limit(text, |text| parse_size::Config::new().with_binary().parse_size(text).ok()),
    "give a size, like \"512M\" or \"2 GiB\", or \"unlimited\""
);

/// Peers are matched in their canonical form, so a mapped IPv4 network is turned into that.
fn network(text: &str) -> Option<IpNet> {
    let (ip, prefix) = text.split_once('/').map_or((text, None), |(ip, prefix)| (ip, Some(prefix)));
    let ip: IpAddr = ip.parse().ok()?;
    let net = prefix.map_or(Some(ip.into()), |prefix| IpNet::new(ip, prefix.parse().ok()?).ok())?;
    let canonical = ip.to_canonical();
    if canonical == ip { Some(net) } else { IpNet::new(canonical, net.prefix_len().checked_sub(96)?).ok() }
}

fn ports(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some(first.trim().parse().ok()?..=last.trim().parse().ok()?).filter(|range| !range.is_empty())
}

fn user(text: &str) -> Option<u32> {
    text.parse().ok().or_else(|| uzers::get_user_by_name(text).map(|user| user.uid()))
}

fn limit<T>(text: &str, read: impl Fn(&str) -> Option<T>) -> Option<Option<T>> {
    if text.eq_ignore_ascii_case("unlimited") { Some(None) } else { read(text).map(Some) }
}

/// `mbps` is refused: it means bytes to `tc`, and bits to nearly everyone else.
fn bytes_per_second(text: &str) -> Option<NonZeroU64> {
    let in_bits =
        ["bit/s", "bits/s", "bit", "bits", "b/s"].into_iter().find_map(|unit| text.strip_suffix(unit));
    let in_bits =
        in_bits.or_else(|| text.strip_suffix("bps").filter(|rest| rest.ends_with(char::is_uppercase)));
    let amount = |text: &str| parse_size::parse_size(text.trim()).ok();
    let bytes = match in_bits {
        Some(bits) => amount(bits)? / 8,
        None => amount(text.strip_suffix("B/s")?)?,
    };
    // Any slower, and a peer would wait so long between two segments that it might give up.
    NonZeroU64::new(bytes).filter(|bytes| bytes.get() >= 1000)
}

#[cfg(test)]
mod tests {
    use super::super::tests::read;
    use super::*;

    #[test]
    fn rules_keep_their_order_and_users_inherit_what_they_do_not_set() {
        let config = read(
            "[[rule]]\naction = 'allow'\ndirection = 'in'\npeer = ['10.0.0.0/8', 'fd00::1', '::ffff:10.1.0.0/112']\n\
             port = [22, '80, 8000-8099']\nuser = 'root'\n[[rule]]\naction = 'Deny'\n\
             [limits]\nbandwidth = '8mbit'\nconnections = 5\n\
             [users.root]\nbandwidth = 'unlimited'\n[users.1234]\nmemory = '1M'",
        );
        let first = Rule {
            allows: true,
            direction: Some(Direction::In),
            peers: ["10.0.0.0/8", "fd00::1/128", "10.1.0.0/16"].map(|net| net.parse().unwrap()).into(),
            ports: vec![22..=22, 80..=80, 8000..=8099],
            users: vec![0],
        };
        let limits = Limits { bandwidth: NonZeroU64::new(1_000_000), connections: Some(5), memory: None };
        let users =
            [(0, Limits { bandwidth: None, ..limits }), (1234, Limits { memory: Some(1 << 20), ..limits })];
        let expected = Policy { rules: vec![first, Rule::default()], limits, users: users.into() };
        assert_eq!(config.unwrap().policy(), expected);
    }

    #[test]
    fn amounts_are_read_in_their_usual_spellings() {
        for size in ["64K", "64k", "64 KiB", "64KB", "65536", "0.0625M"] {
            assert_eq!(size.parse(), Ok(Memory(Some(65_536))), "{size}");
        }
        for rate in ["10mbit", "10 Mbit/s", "10Mbps", "10 Mb/s", "0.01gbit", "1.25 MB/s", "1250000 B/s"] {
            assert_eq!(rate.parse(), Ok(Bandwidth(NonZeroU64::new(1_250_000))), "{rate}");
        }
        assert_eq!("1 MiB/s".parse(), Ok(Bandwidth(NonZeroU64::new(1 << 20))));
        assert_eq!("64K".parse(), Ok(Count(Some(64_000))));
    }

    #[test]
    fn what_could_be_misread_is_refused_with_its_line() {
        for (text, clue) in [
            ("[limits]\nbandwidth = 1000000", "with its unit"),
            ("[limits]\nbandwidth = '10mbps'", "10mbit"),
            ("[limits]\nbandwidth = '0mbit'", "8kbit"),
            ("[limits]\nmemory = '1,5G'", "512M"),
            ("[limits]\nconnections = -1", "unlimited"),
            ("[[rule]]\npeer = []\naction = 'allow'", "empty"),
            ("[[rule]]\npeer = '010.0.0.1'\naction = 'deny'", "10.0.0.0/8"),
            ("[[rule]]\nport = '90-80'\naction = 'deny'", "8000-8099"),
            ("[[rule]]\nports = 80\naction = 'allow'", "`port`"),
            ("[[rule]]\nuser = 'no-such-user'\naction = 'deny'", "no such user"),
            ("\n[[rule]]\nport = 80", "`action`"),
            ("\n[users.root]\n[users.0]", "two tables"),
        ] {
            let error = read(text).unwrap_err();
            assert!(error.contains("line 2") && error.contains(clue), "{error}");
        }
    }
}
