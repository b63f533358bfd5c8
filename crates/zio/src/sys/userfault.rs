//! The kernel's userfaultfd interface.
//!
//! The `userfaultfd` crate goes through libc's `read` and `ioctl`, which the libraries replace, and which
//! need a thread's `errno`. The handler has none.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use linux_raw_sys::general as abi;
use linux_raw_sys::ioctl::{
    UFFDIO_API, UFFDIO_COPY, UFFDIO_REGISTER, UFFDIO_UNREGISTER, UFFDIO_WAKE, UFFDIO_ZEROPAGE,
};
use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;
use rustix::ioctl::opcode;
use rustix::mm::{UserfaultfdFlags, userfaultfd};
use tasio_interpose::syscall;
use tasio_persist::Descriptor;

use super::pages;
use crate::range::Range;

const UFFDIO_MOVE: u32 = opcode::read_write::<[u64; 5]>(0xAA, 0x05);
const UFFDIO_CONTINUE: u32 = opcode::read_write::<[u64; 4]>(0xAA, 0x07);
const USERFAULTFD_IOC_NEW: u32 = opcode::none(0xAA, 0x00);
const MODE_DONTWAKE: u64 = 1;
const MOVE_MODE_ALLOW_SRC_HOLES: u64 = 2;
const REGISTER_MODE_MISSING: u64 = 1;

/// What the kernel tells us. The thread that caused it waits until it has been read.
pub(crate) enum Event {
    /// An absent page was touched. This thread waits on, until it is woken.
    Fault(usize),
    Unmapped(Range),
    /// `MADV_DONTNEED` or `MADV_FREE`.
    Discarded(Range),
    Moved {
        from: Range,
        to: usize,
    },
    /// A `fork` that bypassed libc. The descriptor serves the child's memory.
    Forked(Descriptor),
}

/// Opens a descriptor that also receives the faults which the kernel takes in system calls.
pub(crate) fn open(reports_forks: bool) -> Result<OwnedFd, Errno> {
    let needed = abi::UFFD_FEATURE_MOVE
        | abi::UFFD_FEATURE_EVENT_UNMAP
        | abi::UFFD_FEATURE_EVENT_REMOVE
        | abi::UFFD_FEATURE_EVENT_REMAP;
    open_with(if reports_forks { needed | abi::UFFD_FEATURE_EVENT_FORK } else { needed })
}

/// Opens a descriptor that only reports forks. That needs `CAP_SYS_PTRACE`, even where a descriptor does not.
///
/// A `fork` waits for each descriptor's event to be read, in the order of their first registered pages. Reading
/// the first lets us fill the child, and leaving this one unread keeps the parent from exiting meanwhile.
pub(crate) fn open_fork_barrier() -> Result<OwnedFd, Errno> {
    open_with(abi::UFFD_FEATURE_EVENT_FORK)
}

fn open_with(features: u32) -> Result<OwnedFd, Errno> {
    let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK;
    // SAFETY: creating the descriptor changes no memory.
    let fd = unsafe { userfaultfd(flags) }.or_else(|refusal| open_device(flags).map_err(|_| refusal))?;
    match Userfault(fd.as_fd()).control(UFFDIO_API, &mut [abi::UFFD_API.into(), features.into(), 0]) {
        Ok(()) => Ok(fd),
        Err(error) => {
            drop(Descriptor::from(fd));
            Err(error)
        }
    }
}

fn open_device(flags: UserfaultfdFlags) -> Result<OwnedFd, Errno> {
    let device =
        Descriptor::from(fs::open(c"/dev/userfaultfd", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?);
    // SAFETY: this request takes flags, not a pointer.
    let fd = unsafe { syscall!(SYS_ioctl, device.as_fd().as_raw_fd(), USERFAULTFD_IOC_NEW, flags.bits()) };
    // SAFETY: the request returns a new descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(RawFd::try_from(fd?).map_err(|_| Errno::BADF)?) })
}

/// The descriptor, by the number that the calling thread knows it under. Ranges are whole pages.
#[derive(Clone, Copy)]
pub(crate) struct Userfault<'a>(pub(crate) BorrowedFd<'a>);

