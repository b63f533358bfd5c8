//! The socket options that every holder of a socket, and the service, must agree on.

use crate::sync::{AtomicU64, Ordering, store_words};

/// A socket option. Sizes are bytes, and are what Linux would report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SocketOption {
    /// `TCP_CORK`.
    Cork,
    /// `SO_RCVLOWAT`.
    ReceiveLowWater,
    /// `SO_RCVTIMEO`, in microseconds.
    ReceiveTimeout,
    /// `SO_SNDTIMEO`, in microseconds.
    SendTimeout,
    /// `SO_RCVBUF`.
    ReceiveBuffer,
    /// `SO_SNDBUF`.
    SendBuffer,
    /// `SO_LINGER`, in seconds. Unset when lingering is off.
    Linger,
    /// `SO_KEEPALIVE`.
    KeepAlive,
    /// `TCP_KEEPIDLE`, in seconds.
    KeepIdle,
    /// `TCP_KEEPINTVL`, in seconds.
    KeepInterval,
    /// `TCP_KEEPCNT`.
    KeepCount,
    /// `TCP_USER_TIMEOUT`, in milliseconds.
    UserTimeout,
    /// `TCP_DEFER_ACCEPT`, in seconds.
    DeferAccept,
    /// `TCP_CONGESTION`, as a [`Congestion`](crate::Congestion)'s number.
    Congestion,
    /// `TCP_NODELAY`.
    NoDelay,
    /// `SO_REUSEADDR`.
    ReuseAddress,
    /// `SO_REUSEPORT`.
    ReusePort,
    /// `SO_OOBINLINE`.
    UrgentInline,
    /// `IPV6_V6ONLY`.
    Ipv6Only,
}

const OPTION_COUNT: usize = SocketOption::Ipv6Only as usize + 1;

/// The options that were set on a socket. Each is stored plus one, so that zero means unset.
#[derive(Default)]
#[repr(C)]
pub struct SocketOptions([AtomicU64; OPTION_COUNT]);

impl SocketOptions {
    /// The option's value, if it was set.
    #[inline]
    pub fn get(&self, option: SocketOption) -> Option<u64> {
        self.0[option as usize].load(Ordering::Relaxed).checked_sub(1)
    }

    /// The option's value, if it was set to something other than zero.
    #[inline]
    pub fn enabled(&self, option: SocketOption) -> Option<u64> {
        self.get(option).filter(|&value| value != 0)
    }

    /// Sets or unsets an option.
    pub fn set(&self, option: SocketOption, value: Option<u64>) {
        self.0[option as usize].store(value.map_or(0, |value| value.saturating_add(1)), Ordering::Relaxed);
    }

    /// Sets an option, unless another holder of the socket has.
    pub fn set_if_unset(&self, option: SocketOption, value: u64) {
        let stored = value.saturating_add(1);
        let _ = self.0[option as usize].compare_exchange(0, stored, Ordering::Relaxed, Ordering::Relaxed);
    }

    /// Copies the options that are set on `parent`, as a connection does from its listener.
    pub fn inherit(&self, parent: &Self) {
        for (own, inherited) in self.0.iter().zip(&parent.0) {
            match inherited.load(Ordering::Relaxed) {
                0 => {}
                value => own.store(value, Ordering::Relaxed),
            }
        }
    }

    pub(crate) fn clear(&self) {
        store_words(&self.0, [0; OPTION_COUNT]);
    }
}
