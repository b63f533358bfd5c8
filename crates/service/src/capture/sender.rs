//! A thread that writes one capture's records to its reader, however slow that is.

use std::io::{self, ErrorKind, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant, UNIX_EPOCH};

use rustix::thread::CpuSet;
use tasio_queues::capture::FrameHeader;
use tasio_slowpath::Charge;
use zerocopy::IntoBytes;

use super::tap::Copied;
use crate::cpus;

/// Frames are missed while this many bytes wait for the reader. Each takes some besides its own.
pub(super) const MAX_WAITING: usize = 16 << 20;
const OVERHEAD: usize = 160;

const WRITE_SIZE: usize = 64 << 10;

/// Once a capture has ended, its reader has about this long to take the rest.
const GRACE: Duration = Duration::from_millis(500);

/// It lasts as long as the thread does.
#[derive(Default)]
pub(super) struct SenderState {
    waiting: AtomicUsize,
    has_ended: AtomicBool,
}

/// A frame, or the end, with the count of those missed before it.
type Item = (Option<Arc<Copied>>, u64);

pub(super) struct RecordSender {
    queue: mpsc::Sender<Item>,
    pub(super) shared: Arc<SenderState>,
    pub(super) missed: u64,
}

impl RecordSender {
    /// Gives the reader's end too. The charges last until the thread ends.
    pub(super) fn open(charges: [Charge; 2]) -> io::Result<(Self, UnixStream)> {
        let (ours, theirs) = UnixStream::pair()?;
        // Descriptors that were sent here could make our close wait.
        ours.shutdown(Shutdown::Read)?;
        ours.set_write_timeout(Some(GRACE))?;
        let (queue, items) = mpsc::channel();
        let shared = Arc::new(SenderState::default());
        let mut writer = Writer { socket: ours, shared: shared.clone(), ended: None, _charges: charges };
        std::thread::Builder::new().name("tasio-capture".into()).spawn(move || {
            // It was born on the fast path's CPU.
            let _ = cpus::confine(None, &Vec::from_iter(0..CpuSet::MAX_CPU));
            let _ = writer.run(&items);
        })?;
        Ok((Self { queue, shared, missed: 0 }, theirs))
    }

    pub(super) fn send(&mut self, copy: &Arc<Copied>) {
        if self.shared.waiting.load(Relaxed) < MAX_WAITING {
            self.shared.waiting.fetch_add(copy.frame.len() + OVERHEAD, Relaxed);
            let _ = self.queue.send((Some(copy.clone()), self.missed));
        } else {
            self.missed += 1;
        }
    }
}

impl Drop for RecordSender {
    fn drop(&mut self) {
        self.shared.has_ended.store(true, Relaxed);
        let _ = self.queue.send((None, self.missed));
    }
}

struct Writer {
    socket: UnixStream,
    shared: Arc<SenderState>,
    ended: Option<Instant>,
    _charges: [Charge; 2],
}

impl Writer {
    fn run(&mut self, items: &mpsc::Receiver<Item>) -> io::Result<()> {
        let mut bytes = Vec::new();
        while let Ok(first) = items.recv() {
            for item in std::iter::once(first).chain(items.try_iter()) {
                self.encode(item, &mut bytes);
                if bytes.len() >= WRITE_SIZE {
                    break;
                }
            }
            self.write_all(&bytes)?;
            bytes.clear();
        }
        Ok(())
    }

    fn encode(&self, (copy, missed): Item, bytes: &mut Vec<u8>) {
        let Some(copy) = copy else {
            return bytes.extend(FrameHeader { missed, ..FrameHeader::default() }.as_bytes());
        };
        let time = copy.time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
        let time = time.try_into().unwrap_or(0);
        let len = copy.frame.len().try_into().unwrap_or(0);
        bytes.extend(FrameHeader { time, missed, len, direction: copy.direction as u32 }.as_bytes());
        bytes.extend(&copy.frame);
        self.shared.waiting.fetch_sub(copy.frame.len() + OVERHEAD, Relaxed);
    }

    fn write_all(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            if self.shared.has_ended.load(Relaxed)
                && self.ended.get_or_insert_with(Instant::now).elapsed() > GRACE
            {
                return Err(ErrorKind::TimedOut.into());
            }
            match self.socket.write(bytes) {
                Ok(count) => bytes = &bytes[count..],
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}
