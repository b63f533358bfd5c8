//! Some of an interface's receive queues, and the way out through the first of them.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create, timerfd_settime,
};
use tasio_wire::{ETHERNET_HEADER_LEN, FrameSink};

use super::socket::{TxBacklog, XskSocket};
use crate::{DeviceCounters, Queue};

pub(super) struct XdpQueue {
    /// One for each receive queue. The first also transmits.
    sockets: Vec<XskSocket>,
    next_queue: usize,
    mtu: usize,
    /// The buffer for frames that are dropped because the interface is down. If they waited for room instead, their
    /// flows would never time out.
    discard: Box<[u8]>,
    wants_room: bool,
    /// The kernel gives no readable event for room to transmit, so a sleeper that needs some sets this.
    retry_timer: OwnedFd,
    timer_is_set: bool,
    counters: DeviceCounters,
}

impl XdpQueue {
    pub(super) fn new(sockets: Vec<XskSocket>, mtu: usize) -> io::Result<Self> {
        let timer_flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        Ok(Self {
            sockets,
            next_queue: 0,
            mtu,
            discard: vec![0; mtu + ETHERNET_HEADER_LEN].into(),
            wants_room: false,
            retry_timer: timerfd_create(TimerfdClockId::Monotonic, timer_flags)?,
            timer_is_set: false,
            counters: DeviceCounters::default(),
        })
    }

    fn set_retry_timer(&mut self, nanoseconds: i64) -> bool {
        let it_value = Timespec { tv_sec: 0, tv_nsec: nanoseconds };
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        self.timer_is_set = timerfd_settime(&self.retry_timer, TimerfdTimerFlags::empty(), &once).is_ok();
        self.timer_is_set
    }
}

impl FrameSink for XdpQueue {
    fn next_frame(&mut self) -> Option<&mut [u8]> {
        if self.sockets[0].is_down() {
            self.wants_room = false;
            return Some(&mut self.discard);
        }
        self.wants_room = !self.sockets[0].has_room();
        self.counters.send_full += u64::from(self.wants_room);
        self.sockets[0].next_frame(self.mtu + ETHERNET_HEADER_LEN)
    }

    fn commit(&mut self, len: usize) {
        let len = u32::try_from(len).ok().filter(|_| len <= self.mtu + ETHERNET_HEADER_LEN);
        self.counters.sent += 1;
        if self.sockets[0].is_down() {
            self.counters.send_dropped += 1;
        } else {
            self.sockets[0].commit(len.expect("a frame fits its buffer"));
        }
    }
}

impl Queue for XdpQueue {
    fn receive(&mut self, handle: &mut dyn FnMut(&[&[u8]])) -> usize {
        for _ in 0..self.sockets.len() {
            let queue = self.next_queue;
            self.next_queue = if queue + 1 == self.sockets.len() { 0 } else { queue + 1 };
            let count = self.sockets[queue].receive(handle);
            if count > 0 {
                self.counters.received += count as u64;
                return count;
            }
        }
        0
    }

    fn flush(&mut self) {
        self.sockets[0].flush(&mut self.counters);
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.sockets.iter().map(XskSocket::descriptor).chain([self.retry_timer.as_fd()]).collect()
    }

    fn prepare_to_sleep(&mut self) -> bool {
        let backlog = self.sockets[0].flush(&mut self.counters);
        if self.wants_room && self.sockets[0].has_room() {
            self.wants_room = false;
            return false;
        }
        match backlog {
            _ if self.sockets.iter().any(XskSocket::has_frames) => false,
            TxBacklog::None if !self.wants_room => true,
            TxBacklog::InterfaceDown => self.set_retry_timer(100_000_000),
            // A ring of full-sized frames lasts about this long at 100 Gbit/s.
            _ => self.set_retry_timer(100_000),
        }
    }

    fn handle_readable(&mut self) {
        if self.timer_is_set {
            self.timer_is_set = rustix::io::read(&self.retry_timer, &mut [0; 8]).is_err();
        }
    }

    fn counters(&self) -> DeviceCounters {
        DeviceCounters { receive_dropped: self.sockets.iter().map(XskSocket::dropped).sum(), ..self.counters }
    }
}
