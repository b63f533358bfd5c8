//! Hears of changes to nftables' rules, which are also those of today's `iptables`.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use tasio_nic::netlink::Socket;

/// Its descriptor is readable when there is news.
pub(crate) struct FirewallWatch(Socket);

impl FirewallWatch {
    pub(crate) fn open() -> io::Result<Self> {
        Socket::subscribe_to_firewall().map(Self)
    }

    /// Whether anything has changed since this was last asked.
    pub(crate) fn take_change(&mut self) -> bool {
        self.0.take_announcements()
    }
}

impl AsFd for FirewallWatch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.descriptor.as_fd()
    }
}
