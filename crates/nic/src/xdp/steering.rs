//! Loads and attaches the XDP program of `steer.c`, and keeps its maps.

use std::collections::HashMap as Table;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use aya::maps::lpm_trie::Key;
use aya::maps::{Array, HashMap, LpmTrie, Map, MapData, MapError, RingBuf, SockMap, XskMap};
use aya::programs::links::FdLink;
use aya::programs::{Program, ProgramError, SkLookup, SocketFilter, Xdp};
use aya::{Ebpf, include_bytes_aligned};
use tasio_wire::{FourTuple, Ip, IpEndpoint};

use super::fault::{Fault, root_cause};
use super::mode::{self, Attachment, Mode};

/// The first `TUPLE_LEN` bytes of `struct tuple`, in network byte order.
type ClaimKey = [u8; 36];

/// `struct syn_key`, after its length.
type SynKey = [u8; 36];

/// `struct status`: the interface, the longest frame to take, how many were longer, and how many SYNs were dropped.
type Status = [u64; 4];

/// What has been seen of a frame for one of the kernel's sockets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sighting {
    /// The socket was [watched](Steering::watch), and the service would have got the frame whole, by the receive queue with this
    /// number.
    Whole(u32),
    /// The frame's checksum was left to hardware that it never passed.
    Unfinished,
    /// It was too long, having been merged or never cut.
    Oversized,
    /// It came by a lower interface, or a queue that the service has no socket on.
    Elsewhere,
    /// The socket has the [filter](Steering::freezing_filter), which has dropped the frame.
    Stray,
}

/// The SYNs for one address and port from one network of peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Syns {
    /// Where they go.
    pub to: SocketAddr,
    /// The network's address.
    pub from: IpAddr,
    /// The length of its prefix, in its own family's bits.
    pub prefix: u8,
}

impl Syns {
    fn key(self) -> Key<SynKey> {
        let mut key = [0; size_of::<SynKey>()];
        key[..2].copy_from_slice(&self.to.port().to_be_bytes());
        key[4..20].copy_from_slice(&Ip::from(self.to.ip()).0);
        key[20..].copy_from_slice(&Ip::from(self.from).0);
        let before_prefix = if self.from.is_ipv4() { 32 } else { 20 };
        Key::new(8 * before_prefix + u32::from(self.prefix), key)
    }
}

/// The choice between the service and the kernel for each frame of an interface.
pub struct Steering {
    /// The kernel detaches the program when this descriptor closes, however the process ends.
    _link: FdLink,
    /// The programs, and the links that they own.
    object: Ebpf,
    filter: OwnedFd,
    sockets: XskMap<MapData>,
    claims: HashMap<MapData, ClaimKey, u64>,
    syn_verdicts: LpmTrie<MapData, SynKey, u8>,
    verdicts_in_force: Table<Syns, bool>,
    status: Array<MapData, Status>,
    sightings: RingBuf<MapData>,
}

const OBJECT: &[u8] = include_bytes_aligned!(concat!(env!("OUT_DIR"), "/steer.o"));

fn program<'a, P>(object: &'a mut Ebpf, name: &str) -> io::Result<&'a mut P>
where
    &'a mut P: TryFrom<&'a mut Program, Error = ProgramError>,
{
    object.program_mut(name).ok_or(io::ErrorKind::NotFound)?.try_into().map_err(root_cause)
}

fn explain(error: ProgramError) -> Fault {
    match error {
        ProgramError::LoadError { io_error, verifier_log } => {
            Fault::from_verifier(io_error, &verifier_log.to_string())
        }
        error => root_cause(error).into(),
    }
}

/// Makes the maps, and has the kernel check the programs.
pub(super) fn load() -> Result<Ebpf, Fault> {
    let mut object = Ebpf::load(OBJECT).map_err(root_cause)?;
    program::<Xdp>(&mut object, "tasio_steer")?.load().map_err(explain)?;
    program::<SocketFilter>(&mut object, "tasio_freeze")?.load().map_err(explain)?;
    program::<SkLookup>(&mut object, "tasio_absorb")?.load().map_err(explain)?;
    Ok(object)
}

impl Steering {
    /// Attaches a [loaded](load) program, which passes every frame to the kernel until something is claimed.
    pub(super) fn attach(
        mut object: Ebpf,
        interface: u32,
        mode: Option<Mode>,
    ) -> Result<(Self, Attachment), Fault> {
        let (link, attachment) = mode::attach(program(&mut object, "tasio_steer")?, interface, mode)?;
        let filter = program::<SocketFilter>(&mut object, "tasio_freeze")?.fd().map_err(root_cause)?;
        let steering = Self {
            _link: link,
            filter: filter.as_fd().try_clone_to_owned()?,
            sockets: take_map(&mut object, "sockets")?,
            claims: take_map(&mut object, "claims")?,
            syn_verdicts: take_map(&mut object, "syn_verdicts")?,
            verdicts_in_force: Table::new(),
            status: take_map(&mut object, "status")?,
            sightings: take_map(&mut object, "sightings")?,
            object,
        };
        Ok((steering, attachment))
    }

