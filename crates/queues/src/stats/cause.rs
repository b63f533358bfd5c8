//! Why the kernel has a connection.

use std::ffi::c_int;
use std::fmt;

use libc::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, SOL_SOCKET};

/// The name of each reason, in counters and in the report.
pub const REASONS: [&str; 20] = [
    "short_lived",
    "switched_off",
    "bypassed",
    "other_release",
    "no_accelerated_listener",
    "no_route",
    "backlog_full",
    "out_of_resources",
    "bound_address",
    "draining",
    "no_service",
    "other_namespace",
    "socket_option",
    "shared_socket",
    "io_uring",
    "sandbox",
    "memory_limit",
    "peer_on_kernel",
    "other_user",
    "given_back",
];

/// A reason, and for `socket_option` the option. Its lowest byte is zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cause(pub u64);

impl Cause {
    /// One of the [`REASONS`]. Any other name gives the first.
    pub fn named(name: &str) -> Self {
        Self((REASONS.iter().position(|&known| known == name).unwrap_or(0) as u64) << 8)
    }

    /// The same, for this option.
    pub fn with_option(self, option: OptionName) -> Self {
        Self(self.0 | u64::from(option.0) << 32)
    }

    /// Its reason's place among the [`REASONS`].
    pub fn index(self) -> usize {
        usize::from(self.0.to_le_bytes()[1]) % REASONS.len()
    }

    /// Its reason.
    pub fn name(self) -> &'static str {
        REASONS[self.index()]
    }

    /// The option that was refused, if one was.
    pub fn option(self) -> Option<OptionName> {
        OptionName::from_bits((self.0 >> 32) as u32)
    }
}

/// A socket option's level and number, or a flag that has the same effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OptionName(u32);

/// The level at which the flags are numbered.
const FLAGS: c_int = 0xffff;

macro_rules! names {
    ($($level:ident: $($name:ident)*;)*) => {
        &[$($((OptionName::of($level, libc::$name), stringify!($name)),)*)*]
    };
}

const NAMES: &[(OptionName, &str)] = names! {
    SOL_SOCKET: SO_RCVLOWAT SO_SNDBUF SO_RCVTIMEO SO_SNDTIMEO SO_PEEK_OFF SO_ZEROCOPY SO_TIMESTAMP SO_TIMESTAMPNS
        SO_TIMESTAMPING SO_ATTACH_FILTER SO_MARK SO_BINDTODEVICE SO_DONTROUTE;
    IPPROTO_TCP: TCP_MAXSEG TCP_INQ TCP_ULP TCP_MD5SIG TCP_REPAIR TCP_SAVE_SYN TCP_CONGESTION;
    IPPROTO_IP: IP_TTL IP_MINTTL IP_OPTIONS IP_TRANSPARENT IP_PKTINFO;
    IPPROTO_IPV6: IPV6_V6ONLY IPV6_UNICAST_HOPS IPV6_TRANSPARENT IPV6_RECVPKTINFO;
};

impl OptionName {
    /// `O_ASYNC`.
    pub const ASYNC: Self = Self::of(FLAGS, 1);
    /// `MSG_FASTOPEN`.
    pub const FAST_OPEN: Self = Self::of(FLAGS, 2);
    /// `MSG_OOB`.
    pub const URGENT: Self = Self::of(FLAGS, 3);
    /// `shutdown` of the reading direction alone.
    pub const SHUT_READ: Self = Self::of(FLAGS, 4);
    /// `SO_MAX_PACING_RATE`.
    pub const PACING: Self = Self::of(SOL_SOCKET, 47);

    /// That of `setsockopt` with this level and name.
    pub const fn of(level: c_int, name: c_int) -> Self {
        Self(level.cast_unsigned() << 16 | name.cast_unsigned() & 0xffff)
    }

    /// A number for it, which is not zero for any option that Linux has.
    pub fn bits(self) -> u32 {
        self.0
    }

    /// Undoes [`Self::bits`].
    pub fn from_bits(bits: u32) -> Option<Self> {
        (bits != 0).then_some(Self(bits))
    }
}

impl fmt::Display for OptionName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let others = [
            (Self::ASYNC, "O_ASYNC"),
            (Self::FAST_OPEN, "MSG_FASTOPEN"),
            (Self::URGENT, "MSG_OOB"),
            (Self::SHUT_READ, "SHUT_RD"),
            (Self::PACING, "SO_MAX_PACING_RATE"),
        ];
        match NAMES.iter().chain(&others).find(|(known, _)| known == self) {
            Some((_, name)) => out.write_str(name),
            None => write!(out, "option {} at level {}", self.0 & 0xffff, self.0 >> 16),
        }
    }
}
