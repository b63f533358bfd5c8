//! What the kernel says of a network interface.
//!
//! It is asked by ioctl, which answers for the caller's network namespace. `/sys` may show another one.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr::null_mut;

use libc::{c_ulong, c_void, ifreq};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, netdevice, socket_with, sockopt};
use tasio_wire::{Ip, Mac};

use crate::Error;

const ETHTOOL_GRINGPARAM: u32 = 0x10;
const ETHTOOL_GCHANNELS: u32 = 0x3c;

/// `struct ethtool_channels`.
#[derive(Default)]
#[repr(C)]
struct Channels {
    command: u32,
    maxima: [u32; 4],
    receive: u32,
    transmit: u32,
    other: u32,
    combined: u32,
}

/// `struct ethtool_ringparam`.
#[derive(Default)]
#[repr(C)]
struct Rings {
    command: u32,
    maxima: [u32; 4],
    receive: u32,
    others: [u32; 3],
}

pub(crate) struct Interface {
    pub(crate) name: String,
    pub(crate) index: u32,
    pub(crate) mac: Mac,
    pub(crate) mtu: usize,
    socket: OwnedFd,
    /// Holds the interface's memberships of IPv6 groups. A kernel without IPv6 gives none.
    socket_v6: Result<OwnedFd, Errno>,
}

impl Interface {
    pub(crate) fn find(name: &str) -> Result<Self, Error> {
        let refuse = |cause: &dyn std::fmt::Display| {
            Error::new(format!("attach to {name}"), cause, "`ip link` lists this host's interfaces")
        };
        let open = |family| socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
        let socket = open(AddressFamily::INET).map_err(|error| refuse(&error))?;
        let socket_v6 = open(AddressFamily::INET6);
        let index = netdevice::name_to_index(&socket, name).map_err(|_| refuse(&"no such interface"))?;
        // SAFETY: these commands follow no pointer, and each sets the member that is then read.
        let (mtu, address) = unsafe {
            let ask = |command| ioctl(&socket, name, command, null_mut()).map_err(|error| refuse(&error));
            (ask(libc::SIOCGIFMTU)?.ifr_ifru.ifru_mtu, ask(libc::SIOCGIFHWADDR)?.ifr_ifru.ifru_hwaddr)
        };
        let mtu = usize::try_from(mtu).map_err(|error| refuse(&error))?;
        if address.sa_family != libc::ARPHRD_ETHER {
            return Err(refuse(&"it is not an Ethernet interface"));
        }
        let mac = Mac(std::array::from_fn(|i| address.sa_data[i].to_ne_bytes()[0]));
        Ok(Self { name: name.into(), index, mac, mtu, socket, socket_v6 })
    }

    /// Lets neighbours find a claimed IPv6 address. Other claims need nothing.
    pub(crate) fn admit_solicitations(&self, ip: Ip) -> Result<(), Error> {
        if ip.is_v4() {
            return Ok(());
        }
        self.join(ip.solicited_node()).map_err(|error| {
            let action = format!("receive solicitations for {ip} on {}", self.name);
            Error::new(action, error, "the kernel needs IPv6, and the interface an MTU of 1280 or more")
        })
    }

    /// Has the interface receive an IPv6 group, for as long as the device is open. The kernel then opens
    /// the NIC's filter, and reports the group to switches that snoop on MLD, again after each outage.
    fn join(&self, group: Ip) -> Result<(), Errno> {
        let socket = self.socket_v6.as_ref().map_err(|&error| error)?;
        match sockopt::set_ipv6_add_membership(socket, &group.0.into(), self.index) {
            // Addresses with the same last 24 bits share a group, which has been joined already.
            Err(Errno::ADDRINUSE) => Ok(()),
            result => result,
        }
    }

    /// The numbers of receive and of transmit queues, if the driver tells.
    pub(crate) fn queues(&self) -> Option<(u32, u32)> {
        let mut channels = Channels { command: ETHTOOL_GCHANNELS, ..Channels::default() };
        // SAFETY: that is the structure which this command fills.
        unsafe { ioctl(&self.socket, &self.name, libc::SIOCETHTOOL, (&raw mut channels).cast()) }.ok()?;
        let Channels { receive, transmit, combined, .. } = channels;
        (receive + combined > 0).then_some((receive + combined, transmit + combined))
    }

    /// The number of slots in each of the NIC's receive rings, if the driver tells.
    pub(crate) fn receive_slots(&self) -> Option<u32> {
        let mut rings = Rings { command: ETHTOOL_GRINGPARAM, ..Rings::default() };
        // SAFETY: that is the structure which this command fills.
        unsafe { ioctl(&self.socket, &self.name, libc::SIOCETHTOOL, (&raw mut rings).cast()) }.ok()?;
        Some(rings.receive)
    }
}

/// Makes a request about the interface `name`, and returns it as the kernel has filled it in.
///
/// # Safety
/// If `command` follows a pointer, `data` must be valid for it.
unsafe fn ioctl(socket: &OwnedFd, name: &str, command: c_ulong, data: *mut c_void) -> io::Result<ifreq> {
    // SAFETY: `ifreq` holds only numbers and raw pointers, for which zero is valid.
    let mut request: ifreq = unsafe { std::mem::zeroed() };
    for (slot, byte) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()) {
        *slot = libc::c_char::from_ne_bytes([byte]);
    }
    request.ifr_ifru.ifru_data = data.cast();
    // SAFETY: the request is a whole `ifreq`, and the caller answers for what it points at.
    match unsafe { libc::ioctl(socket.as_raw_fd(), command, &raw mut request) } {
        0 => Ok(request),
        _ => Err(io::Error::last_os_error()),
    }
}
