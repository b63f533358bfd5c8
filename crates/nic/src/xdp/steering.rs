//! Loads and attaches the XDP program of `steer.c`, and keeps its maps.

use std::collections::HashSet;
use std::error::Error as StdError;
use std::io;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;

use aya::maps::{Array, HashMap, Map, MapData, MapError, XskMap};
use aya::programs::links::FdLink;
use aya::programs::{Xdp, XdpMode};
use aya::{Ebpf, include_bytes_aligned};
use rustix::io::Errno;
use tasio_wire::{Ip, IpEndpoint};

use super::Mode;
use crate::Claim;
use crate::restart::retry_while;

/// `struct tuple`, in network byte order.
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

impl SteeringProgram {
    /// Attaches the program, which passes every frame to the kernel until something is claimed.
    pub(super) fn attach(interface: u32, longest_frame: usize) -> io::Result<(Self, Mode)> {
        let object = include_bytes_aligned!(concat!(env!("OUT_DIR"), "/steer.o"));
        let mut object = Ebpf::load(object).map_err(root_cause)?;
        let program = object.program_mut("tasio_steer").ok_or(io::ErrorKind::NotFound)?;
        let program: &mut Xdp = program.try_into().map_err(root_cause)?;
        program.load().map_err(root_cause)?;
        let (link, mode) = retry_while(is_taken, || attach_in_best_mode(program, interface))?;
        let mut steering = Self {
            _link: link,
            sockets: take_map(&mut object, "sockets")?,
            claims: take_map(&mut object, "claims")?,
            host_addresses: take_map(&mut object, "host_addresses")?,
            limit: take_map(&mut object, "limit")?,
        };
        steering.limit.set(0, [longest_frame as u64, 0], 0).map_err(root_cause)?;
        Ok((steering, mode))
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

/// Whether attaching failed because the interface has a program, in the same mode or the other.
fn is_taken(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::BUSY | Errno::EXIST))
}

/// A driver may have no XDP, or refuse it at this MTU or with these offloads. The generic mode always works.
fn attach_in_best_mode(program: &mut Xdp, interface: u32) -> io::Result<(FdLink, Mode)> {
    let mut attach = |mode| {
        let id = program.attach_to_if_index(interface, mode).map_err(root_cause)?;
        // aya can fall back on an attachment that would outlive the process. This refuses and undoes it.
        FdLink::try_from(program.take_link(id).map_err(root_cause)?).map_err(root_cause)
    };
    match attach(XdpMode::Driver) {
        Ok(link) => Ok((link, Mode::Driver)),
        Err(error) if is_taken(&error) => Err(error),
        Err(_) => Ok((attach(XdpMode::Skb)?, Mode::Generic)),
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

/// The system's error beneath one of aya's, whose own text can run to a whole verifier log.
fn root_cause(error: impl StdError + 'static) -> io::Error {
    let mut causes = std::iter::successors(Some(&error as &dyn StdError), |&error| error.source());
    let code = causes.find_map(|error| error.downcast_ref::<io::Error>()?.raw_os_error());
    let first_line = || io::Error::other(error.to_string().lines().next().unwrap_or_default());
    code.map_or_else(first_line, io::Error::from_raw_os_error)
}
