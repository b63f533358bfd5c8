//! The summary of a program that can have no helper, as when it is pid 1.
//!
//! Its processes add their reports to totals in shared memory, and the program prints those as it exits. The memory is
//! a file, so that it is found again after `exec`. A program that cannot have the file counts itself and its forks.

use std::ffi::{CStr, CString, c_char};
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{self, FallocateFlags, Mode, OFlags};
use rustix::mm::{self, MapFlags, ProtFlags};
use tasio_summary::{Report, Topics, Totals};

use super::TIMEOUT;
use crate::exit_fd::{ExitFd, identity_of};
use crate::{address_aside, hidden, lifecycle};

const LEN: usize = size_of::<Totals>();

#[derive(zerocopy::FromZeros)]
#[repr(C)]
pub(super) struct Unaided {
    totals: AtomicPtr<Totals>,
    /// The file's name. The program removes it.
    path: AtomicPtr<c_char>,
    tcp: AtomicBool,
    zio: AtomicBool,
    /// The device and inode of the standard error that `tasio run` had.
    stderr_identity: [AtomicU64; 2],
    /// A copy of it, since many programs close theirs as they exit.
    stderr: ExitFd,
    /// Whether the program has installed a seccomp filter, which may allow no more calls than a report takes.
    is_sandboxed: AtomicBool,
}

impl Unaided {
    pub(super) fn open(&self, is_program: bool, topics: Topics, stderr: [u64; 2], path: &str) {
        let Ok(path) = CString::new(path) else { return };
        let totals = map_file(&path, is_program).or_else(|| is_program.then(|| map(None)).flatten());
        self.totals.store(totals.unwrap_or_default(), SeqCst);
        self.path.store(path.into_raw(), SeqCst);
        self.tcp.store(topics.tcp, SeqCst);
        self.zio.store(topics.zio, SeqCst);
        for (stored, part) in self.stderr_identity.iter().zip(stderr) {
            stored.store(part, SeqCst);
        }
        // A forked daemon would keep the copy open, and a pipe's reader waiting. Nothing outlives pid 1.
        if is_program
            && lifecycle::pid() == 1
            && let Ok(copy) = rustix::io::fcntl_dupfd_cloexec(rustix::stdio::stderr(), 3)
        {
            self.stderr.keep(copy);
        }
    }

    pub(super) fn is_open(&self) -> bool {
        !self.totals.load(SeqCst).is_null()
    }

    /// Adds this process's report. The program then prints the summary.
    pub(super) fn finish(&self, line: &[u8], is_program: bool) {
        // SAFETY: the mapping is never unmapped, and any bytes in it are totals.
        let totals = unsafe { self.totals.load(SeqCst).as_ref() };
        let Some((totals, report)) = totals.zip(Report::new(line)) else { return };
        totals.add(report);
        if !is_program {
            return;
        }
        let is_sandboxed = self.is_sandboxed.load(SeqCst);
        let identity = self.stderr_identity.each_ref().map(|part| part.load(SeqCst));
        let is_same = |file: &BorrowedFd<'_>| identity_of(*file) == Some(identity);
        if let Some(stderr) = self.stderr.get().into_iter().chain([rustix::stdio::stderr()]).find(is_same) {
            let topics = Topics { tcp: self.tcp.load(SeqCst), zio: self.zio.load(SeqCst) };
            totals.describe(topics, report.remarks(), &mut |line| {
                if is_sandboxed || can_write(stderr) {
                    say(stderr, line);
                }
            });
        }
        if !is_sandboxed {
            self.remove_file();
        }
    }

    /// Does now, in the program, what its filter might kill it for as it exits.
    pub(super) fn before_seccomp_filter(&self) {
        if self.is_open() && !self.is_sandboxed.swap(true, SeqCst) {
            self.remove_file();
        }
    }

    fn remove_file(&self) {
        // SAFETY: `open` leaked this C string.
        let _ = fs::unlink(unsafe { CStr::from_ptr(self.path.load(SeqCst)) });
    }
}

fn map_file(path: &CStr, may_create: bool) -> Option<*mut Totals> {
    let mut flags = OFlags::RDWR | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    flags.set(OFlags::CREATE, may_create);
    let file = fs::open(path, flags, Mode::RUSR | Mode::WUSR).ok()?;
    let totals = is_safe_to_map(&file).then(|| map(Some(file.as_fd()))).flatten();
    hidden::close(file);
    totals
}

/// An access would raise `SIGBUS` if another user could shorten the file, or if its file system had no room for it.
/// Growing it past the limit on file sizes would raise `SIGXFSZ`.
fn is_safe_to_map(file: &OwnedFd) -> bool {
    use rustix::process::{Resource, geteuid, getrlimit};
    fs::fstat(file).is_ok_and(|found| found.st_uid == geteuid().as_raw())
        && getrlimit(Resource::Fsize).current.is_none_or(|limit| limit >= LEN as u64)
        && fs::fallocate(file, FallocateFlags::empty(), 0, LEN as u64).is_ok()
}

fn map(file: Option<BorrowedFd<'_>>) -> Option<*mut Totals> {
    let hint = ptr::without_provenance_mut(address_aside(LEN)?);
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: without `MAP_FIXED` nothing is replaced.
    let start = unsafe {
        match file {
            Some(file) => mm::mmap(hint, LEN, access, MapFlags::SHARED, file, 0),
            None => mm::mmap_anonymous(hint, LEN, access, MapFlags::SHARED),
        }
    };
    start.ok().map(<*mut _>::cast)
}

/// Whether a line would neither hold up the exit nor raise `SIGPIPE`.
fn can_write(stderr: BorrowedFd<'_>) -> bool {
    let mut awaited = [PollFd::from_borrowed_fd(stderr, PollFlags::OUT)];
    poll(&mut awaited, Timespec::try_from(TIMEOUT).ok().as_ref()).is_ok()
        && awaited[0].revents() == PollFlags::OUT
}

fn say(stderr: BorrowedFd<'_>, line: std::fmt::Arguments<'_>) {
    let mut bytes = [0; 320];
    let mut room = &mut bytes[..];
    let _ = writeln!(room, "tasio: {line}");
    let unused = room.len();
    let _ = rustix::io::write(stderr, &bytes[..bytes.len() - unused]);
}
