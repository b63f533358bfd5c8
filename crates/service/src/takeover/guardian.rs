//! A second process, which thaws the frozen sockets if the service is killed or crashes.
//!
//! The two share one table of descriptors. So the sockets need not be passed, and the XDP program, the control sockets and
//! the service's lock all last until the guardian has finished. It learns where each connection stands from the rings, and
//! from a journal that has a slot for each descriptor.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, OnceLock};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{self, Pid, PidfdFlags, Signal, WaitOptions};
use serde::{Deserialize, Serialize};
use tasio_dataplane::{Cause, LastState};
use tasio_nic::Injector;
use tasio_queues::{Change, SpliceMemory};
use tasio_wire::Seq;

use super::freeze::{Held, Snapshot};
use super::sockopt;

const SLOT_LEN: usize = 256;

/// The table of descriptors starts with room for this many.
const TABLE_LEN: RawFd = 1 << 14;

static JOURNAL: OnceLock<File> = OnceLock::new();

/// What the service is doing with a socket.
#[derive(Serialize, Deserialize)]
pub(super) enum Entry {
    Unfrozen,
    /// It is giving an unfrozen socket the ring's bytes.
    Resending,
    Frozen(Snapshot),
    Thawing(Snapshot),
}

/// The descriptor of the socket's memory, and its entry. A slot of zeros reads as `None`.
type Slot = Option<(RawFd, Entry)>;

/// Writes a socket's slot, if there is a guardian.
pub(super) fn note(socket: BorrowedFd<'_>, slot: Slot) {
    let Some(journal) = JOURNAL.get() else { return };
    let mut bytes = [0; SLOT_LEN];
    postcard::to_slice(&slot, &mut bytes).expect("a slot holds any entry");
    let _ = journal.write_all_at(&bytes, u64::from(socket.as_raw_fd().cast_unsigned()) * SLOT_LEN as u64);
}

/// The process. Dropping this ends it, for a service that has given everything back.
pub struct Guardian(Pid);

impl Guardian {
    /// Starts it. From then on, a panic ends the service at once.
    ///
    /// # Safety
    /// The process has no other thread.
    pub unsafe fn start() -> io::Result<Self> {
        let journal = File::from(memfd_create("tasio-journal", MemfdFlags::CLOEXEC)?);
        let service = process::pidfd_open(process::getpid(), PidfdFlags::empty())?;
        let journal = JOURNAL.get_or_init(|| journal);
        // Growing a table that is shared stops the service for tens of milliseconds.
        crate::raise_descriptor_limit();
        let _ = rustix::io::fcntl_dupfd_cloexec(journal, TABLE_LEN - 1);
        // SAFETY: with no new stack this is a fork, and by the caller's promise no lock is held.
        let child = unsafe { libc::syscall(libc::SYS_clone, libc::CLONE_FILES | libc::SIGCHLD, 0, 0, 0, 0) };
        if child == 0 {
            let _ = std::panic::catch_unwind(|| stand_by(&service, journal));
            // SAFETY: this ends the child, which must not return to its parent's code.
            unsafe { libc::_exit(0) };
        }
        let child = child.try_into().ok().filter(|&pid| pid > 0).and_then(Pid::from_raw);
        let child = child.ok_or_else(io::Error::last_os_error)?;
        // Unwinding would close the sockets that the guardian is to thaw.
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            report(panic);
            std::process::abort();
        }));
        // Closing it here would close it for the guardian too.
        std::mem::forget(service);
        Ok(Self(child))
    }
}

impl Drop for Guardian {
    fn drop(&mut self) {
        if process::kill_process(self.0, Signal::KILL).is_ok() {
            let _ = process::waitpid(Some(self.0), WaitOptions::empty());
        }
    }
}

fn stand_by(service: &OwnedFd, journal: &File) -> io::Result<()> {
    // Signals for the service's group or unit must not end it.
    let _ = process::setsid();
    let _ = rustix::thread::set_name(c"tasio-guardian");
    for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGQUIT, libc::SIGHUP] {
        // SAFETY: ignoring a signal runs no code.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    retry_on_intr(|| poll(&mut [PollFd::new(service, PollFlags::IN)], None))?;
    let injector = Injector::open()?;
    let mut bytes = [0; SLOT_LEN];
    for socket in 0..RawFd::MAX {
        journal.read_exact_at(&mut bytes, u64::from(socket.cast_unsigned()) * SLOT_LEN as u64)?;
        if let Ok(Some((file, entry))) = postcard::from_bytes::<Slot>(&bytes) {
            // SAFETY: a slot is cleared before its descriptors are closed, and their owner has died.
            let [socket, file] = [socket, file].map(|fd| unsafe { OwnedFd::from_raw_fd(fd) });
            if let Ok(memory) = SpliceMemory::open(file.as_fd()) {
                rescue(Held { socket, memory: Arc::new(memory), file }, &entry, &injector);
            }
        }
    }
    Ok(())
}

/// Where a connection stands, as far as its rings show. All that is unacknowledged may have been sent.
fn last_state(snapshot: &Snapshot, memory: &SpliceMemory) -> LastState {
    let [incoming, outgoing] = [memory.receive_buffer(), memory.send_buffer()];
    outgoing.ring().seal();
    LastState {
        cause: Cause::Operator,
        unacknowledged: Seq(snapshot.send_next) + outgoing.released().position(),
        outstanding: outgoing.ring().held(),
        send_window: snapshot.send_window,
        receive_next: Seq(snapshot.receive_next) + incoming.written().position(),
        receive_window: snapshot.receive_window,
        timestamp: None,
        rtt: snapshot.rtt,
        has_fin: memory.handover().has_fin(),
    }
}

fn rescue(held: Held, entry: &Entry, injector: &Injector) {
    let memory = held.memory.clone();
    match entry {
        Entry::Unfrozen => {
            let _ = sockopt::DETACH_FILTER.set(held.socket.as_fd(), 0);
            held.decline()
        }
        Entry::Resending => held.disconnect(Errno::CONNABORTED),
        Entry::Frozen(snapshot) => held.thaw(injector, snapshot, last_state(snapshot, &memory)),
        Entry::Thawing(snapshot) => {
            let state = last_state(snapshot, &memory);
            held.reset(injector, snapshot, state.unacknowledged + state.outstanding, Errno::CONNABORTED)
        }
    };
    memory.end(SpliceMemory::CLIENT).signal(Change::all(), |_| false);
}
