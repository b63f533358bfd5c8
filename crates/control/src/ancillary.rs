//! Receives from a Unix socket whose sender is not trusted, with all that the kernel attaches to a message.
//!
//! `rustix` cannot decode that: it takes a pid to be other than zero, which a sender outside the receiver's pid
//! namespace does not have, and it passes over a pidfd, which would stay open.

use std::io::IoSliceMut;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{self, RecvAncillaryBuffer, RecvFlags, RecvMsg};

use crate::discovery::Credentials;

/// Linux's `SCM_MAX_FD`.
const MAX_DESCRIPTORS: usize = 253;

/// A pidfd. One comes with every message once `SO_PASSPIDFD` is set, which a client that has kept a copy of our end can
/// do.
const SCM_PIDFD: i32 = 4;

/// Twice the room for descriptors, since the socket's options can add other messages.
#[repr(align(8))]
struct ControlBuffer([MaybeUninit<u8>; 2 * rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))]);

/// Takes a message without blocking, and passes `keep` every descriptor that came with it. There is room for all of
/// them, because the kernel would close the rest in the calling thread, and the sender can make that close block. With
/// `SO_PASSCRED` on the socket, the result also has the sender's pid and real user.
pub fn receive(
    socket: BorrowedFd<'_>,
    bytes: &mut [u8],
    mut keep: impl FnMut(OwnedFd),
) -> Result<(RecvMsg, Option<Credentials>), Errno> {
    let mut space = ControlBuffer([MaybeUninit::new(0); _]);
    // Dropping the buffer would decode it.
    let mut buffer = ManuallyDrop::new(RecvAncillaryBuffer::new(&mut space.0));
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let message = net::recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut buffer, flags)?;
    // SAFETY: every byte began as zero, and the kernel has only overwritten some.
    let mut unread = unsafe { std::slice::from_raw_parts(space.0.as_ptr().cast(), space.0.len()) };
    let mut sender = None;
    while let Some(fields) = next_message(&mut unread) {
        let mut numbers = fields.as_chunks().0.iter().copied().map(i32::from_ne_bytes);
        match [numbers.next(), numbers.next()] {
            [Some(libc::SOL_SOCKET), Some(libc::SCM_RIGHTS | SCM_PIDFD)] => {
                for fd in numbers.filter(|&fd| fd >= 0) {
                    // SAFETY: the kernel has just opened this descriptor for us, and nothing else has seen it.
                    keep(unsafe { OwnedFd::from_raw_fd(fd) });
                }
            }
            [Some(libc::SOL_SOCKET), Some(libc::SCM_CREDENTIALS)] => {
                let ids = numbers.next().zip(numbers.next());
                sender = ids.map(|(pid, user)| Credentials::new(pid, user.cast_unsigned()));
            }
            _ => {}
        }
    }
    Ok((message, sender))
}

/// Takes one `cmsghdr` and its data, and returns all that follows its length: the level, the type and the data.
fn next_message<'a>(unread: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = usize::from_ne_bytes(*unread.first_chunk()?);
    let fields = unread.get(size_of::<usize>()..len)?;
    *unread = unread.get(len.next_multiple_of(size_of::<usize>())..).unwrap_or_default();
    Some(fields)
}
