//! Whether any other process holds a kernel connection.
//!
//! The kernel does not say, so the count is kept on the socket itself, as locks on its bytes. Those belong to the open
//! file, and so follow it through `fork`, `exec` and `SCM_RIGHTS` with no help from a service. Each holder but one has a
//! *ticket*, which is added before the socket is given to it. A holder that closes takes any ticket away. One that lacks
//! the library, or is killed, never does, and the socket then stays with the kernel.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};

use rustix::process::{Pid, getpid, getppid};
use tasio_queues::system::monotonic_time;

use crate::kernel::{Opener, find_lock, peer_pid, set_lock};

/// One of these says that the tickets have been kept since the socket was made, and gives its [`Opener`].
const ORIGIN: Range<i64> = 0..2;
/// One of these, numbered by its process, lasts from an `exec` until the new program shows that it has the library.
const EXECS: Range<i64> = 1 << 32..1 << 33;
const TICKETS: Range<i64> = 1 << 34..1 << 62;
/// One of these lasts from a spawn or a message until its recipient shows the same. It names the sender or the recipient.
/// Otherwise a holder that lacks the library could pass the socket on, and its ticket with it.
const TRANSITS: Range<i64> = 1 << 62..(1 << 62) + (2 << (2 * PID_BITS + SERIAL_BITS));
const PID_BITS: u32 = 22;
/// These tell apart the transits that one process has begun.
const SERIAL_BITS: u32 = 16;

/// The kernel searches a socket's locks one by one. A process that has added this many without once finding itself the
/// only holder stops counting.
const MAX_ADDED: u32 = 1024;

/// How a socket reaches a process that may lack the library.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Transit {
    /// The process starts with it.
    Start,
    /// It comes in `SCM_RIGHTS`, by a channel that has this process in `SO_PEERCRED`. That is whoever connected the
    /// other end, or made the pair.
    Message(Option<Pid>),
}

impl Transit {
    /// The transit for a message on this channel.
    pub fn by(channel: BorrowedFd<'_>) -> Self {
        Self::Message(peer_pid(channel))
    }

    fn locks(is_message: bool, sender: Option<Pid>, recipient: Option<Pid>) -> Range<i64> {
        let [sender, recipient] = [sender, recipient].map(|pid| i64::from(Pid::as_raw(pid)));
        let parties = (i64::from(is_message) << PID_BITS | sender) << PID_BITS | recipient;
        TRANSITS.start + (parties << SERIAL_BITS)..TRANSITS.start + ((parties + 1) << SERIAL_BITS)
    }

    /// The locks for its sender to choose from.
    fn sent(self) -> Range<i64> {
        let own = Some(getpid());
        match self {
            Self::Start => Self::locks(false, own, None),
            Self::Message(peer) if peer == own || peer.is_none() => Self::locks(true, own, None),
            Self::Message(peer) => Self::locks(true, None, peer),
        }
    }

    /// Takes away its lock, if this process is the one that the sender gave the socket to.
    fn arrive(self, socket: BorrowedFd<'_>) {
        let _ = match self {
            Self::Start => remove_one(socket, Self::locks(false, getppid(), None)),
            Self::Message(peer) => {
                remove_one(socket, Self::locks(true, None, Some(getpid())))
                    || remove_one(socket, Self::locks(true, peer, None))
            }
        };
    }
}

/// Takes away any one lock in this range. It is false if there was none.
fn remove_one(socket: BorrowedFd<'_>, range: Range<i64>) -> bool {
    find_lock(socket, range).ok().flatten().is_some_and(|byte| set_lock(socket, byte, false).is_ok())
}

/// The name of one holder's ticket. Adding the same one again changes nothing.
#[derive(Clone, Copy, zerocopy::FromZeros)]
pub struct Ticket(i64);

impl Ticket {
    /// One that no other holder has.
    pub fn unique() -> Self {
        let now = monotonic_time();
        let nanoseconds = i64::try_from(now.as_nanos()).unwrap_or(0);
        let process = i64::from(getpid().as_raw_pid());
        Self((nanoseconds ^ process << 39).rem_euclid(TICKETS.end - TICKETS.start))
    }
}

fn own_exec() -> i64 {
    EXECS.start + i64::from(getpid().as_raw_pid())
}

/// What this process knows of a socket's other holders.
pub(crate) struct Holders {
    pub(crate) opener: Opener,
    /// Whether there may be any.
    is_shared: AtomicBool,
    /// Whether there may have been any since [`Self::take_was_shared`] last said so.
    was_shared: AtomicBool,
    /// Whether this process has given up its ticket, as it does for an `exec` that may yet fail.
    has_left: AtomicBool,
    /// How many locks it has added since it was last the only holder.
    added: AtomicU32,
}

impl Holders {
    /// Those of a socket that has just been made.
    pub(crate) fn new(opener: Opener) -> Self {
        Self {
            opener,
            is_shared: false.into(),
            was_shared: false.into(),
            has_left: false.into(),
            added: 0.into(),
        }
    }

