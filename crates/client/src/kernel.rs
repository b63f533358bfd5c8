//! What rustix cannot ask of the kernel's own TCP sockets.

use std::ffi::c_int;
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use libc::tcp_info;
use rustix::io::Errno;
use zerocopy::IntoBytes;

/// Reads a socket option into `value`, and gives its length.
pub fn option(socket: BorrowedFd<'_>, level: c_int, name: c_int, value: &mut [u8]) -> Result<usize, Errno> {
    let mut len = libc::socklen_t::try_from(value.len()).unwrap_or(0);
    let start = value.as_mut_ptr().cast();
    // SAFETY: the kernel writes at most `len` bytes.
    match unsafe { libc::getsockopt(socket.as_raw_fd(), level, name, start, &raw mut len) } {
        0 => Ok(len as usize),
        _ => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::INVAL)),
    }
}

/// How many of the bytes written to a socket its peer has not acknowledged.
pub fn unacknowledged(socket: impl AsFd) -> u32 {
    let mut count = 0u32;
    // SAFETY: this request writes one `int`, or nothing if it fails.
    unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &raw mut count) };
    count
}

/// How many bytes congestion control and the peer allow in flight, or zero if the kernel does not say.
pub fn window(socket: impl AsFd) -> u32 {
    let mut words = [0u32; size_of::<tcp_info>() / 4];
    let _ = option(socket.as_fd(), libc::SOL_TCP, libc::TCP_INFO, words.as_mut_bytes());
    let congestion_window = words[offset_of!(tcp_info, tcpi_snd_cwnd) / 4];
    let mss = words[offset_of!(tcp_info, tcpi_snd_mss) / 4];
    let peers_window = words[offset_of!(tcp_info, tcpi_snd_wnd) / 4];
    congestion_window.saturating_mul(mss).min(peers_window)
}
