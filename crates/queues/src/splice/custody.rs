//! Who speaks for a connection to another host: the kernel, or the service.
//!
//! The service is the other end of such a splice. It *freezes* the kernel's socket, so that this hears nothing, and later
//! *thaws* it at the sequence numbers that the connection has reached. Until then the client must not write to the socket,
//! nor believe what it says.

use crate::FlowAddress;
use crate::sync::{AtomicU32, Ordering, fence};

/// How far a take-over has got. It only moves forward.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Custody {
    /// The client still writes to the kernel.
    Kernel,
    /// The client writes to its ring, and has sent the service its socket.
    Offered,
    /// The service has the socket, and may have frozen it.
    Service,
    /// The service is thawing the socket, which is unconnected for a moment.
    Thawing,
    /// The socket is right again, and is never frozen for this splice.
    Returned,
}

bitflags::bitflags! {
    /// The directions of a `shutdown`.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Shut: u32 {
        /// `SHUT_RD`.
        const READ = 1;
        /// `SHUT_WR`.
        const WRITE = 1 << 1;
    }
}

/// The shared record of a connection's [`Custody`].
#[derive(Default)]
#[repr(C)]
pub struct Handover {
    custody: AtomicU32,
    /// Where the connection's kicks go.
    pub flow: FlowAddress,
    shut: AtomicU32,
    has_fin: AtomicU32,
}

impl Handover {
    /// The service has a POSIX lock on this byte of the socket for as long as it holds the socket. Unlike a session,
    /// that can be checked by every holder.
    pub const LOCKED_BYTE: i64 = 2;

    /// How far the take-over has got.
    #[inline]
    pub fn custody(&self) -> Custody {
        match self.custody.load(Ordering::Acquire) {
            0 => Custody::Kernel,
            1 => Custody::Offered,
            2 => Custody::Service,
            3 => Custody::Thawing,
            _ => Custody::Returned,
        }
    }

    /// Takes a step that the other side may be about to rule out. It is false if the custody was not `from`.
    pub fn advance(&self, from: Custody, to: Custody) -> bool {
        self.custody.compare_exchange(from as u32, to as u32, Ordering::AcqRel, Ordering::Acquire).is_ok()
    }

    /// Takes a step that is the service's alone.
    pub fn set(&self, custody: Custody) {
        self.custody.store(custody as u32, Ordering::Release);
        fence(Ordering::SeqCst);
    }

    /// Says that the peer's FIN follows the incoming ring's bytes. The service then seals that ring alone.
    pub fn set_fin(&self) {
        self.has_fin.store(1, Ordering::Release);
    }

    /// Whether that has been said.
    pub fn has_fin(&self) -> bool {
        self.has_fin.load(Ordering::Acquire) != 0
    }

    /// Leaves a `shutdown` for the service to make after the thaw. The client must then look at the custody again.
    pub fn defer_shutdown(&self, shut: Shut) {
        self.shut.fetch_or(shut.bits(), Ordering::AcqRel);
        fence(Ordering::SeqCst);
    }

    /// What has been left in that way.
    pub fn deferred_shutdown(&self) -> Shut {
        Shut::from_bits_truncate(self.shut.load(Ordering::Acquire))
    }
}
