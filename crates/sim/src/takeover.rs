//! A connection that the service has taken over from the kernel, and what its client does to the rings.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use tasio_dataplane::{CoreDriver, NewFlow, TcbId};
use tasio_fastpath::{FlowSetup, Medium, SocketBuffers};
use tasio_queues::{Change, Source, SpliceMemory};
use tasio_slowpath::Resource;
use tasio_wire::{FourTuple, Mac, Seq};

use crate::{ALICE, Node, USER};

/// How many bytes each ring holds at first.
const RING_LIMIT: u32 = 256 << 10;

/// Alice's side of such a connection.
pub struct TakenOver {
    /// The name of its flow.
    pub key: TcbId,
    /// Its rings.
    pub memory: Arc<SpliceMemory>,
    /// The descriptor that grants them.
    pub file: OwnedFd,
}

impl Node {
    /// Takes over a connection that has no options and avoids bulk, unless `adjust` says otherwise.
    pub fn take_over(
        &mut self,
        tuple: FourTuple,
        remote_mac: Mac,
        adjust: impl FnOnce(&mut FlowSetup),
    ) -> TakenOver {
        let file = SpliceMemory::create().unwrap();
        let memory = Arc::new(SpliceMemory::open(file.as_fd()).unwrap());
        assert!(memory.ring(SpliceMemory::CLIENT).try_lock().unwrap().open(0, 0, RING_LIMIT));
        memory.receive_buffer().open(0, RING_LIMIT);
        memory.receive_buffer().ring().set_drained();
        let mut setup = FlowSetup {
            tuple,
            medium: Medium::Wire,
            remote_mac,
            buffers: SocketBuffers::Rings(memory.clone()),
            send_next: Seq(1),
            receive_next: Seq(1),
            send_window: u16::MAX.into(),
            receive_window: u16::MAX.into(),
            send_scale: 0,
            receive_scale: 0,
            mss: 1000,
            timestamp: None,
            sack: false,
            ecn: false,
            timestamp_offset: 0,
            avoids_bulk: true,
        };
        adjust(&mut setup);
        let rtt = Some(Duration::from_micros(100));
        let flow = NewFlow { setup, rtt, mtu: self.paths.config().mtu, congestion: None, shared_rate: None };
        let charge = self.paths.env.accounts.account(USER).overdraw(Resource::Connections, 1);
        TakenOver { key: self.paths.take_over(flow, ALICE, charge, None), memory, file }
    }

    /// Writes as much as the send ring has room for, and says how much that was.
    pub fn write_ring(&mut self, socket: &TakenOver, mut data: &[u8]) -> usize {
        let ring = socket.memory.ring(SpliceMemory::CLIENT);
        let Some(lock) = ring.try_lock() else { return 0 };
        let tail = ring.tail();
        let room = lock.reserve(tail, data.len().try_into().unwrap());
        for run in socket.memory.runs(SpliceMemory::CLIENT, room) {
            data = &data[run.fill_from(data)..];
        }
        if lock.commit(tail, room).is_none() {
            return 0;
        }
        self.kick(&socket.memory.handover().flow, Change::READABLE);
        room.len() as usize
    }

    /// Reads all that the receive ring holds.
    pub fn read_ring(&mut self, socket: &TakenOver) -> Vec<u8> {
        let writer = SpliceMemory::CLIENT.other();
        let ring = socket.memory.ring(writer);
        let Source::Ring(unread) = ring.source() else { return Vec::new() };
        let mut data = vec![0; unread.extent.len() as usize];
        socket.memory.copy_out(writer, unread.extent, &mut data);
        assert!(ring.consume(unread, unread.extent.len()));
        if ring.should_wake_writer() {
            self.kick(&socket.memory.handover().flow, Change::WRITABLE);
        }
        data
    }

    /// Asks for a connection to go back to the kernel.
    pub fn seal(&mut self, socket: &TakenOver) {
        socket.memory.seal();
        self.kick(&socket.memory.handover().flow, Change::READABLE);
        self.paths.handle_time(self.now);
    }
}
