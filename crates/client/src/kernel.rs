//! What only libc can ask of the kernel's own TCP sockets.

use std::net::TcpStream;
use std::os::fd::AsRawFd;

/// How many of the bytes written to one of the kernel's sockets its peer has not acknowledged.
pub fn unacknowledged_in_kernel(socket: &TcpStream) -> u32 {
    let mut count = 0u32;
    // SAFETY: this request writes one `int`, or nothing if it fails.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut count) };
    count
}

/// How many bytes congestion control and the peer allow in flight, or zero if the kernel does not say.
pub fn window_in_kernel(socket: &TcpStream) -> u32 {
    // SAFETY: zeros are a `tcp_info`.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let mut len = size_of_val(&info).try_into().unwrap_or(0);
    // SAFETY: the kernel writes at most `len` bytes.
    unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_TCP,
            libc::TCP_INFO,
            (&raw mut info).cast(),
            &raw mut len,
        )
    };
    info.tcpi_snd_cwnd.saturating_mul(info.tcpi_snd_mss).min(info.tcpi_snd_wnd)
}
