//! The pages of what the clients have counted, for `tasio stat`.
//!
//! The counts are only each client's word. They are shown to those who may see the client. Only an operator gets the totals,
//! which would show anyone else the size and the time of another user's every message.

use std::fs::File;
use std::io;

use serde_json::{Value, json};
use tasio_queues::control::Party;
use tasio_queues::stats::{Moved, Path, Reading, StatsReader};
use tasio_queues::{ClientId, ContextMemory};

use super::Service;
use super::stat::in_memory;

/// A client's table is read in parts of this many rows, and a page ends once it has cost as much.
const ROWS_PER_PART: usize = 1024;
const COST_OF_A_CLIENT: usize = 16;

/// The service's way to a client's table.
pub(crate) struct ClientStats {
    /// The file of the client's context.
    file: File,
    /// What each part has added to the totals.
    counted: Vec<Moved>,
}

impl ClientStats {
    pub(crate) fn new(file: File) -> Self {
        Self { file, counted: Vec::new() }
    }

    fn reader(&self) -> Option<StatsReader<'_>> {
        StatsReader::new(&self.file, ContextMemory::STATS_OFFSET as u64)
    }

    /// Reads a part, and adds to `totals` what is new in it. It is `None` past the last.
    fn read(&mut self, part: usize, totals: &mut Moved) -> Option<(Moved, Vec<Reading>)> {
        let reader = self.reader().filter(|reader| part * ROWS_PER_PART < reader.end())?;
        let rows = reader.rows(part * ROWS_PER_PART, ROWS_PER_PART).ok()?;
        let mut sum = Moved::default();
        rows.iter().for_each(|row| sum.add(row.total));
        self.counted.resize(self.counted.len().max(part + 1), Moved::default());
        let before = self.counted[part];
        self.counted[part] = before.zip(sum, |before, now| now.max(before));
        // The totals wrap, so that no client can make them stand still.
        *totals = totals.zip(self.counted[part].since(before), u64::wrapping_add);
        Some((self.counted[part], rows))
    }

    /// Adds the last of a client's counts to the totals.
    pub(super) fn finish(&mut self, totals: &mut Moved) {
        (0..).find(|&part| self.read(part, totals).is_none());
    }

    fn describe(&self, client: ClientId, moved: Moved, rows: &[Reading]) -> Option<Value> {
        let reader = self.reader()?;
        let [give_backs, fallbacks] = reader.give_backs_and_fallbacks();
        let connections = rows.iter().filter_map(|row| row.connection);
        let accelerated = connections.filter(|(status, _)| status.path != Path::Kernel);
        let accelerated =
            Vec::from_iter(accelerated.filter_map(|(status, moved)| Some((status.key?, moved))));
        Some(json!({
            "client": client, "moved": moved, "accelerated": accelerated,
            "takeovers": reader.takeovers(), "give_backs": give_backs, "fallbacks": fallbacks,
        }))
    }
}

impl Service {
    /// The page that begins at this part of this client's table, the totals so far, and where the next page begins.
    pub(super) fn write_traffic(&mut self, viewer: Party, first: (u32, u16)) -> io::Result<File> {
        let shown = self.clients.iter().filter(|(_, client)| self.may_see(viewer, client.party()));
        let mut ids = Vec::from_iter(shown.map(|(&id, _)| id).filter(|id| id.get() >= first.0));
        let is_operator = self.is_operator(viewer);
        ids.sort_unstable();
        let (mut parts, mut cost) = (Vec::new(), 0);
        for id in ids {
            let Some(queues) = self.clients.get_mut(&id).and_then(|client| client.queues.as_mut()) else {
                continue;
            };
            for part in if id.get() == first.0 { first.1 } else { 0 }..=u16::MAX {
                if cost >= ROWS_PER_PART {
                    return in_memory(&(parts, is_operator.then_some(self.moved), Some((id, part))));
                }
                cost += COST_OF_A_CLIENT;
                let Some((moved, rows)) = queues.stats.read(part.into(), &mut self.moved) else { break };
                cost += rows.len();
                parts.extend(queues.stats.describe(id, moved, &rows));
            }
        }
        in_memory(&(parts, is_operator.then_some(self.moved), None::<()>))
    }
}
