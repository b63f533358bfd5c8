//! The library's own mapping of an io_uring's submission queue, through which it sees requests before the kernel does.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Acquire;

use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use crate::kernel::borrow;

/// The flags of `io_uring_setup` that change how requests reach the kernel, or where they lie.
const SQPOLL: u32 = 1 << 1;
const SQE128: u32 = 1 << 10;
const NO_MMAP: u32 = 1 << 14;
const NO_SQARRAY: u32 = 1 << 16;
/// Any flag from this one on is unknown to the library.
const FIRST_UNKNOWN: u32 = 1 << 19;
const ENTRIES_OFFSET: u64 = 0x1000_0000;

/// The start of `struct io_uring_params`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Parameters {
    entries: u32,
    _completion_entries: u32,
    flags: u32,
    _rest: [u32; 7],
    head: u32,
    tail: u32,
    _other_offsets: [u32; 4],
    array: u32,
}

/// `struct io_uring_sqe`.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Request {
    pub(crate) opcode: u8,
    pub(crate) flags: u8,
    _priority: u16,
    pub(crate) fd: c_int,
    pub(crate) offset: u64,
    pub(crate) address: u64,
    pub(crate) len: u32,
    _operation_flags: u32,
    user_data: u64,
    _buffer_and_personality: u32,
    pub(crate) splice_fd: c_int,
    _rest: [u64; 2],
}

impl Request {
    /// Turns it into one that does nothing and succeeds.
    pub(crate) fn make_nop(&mut self) {
        *self = Self { flags: self.flags, user_data: self.user_data, ..Self::default() };
    }
}

struct Region(*mut c_void, usize);

impl Region {
    fn map(fd: c_int, offset: u64, len: usize) -> Option<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no existing memory is replaced.
        unsafe { mmap(null_mut(), len, access, MapFlags::SHARED, borrow(fd), offset) }
            .ok()
            .map(|base| Self(base, len))
    }

    fn word(&self, offset: usize) -> u32 {
        assert!(offset.is_multiple_of(4) && offset + 4 <= self.1);
        // SAFETY: the word is aligned, and inside the mapping.
        unsafe { AtomicU32::from_ptr(self.0.byte_add(offset).cast()) }.load(Acquire)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing borrows it.
        let _ = unsafe { munmap(self.0, self.1) };
    }
}

pub(crate) struct SubmissionQueue {
    parameters: Parameters,
    ring: Region,
    requests: Region,
}

// SAFETY: the mappings belong to no thread.
unsafe impl Send for SubmissionQueue {}
// SAFETY: their words are read as atomics, and a request is touched only by the thread that submits it.
unsafe impl Sync for SubmissionQueue {}

impl SubmissionQueue {
    /// Maps the queue of a ring that has just been made, unless its requests could reach the kernel unseen.
    pub(crate) fn map(fd: c_int, parameters: Parameters) -> Option<Self> {
        if parameters.flags & (SQPOLL | NO_MMAP) != 0 || parameters.flags >= FIRST_UNKNOWN {
            return None;
        }
        let entries = parameters.entries as usize;
        let array_len = if parameters.flags & NO_SQARRAY == 0 { 4 * entries } else { 0 };
        let ring_len =
            (parameters.array as usize + array_len).max(parameters.head.max(parameters.tail) as usize + 4);
        let ring = Region::map(fd, 0, ring_len)?;
        let requests = Region::map(fd, ENTRIES_OFFSET, entries * Self::stride(&parameters))?;

        Some(Self { parameters, ring, requests })
    }

    fn stride(parameters: &Parameters) -> usize {
        size_of::<Request>() * if parameters.flags & SQE128 == 0 { 1 } else { 2 }
    }

    /// Visits the first `most` requests that wait for the kernel.
    ///
    /// # Safety
    /// The calling thread is about to submit them.
    pub(crate) unsafe fn for_each(&self, most: u32, mut visit: impl FnMut(&mut Request)) {
        let Parameters { entries, flags, head, tail, array, .. } = self.parameters;
        let head = self.ring.word(head as usize);
        for ahead in 0..self.ring.word(tail as usize).wrapping_sub(head).min(most).min(entries) {
            let position = head.wrapping_add(ahead) % entries;
            let index = if flags & NO_SQARRAY == 0 {
                self.ring.word(array as usize + 4 * position as usize)
            } else {
                position
            };
            if index < entries {
                // SAFETY: the request is inside the mapping. The program has finished with it, and the kernel has yet to start.
                visit(unsafe {
                    &mut *self.requests.0.byte_add(index as usize * Self::stride(&self.parameters)).cast()
                });
            }
        }
    }
}
