//! The access log. A worker only adds to a queue of its own, with no system call. One thread formats and writes.

mod entry;
mod file;

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};
use std::{mem, thread};

use self::entry::Entry;
pub(crate) use self::entry::Said;
use self::file::LogFile;
pub(crate) use self::file::is_standard_output;
use crate::Error;
use crate::http::Status;
use crate::privileges::Privileges;

/// How often the queues are emptied.
const GAP: Duration = Duration::from_millis(100);

/// A worker's entries are lost while this many bytes of them wait for a disk that has stalled.
const MAX_WAITING: usize = 16 << 20;

/// The longest that a stalled disk delays the server's exit.
const MAX_FLUSH: Duration = Duration::from_secs(2);

/// The entries of one worker that have yet to be written.
#[derive(Default)]
pub(crate) struct Queue(Mutex<Waiting>);

#[derive(Default)]
struct Waiting {
    entries: Vec<(SystemTime, Entry)>,
    size: usize,
    lost: u64,
}

impl Queue {
    fn lock(&self) -> MutexGuard<'_, Waiting> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A response that is under way. It is logged when this is dropped, whether or not it was whole.
pub(crate) struct Record {
    queue: Arc<Queue>,
    entry: Option<Entry>,
}

impl Record {
    pub(crate) fn new(queue: &Arc<Queue>, peer: IpAddr, said: Said<'_>, status: Status) -> Self {
        Self { queue: queue.clone(), entry: Some(Entry::new(peer, said, status)) }
    }

    pub(crate) fn add_sent(&mut self, len: usize) {
        if let Some(entry) = &mut self.entry {
            entry.sent += len as u64;
        }
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let Some(entry) = self.entry.take() else { return };
        let mut waiting = self.queue.lock();
        if waiting.size < MAX_WAITING {
            waiting.size += entry.size();
            waiting.entries.push((SystemTime::now(), entry));
        } else {
            waiting.lost += 1;
        }
    }
}

enum Order {
    Reopen,
    Flush(Sender<()>),
}

/// The thread that writes.
pub(crate) struct AccessLog(Sender<Order>);

impl AccessLog {
    pub(crate) fn start(
        path: PathBuf,
        privileges: Arc<Privileges>,
        queues: Vec<Arc<Queue>>,
    ) -> Result<Self, Error> {
        let file = LogFile::open(path, &privileges)?;
        let (orders, received) = mpsc::channel();
        let thread = thread::Builder::new().name("tasio-access".into());
        thread.spawn(move || follow(&received, &queues, file, &privileges)).map_err(Error::Worker)?;
        Ok(Self(orders))
    }

    pub(crate) fn reopen(&self) {
        let _ = self.0.send(Order::Reopen);
    }

    /// Waits a little for all entries to be written.
    pub(crate) fn flush(&self) {
        let (done, written) = mpsc::channel();
        let _ = self.0.send(Order::Flush(done));
        let _ = written.recv_timeout(MAX_FLUSH);
    }
}

fn follow(orders: &Receiver<Order>, queues: &[Arc<Queue>], mut file: LogFile, privileges: &Privileges) {
    loop {
        let order = orders.recv_timeout(GAP);
        file.write(&take_lines(queues));
        match order {
            Ok(Order::Reopen) => file.reopen(privileges),
            Ok(Order::Flush(done)) => _ = done.send(()),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

fn take_lines(queues: &[Arc<Queue>]) -> Vec<u8> {
    let mut all = Vec::new();
    for queue in queues {
        let Waiting { entries, lost, .. } = mem::take(&mut *queue.lock());
        if lost != 0 {
            tracing::warn!(lost, "the access log is written too slowly");
        }
        all.extend(entries);
    }
    all.sort_by_key(|(ended, _)| *ended);
    let mut lines = Vec::new();
    for (ended, entry) in all {
        entry.write_line(ended, &mut lines);
    }
    lines
}
