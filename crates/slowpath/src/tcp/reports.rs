//! What the cores say of their flows.

use super::{TcbId, TimeWait};
use crate::flows::{Asker, Ending, Report};
use crate::{Host, SlowPath};

impl<H: Host> SlowPath<H> {
    /// A control block stays until its flow's end is reported.
    pub(crate) fn handle_report(&mut self, id: TcbId, report: Report) {
        match report {
            // On the first core, an order's reports are taken ahead of older ones.
            Report::Changed(_) | Report::Corrupt | Report::Stalled if !self.tcbs.contains(id.0) => {}
            Report::Ended(ending) => self.handle_ending(id, ending),
            Report::Changed(change) => {
                self.tcbs[id.0].socket.into_iter().for_each(|socket| self.signal(socket, change))
            }
            Report::Corrupt => {
                self.tcbs[id.0].socket.into_iter().for_each(|socket| self.evict_holders(socket))
            }
            Report::Stalled => self.doubt_next_hop(id),
            Report::TimedOut => self.counters.timeouts += 1,
            Report::Dropped(reason) => self.drop_frame(reason),
            Report::Info(Asker { client, entry: None }, info) => self.infos.push_back((client, *info)),
            Report::Info(Asker { client, entry: Some(entry) }, info) => {
                self.census.handle_answer(client, entry, *info)
            }
        }
    }

    fn handle_ending(&mut self, id: TcbId, ending: Ending) {
        self.counters.resets_sent += u64::from(matches!(ending, Ending::ResetSent(_)));
        self.counters.resets_received += u64::from(matches!(ending, Ending::ResetReceived(_)));
        match ending {
            Ending::Closed => self.remove_tcb(id),
            Ending::TimeWait { send_next, receive_next, timestamp } => {
                self.enter_time_wait(id, TimeWait { send_next, receive_next, timestamp, since: self.now })
            }
            Ending::Failed(error) | Ending::ResetSent(error) | Ending::ResetReceived(error) => {
                self.abort(id, error)
            }
        }
    }
}
