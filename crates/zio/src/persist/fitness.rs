//! Whether every use of a file will pass a door. If not, its appends must not be logged.

use std::ffi::c_int;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};

use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Resource, WaitId, WaitIdOptions, getrlimit, waitid};

use super::{files, home, locks};
use crate::raw;

/// Why a large append to a file in the directory was not logged.
#[derive(Clone, Copy)]
pub(super) enum Obstacle {
    Company = 1,
    Stream,
    Mapped,
    SizeLimit,
    NoLog,
    Unopened,
    Stranger,
    Locked,
    NoProc,
}

const REASONS: [&str; 9] = [
    "the process has a child, or another process of the program is running",
    "the file is also open as a stdio stream",
    "the file is mapped, or the process uses asynchronous I/O",
    "the process has a limit on file size",
    "the log could not be made: it needs room, and leave to write in the directory",
    "the file could not be opened for reading and writing by its name, or too many are logged",
    "something else changed a logged file or the log",
    "the file is locked, or the program shares files under locks",
    "/proc is not mounted, so there is no telling which files are mapped",
];

static LAST_OBSTACLE: AtomicU8 = AtomicU8::new(0);

impl Obstacle {
    pub(super) fn note(self) {
        LAST_OBSTACLE.store(self as u8, SeqCst);
    }
}

pub(crate) fn last_obstacle() -> Option<&'static str> {
    REASONS.get(usize::from(LAST_OBSTACLE.load(SeqCst)).checked_sub(1)?).copied()
}

/// A bit for each descriptor that belongs to a stream. stdio reads and writes behind every door.
static STREAMS: [AtomicU64; 1024] = [const { AtomicU64::new(0) }; 1024];
static HAS_UNLISTED_STREAM: AtomicBool = AtomicBool::new(false);

fn stream_bit(fd: c_int) -> Option<(&'static AtomicU64, u64)> {
    Some((STREAMS.get(usize::try_from(fd).ok()? / 64)?, 1 << (fd % 64)))
}

pub(crate) fn note_stream(fd: c_int) {
    match stream_bit(fd) {
        Some((word, bit)) => _ = word.fetch_or(bit, SeqCst),
        None => _ = HAS_UNLISTED_STREAM.fetch_or(fd >= 0, SeqCst),
    }
}

pub(crate) fn forget_stream(fd: c_int) {
    stream_bit(fd).inspect(|(word, bit)| _ = word.fetch_and(!bit, SeqCst));
}

fn has_stream(inode: u64) -> bool {
    let words = (0..).step_by(64).zip(&STREAMS).map(|(first, word)| (first, word.load(SeqCst)));
    let listed = words.filter(|&(_, word)| word != 0).flat_map(|(first, word)| {
        (0..64).filter(move |bit| word >> bit & 1 != 0).map(move |bit| first + bit)
    });
    HAS_UNLISTED_STREAM.load(SeqCst) || (0..3).chain(listed).any(|fd| files::inode_of(fd) == Some(inode))
}

/// A child need not have the library, so it is looked for apart from the signs.
fn has_company() -> bool {
    let any_kind = WaitIdOptions::from_bits_retain(libc::__WALL.cast_unsigned());
    let only_ask = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT | any_kind;
    !matches!(waitid(WaitId::All, only_ask), Err(Errno::CHILD)) || !home::is_alone()
}

/// Whether the process maps that inode, or a ring through which the kernel takes requests.
fn is_mapped(inode: u64) -> Result<bool, Errno> {
    let file = fs::open(c"/proc/thread-self/maps", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
    let (mut maps, mut piece) = (Vec::new(), vec![0; 16 << 10]);
    let read = loop {
        match rustix::io::read(&file, &mut piece[..]) {
            Ok(count @ 1..) => maps.extend_from_slice(&piece[..count]),
            end => break end,
        }
    };
    raw::close(file);
    let inode = inode.to_string();
    let is_use = |line: &str| {
        let mut fields = line.split_ascii_whitespace().skip(4);
        fields.next() == Some(&inode) || matches!(fields.next(), Some("anon_inode:[io_uring]" | "/[aio]"))
    };
    read.map(|_| String::from_utf8_lossy(&maps).lines().any(is_use))
}

pub(super) fn check(inode: u64) -> Result<(), Obstacle> {
    if locks::are_used_for_sharing() {
        Err(Obstacle::Locked)
    } else if has_company() {
        Err(Obstacle::Company)
    } else if has_stream(inode) {
        Err(Obstacle::Stream)
    } else if getrlimit(Resource::Fsize).current.is_some() {
        Err(Obstacle::SizeLimit)
    } else if is_mapped(inode).unwrap_or(true) {
        Err(Obstacle::Mapped)
    } else {
        Ok(())
    }
}
