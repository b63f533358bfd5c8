//! The state of one end of a connection: all that must outlive `dup`, `fork`, `exec` and passing.

use std::net::{Ipv6Addr, SocketAddr};

use rustix::io::Errno;

use crate::sync::{AtomicU32, AtomicU64, Ordering, load_words, store_words};
use crate::{Change, FlowAddress, SocketOptions, WaitQueue, Watch, Watchers};

bitflags::bitflags! {
    /// An endpoint's flags.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct State: u32 {
        /// The handshake is under way.
        const CONNECTING = 1;
        /// A reset, a timeout or a refusal ended the connection.
        const ABORTED = 1 << 1;
        /// The program has shut down reading.
        const READ_SHUT = 1 << 2;
        /// `O_NONBLOCK`.
        const NONBLOCKING = 1 << 3;
        /// The socket was left to `exec` or sent away, so the service asks the kernel who holds it.
        const EXPORTED = 1 << 4;
        /// `connect` has yet to report how the handshake went.
        const CONNECT_UNREPORTED = 1 << 5;
        /// The connection was aborted before its handshake was done.
        const REFUSED = 1 << 6;
        /// Several processes have held this end, and now one does.
        const SOLE_HOLDER = 1 << 7;
    }
}

/// An address and port, with IPv4 in its mapped form.
#[repr(C)]
struct SharedAddress([AtomicU64; 3]);

impl SharedAddress {
    fn set(&self, address: SocketAddr) {
        let bits = match address {
            SocketAddr::V4(v4) => v4.ip().to_ipv6_mapped().to_bits(),
            SocketAddr::V6(v6) => v6.ip().to_bits(),
        };
        #[expect(clippy::cast_possible_truncation, reason = "the two halves")]
        let words = [(bits >> 64) as u64, bits as u64, address.port().into()];
        store_words(&self.0, words);
    }

    fn get(&self) -> SocketAddr {
        let [high, low, port] = load_words(&self.0);
        let ip = Ipv6Addr::from_bits(u128::from(high) << 64 | u128::from(low));
        SocketAddr::new(ip.to_canonical(), u16::try_from(port).unwrap_or(0))
    }
}

/// One end of a connection. Its first cache line is all that a message reads, and rarely changes.
#[repr(C, align(64))]
pub struct Endpoint {
    state: AtomicU32,
    /// Where the connection's kicks go.
    pub flow: FlowAddress,
    generation: AtomicU32,
    watches_used: AtomicU32,
    /// Where blocking reads sleep.
    pub readers: WaitQueue,
    /// Where blocking writes and connects sleep.
    pub writers: WaitQueue,
    watches: [AtomicU64; 9],
    /// The socket's options.
    pub options: SocketOptions,
    local: SharedAddress,
    remote: SharedAddress,
    error: AtomicU32,
}

impl Endpoint {
    /// Starts loading what a message reads.
    #[inline]
    pub fn prefetch(&self) {
        crate::prefetch::to_read(self);
        crate::prefetch::to_read(&self.options);
    }

    /// The flags.
    #[inline]
    pub fn state(&self) -> State {
        State::from_bits_retain(self.state.load(Ordering::Acquire))
    }

    /// Sets or clears flags, and returns the earlier ones.
    pub fn set(&self, flags: State, on: bool) -> State {
        State::from_bits_retain(if on {
            self.state.fetch_or(flags.bits(), Ordering::AcqRel)
        } else {
            self.state.fetch_and(!flags.bits(), Ordering::AcqRel)
        })
    }

    /// Ends the connection with an error, unless an earlier one ended it.
    pub fn abort(&self, error: Errno) {
        if !self.state().contains(State::ABORTED) {
            self.error.store(error.raw_os_error().cast_unsigned(), Ordering::Relaxed);
            let opening = self.state().contains(State::CONNECTING);
            self.set(if opening { State::ABORTED | State::REFUSED } else { State::ABORTED }, true);
            self.set(State::CONNECTING, false);
        }
    }

    /// Whether an error waits to be reported. Ask once the state is [`State::ABORTED`].
    pub fn has_error(&self) -> bool {
        self.error.load(Ordering::Relaxed) != 0
    }

    /// The waiting error, which is reported only once.
    pub fn take_error(&self) -> Option<Errno> {
        let code = self.error.swap(0, Ordering::Relaxed).cast_signed();
        (1..4096).contains(&code).then(|| Errno::from_raw_os_error(code))
    }

    /// A number that changes each time that the slot is cleared or reused.
    #[inline]
    pub fn generation(&self) -> u32 {
        self.generation.load(Ordering::Relaxed)
    }

    /// This end's address and its peer's.
    pub fn addresses(&self) -> (SocketAddr, SocketAddr) {
        (self.local.get(), self.remote.get())
    }

    /// Sets [`Self::addresses`], for a new connection.
    pub fn set_addresses(&self, local: SocketAddr, remote: SocketAddr) {
        // A retired arena reads as zeros, so no connection may have generation zero.
        self.generation.fetch_add(1, Ordering::Relaxed);
        self.local.set(local);
        self.remote.set(remote);
    }

    /// The ready sets that follow this end.
    #[inline]
    pub fn watchers(&self) -> Watchers<'_> {
        Watchers { used: &self.watches_used, entries: &self.watches }
    }

    /// Announces a change that has been published: runs [`Watchers::notify`], and wakes blocked calls.
    #[inline]
    pub fn signal(&self, change: Change, mark: impl FnMut(Watch) -> bool) {
        self.watchers().notify(change, mark);
        if change.contains(Change::READABLE) {
            self.readers.wake();
        }
        if change.contains(Change::WRITABLE) {
            self.writers.wake();
        }
    }

    /// Like [`Self::signal`], for bytes in the middle of a message. Blocked readers are woken only if `readable`, the
    /// number of bytes waiting, has reached their threshold.
    #[inline]
    pub fn signal_partial(&self, readable: impl FnOnce() -> u32, mark: impl FnMut(Watch) -> bool) {
        self.watchers().notify(Change::READABLE, mark);
        let wake_threshold = self.readers.wake_threshold();
        if wake_threshold == 0 || readable() >= wake_threshold {
            self.readers.wake();
        }
    }

    /// Readies the endpoint for the slot's next connection.
    pub(crate) fn clear(&self) {
        self.generation.fetch_add(1, Ordering::Relaxed);
        self.watchers().remove_if(|_| true);
        for word in [&self.state, &self.error, &self.watches_used] {
            word.store(0, Ordering::Relaxed);
        }
        self.flow.clear();
        self.options.clear();
    }
}
