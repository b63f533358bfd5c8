//! The interfaces and the firewall, as their own tools show them.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::thread::CapabilitySet;
use serde_json::Value;
use tasio_service::{Config, Xdp, rehearse_takeover};

use super::host::has;
use super::{Finding, fine, note, problem};

/// The output of a tool that succeeds. Debian keeps some off an ordinary user's path.
fn output_of(tool: &str, arguments: &[&str]) -> Option<String> {
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or("/usr/bin:/bin".into()));
    let output = Command::new(tool).args(arguments).env("PATH", path).stdin(Stdio::null()).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into())
}

fn name_of(link: &Value) -> &str {
    link["ifname"].as_str().unwrap_or_default()
}

/// The service's interface, or else those that it could have: Ethernet, up, and no bridge's or bond's port.
pub(super) fn links(used: Option<&str>) -> Option<Vec<Value>> {
    let mut links: Vec<Value> =
        serde_json::from_str(&output_of("ip", &["-json", "-details", "link"])?).ok()?;
    links.retain(|link| match used {
        Some(name) => name_of(link) == name,
        None => link["link_type"] == "ether" && link["operstate"] != "DOWN" && link["master"].is_null(),
    });
    Some(links)
}

fn mode_finding(subject: &str, mode: &str, reason: &str, remedy: Option<&str>) -> Finding {
    let text = format!("{subject} in the {mode} mode, as {reason}");
    remedy.map_or(fine(&text), |remedy| note(&text, remedy))
}

/// Tries the device that a configuration file names, as the service would.
pub(super) fn attachment(file: &Path) -> Finding {
    match Config::load(Some(file), Config::default()).and_then(|config| config.try_attaching().transpose()) {
        Ok(Some(found)) => {
            mode_finding("the device attaches", &found.mode.to_string(), &found.reason, found.remedy)
        }
        Ok(None) => note(format!("{} names no xdp device", file.display()), "add `device = \"xdp:IFACE\"`"),
        Err(error) => problem(error.fault(), error.remedy()),
    }
}

/// `attachment` is what a service on the interface `used` says of its mode.
pub(super) fn xdp(used: Option<&str>, attachment: &Value, links: Option<&[Value]>) -> Vec<Finding> {
    if let Some(interface) = used {
        let [Some(mode), Some(reason), remedy] =
            ["mode", "reason", "remedy"].map(|key| attachment[key].as_str())
        else {
            return vec![problem(
                format!("the service has let go of {interface}"),
                "see why in its log, and restart it",
            )];
        };
        return vec![mode_finding(&format!("the service is attached to {interface}"), mode, reason, remedy)];
    }
    let mut findings = vec![match Xdp::rehearse().map(|()| rehearse_takeover()) {
        Ok(Err(error)) => note(
            format!(
                "TCP_REPAIR is refused ({error}), so connections on the kernel's addresses would stay with the kernel"
            ),
            "give the service CAP_NET_ADMIN, in the user namespace that owns this network",
        ),
        Ok(Ok(())) => fine(
            "the kernel takes the XDP program, an AF_XDP socket and TCP_REPAIR from this user (`--attach` tries the driver too)",
        ),
        Err(error) => note(error.fault(), error.remedy()),
    }];
    for link in links.into_iter().flatten().filter(|link| !link["xdp"].is_null()) {
        let name = name_of(link);
        let remedy = format!("stop whatever loaded it, or run `ip link set {name} xdp off`");
        findings.push(note(format!("{name} has an XDP program already, and room for no other"), remedy));
    }
    findings
}

pub(super) fn offloads(links: Option<&[Value]>) -> Vec<Finding> {
    match links {
        None => vec![note("the interfaces cannot be listed", "install iproute2")],
        Some([]) => vec![note("no Ethernet interface is up", "for other hosts, run `ip link set IFACE up`")],
        Some(links) => links.iter().map(offloads_of).collect(),
    }
}

fn offloads_of(link: &Value) -> Finding {
    let name = name_of(link);
    if link["linkinfo"]["info_kind"] == "veth" {
        let text = format!(
            "{name} is one end of a veth pair, whose other end may leave frames unfinished for the kernel"
        );
        return note(text, "to accelerate them, on that end, run `ethtool -K IFACE tx off tso off gso off`");
    }
    let Some(features) = output_of("ethtool", &["-k", name]) else {
        return note(format!("those of {name} cannot be read"), "install ethtool");
    };
    let is_on = |feature| features.lines().any(|line| line.trim().starts_with(&format!("{feature}: on")));
    let merging = [("large-receive-offload", " lro off"), ("rx-gro-hw", " rx-gro-hw off")];
    match String::from_iter(merging.into_iter().filter(|&(feature, _)| is_on(feature)).map(|(_, off)| off)) {
        none if none.is_empty() => fine(format!("{name} passes frames on as they came")),
        off => note(
            format!("{name} merges received frames, for which some drivers refuse XDP"),
            format!("if the service falls back on the generic mode, run `ethtool -K {name}{off}`"),
        ),
    }
}

pub(super) fn firewall() -> Vec<Finding> {
    const REMEDY: &str =
        "for `--ip` addresses, repeat those that matter as [[rule]] tables in the service's file";
    let bypassed = |what: String| {
        note(
            format!("handshakes on the kernel's addresses obey, and accelerated bytes bypass, {what}"),
            REMEDY,
        )
    };
    let ruleset =
        output_of("nft", &["--json", "list", "ruleset"]).and_then(|json| serde_json::from_str(&json).ok());
    let mut findings = match ruleset.as_ref().map(tables_in_the_way) {
        None if has(CapabilitySet::NET_ADMIN) => vec![note("its rules cannot be read", "install nftables")],
        None => vec![note("its rules cannot be read by this user", "run `sudo tasio doctor`")],
        Some(tables) => tables.into_iter().map(bypassed).collect(),
    };
    for list in ["ip_tables_names", "ip6_tables_names"] {
        for table in std::fs::read_to_string(format!("/proc/net/{list}")).unwrap_or_default().lines() {
            findings.push(bypassed(format!("the legacy iptables table {table}")));
        }
    }
    if findings.is_empty() {
        findings.push(fine("there are no rules for accelerated traffic to bypass"));
    }
    findings
}

/// Each table that sees this host's own TCP and does anything, with what that is.
fn tables_in_the_way(ruleset: &Value) -> Vec<String> {
    let all =
        |kind| ruleset["nftables"].as_array().into_iter().flatten().filter_map(move |item| item.get(kind));
    let table_of = |item: &Value| {
        format!("table {}", ["family", "table"].map(|key| item[key].as_str().unwrap_or("?")).join(" "))
    };
    let hooked = all("chain")
        .filter(|chain| chain["hook"].is_string() && chain["hook"] != "forward" && chain["family"] != "arp");
    let mut drops = BTreeMap::<String, bool>::new();
    for chain in hooked {
        *drops.entry(table_of(chain)).or_default() |= chain["policy"] == "drop";
    }
    let describe = |(table, drops): (String, bool)| {
        let rules = all("rule").filter(|rule| table_of(rule) == table).count();
        let plural = if rules == 1 { "" } else { "s" };
        let policy = if drops { ", and a policy of drop" } else { "" };
        (drops || rules != 0).then(|| format!("nftables' {table}: {rules} rule{plural}{policy}"))
    };
    drops.into_iter().filter_map(describe).collect()
}
