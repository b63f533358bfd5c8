//! Gives the kernel whole IP packets: those that came for a socket while it was being thawed, and a few made up.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType, ipproto};
use tasio_wire::{ETHERNET_HEADER_LEN, Headers, Ip};

/// A raw socket of each family. The packets pass the firewall as the host's own do.
pub(super) struct RawSockets {
    v4: OwnedFd,
    v6: Option<OwnedFd>,
}

impl RawSockets {
    /// It needs `CAP_NET_RAW`.
    pub(super) fn open() -> Result<Self, Errno> {
        let open =
            |family| net::socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, Some(ipproto::RAW));
        Ok(Self { v4: open(AddressFamily::INET)?, v6: open(AddressFamily::INET6).ok() })
    }

    /// Sends a frame's packet to its destination. If that fails, it is lost as on a network.
    pub(super) fn send_frame(&self, destination: Ip, frame: &[u8]) {
        let socket = if destination.is_v4() { Some(&self.v4) } else { self.v6.as_ref() };
        if let Some((socket, packet)) = socket.zip(frame.get(ETHERNET_HEADER_LEN..)) {
            let _ = net::sendto(socket, packet, SendFlags::DONTWAIT, &SocketAddr::new(destination.into(), 0));
        }
    }

    /// Sends a segment with no data, from the `local` end of its tuple.
    pub(super) fn send_segment(&self, headers: Headers) {
        let mut frame = [0; Headers::MAX_SIZE];
        let len = headers.emit(&mut frame, 0);
        self.send_frame(headers.tuple.remote.ip, &frame[..len]);
    }
}
