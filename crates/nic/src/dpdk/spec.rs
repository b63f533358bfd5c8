//! The device that the user names, and the special cases of each driver.

use std::fmt::Display;

use crate::Error;
use crate::interface::Interface;

/// The room that drivers expect in a buffer.
const ROOM: u16 = 2048;

/// `net_af_packet` has 512 slots unless it is told, which a few connections' windows overflow.
const PACKET_SLOTS: usize = 2048;

const PACKET_QUEUES: u16 = 16;

/// A service has no more shards than this.
const MAX_QUEUES: u16 = 128;

/// The drivers that need something of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum DriverKind {
    Pci,
    AfPacket,
    Memif,
    Tap,
    Vhost,
    OtherVirtual,
}

/// A device and its driver's arguments, as in `net_af_packet0,iface=eth0`.
#[derive(Debug)]
pub(super) struct DeviceSpec {
    given: String,
    pub(super) name: String,
    pub(super) driver: DriverKind,
    arguments: Vec<String>,
    /// How many pairs of queues to open, if the driver has them.
    pub(super) queues: u16,
}

impl DeviceSpec {
    pub(super) fn new(text: &str, threads: usize) -> Self {
        let mut words = text.split(',').map(|word| word.trim().to_owned()).filter(|word| !word.is_empty());
        let name = words.next().unwrap_or_default();
        let (name, driver) = match pci_address(&name) {
            Some(address) => (address, DriverKind::Pci),
            None => (name.clone(), virtual_driver(&name)),
        };
        // A NIC's spare queues let the load be divided more evenly. A virtual device's would only add to the polling.
        let each = if driver == DriverKind::Pci && threads > 1 { 2 } else { 1 };
        let queues = u16::try_from(threads * each).unwrap_or(u16::MAX).clamp(1, MAX_QUEUES);
        let mut spec = Self { given: text.into(), name, driver, arguments: words.collect(), queues };
        match driver {
            // A memif server with more queues than its client would silently map them all onto the first.
            DriverKind::Memif => spec.queues = 1,
            // The kernel spreads frames over all of its sockets, so each needs a reader.
            DriverKind::AfPacket => {
                let allowed = spec.number("qpairs").unwrap_or(PACKET_QUEUES).min(PACKET_QUEUES);
                spec.queues = queues.min(allowed).max(1);
                spec.set("qpairs", spec.queues);
                if spec.argument("framecnt").is_none() {
                    spec.set("framecnt", PACKET_SLOTS);
                }
            }
            _ => {}
        }
        spec
    }

    /// The error for a device that cannot be opened.
    pub(super) fn refuse(&self, cause: impl Display, remedy: impl Display) -> Error {
        Error::new(format!("open dpdk:{}", self.given), cause, remedy)
    }

    /// The driver's arguments, as DPDK takes them.
    pub(super) fn arguments(&self) -> String {
        self.arguments.join(",")
    }

    pub(super) fn argument(&self, key: &str) -> Option<&str> {
        self.arguments.iter().find_map(|argument| argument.strip_prefix(key)?.strip_prefix('='))
    }

    fn number<T: std::str::FromStr>(&self, key: &str) -> Option<T> {
        self.argument(key)?.parse().ok()
    }

    fn set(&mut self, key: &str, value: impl Display) {
        self.arguments.retain(|argument| argument.split('=').next() != Some(key));
        self.arguments.push(format!("{key}={value}"));
    }

    /// The kernel's interface, if the driver's frames pass through one.
    pub(super) fn interface(&self) -> Result<Option<Interface>, Error> {
        match (self.driver, self.argument("iface")) {
            (DriverKind::AfPacket, Some(name)) => Interface::find(name).map(Some),
            (DriverKind::AfPacket, None) => {
                Err(self.refuse("it names no interface", "add one, as in net_af_packet0,iface=eth0"))
            }
            _ => Ok(None),
        }
    }

    /// The room that a receive buffer needs. `net_af_packet` copies a whole slot into one, unchecked.
    pub(super) fn room(&self) -> Result<u16, Error> {
        let slot = self.argument("framesz").filter(|_| self.driver == DriverKind::AfPacket);
        let room =
            slot.map_or(Some(ROOM), |slot| slot.parse().ok().filter(|slot| (ROOM..=32768).contains(slot)));
        room.ok_or_else(|| self.refuse("its framesz is out of range", "leave it out, or give 2048 to 32768"))
    }

    /// `net_vhost` changes its descriptors with each peer, and the others have none to offer.
    pub(super) fn may_have_interrupts(&self) -> bool {
        !matches!(self.driver, DriverKind::AfPacket | DriverKind::Memif | DriverKind::Vhost)
    }
}

/// The full form of a PCI address, such as `0000:3b:00.1` for `3B:00.1`.
fn pci_address(text: &str) -> Option<String> {
    let (rest, function) = text.split_once('.')?;
    let (rest, device) = rest.rsplit_once(':')?;
    let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
    let [domain, bus, device, function] =
        [domain, bus, device, function].map(|digits| u32::from_str_radix(digits, 16).ok());
    Some(format!("{:04x}:{:02x}:{:02x}.{:x}", domain?, bus?, device?, function?))
}

fn virtual_driver(name: &str) -> DriverKind {
    match name.strip_prefix("net_").or(name.strip_prefix("eth_")).unwrap_or_default() {
        stem if stem.starts_with("af_packet") => DriverKind::AfPacket,
        stem if stem.starts_with("memif") => DriverKind::Memif,
        stem if stem.starts_with("tap") => DriverKind::Tap,
        stem if stem.starts_with("vhost") => DriverKind::Vhost,
        _ => DriverKind::OtherVirtual,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn af_packet_gets_a_socket_for_each_thread_up_to_its_limit() {
        for (given, threads, sockets) in [("", 3, 3), (",qpairs=2", 3, 2), (",qpairs=4", 1, 1), ("", 99, 16)]
        {
            let spec = DeviceSpec::new(&format!("net_af_packet0,framecnt=64{given}"), threads);
            assert_eq!((spec.queues, spec.arguments()), (sockets, format!("framecnt=64,qpairs={sockets}")));
        }
    }
}
