//! The counters that `tasio stat` shows, and the warnings drawn from them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};

use rustix::fs::{MemfdFlags, memfd_create};
use serde_json::json;
use tasio_wire::Malformed;

use crate::Service;

const OFFLOADS: &str = "a peer sends frames with unfinished checksums or uncut segments, which are dropped \
    (on a veth pair, run `ethtool -K IFACE tx off tso off gso off` on the peer's end)";

impl Service {
    fn queue_counters(&self) -> impl Iterator<Item = tasio_nic::Counters> {
        let others = self.threads.iter().flat_map(|threads| threads.counters());
        self.device.iter().map(|device| device.counters()).chain(others)
    }

    /// What an operator should know about the frames being dropped.
    pub(crate) fn warning(&self) -> Option<&'static str> {
        let unfinished = self.paths.fast_counters().malformed(Malformed::UnfinishedTcpChecksum);
        let oversized = || self.queue_counters().any(|counters| counters.receive_oversized != 0);
        (unfinished != 0 || oversized()).then_some(OFFLOADS)
    }

    /// The counters, as JSON in a memfd.
    pub(crate) fn write_stat(&self) -> io::Result<File> {
        let (fast, slow, held) = (self.paths.fast_counters(), self.paths.counters(), self.paths.inventory());
        let mut drops = slow.dropped.clone();
        fast.drops()
            .filter(|&(_, count)| count != 0)
            .for_each(|(reason, count)| *drops.entry(reason).or_default() += count);
        let (mut frames, usage) = (BTreeMap::<_, u64>::new(), self.paths.usage());
        for (name, count) in self.queue_counters().flat_map(|counters| counters.named()) {
            *frames.entry(name).or_default() += count;
        }
        let stat = json!({
            "pid": std::process::id(),
            "device": self.config.device.as_ref().map(ToString::to_string),
            // The one that is asking is not a client.
            "clients": self.clients.values().filter(|client| client.greeted).count(),
            "evictions": self.evictions,
            "listeners": held.listeners,
            "sockets": held.sockets,
            "flows": held.flows,
            "arenas": held.arenas,
            "connections": {
                "accepted": slow.accepted,
                "connected": slow.connected,
                "spliced": slow.spliced,
                "denied": slow.denied,
            },
            "tcp": {
                "segments_received": fast.segments_received,
                "segments_sent": fast.segments_sent,
                "bytes_received": fast.bytes_received,
                "bytes_sent": fast.bytes_sent,
                "out_of_order": fast.out_of_order,
                "retransmissions": fast.retransmissions,
                "timeouts": slow.timeouts,
                "resets_received": slow.resets_received,
                "resets_sent": slow.resets_sent,
                "syn_cookies_sent": slow.cookies_sent,
                "syn_cookies_accepted": slow.cookies_accepted,
            },
            "cores": {
                "threads": usage.busy.len().max(1),
                "active": usage.active,
                "busy": Vec::from_iter(usage.busy.iter().map(|busy| (busy * 100.0).round() / 100.0)),
                "migrations": usage.migrations,
                "migrated_flows": usage.migrated_flows,
            },
            "frames": frames,
            "drops": drops,
            "fallbacks": slow.fallbacks,
            "limits_reached": BTreeMap::from_iter(self.paths.refusals().filter(|&(_, count)| count != 0)),
            "warnings": Vec::from_iter(self.warning()),
        });
        let mut file = File::from(memfd_create("tasio-stat", MemfdFlags::CLOEXEC)?);
        file.write_all(stat.to_string().as_bytes())?;
        Ok(file)
    }
}