    /// Those of a socket that has come from another program, if its tickets have been kept.
    pub(crate) fn adopt(socket: BorrowedFd<'_>, transit: Transit) -> Option<Self> {
        let opener = if find_lock(socket, ORIGIN).ok()?? == Opener::Active as i64 {
            Opener::Active
        } else {
            Opener::Passive
        };
        if transit != Transit::Start || !remove_one(socket, own_exec()..own_exec() + 1) {
            transit.arrive(socket);
        }
        Some(Self { is_shared: true.into(), was_shared: true.into(), ..Self::new(opener) })
    }

    #[inline]
    pub(crate) fn is_shared(&self) -> bool {
        self.is_shared.load(SeqCst)
    }

    /// Whether another holder may have changed the socket since this was last asked.
    #[inline]
    pub(crate) fn take_was_shared(&self) -> bool {
        self.is_shared() || self.was_shared.load(SeqCst) && self.was_shared.swap(false, SeqCst)
    }

    /// Adds a lock for a new holder. If this is false, the count is lost, and no later holder will trust it.
    fn add(&self, socket: BorrowedFd<'_>, byte: i64) -> bool {
        // The program may have closed the socket unseen, and its number may now be a file's, whose locks matter.
        let is_socket = rustix::net::sockopt::socket_type(socket).is_ok();
        if !is_socket {
            return false;
        }
        let is_added = self.added.load(SeqCst) < MAX_ADDED && set_lock(socket, byte, true).is_ok();
        self.added.fetch_add(is_added.into(), SeqCst);
        self.was_shared.store(true, SeqCst);
        if !self.is_shared.swap(true, SeqCst) || !is_added {
            let _ = set_lock(socket, self.opener as i64, is_added);
        }
        is_added
    }

    /// Says that this process keeps no more tickets, so that no later holder trusts them.
    pub(crate) fn stop_counting(&self, socket: BorrowedFd<'_>) {
        if rustix::net::sockopt::socket_type(socket).is_ok() {
            let _ = set_lock(socket, self.opener as i64, false);
        }
    }

    /// Counts a process that is about to get the socket.
    #[must_use]
    pub(crate) fn add_ticket(&self, socket: BorrowedFd<'_>, ticket: Ticket) -> bool {
        self.add(socket, TICKETS.start + ticket.0)
    }

    /// Says that the holder of this ticket has yet to show that it has the library.
    #[must_use]
    pub(crate) fn begin_transit(&self, socket: BorrowedFd<'_>, ticket: Ticket, transit: Transit) -> bool {
        self.add(socket, transit.sent().start + ticket.0 % (1 << SERIAL_BITS))
    }

    /// Takes back the locks for a message that was not sent.
    pub(crate) fn cancel_message(&self, socket: BorrowedFd<'_>, transit: Transit) {
        remove_one(socket, transit.sent());
        remove_one(socket, TICKETS);
    }

    /// Says that this process is about to leave the socket to a new program.
    #[must_use]
    pub(crate) fn begin_exec(&self, socket: BorrowedFd<'_>) -> bool {
        self.add(socket, own_exec())
    }

    /// Whether this is the only holder.
    pub(crate) fn is_sole(&self, socket: BorrowedFd<'_>) -> bool {
        if !self.is_shared() {
            return true;
        }
        let _ = set_lock(socket, own_exec(), false);
        let is_sole = find_lock(socket, EXECS.start..TRANSITS.end) == Ok(None)
            && find_lock(socket, ORIGIN).is_ok_and(|origin| origin.is_some());
        // Another thread adds its ticket before it sets the flag. So either that comes after this, or is seen below.
        self.is_shared.store(!is_sole, SeqCst);
        if is_sole && find_lock(socket, EXECS.start..TRANSITS.end) != Ok(None) {
            self.is_shared.store(true, SeqCst);
        } else if is_sole {
            self.added.store(0, SeqCst);
        }
        !self.is_shared()
    }

    /// Says that this process is about to close the socket. It is true if no other is known to hold it.
    pub(crate) fn leave(&self, socket: BorrowedFd<'_>) -> bool {
        if !self.is_shared() {
            return true;
        }
        if self.has_left.load(SeqCst) {
            return false;
        }
        let _ = set_lock(socket, own_exec(), false);
        let has_others = remove_one(socket, TICKETS);
        self.has_left.store(has_others, SeqCst);
        !has_others
    }

    /// Undoes [`Self::leave`], if the process turns out to be using the socket still.
    #[inline]
    #[must_use]
    pub(crate) fn stay(&self, socket: BorrowedFd<'_>) -> bool {
        !self.has_left.load(SeqCst)
            || !self.has_left.swap(false, SeqCst)
            || self.add_ticket(socket, Ticket::unique())
    }
}
