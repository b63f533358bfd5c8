//! `FILE` streams on accelerated sockets.
//!
//! glibc's stdio reads, writes and closes through tables of its own functions, and never through
//! the symbols that a preloaded library replaces. So three entries of those tables are pointed
//! here. That covers every stream alike: `fdopen`, a standard stream that `dup2` or `exec` has put
//! on a socket, and C++'s streams on top of them.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use libc::FILE;
use rustix::mm::{MprotectFlags, mprotect};
use tasio_client::Direction;
use tasio_interpose::{loader, next, page_size};

use crate::buffers::Buffers;
use crate::dispatch::{Stream, transfer};
use crate::{entry, io, table, takeover, thread, transition};

/// The tables for narrow and wide streams, each of this many words.
const TABLES: [&CStr; 2] = [c"_IO_file_jumps", c"_IO_wfile_jumps"];
const WORDS: usize = 21;

/// The flag in a stream's first field that `ferror` reports.
const ERROR_SEEN: c_int = 0x20;

static ADDRESSES: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

/// Finds the tables.
pub(crate) fn start() {
    let _ = transition::ON_SOCKET.set(reroute);
    for (name, address) in TABLES.iter().zip(&ADDRESSES) {
        address.store(loader::next_definition(name).map_or(0, <*mut c_void>::expose_provenance), Relaxed);
    }
}

/// Points stdio here, once the process has a socket that needs it.
fn reroute() {
    static DONE: AtomicBool = AtomicBool::new(false);
    if DONE.load(Relaxed) || ADDRESSES[0].load(Relaxed) == 0 || DONE.swap(true, Relaxed) {
        return;
    }
    let replacements = [
        (real_read() as usize, read as *const () as usize),
        (real_write() as usize, write as *const () as usize),
        (real_close() as usize, close as *const () as usize),
    ];
    for table in ADDRESSES.iter().map(|address| address.load(Relaxed)).filter(|&address| address != 0) {
        // SAFETY: the symbol is an array of that many words, which lasts as long as the process.
        for entry in unsafe { &*std::ptr::with_exposed_provenance::<[AtomicUsize; WORDS]>(table) } {
            if let Some(&(_, ours)) = replacements.iter().find(|(theirs, _)| *theirs == entry.load(Relaxed)) {
                overwrite(entry, ours);
            }
        }
    }
}

/// Stores to a word that the loader may have made read-only, and leaves its page as it was.
fn overwrite(entry: &AtomicUsize, value: usize) {
    // FUTEX_WAKE_OP, adding zero to the word: it fails, and does not fault, if that is read-only.
    const WAKE_OP: c_int = libc::FUTEX_WAKE_OP | libc::FUTEX_PRIVATE_FLAG;
    const ADD_NOTHING: usize = 1 << 28;
    let size = page_size();
    let word = entry.as_ptr();
    let page = word.map_addr(|address| address / size * size).cast::<c_void>();
    // SAFETY: the probe changes nothing, and the page holds data alone, so it stays readable throughout.
    unsafe {
        if tasio_interpose::syscall!(SYS_futex, word, WAKE_OP, 0, 0, word, ADD_NOTHING).is_ok() {
            entry.store(value, Relaxed);
        } else if mprotect(page, size, MprotectFlags::READ | MprotectFlags::WRITE).is_ok() {
            entry.store(value, Relaxed);
            let _ = mprotect(page, size, MprotectFlags::READ);
        }
    }
}

fn real_read() -> unsafe extern "C-unwind" fn(*mut FILE, *mut c_void, isize) -> isize {
    next!(_IO_file_read: fn(*mut FILE, *mut c_void, isize) -> isize)
}

fn real_write() -> unsafe extern "C-unwind" fn(*mut FILE, *const c_void, isize) -> isize {
    next!(_IO_file_write: fn(*mut FILE, *const c_void, isize) -> isize)
}

fn real_close() -> unsafe extern "C-unwind" fn(*mut FILE) -> c_int {
    next!(_IO_file_close: fn(*mut FILE) -> c_int)
}

/// `perror`, which in libc writes through a duplicate that the library has not seen.
///
/// # Safety
/// As `perror`.
pub(crate) unsafe fn print_error(prefix: *const c_char) {
    unsafe extern "C" {
        static stderr: *mut FILE;
    }
    // SAFETY: the prefix is null or a string, and each format has its arguments.
    unsafe {
        if prefix.is_null() || *prefix == 0 {
            libc::fprintf(stderr, c"%m\n".as_ptr());
        } else {
            libc::fprintf(stderr, c"%s: %m\n".as_ptr(), prefix);
        }
    }
}

/// # Safety
/// `stream` is open.
unsafe fn descriptor(stream: *mut FILE) -> c_int {
    // SAFETY: the caller vouches for it.
    tasio_interpose::errno::preserved(|| unsafe { libc::fileno(stream) })
}

unsafe extern "C-unwind" fn read(stream: *mut FILE, buffer: *mut c_void, len: isize) -> isize {
    // SAFETY: stdio passes an open stream and its buffer.
    unsafe {
        let read = |socket: Stream<'_>| io::read(socket, Buffers::one(buffer, len.cast_unsigned()), 0);
        transfer(descriptor(stream), Some(Direction::In), read, || real_read()(stream, buffer, len))
    }
}

unsafe extern "C-unwind" fn write(stream: *mut FILE, buffer: *const c_void, len: isize) -> isize {
    // SAFETY: stdio passes an open stream and its buffer, and holds the lock that guards the flags.
    unsafe {
        let fd = descriptor(stream);
        let mut done = 0;
        while done < len {
            let rest = buffer.byte_offset(done);
            let send = |socket: Stream<'_>| {
                io::send(socket, fd, Buffers::one(rest, (len - done).cast_unsigned()), 0)
            };
            let mut was_passed = false;
            let count = transfer(fd, Some(Direction::Out), send, || {
                was_passed = true;
                real_write()(stream, rest, len - done)
            });
            if was_passed {
                return done + count;
            }
            if count < 0 {
                *stream.cast::<c_int>() |= ERROR_SEEN;
                break;
            }
            done += count;
        }
        done
    }
}

unsafe extern "C-unwind" fn close(stream: *mut FILE) -> c_int {
    // SAFETY: stdio passes an open stream, whose descriptor is its own to close.
    unsafe {
        let fd = descriptor(stream);
        thread::note_kernel_activity();
        crate::stats::close(fd);
        table::tag(fd)
            .and_then(|_| entry::call(|| takeover::close(fd)))
            .unwrap_or_else(|| real_close()(stream))
    }
}
