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
        let mut has_changed = false;
        let is_whole = self.0.read_announcements(|_, _| has_changed = true);
        has_changed || !is_whole
    }
}

impl AsFd for FirewallWatch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.descriptor.as_fd()
    }
}
