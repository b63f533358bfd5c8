//! A process's part in `tasio run --summary`.
//!
//! `TASIO_SUMMARY` holds the program's pid and, after a colon, the abstract name of a datagram socket.
//! Each process sends its report there. The program then waits for an answer, which comes once the
//! summary has been printed, so that this is before its parent sees it end.

use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::fs::FileType;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::held::Held;
use crate::{hidden, lifecycle, variable};

/// A summary that is not being made holds up an exit for no longer than this, each way.
const PATIENCE: Duration = Duration::from_secs(1);

#[repr(C)]
pub(crate) struct Summary {
    socket: Held,
    program: AtomicI32,
}

fn connect(socket: &OwnedFd, name: &str) -> rustix::io::Result<()> {
    net::bind(socket, &SocketAddrUnix::new_unnamed())?;
    net::connect(socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
    [Timeout::Send, Timeout::Recv]
        .into_iter()
        .try_for_each(|way| set_socket_timeout(socket, way, Some(PATIENCE)))
}

impl Summary {
    pub(crate) const fn new() -> Self {
        Self { socket: Held::new(), program: AtomicI32::new(0) }
    }

    pub(crate) fn open(&self) {
        let value = variable(c"TASIO_SUMMARY").and_then(|value| value.to_str().ok()?.split_once(':'));
        let Some((program, name)) = value else { return };
        let Ok(socket) = net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)
        else {
            return;
        };
        self.program.store(program.parse().unwrap_or(0), SeqCst);
        if connect(&socket, name).is_ok() { self.socket.keep(socket) } else { hidden::close(socket) }
    }

    pub(crate) fn is_wanted(&self) -> bool {
        self.socket.was_kept()
    }

    fn is_program(&self) -> bool {
        self.is_wanted() && self.program.load(SeqCst) == lifecycle::pid()
    }

    /// `exit` would write the program's last output only after the summary. A pipe is left alone: its
    /// `SIGPIPE` would end the program before `exit` has written its other files.
    pub(crate) fn flush_output(&self) {
        unsafe extern "C" {
            static mut _IO_2_1_stdout_: u8;
            fn ftrylockfile(stream: *mut libc::FILE) -> libc::c_int;
            fn funlockfile(stream: *mut libc::FILE);
        }
        let is_file = || {
            rustix::fs::fstat(rustix::stdio::stdout())
                .is_ok_and(|found| FileType::from_raw_mode(found.st_mode).is_file())
        };
        let output = (&raw mut _IO_2_1_stdout_).cast();
        // SAFETY: libc's own standard output is never freed, and flushing it once closed does nothing.
        unsafe {
            if self.is_program() && is_file() && ftrylockfile(output) == 0 {
                libc::fflush(output);
                funlockfile(output);
            }
        }
    }

    pub(crate) fn send(&self, line: &[u8]) {
        let Some(socket) = self.socket.get() else { return };
        if rustix::io::write(socket, line).is_ok() && self.is_program() {
            let _ = rustix::io::read(socket, &mut [0u8; 1]);
        }
    }
}