impl Userfault<'_> {
    /// Every request's argument is a few 64-bit words.
    fn control(self, request: u32, words: &mut [u64]) -> Result<(), Errno> {
        // SAFETY: each caller passes as many words as its request has.
        unsafe { syscall!(SYS_ioctl, self.0.as_raw_fd(), request, words.as_mut_ptr()) }.map(drop)
    }

    /// A request whose last word reports progress. Returns the bytes done, if there were any.
    fn transfer<const N: usize>(self, request: u32, mut words: [u64; N]) -> Result<usize, Errno> {
        let result = self.control(request, &mut words);
        match (words[N - 1], result) {
            // Only a userfaultfd writes that word, and older ones not for EAGAIN.
            (0, Err(error @ (Errno::AGAIN | Errno::INVAL | Errno::SRCH))) => Err(error),
            (0, _) => Err(Errno::BADF),
            // The word is a count, or a negated error.
            (progress, _) => usize::try_from(progress.cast_signed()).map_err(|_| {
                i32::try_from(progress.wrapping_neg()).map_or(Errno::INVAL, Errno::from_raw_os_error)
            }),
        }
    }

    pub(crate) fn register(self, pages: &Range) -> Result<(), Errno> {
        self.control(UFFDIO_REGISTER, &mut [pages.start as u64, pages.len() as u64, REGISTER_MODE_MISSING, 0])
    }

    pub(crate) fn unregister(self, pages: &Range) -> Result<(), Errno> {
        self.control(UFFDIO_UNREGISTER, &mut [pages.start as u64, pages.len() as u64])
    }

    pub(crate) fn wake(self, pages: &Range) {
        // This fails only for a range outside the address space, where nobody waits.
        let _ = self.control(UFFDIO_WAKE, &mut [pages.start as u64, pages.len() as u64]);
    }

    /// Fills absent pages with the bytes at `source`.
    pub(crate) fn copy(self, pages: &Range, source: usize) -> Result<usize, Errno> {
        self.transfer(UFFDIO_COPY, [pages.start as u64, source as u64, pages.len() as u64, MODE_DONTWAKE, 0])
    }

    /// Fills absent pages with zeros.
    pub(crate) fn zero(self, pages: &Range) -> Result<usize, Errno> {
        self.transfer(UFFDIO_ZEROPAGE, [pages.start as u64, pages.len() as u64, MODE_DONTWAKE, 0])
    }

    /// Fails with `EAGAIN` while a change of layout waits to be read, and otherwise only if this is
    /// not a userfaultfd. A fill aimed at a page that is never registered is the cheapest way to ask.
    pub(crate) fn probe(self) -> Result<(), Errno> {
        static UNREGISTERED: u8 = 0;
        match self.zero(&pages::around((&raw const UNREGISTERED).addr())) {
            Err(Errno::NOENT | Errno::SRCH) => Ok(()),
            Err(Errno::AGAIN) => Err(Errno::AGAIN),
            _ => Err(Errno::BADF),
        }
    }

    /// Whether the registered `pages` lie in one mapping. The kernel checks that first, and then refuses this
    /// request for anonymous memory. The errors are those of [`Self::probe`].
    pub(crate) fn is_one_mapping(self, pages: &Range) -> Result<bool, Errno> {
        match self.transfer(UFFDIO_CONTINUE, [pages.start as u64, pages.len() as u64, MODE_DONTWAKE, 0]) {
            Err(error @ (Errno::AGAIN | Errno::BADF)) => Err(error),
            result => Ok(result != Err(Errno::NOENT)),
        }
    }

    /// Moves the pages themselves to the registered, absent ones at `to`.
    pub(crate) fn move_pages(self, pages: &Range, to: usize) -> Result<usize, Errno> {
        let mode = MODE_DONTWAKE | MOVE_MODE_ALLOW_SRC_HOLES;
        self.transfer(UFFDIO_MOVE, [to as u64, pages.start as u64, pages.len() as u64, mode, 0])
    }

    /// The next event. The error is `EAGAIN` if none is waiting, and `EMFILE` if it is a fork's, and there is no
    /// number free for the child's descriptor.
    #[expect(clippy::cast_possible_truncation, reason = "addresses fit, and a descriptor is the low half")]
    pub(crate) fn next_event(self) -> Result<Event, Errno> {
        let mut message = [0u8; size_of::<abi::uffd_msg>()];
        rustix::io::read(self.0, &mut message)?;
        let (words, _) = message.as_chunks::<8>();
        let [first, second, third] = [1, 2, 3].map(|index| u64::from_ne_bytes(words[index]) as usize);
        Ok(match u32::from(message[0]) {
            abi::UFFD_EVENT_PAGEFAULT => Event::Fault(second),
            abi::UFFD_EVENT_UNMAP => Event::Unmapped(first..second),
            abi::UFFD_EVENT_REMOVE => Event::Discarded(first..second),
            abi::UFFD_EVENT_REMAP => Event::Moved { from: first..first + third, to: second },
            // SAFETY: reading the event gave us this descriptor.
            abi::UFFD_EVENT_FORK => Event::Forked(unsafe { OwnedFd::from_raw_fd(first as RawFd) }.into()),
            _ => return Err(Errno::INVAL),
        })
    }

    /// Reads the events of the forks that are waiting at this barrier, which lets them go on.
    pub(crate) fn release_forks(self) {
        while let Ok(Event::Forked(_child)) = self.next_event() {}
    }
}
