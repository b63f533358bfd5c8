//! The [`Device`] trait, through which the service sends and receives Ethernet frames in bursts, and the
//! devices themselves. `docs/guide/devices.md` describes them for users.

mod device;
#[cfg(feature = "dpdk")]
mod dpdk;
mod error;
mod inject;
mod interface;
mod link;
pub mod netlink;
mod restart;
mod sequence;
mod unattached;
mod xdp;

pub use device::{BURST, Device, DeviceCounters, Queue, Split};
#[cfg(feature = "dpdk")]
pub use dpdk::Dpdk;
pub use error::Error;
pub use inject::Injector;
pub use link::Link;
pub use sequence::{SequenceNumbers, SequenceReader, SocketPlace};
pub use xdp::{Attachment as XdpAttachment, Mode as XdpMode, Sighting, Steering, Syns, Xdp};
