//! Sends a splice's unread bytes through the kernel for a writer that is idle, so that its peer can hand its socket on.
//!
//! That takes the writer's socket, which the kernel lends only to a process that may trace the writer.

use std::os::fd::OwnedFd;

use rustix::net::{self, SendFlags, sockopt};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use tasio_queues::{Side, SpliceMemory};

/// One end of a splice.
pub(crate) struct Writer {
    pub(crate) pid: u32,
    pub(crate) cookie: u64,
    pub(crate) memory: SpliceMemory,
    pub(crate) side: Side,
}

impl Writer {
    fn borrow_socket(&self) -> Option<OwnedFd> {
        let process = pidfd_open(Pid::from_raw(self.pid.try_into().ok()?)?, PidfdFlags::empty()).ok()?;
        let (_, fd) = self.memory.end(self.side).holder();
        let socket = pidfd_getfd(process, fd, PidfdGetfdFlags::empty()).ok()?;
        (sockopt::socket_cookie(&socket) == Ok(self.cookie)).then_some(socket)
    }

    /// Resends what the kernel will take at once. The writer can make this block, by keeping its socket locked.
    pub(crate) fn resend(self) {
        let ring = self.memory.ring(self.side);
        let is_ready = ring.tail().is_sealed() && !ring.tail().has_holes();
        let Some(socket) = self.borrow_socket().filter(|_| is_ready) else { return };
        // Sending on a connection that has failed would take its error from the writer.
        if net::getpeername(&socket).is_err() {
            return;
        }
        ring.reclaim();
        if let Some(mut resend) = ring.begin_resend() {
            let send = |bytes: &[u8]| net::send(&socket, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
            let _ = self.memory.resend(self.side, &mut resend, send);
        }
    }
}
