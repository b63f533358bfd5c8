//! How many buffers each queue gets, and of what size.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::CapabilitySet;
use tasio_wire::ETHERNET_HEADER_LEN;

use super::fault::{Fault, held};

/// The kernel keeps this much of each receive buffer for itself (`XDP_PACKET_HEADROOM`).
const HEADROOM: usize = 256;
/// The kernel allows no other sizes with 4 KiB pages.
const SMALL: u32 = 2048;
const LARGE: u32 = 4096;
/// Intel's 82599 rounds a buffer's room down to whole KiB, and must fit a VLAN tag and the check sequence in it too.
const MAX_ZERO_COPY_MTU: usize = 3072 - ETHERNET_HEADER_LEN - 8;
/// Enough for several megabytes of windows to arrive while the service is off its CPU.
const MAX_RECEIVE_BUFFERS: u32 = 4096;
const MIN_RECEIVE_BUFFERS: u32 = 128;
/// What all the queues' buffers may take together, where nothing sets a lower limit.
const MEMORY_BUDGET: u64 = 256 << 20;

/// How many sockets there are, and how many of those transmit.
#[derive(Clone, Copy)]
pub(super) struct SocketCounts {
    pub(super) all: u32,
    pub(super) senders: u32,
}

/// The numbers of a socket's buffers, and their size. All are powers of two, but `transmit` may be zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct UmemLayout {
    pub(super) size: u32,
    pub(super) receive: u32,
    pub(super) transmit: u32,
}

impl UmemLayout {
    pub(super) const SMALLEST: Self = Self::new(SMALL, MIN_RECEIVE_BUFFERS);

    const fn new(size: u32, receive: u32) -> Self {
        Self { size, receive, transmit: receive / 4 }
    }

    /// For the modes in which the kernel copies.
    pub(super) fn for_copying(mtu: usize, sockets: SocketCounts, budget: u64) -> Self {
        let is_small = mtu + ETHERNET_HEADER_LEN <= Self::SMALLEST.longest_frame();
        Self::fit(if is_small { SMALL } else { LARGE }, sockets, budget)
    }

    /// For a NIC that receives into the buffers, with rings of this many slots. A driver that cannot refill its ring asks
    /// for a system call at every poll, so there must be twice as many buffers.
    pub(super) fn for_zero_copy(
        mtu: usize,
        sockets: SocketCounts,
        slots: u32,
        budget: u64,
    ) -> Result<Self, Fault> {
        let layout = Self::fit(LARGE, sockets, budget);
        if mtu > MAX_ZERO_COPY_MTU {
            let cause = format!("its MTU of {mtu} is too large for the zero-copy mode");
            Err(Fault::new(cause, format!("lower it to {MAX_ZERO_COPY_MTU}, or leave `xdp-mode` out")))
        } else if layout.receive / 2 < slots {
            let cause = format!(
                "{} rings of {slots} slots need more buffers than the zero-copy mode may lock",
                sockets.all
            );
            let remedy = format!(
                "shorten them with `ethtool -G IFACE rx {}`, or use fewer with `ethtool -L`",
                layout.receive / 2
            );
            Err(Fault::new(cause, remedy))
        } else {
            Ok(layout)
        }
    }

    fn fit(size: u32, sockets: SocketCounts, budget: u64) -> Self {
        let bytes = |receive: u32| {
            (u64::from(receive) * u64::from(sockets.all)
                + u64::from(receive / 4) * u64::from(sockets.senders))
                * u64::from(size)
        };
        let mut receive = MAX_RECEIVE_BUFFERS;
        while receive > MIN_RECEIVE_BUFFERS && bytes(receive) > budget {
            receive /= 2;
        }
        Self::new(size, receive)
    }

    pub(super) fn longest_frame(self) -> usize {
        self.size as usize - HEADROOM
    }

    pub(super) fn addresses(self, indices: std::ops::Range<u32>) -> impl DoubleEndedIterator<Item = u64> {
        indices.map(move |index| u64::from(index) * u64::from(self.size))
    }
}

/// The buffers are locked in memory, which without `CAP_IPC_LOCK` counts against `RLIMIT_MEMLOCK`.
pub(super) fn memory_budget() -> u64 {
    if held().contains(CapabilitySet::IPC_LOCK) {
        return MEMORY_BUDGET;
    }
    let Rlimit { current, maximum } = getrlimit(Resource::Memlock);
    let raised = setrlimit(Resource::Memlock, Rlimit { current: maximum, maximum }).is_ok();
    (if raised { maximum } else { current }).map_or(MEMORY_BUDGET, |limit| limit.min(MEMORY_BUDGET))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_one_sender(all: u32) -> SocketCounts {
        SocketCounts { all, senders: 1 }
    }

    #[test]
    fn buffers_shrink_to_fit_the_locked_memory_limit() {
        assert_eq!(
            UmemLayout::for_copying(1500, with_one_sender(1), MEMORY_BUDGET).receive,
            MAX_RECEIVE_BUFFERS
        );
        assert_eq!(
            UmemLayout::for_copying(1500, with_one_sender(1), 8 << 20),
            UmemLayout { size: 2048, receive: 2048, transmit: 512 }
        );
        assert_eq!(UmemLayout::for_copying(9000, with_one_sender(8), 8 << 20), UmemLayout::new(4096, 128));
        assert_eq!(UmemLayout::for_copying(1500, with_one_sender(1), 0).receive, MIN_RECEIVE_BUFFERS);
    }

    #[test]
    fn an_82599_has_room_for_every_frame_in_the_zero_copy_mode() {
        for mtu in [1000, 1500, MAX_ZERO_COPY_MTU] {
            let room = UmemLayout::for_zero_copy(mtu, with_one_sender(4), 512, MEMORY_BUDGET)
                .unwrap()
                .longest_frame()
                / 1024
                * 1024;
            assert!(room >= mtu + ETHERNET_HEADER_LEN + 8);
        }
        assert!(
            UmemLayout::for_zero_copy(MAX_ZERO_COPY_MTU + 1, with_one_sender(4), 512, MEMORY_BUDGET).is_err()
        );
    }

    #[test]
    fn an_e810_with_64_queues_is_refused_until_its_rings_can_be_kept_full() {
        let layout =
            |queues, slots| UmemLayout::for_zero_copy(1500, with_one_sender(queues), slots, MEMORY_BUDGET);
        assert!(layout(64, 2048).unwrap_err().into_error("attach").remedy().contains("rx 256`"));
        assert_eq!([layout(64, 256).unwrap().receive, layout(8, 2048).unwrap().receive], [512, 4096]);
    }
}
