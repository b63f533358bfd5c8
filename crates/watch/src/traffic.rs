//! What the programs have counted, joined to the service's processes and connections.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};
use tasio_queues::control::Request;
use tasio_queues::stats::{ConnectionKey, Moved};
use tasio_service::Error;

use crate::Observer;
use crate::snapshot::Snapshot;

/// How a process's connections have changed their paths.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Changes {
    pub(crate) takeovers: u64,
    pub(crate) give_backs: BTreeMap<String, u64>,
    pub(crate) fallbacks: BTreeMap<String, u64>,
}

/// A part of one client's table.
#[derive(Deserialize)]
struct Part {
    client: u32,
    moved: Moved,
    accelerated: Vec<(ConnectionKey, Moved)>,
    #[serde(flatten)]
    changes: Changes,
}

impl Observer {
    /// Fills in the counts of a snapshot's processes and connections.
    pub(crate) fn add_traffic(&self, snapshot: &mut Snapshot) -> Result<(), Error> {
        let mut processes =
            HashMap::<_, _>::from_iter(snapshot.processes.iter_mut().map(|it| (it.client, it)));
        let mut connections = HashMap::<_, Moved>::new();
        // A service of another release may have no such pages.
        let mut next = snapshot.totals.contains_key("traffic").then_some((0, 0));
        while let Some((client, part)) = next {
            let parts: Vec<Part>;
            (parts, snapshot.totals["traffic"], next) = self.ask(Request::Traffic(client, part))?;
            for part in parts {
                let Some(process) = processes.get_mut(&part.client) else { continue };
                process.moved.add(part.moved);
                process.changes = part.changes;
                process.accelerated += part.accelerated.len();
                for (key, moved) in part.accelerated {
                    connections.entry((process.owner.pid, key)).or_default().add(moved);
                }
            }
        }
        snapshot.has_every_user = snapshot.total("traffic").is_object();
        if !snapshot.has_every_user {
            let mut own = Moved::default();
            snapshot.processes.iter().for_each(|process| own.add(process.moved));
            snapshot.totals.insert("traffic".into(), serde_json::json!(own));
        }
        for found in &mut snapshot.open_connections {
            let name = (found.owner.pid, ConnectionKey::of(found.local, found.remote));
            found.moved = connections.remove(&name).unwrap_or_default();
        }
        Ok(())
    }
}
