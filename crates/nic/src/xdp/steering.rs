//! Loads and attaches the XDP program of `steer.c`, and keeps its maps.

use std::collections::HashSet;
use std::io;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;

use aya::maps::{Array, HashMap, Map, MapData, MapError, XskMap};
use aya::programs::links::FdLink;
use aya::programs::{ProgramError, Xdp};
use aya::{Ebpf, include_bytes_aligned};
use tasio_wire::{Ip, IpEndpoint};

use super::fault::{Fault, root_cause};
use super::mode::{self, Attachment, Mode};
use crate::Claim;

/// The first `TUPLE_LEN` bytes of `struct tuple`, in network byte order.
type ClaimKey = [u8; 36];
/// `struct length_limit`: the longest frame to take, and how many were longer.
type LengthLimit = [u64; 2];

/// The wildcard listeners on a port share a key, and each kind has a bit of its value.
const ANY_IPV4: u8 = 1;
const ANY_IPV6: u8 = 2;
const ANY_OF_BOTH: u8 = 4;

pub(super) struct SteeringProgram {
    /// The kernel detaches the program when this descriptor closes, however the process ends.
    _link: FdLink,
    sockets: XskMap<MapData>,
    claims: HashMap<MapData, ClaimKey, u8>,
    host_addresses: HashMap<MapData, [u8; 16], u8>,
    limit: Array<MapData, LengthLimit>,
}

const OBJECT: &[u8] = include_bytes_aligned!(concat!(env!("OUT_DIR"), "/steer.o"));

fn program_of(object: &mut Ebpf) -> io::Result<&mut Xdp> {
    object.program_mut("tasio_steer").ok_or(io::ErrorKind::NotFound)?.try_into().map_err(root_cause)
}

/// Makes the maps, and has the kernel check the program.
pub(super) fn load() -> Result<Ebpf, Fault> {
    let mut object = Ebpf::load(OBJECT).map_err(root_cause)?;
    match program_of(&mut object)?.load() {
        Ok(()) => Ok(object),
        Err(ProgramError::LoadError { io_error, verifier_log }) => {
            Err(Fault::from_verifier(io_error, &verifier_log.to_string()))
        }
        Err(error) => Err(root_cause(error).into()),
    }
}

impl SteeringProgram {
    /// Attaches a [loaded](load) program, which passes every frame to the kernel until something is claimed.
    pub(super) fn attach(
        mut object: Ebpf,
        interface: u32,
        mode: Option<Mode>,
    ) -> Result<(Self, Attachment), Fault> {
        let (link, attachment) = mode::attach(program_of(&mut object)?, interface, mode)?;
        let steering = Self {
            _link: link,
            sockets: take_map(&mut object, "sockets")?,
            claims: take_map(&mut object, "claims")?,
            host_addresses: take_map(&mut object, "host_addresses")?,
            limit: take_map(&mut object, "limit")?,
        };
        Ok((steering, attachment))
    }

    pub(super) fn set_longest_frame(&mut self, len: usize) -> io::Result<()> {
        self.limit.set(0, [len as u64, 0], 0).map_err(root_cause)
    }

    pub(super) fn set_socket(&mut self, queue: u32, socket: BorrowedFd<'_>) -> io::Result<()> {
        self.sockets.set(queue, socket, 0).map_err(root_cause)
    }

    pub(super) fn claim(&mut self, claim: Claim) -> io::Result<()> {
        let (tuple, kind) = entry_of(claim);
        let value = kind.map_or(1, |kind| self.kinds_on(&tuple) | kind);
        self.claims.insert(tuple, value, 0).map_err(root_cause)
    }

    pub(super) fn release(&mut self, claim: Claim) {
        let (tuple, kind) = entry_of(claim);
        // Removal fails only for a claim that is not there.
        let _ = match kind.map_or(0, |kind| self.kinds_on(&tuple) & !kind) {
            0 => self.claims.remove(&tuple),
            others => self.claims.insert(tuple, others, 0),
        };
    }

    fn kinds_on(&self, tuple: &ClaimKey) -> u8 {
        self.claims.get(tuple, 0).unwrap_or(0)
    }

    /// Changes only the difference, so that an address that stays is never missing.
    pub(super) fn set_host_addresses(&mut self, addresses: &[Ip]) -> io::Result<()> {
        let new: HashSet<_> = addresses.iter().map(|ip| ip.0).collect();
        let old: HashSet<_> = self.host_addresses.keys().collect::<Result<_, _>>().map_err(root_cause)?;
        old.difference(&new).try_for_each(|ip| self.host_addresses.remove(ip)).map_err(root_cause)?;
        new.difference(&old).try_for_each(|ip| self.host_addresses.insert(ip, 1, 0)).map_err(root_cause)
    }

    pub(super) fn oversized_frames(&self) -> u64 {
        self.limit.get(&0, 0).map_or(0, |[_, frames]| frames)
    }
}

fn take_map<T: TryFrom<Map, Error = MapError>>(object: &mut Ebpf, name: &str) -> io::Result<T> {
    object.take_map(name).ok_or(io::ErrorKind::NotFound)?.try_into().map_err(root_cause)
}

/// The program's key for a claim, and a wildcard listener's kind.
fn entry_of(claim: Claim) -> (ClaimKey, Option<u8>) {
    let any = IpEndpoint::default();
    let (remote, local, kind) = match claim {
        Claim::Listener { ip: None, port } => (any, IpEndpoint { port, ..any }, Some(ANY_OF_BOTH)),
        Claim::Listener { ip: Some(ip), port } if IpAddr::from(ip).is_unspecified() => {
            (any, IpEndpoint { port, ..any }, Some(if ip.is_v4() { ANY_IPV4 } else { ANY_IPV6 }))
        }
        Claim::Listener { ip: Some(ip), port } => (any, IpEndpoint { ip, port }, None),
        Claim::Flow(tuple) => (tuple.remote, tuple.local, None),
        Claim::Address(ip) => (any, IpEndpoint { ip, port: 0 }, None),
    };
    let mut tuple = [0; size_of::<ClaimKey>()];
    tuple[..16].copy_from_slice(&remote.ip.0);
    tuple[16..32].copy_from_slice(&local.ip.0);
    tuple[32..34].copy_from_slice(&remote.port.to_be_bytes());
    tuple[34..].copy_from_slice(&local.port.to_be_bytes());
    (tuple, kind)
}

#[cfg(test)]
mod tests {
    use aya_obj::Object;
    use aya_obj::generated::{BPF_DW, BPF_ST, BPF_STX};

    use super::*;

    #[test]
    fn the_programs_write_their_stacks_8_bytes_at_a_time() {
        const FRAME_POINTER: u8 = 10;
        for object in [OBJECT, include_bytes_aligned!(concat!(env!("OUT_DIR"), "/read.o"))] {
            let functions = Object::parse(object).unwrap().functions;
            let stores =
                functions.values().flat_map(|function| &function.instructions).filter(|instruction| {
                    [BPF_ST, BPF_STX].contains(&(u32::from(instruction.code) & 0x07))
                        && instruction.dst_reg() == FRAME_POINTER
                });
            let sizes = HashSet::<_>::from_iter(stores.map(|store| u32::from(store.code) & 0x18));
            assert_eq!(sizes, [BPF_DW].into());
        }
    }
}
