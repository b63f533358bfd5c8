//! A device with two queues, each of which makes its own traffic as it is read. No other thread or process needs a CPU for that.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use arrayvec::ArrayVec;
use tasio_fastpath::FrameQueue;
use tasio_nic::{BURST, Device, DeviceCounters, Queue, Split};
use tasio_service::{Config, Remote, Service};
use tasio_wire::{ETHERNET_HEADER_LEN, FrameSink, Mac};

use super::peer::{CONNECTIONS, LoadPeer};

const MAC: Mac = Mac([2, 0, 0, 0, 0, 1]);
const MTU: usize = 1500;
const SYN_RETRY: Duration = Duration::from_millis(100);

struct Generator {
    peer: LoadPeer,
    incoming: FrameQueue,
    outgoing: Vec<u8>,
    /// When it last began to send SYNs, until all have been answered.
    dialled_at: Option<Instant>,
}

impl Generator {
    fn new(connections: Range<u16>) -> Self {
        Self {
            peer: LoadPeer::with_connections(MAC, connections),
            incoming: FrameQueue::new(BURST, ETHERNET_HEADER_LEN + MTU),
            outgoing: vec![0; ETHERNET_HEADER_LEN + MTU],
            dialled_at: Some(Instant::now()),
        }
    }

    /// Makes the next burst, unless that has been done.
    fn generate(&mut self) {
        if let Some(then) = self.dialled_at {
            if then.elapsed() >= SYN_RETRY {
                self.peer.retry_syns();
                self.dialled_at = (!self.peer.is_connected()).then(Instant::now);
            }
            return self.peer.send_syns(&mut self.incoming);
        }
        self.peer.owe(BURST as f64, BURST as f64);
        // Each call tries only a burst of the connections, whose windows may be shut.
        for _ in 0..usize::from(CONNECTIONS) / BURST {
            if self.incoming.is_empty() {
                self.peer.send(&mut self.incoming);
            }
        }
    }
}

impl FrameSink for Generator {
    fn next_frame(&mut self) -> Option<&mut [u8]> {
        Some(&mut self.outgoing)
    }

    fn commit(&mut self, len: usize) {
        self.peer.handle_frame(&self.outgoing[..len]);
    }
}

impl Queue for Generator {
    fn receive(&mut self, handle: &mut dyn FnMut(&[&[u8]])) -> usize {
        self.generate();
        let burst = ArrayVec::<_, BURST>::from_iter(self.incoming.iter());
        let count = burst.len();
        if count != 0 {
            handle(&burst);
        }
        drop(burst);
        self.incoming.clear();
        count
    }

    fn flush(&mut self) {}

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    /// Once it is connected, only a frame from the service can give it more to send.
    fn prepare_to_sleep(&mut self) -> bool {
        self.generate();
        self.dialled_at.is_none() && self.incoming.is_empty()
    }

    fn handle_readable(&mut self) {}

    fn counters(&self) -> DeviceCounters {
        DeviceCounters::default()
    }
}

impl Device for Generator {
    fn mac(&self) -> Mac {
        MAC
    }

    fn mtu(&self) -> usize {
        MTU
    }

    fn queues(&self) -> usize {
        2
    }

    fn split(self: Box<Self>) -> Split {
        let halves = [0..CONNECTIONS / 2, CONNECTIONS / 2..CONNECTIONS];
        Split { queues: halves.map(|half| Box::new(Self::new(half)) as _).into(), rest: None }
    }
}

/// Runs a service with these settings, on such a device in place of the one that they name.
pub(crate) fn serve(config: &Path, socket: &Path) -> Result<()> {
    let config = Config::load(Some(config), Config::default())?;
    let service =
        Service::start_with(config, socket, |_, _| Ok(Some(Box::new(Generator::new(0..CONNECTIONS)))))?;
    let (_remote, directives) = Remote::pair()?;
    Ok(service.run(directives, None)?)
}
