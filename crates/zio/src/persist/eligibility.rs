//! Whether zIO will see every use of a file. If not, its appends must not be logged.

use std::ffi::c_int;
use std::os::unix::ffi::OsStrExt;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use rustix::io::Errno;
use rustix::process::{Resource, WaitId, WaitIdOptions, getrlimit, waitid};

use super::{directory, files, locks};
use crate::sys::{raw, try_lock_briefly};

/// Why a large append to a file in the directory was not logged, as the report says it.
pub(super) type Obstacle = &'static str;

pub(super) const LOCKED: Obstacle = "the file is locked, or the program shares files under locks";

static LAST_OBSTACLE: Mutex<Option<Obstacle>> = Mutex::new(None);

pub(super) fn note(obstacle: Obstacle) {
    if let Some(mut last) = try_lock_briefly(&LAST_OBSTACLE) {
        *last = Some(obstacle);
    }
}

pub(crate) fn last_obstacle() -> Option<Obstacle> {
    *try_lock_briefly(&LAST_OBSTACLE)?
}

tasio_interpose::sparse! {
    /// A bit for each descriptor that belongs to a stream. stdio reads and writes from inside libc, unseen.
    static STREAMS: [AtomicU64; 1024] = [const { AtomicU64::new(0) }; 1024];
}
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
    if let Some((word, bit)) = stream_bit(fd) {
        word.fetch_and(!bit, SeqCst);
    }
}

fn has_stream(inode: u64) -> bool {
    let words = (0..).step_by(64).zip(&STREAMS).map(|(first, word)| (first, word.load(SeqCst)));
    let listed = words.filter(|&(_, word)| word != 0).flat_map(|(first, word)| {
        (0..64).filter(move |bit| word >> bit & 1 != 0).map(move |bit| first + bit)
    });
    HAS_UNLISTED_STREAM.load(SeqCst) || (0..3).chain(listed).any(|fd| files::inode_of(fd) == Some(inode))
}

/// A child need not have the library, and so may hold no lock on the directory.
fn has_other_process() -> bool {
    let any_kind = WaitIdOptions::from_bits_retain(libc::__WALL.cast_unsigned());
    let only_ask = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT | any_kind;
    !matches!(waitid(WaitId::All, only_ask), Err(Errno::CHILD)) || !directory::is_alone()
}

/// Whether the process maps that inode, or a ring through which the kernel takes requests.
fn is_mapped(inode: u64) -> Result<bool, Errno> {
    let inode = inode.to_string();
    let mut is_mapped = false;
    raw::for_each_line(c"/proc/thread-self/maps", |line| {
        let mut fields = line.split(u8::is_ascii_whitespace).filter(|field| !field.is_empty()).skip(4);
        is_mapped |= fields.next() == Some(inode.as_bytes())
            || matches!(fields.next(), Some(b"anon_inode:[io_uring]" | b"/[aio]"));
    })?;
    Ok(is_mapped)
}

/// The path from the directory to an open file, if it lies there.
pub(super) fn name_of(fd: c_int) -> Option<Vec<u8>> {
    let path = directory::path_of(fd);
    if path == Err(Errno::NOENT) {
        note("/proc is not mounted, so there is no telling which files are mapped");
    }
    Some(path.ok()?.strip_prefix(&directory::get()?.path).ok()?.as_os_str().as_bytes().into())
}

pub(super) fn check(inode: u64) -> Result<(), Obstacle> {
    if locks::are_used_for_sharing() {
        Err(LOCKED)
    } else if has_other_process() {
        Err("the process has a child, or another process of the program is running")
    } else if has_stream(inode) {
        Err("the file is also open as a stdio stream")
    } else if getrlimit(Resource::Fsize).current.is_some() {
        Err("the process has a limit on file size")
    } else if is_mapped(inode).unwrap_or(true) {
        Err("the file is mapped, or the process uses asynchronous I/O")
    } else {
        Ok(())
    }
}
