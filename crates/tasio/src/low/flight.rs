//! A connection's unacknowledged bytes: the room that they leave in its window, and the buffers that they lie in.

use std::collections::VecDeque;
use std::net::TcpStream;
use std::time::{Duration, Instant};

use socket2::SockRef;
use tasio_client::{Connection, OwnedConnection, Receipt, Splice, kernel};

use super::output::Sink;
use super::stream::is_writable;
use super::{RawBuffer, buffer_cache};

/// The least room, in bytes, that is worth the work of filling it. It is ten Ethernet segments.
const WORTHWHILE: u32 = 14_480;

/// In a wide window, room counts only from this fraction of it. Many small references would use up the stream's extents.
const PIECES_PER_WINDOW: u32 = 8;

/// What is offered with nothing in flight, however narrow the window.
const PROBE: u32 = 5 << 10;

/// A spliced peer has no window, so one is made up. It widens while the peer empties it this promptly.
const PROMPTLY: Duration = Duration::from_millis(20);
const SPLICED_WINDOWS: [u32; 2] = [16 << 10, 1 << 20];

#[derive(Default)]
pub(super) struct Flight {
    /// Oldest first.
    pub(super) held: VecDeque<(Receipt, RawBuffer)>,
    room_request: RoomRequest,
    /// For a spliced connection: its window, and when it last had room.
    spliced_window: Option<(u32, Instant)>,
    /// For the kernel's: whether it is writable only with nothing left unsent.
    is_tuned: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum RoomRequest {
    #[default]
    None,
    /// The program found no room beyond so many promised bytes.
    Room(u32),
    /// It has yet to hear that it should ask again.
    Granted,
}

impl Flight {
    pub(super) fn room(&mut self, sink: &Sink<'_>, promised: usize) -> usize {
        let promised = u32::try_from(promised).unwrap_or(u32::MAX);
        self.take_back();
        let (room, can_grow) = match sink {
            Sink::Accelerated(stream, _) => {
                let (backlog, window) = stream.backlog_and_window();
                room_in_window(window, backlog, promised)
            }
            Sink::Kernel(connection) => match connection.with_splice(Splice::backlog).flatten() {
                Some(backlog) => {
                    room_in_window(self.next_spliced_window(backlog == 0 && promised == 0), backlog, promised)
                }
                None => self.room_in_kernel(connection.socket(), promised),
            },
        };
        self.room_request =
            if room == 0 && can_grow { RoomRequest::Room(promised) } else { RoomRequest::None };
        room as usize
    }

    fn next_spliced_window(&mut self, is_empty: bool) -> u32 {
        let [least, most] = SPLICED_WINDOWS;
        let now = Instant::now();
        let window = match self.spliced_window {
            Some((window, asked)) if now - asked < PROMPTLY => (window << u8::from(is_empty)).min(most),
            _ => least,
        };
        self.spliced_window.insert((window, now)).0
    }

    /// The kernel reports only that it has sent all that it was given, so it must be given more than fits.
    fn room_in_kernel(&mut self, socket: &TcpStream, promised: u32) -> (u32, bool) {
        if !std::mem::replace(&mut self.is_tuned, true) {
            let _ = SockRef::from(socket).set_tcp_notsent_lowat(1);
        }
        if !is_writable(socket) {
            return (0, true);
        }
        let free = kernel::window(socket).saturating_sub(kernel::unacknowledged(socket));
        let room = free.saturating_add(WORTHWHILE).saturating_sub(promised);
        (if room >= WORTHWHILE { room } else { 0 }, false)
    }

    fn take_back(&mut self) {
        while self.held.front().is_some_and(|(receipt, _)| receipt.is_settled()) {
            self.held.pop_front();
        }
    }

    /// Catches up with the acknowledgments. It is true if the program should be told of room. An output
    /// that `is_full` already waits for a mark of its own, which must stay.
    pub(super) fn follow(&mut self, sink: &Sink<'_>, is_full: bool) -> bool {
        self.take_back();
        match sink {
            _ if is_full => return false,
            Sink::Accelerated(stream, _) => self.follow_stream(stream),
            Sink::Kernel(connection) => self.follow_owned(connection),
        }
        self.room_request == RoomRequest::Granted
    }

    fn follow_owned(&mut self, connection: &OwnedConnection) {
        let RoomRequest::Room(promised) = self.room_request else { return };
        let window = self.spliced_window.map_or(0, |(window, _)| window);
        let in_ring =
            |splice: &Splice| splice.backlog().map(|_| splice.drains_below(mark_for_room(window, promised)));
        if connection.with_splice(in_ring).flatten().unwrap_or_else(|| is_writable(connection.socket())) {
            self.room_request = RoomRequest::Granted;
        }
    }

    /// A window that widens by itself is noticed late, but an empty stream always ends the wait.
    fn follow_stream(&mut self, stream: &Connection) {
        loop {
            let for_room = match self.room_request {
                RoomRequest::Room(promised) => mark_for_room(stream.backlog_and_window().1, promised),
                RoomRequest::None | RoomRequest::Granted => 0,
            };
            let for_buffer =
                self.held.front().map_or(0, |(receipt, _)| receipt.bytes_after().saturating_add(1));
            let mark = for_room.max(for_buffer);
            if mark == 0 || !stream.drains_below(mark) {
                return;
            }
            if mark == for_room {
                self.room_request = RoomRequest::Granted;
            }
            let before = self.held.len();
            self.take_back();
            if mark != for_room && self.held.len() == before {
                return;
            }
        }
    }

    pub(super) fn note_told(&mut self) {
        self.room_request = RoomRequest::None;
    }
}

/// Gives the room, and whether an acknowledgment is due that could add to it.
fn room_in_window(window: u32, backlog: u32, promised: u32) -> (u32, bool) {
    let room = window.saturating_sub(backlog).saturating_sub(promised);
    match (backlog, promised) {
        (0, 0) => (room.max(PROBE), false),
        _ => (if room >= worthwhile_in(window) { room } else { 0 }, backlog != 0),
    }
}

/// The backlog below which a window has room.
fn mark_for_room(window: u32, promised: u32) -> u32 {
    window.saturating_sub(promised).saturating_sub(worthwhile_in(window)) + 1
}

fn worthwhile_in(window: u32) -> u32 {
    WORTHWHILE.max(window / PIECES_PER_WINDOW)
}

impl Drop for Flight {
    fn drop(&mut self) {
        self.take_back();
        self.held.drain(..).for_each(|(receipt, buffer)| buffer_cache::orphan(receipt, buffer));
    }
}