    pub(super) fn configure(&mut self, interface: u32, longest_frame: usize) -> io::Result<()> {
        self.status.set(0, [interface.into(), longest_frame as u64, 0, 0], 0).map_err(root_cause)
    }

    pub(super) fn set_socket(&mut self, queue: u32, socket: BorrowedFd<'_>) -> io::Result<()> {
        self.sockets.set(queue, socket, 0).map_err(root_cause)
    }

    pub(super) fn claim_address(&mut self, ip: Ip) -> io::Result<()> {
        self.claim(FourTuple { local: IpEndpoint { ip, port: 0 }, remote: IpEndpoint::default() })
    }

    /// Takes a connection's segments from the kernel, and the ICMP errors that quote them.
    pub fn claim(&mut self, tuple: FourTuple) -> io::Result<()> {
        self.watch(tuple, 0)
    }

    /// Asks for one [`Sighting`] of a connection's next plain segment, under its socket's cookie. The kernel still gets
    /// the segment.
    pub fn watch(&mut self, tuple: FourTuple, cookie: u64) -> io::Result<()> {
        self.claims.insert(key_of(tuple), cookie, 0).map_err(root_cause)
    }

    /// Ends a claim or a watch, if there is one.
    pub fn release(&mut self, tuple: FourTuple) {
        let _ = self.claims.remove(&key_of(tuple));
    }

    /// A socket filter that drops every segment, and reports it as a [`Sighting::Stray`].
    pub fn freezing_filter(&self) -> BorrowedFd<'_> {
        self.filter.as_fd()
    }

    /// Has the network namespace give this listener each segment of a claimed connection that finds no socket of its own,
    /// where it would send a reset. That lasts while both this and the listener do.
    pub fn absorb_with(&mut self, listener: BorrowedFd<'_>, namespace: BorrowedFd<'_>) -> io::Result<()> {
        let map = self.object.map_mut("black_hole").ok_or(io::ErrorKind::NotFound)?;
        SockMap::try_from(map).and_then(|mut map| map.set(0, &listener, 0)).map_err(root_cause)?;
        program::<SkLookup>(&mut self.object, "tasio_absorb")?.attach(namespace).map(drop).map_err(root_cause)
    }

    /// The oldest sighting, with its socket's cookie. The device's descriptors show that there is one. Some are lost
    /// if thousands wait.
    pub fn poll_sighting(&mut self) -> Option<(u64, Sighting)> {
        use Sighting::{Elsewhere, Oversized, Stray, Unfinished, Whole};
        let [cookie, kind] = self.sightings.next()?.as_chunks().0.first_chunk()?.map(u64::from_ne_bytes);
        let kinds = [Whole((kind >> 32).try_into().ok()?), Unfinished, Oversized, Elsewhere, Stray];
        Some((cookie, *kinds.get(usize::try_from(kind & 0xff).ok()?)?))
    }

    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        self.sightings.as_fd()
    }

    /// Replaces the verdicts on which SYNs reach the kernel. The longest prefix decides, and with none they do.
    pub fn set_syn_verdicts(&mut self, verdicts: &Table<Syns, bool>) -> io::Result<()> {
        for (&syns, &is_allowed) in verdicts {
            if self.verdicts_in_force.get(&syns) != Some(&is_allowed) {
                self.syn_verdicts.insert(&syns.key(), u8::from(is_allowed), 0).map_err(root_cause)?;
                self.verdicts_in_force.insert(syns, is_allowed);
            }
        }
        for (syns, _) in self.verdicts_in_force.extract_if(|syns, _| !verdicts.contains_key(syns)) {
            let _ = self.syn_verdicts.remove(&syns.key());
        }
        Ok(())
    }

    /// How many SYNs those have dropped.
    pub fn denied_syns(&self) -> u64 {
        self.status.get(&0, 0).map_or(0, |[.., syns]| syns)
    }

    pub(super) fn oversized_frames(&self) -> u64 {
        self.status.get(&0, 0).map_or(0, |[_, _, frames, _]| frames)
    }
}

fn take_map<T: TryFrom<Map, Error = MapError>>(object: &mut Ebpf, name: &str) -> io::Result<T> {
    object.take_map(name).ok_or(io::ErrorKind::NotFound)?.try_into().map_err(root_cause)
}

fn key_of(FourTuple { local, remote }: FourTuple) -> ClaimKey {
    let mut key = [0; size_of::<ClaimKey>()];
    key[..16].copy_from_slice(&remote.ip.0);
    key[16..32].copy_from_slice(&local.ip.0);
    key[32..34].copy_from_slice(&remote.port.to_be_bytes());
    key[34..].copy_from_slice(&local.port.to_be_bytes());
    key
}
