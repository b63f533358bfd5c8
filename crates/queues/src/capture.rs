//! What a capture asks for, and the records in which its frames come.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Selects the frames that meet all of its conditions, in either direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filter {
    /// A TCP port.
    pub port: Option<u16>,
    /// An address.
    pub host: Option<IpAddr>,
}

/// Where a frame was going.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum FrameDirection {
    /// From the device.
    In,
    /// To the device.
    Out,
    /// From one client of the service to another.
    Loopback,
}

/// The header before each captured frame. The last header of a capture has no frame.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct FrameHeader {
    /// Nanoseconds since 1970.
    pub time: u64,
    /// How many frames have been missed so far, because the reader or the service was behind.
    pub missed: u64,
    /// The frame's length.
    pub len: u32,
    /// A [`FrameDirection`].
    pub direction: u32,
}
