//! What the processes have told the helper, and which of them still run.

use std::collections::{HashMap, HashSet};
use std::os::unix::net::UnixDatagram;

use rustix::io::Errno;
use rustix::net::SocketAddrAny;
use tasio_summary::{Remarks, Report, Topics, Totals};
use tasio_watch::printable;

use crate::say;

/// The totals, and the first remark of each kind that any process made.
#[derive(Clone, Default)]
pub(super) struct Sum {
    pub(super) totals: Totals,
    remarks: [Option<String>; 4],
}

impl Sum {
    fn add(&mut self, report: Report<'_>) {
        self.totals.add(report);
        let Remarks { tcp_off, refused_option, zio_off, not_logged } = report.remarks();
        for (first, new) in self.remarks.iter_mut().zip([tcp_off, refused_option, zio_off, not_logged]) {
            *first = first.take().or(new.map(printable));
        }
    }

    pub(super) fn print(&self, topics: Topics) {
        if self.totals.is_empty() {
            return say("the program gave no figures: it ran without the libraries");
        }
        let [tcp_off, refused_option, zio_off, not_logged] = self.remarks.each_ref().map(Option::as_deref);
        self.totals.describe(topics, Remarks { tcp_off, refused_option, zio_off, not_logged }, &mut |line| {
            say(line)
        });
    }
}

#[derive(Default)]
pub(super) struct Aggregate {
    exited: Sum,
    last_exited: Option<(Option<u32>, Option<SocketAddrAny>)>,
    /// The latest figures of each process that is running, or that a signal has ended.
    interims: HashMap<Option<u32>, Vec<u8>>,
    /// The sockets that reports have come from. One is open for as long as a process or any of its forks runs.
    senders: HashSet<SocketAddrAny>,
    /// How many of them were open when that was last checked.
    open: usize,
}

impl Aggregate {
    pub(super) fn add(
        &mut self,
        report: Report<'_>,
        line: &[u8],
        pid: Option<u32>,
        socket: Option<SocketAddrAny>,
    ) {
        let sender = (pid, socket.clone());
        if report.is_interim() {
            // One thread's figures can cross the report of another that exits.
            if self.last_exited != Some(sender) {
                self.interims.insert(pid, line.into());
            }
        } else {
            self.last_exited = Some(sender);
            self.interims.remove(&pid);
            self.exited.add(report);
        }
        self.senders.extend(socket);
        if self.senders.len() > 2 * self.open + 16 {
            self.is_any_running();
        }
    }

    pub(super) fn sum(&self) -> Sum {
        let mut sum = self.exited.clone();
        self.interims.values().filter_map(|line| Report::new(line)).for_each(|report| sum.add(report));
        sum
    }

    pub(super) fn is_any_running(&mut self) -> bool {
        let Ok(probe) = UnixDatagram::unbound() else { return false };
        // A socket that is connected elsewhere, as each of these is to the helper's, gives this error.
        self.senders.retain(|address| rustix::net::connect(&probe, address) == Err(Errno::PERM));
        self.open = self.senders.len();
        self.open != 0
    }
}
