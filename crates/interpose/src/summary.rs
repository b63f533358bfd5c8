//! A process's part in `tasio run --summary`.
//!
//! Each process sends its figures to the helper's datagram socket as they change, and its report as it exits. The program then waits for an answer, which comes
//! once the summary has been printed, so that this is before its parent sees it end. With no helper, the program
//! prints the summary [itself](unaided).

mod unaided;

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicI64};
use std::time::Duration;

use rustix::fs::FileType;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tasio_summary::{Collector, SummaryRequest};

use self::unaided::Unaided;
use crate::exit_fd::ExitFd;
use crate::shared::SHARED;
use crate::{hidden, lifecycle, variable};

/// A summary that is not being made holds up an exit for no longer than this, each way.
const TIMEOUT: Duration = Duration::from_secs(1);

#[derive(zerocopy::FromZeros)]
#[repr(C)]
pub(crate) struct Summary {
    socket: ExitFd,
    program: AtomicI32,
    takes_interims: AtomicBool,
    unaided: Unaided,
}

/// Whether this library may send its figures now: a thousand times at once, and then a hundred times a second.
pub(crate) fn is_interim_due() -> bool {
    const GAP_MILLIS: i64 = 10;
    const BURST_MILLIS: i64 = 1000 * GAP_MILLIS;
    static SPENT_UNTIL: AtomicI64 = AtomicI64::new(0);
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes only that value. `rustix` would first look for the vDSO, with system calls of its own.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &raw mut time) };
    let now = time.tv_sec * 1000 + time.tv_nsec / 1_000_000;
    let spend = |until: i64| (until < now + BURST_MILLIS).then(|| until.max(now) + GAP_MILLIS);
    SPENT_UNTIL.fetch_update(SeqCst, SeqCst, spend).is_ok()
}

fn connect(socket: &OwnedFd, name: &str) -> rustix::io::Result<()> {
    net::bind(socket, &SocketAddrUnix::new_unnamed())?;
    net::connect(socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
    [Timeout::Send, Timeout::Recv]
        .into_iter()
        .try_for_each(|way| set_socket_timeout(socket, way, Some(TIMEOUT)))
}

/// Says that the process is about to install a seccomp filter.
pub fn before_seccomp_filter() {
    crate::by_name::redirect();
    SHARED.report.file.before_seccomp_filter();
    let summary = &SHARED.report.summary;
    summary.takes_interims.store(false, SeqCst);
    summary.socket.before_seccomp_filter();
    if summary.is_program() {
        summary.unaided.before_seccomp_filter();
    }
}

impl Summary {
    pub(crate) fn open(&self) {
        let setting =
            variable(tasio_summary::VARIABLE).and_then(|value| SummaryRequest::parse(value.to_str().ok()?));
        let Some(SummaryRequest { program, collector }) = setting else { return };
        self.program.store(program, SeqCst);
        match collector {
            Collector::Helper { socket } => self.connect_to_helper(socket),
            Collector::Program { topics, stderr, path } => {
                self.unaided.open(program == lifecycle::pid(), topics, stderr, path)
            }
        }
    }

    fn connect_to_helper(&self, name: &str) {
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
        let Ok(socket) = socket else { return };
        if connect(&socket, name).is_ok() {
            self.socket.keep(socket)
        } else {
            hidden::close(socket)
        }
        self.takes_interims.store(self.socket.was_kept(), SeqCst);
    }

    #[inline]
    pub(crate) fn takes_interims(&self) -> bool {
        self.takes_interims.load(SeqCst)
    }

    /// A helper that has gone or is paused is tried only once.
    pub(crate) fn send_interim(&self, line: &[u8]) {
        let sent = self.socket.get().map(|socket| rustix::io::write(socket, line));
        if !matches!(sent, Some(Ok(_))) {
            self.takes_interims.store(false, SeqCst);
        }
    }

    pub(crate) fn is_wanted(&self) -> bool {
        self.socket.was_kept() || self.unaided.is_open()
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
        let status = || rustix::fs::fstat(rustix::stdio::stdout());
        let is_file = || status().is_ok_and(|found| FileType::from_raw_mode(found.st_mode).is_file());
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
        if self.unaided.is_open() {
            return self.unaided.finish(line, self.is_program());
        }
        let Some(socket) = self.socket.get() else { return };
        if rustix::io::write(socket, line).is_ok() && self.is_program() {
            let _ = rustix::io::read(socket, &mut [0u8; 1]);
        }
    }
}
