//! Netlink sockets: some for announcements, and others for questions.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_ACK_TLVS, NLM_F_CAPPED, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NetlinkBuffer,
    NetlinkHeader, NetlinkMessage, NetlinkPayload, NetlinkSerializable, NlasIterator,
};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};
use rustix::rand::{GetRandomFlags, getrandom};

const GROUPS: [u32; 9] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_NEIGH,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV6_RULE,
    libc::RTNLGRP_NEXTHOP,
];
/// The length of what precedes a link's attributes.
pub const LINK_HEADER_LEN: usize = 16;
const NLMSG_ERROR: u16 = 2;
const NLMSG_DONE: u16 = 3;
const NLMSGERR_ATTR_MSG: u16 = 1;

/// The kernel cuts dumps into datagrams of at most half this.
const MAX_DATAGRAM: usize = 1 << 16;
/// A storm of route changes must not keep the service from its packets.
const MAX_DATAGRAMS_PER_READ: usize = 1024;
const MAX_SHORT_ANSWER: usize = 4096;
const DUMP_ATTEMPTS: usize = 8;

/// A socket that only the kernel can send to.
pub struct Socket {
    /// It is readable when there are announcements.
    pub descriptor: OwnedFd,
    buffer: Box<[u8]>,
}

impl Socket {
    fn open(protocol: Option<Protocol>, groups: u32) -> io::Result<Self> {
        let descriptor =
            net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?;
        net::bind(&descriptor, &SocketAddrNetlink::new(0, groups))?;
        // Connected to the kernel, the socket takes no other process's messages.
        net::connect(&descriptor, &SocketAddrNetlink::new(0, 0))?;
        Ok(Self { descriptor, buffer: vec![0; MAX_DATAGRAM].into() })
    }

    /// The messages of the next datagram.
    fn receive(&mut self, flags: RecvFlags) -> Result<impl Iterator<Item = NetlinkBuffer<&[u8]>>, Errno> {
        let (_, len) =
            retry_on_intr(|| net::recv(&self.descriptor, &mut self.buffer[..], flags | RecvFlags::TRUNC))?;
        let mut rest = self.buffer.get(..len).ok_or(Errno::MSGSIZE)?;
        Ok(std::iter::from_fn(move || {
            let message = NetlinkBuffer::new_checked(rest).ok()?;
            rest = rest.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
            Some(message)
        }))
    }

    /// Opens one for rtnetlink's announcements.
    pub fn subscribe() -> io::Result<Self> {
        Self::open(None, GROUPS.iter().map(|group| 1 << (group - 1)).sum())
    }

    /// Opens one for those of nftables, which needs `CAP_NET_ADMIN`.
    pub fn subscribe_to_firewall() -> io::Result<Self> {
        Self::open(Some(net::netlink::NETFILTER), 1 << (libc::NFNLGRP_NFTABLES - 1))
    }

    /// Opens one for changes to IPsec's policies, which needs the same.
    pub fn subscribe_to_ipsec() -> io::Result<Self> {
        // These are XFRMNLGRP_EXPIRE and XFRMNLGRP_POLICY.
        Self::open(Some(net::netlink::XFRM), 0b1010)
    }

    /// Discards the waiting announcements. Returns true if there were any.
    pub fn take_announcements(&mut self) -> bool {
        let mut were_any = false;
        let is_whole = self.read_announcements(|_, _| were_any = true);
        were_any || !is_whole
    }

    /// Passes the type and payload of each waiting announcement to `handle`. Returns false if some were lost.
    pub fn read_announcements(&mut self, mut handle: impl FnMut(u16, &[u8])) -> bool {
        for _ in 0..MAX_DATAGRAMS_PER_READ {
            let pass_on = |message: NetlinkBuffer<&[u8]>| handle(message.message_type(), message.payload());
            match self.receive(RecvFlags::DONTWAIT).map(|messages| messages.for_each(pass_on)) {
                Ok(()) => {}
                Err(Errno::AGAIN) => break,
                Err(_) => {
                    // What is queued is older than the state that the caller now reads, so it must go.
                    // An overflowed socket is sent nothing more until it has been emptied.
                    while self.receive(RecvFlags::DONTWAIT).is_ok() {}
                    return false;
                }
            }
        }
        true
    }
}

/// A socket for questions and commands.
pub struct Requests {
    socket: Socket,
    sequence: u32,
    was_interrupted: bool,
    complaint: Option<String>,
}

impl Requests {
    /// With no protocol, it is rtnetlink.
    pub fn open(protocol: Option<Protocol>) -> io::Result<Self> {
        let socket = Socket::open(protocol, 0)?;
        // The kernel answers during the send, unless it has no memory to answer with.
        let timeout = Some(Duration::from_secs(1));
        sockopt::set_socket_timeout(&socket.descriptor, sockopt::Timeout::Recv, timeout)?;
        Ok(Self { socket, sequence: 0, was_interrupted: false, complaint: None })
    }

    /// Reads a whole table, again if it changed meanwhile. If it never holds still, the last reading serves:
    /// the changes are being announced as well.
    pub fn dump<T>(
        &mut self,
        request: impl NetlinkSerializable + Clone,
        decode: impl Fn(&[u8]) -> Option<T>,
    ) -> Result<Vec<T>, Errno> {
        for _ in 1..DUMP_ATTEMPTS {
            let entries = self.ask(request.clone(), NLM_F_DUMP, &decode)?;
            if !self.was_interrupted {
                return Ok(entries);
            }
        }
        self.ask(request, NLM_F_DUMP, decode)
    }

    /// Sends a request, and gives the answers that `decode` accepts.
    pub fn ask<T>(
        &mut self,
        request: impl NetlinkSerializable,
        flags: u16,
        decode: impl Fn(&[u8]) -> Option<T>,
    ) -> Result<Vec<T>, Errno> {
        self.send(request, flags)?;
        self.was_interrupted = false;
        let mut answers = Vec::new();
        loop {
            let messages = self.socket.receive(RecvFlags::empty())?;
            for message in messages.filter(|message| message.sequence_number() == self.sequence) {
                self.was_interrupted |= message.flags() & NLM_F_DUMP_INTR != 0;
                if !matches!(message.message_type(), NLMSG_ERROR | NLMSG_DONE) {
                    answers.extend(decode(message.payload()));
                    continue;
                }
                self.complaint = complaint_in(&message);
                return match message.payload().first_chunk().map(|&code| i32::from_ne_bytes(code)) {
                    Some(code @ -4095..0) => Err(Errno::from_raw_os_error(-code)),
                    _ => Ok(answers),
                };
            }
        }
    }

    fn send(&mut self, request: impl NetlinkSerializable, flags: u16) -> Result<(), Errno> {
        self.sequence = self.sequence.wrapping_add(1);
        let bytes = encode(request, NLM_F_ACK | flags, self.sequence);
        retry_on_intr(|| net::send(&self.socket.descriptor, &bytes, SendFlags::empty())).map(drop)
    }

    /// Has the kernel give [its reasons](Self::take_complaint) for errors.
    pub(crate) fn ask_for_complaints(&self) {
        for option in [libc::NETLINK_CAP_ACK, libc::NETLINK_EXT_ACK] {
            let (socket, on) = (self.descriptor().as_raw_fd(), 1_i32);
            // SAFETY: the value is an integer, of the length that is given.
            unsafe { libc::setsockopt(socket, libc::SOL_NETLINK, option, (&raw const on).cast(), 4) };
        }
    }

    /// The words that came with the last error, if any did.
    pub(crate) fn take_complaint(&mut self) -> Option<String> {
        self.complaint.take()
    }

    /// The socket.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.socket.descriptor.as_fd()
    }
}

/// The text of an extended acknowledgment, which follows the error's code and the request's header.
fn complaint_in(message: &NetlinkBuffer<&[u8]>) -> Option<String> {
    let flags = NLM_F_CAPPED | NLM_F_ACK_TLVS;
    let attributes =
        message.payload().get(size_of::<libc::nlmsgerr>()..).filter(|_| message.flags() & flags == flags)?;
    let text =
        NlasIterator::new(attributes).map_while(Result::ok).find(|it| it.kind() == NLMSGERR_ATTR_MSG)?;
    Some(CStr::from_bytes_until_nul(text.value()).ok()?.to_string_lossy().into())
}

fn encode(request: impl NetlinkSerializable, flags: u16, sequence: u32) -> Vec<u8> {
    let mut message = NetlinkMessage::new(NetlinkHeader::default(), NetlinkPayload::InnerMessage(request));
    message.header.flags = NLM_F_REQUEST | flags;
    message.header.sequence_number = sequence;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    bytes
}

/// Asks the kernel a question that has one short answer, on a socket that a client may be using too. This never waits,
/// and takes nothing but the kernel's answer to this very question.
pub fn ask_once<T>(
    socket: BorrowedFd<'_>,
    request: impl NetlinkSerializable,
    decode: impl FnOnce(&[u8]) -> Option<T>,
) -> Option<T> {
    let mut sequence = [0; 4];
    getrandom(&mut sequence, GetRandomFlags::empty()).ok()?;
    let sequence = u32::from_ne_bytes(sequence);
    net::sendto(socket, &encode(request, 0, sequence), SendFlags::DONTWAIT, &SocketAddrNetlink::new(0, 0))
        .ok()?;
    let mut room = [0; MAX_SHORT_ANSWER];
    let (len, _, sender) = net::recvfrom(socket, &mut room, RecvFlags::DONTWAIT).ok()?;
    let answer = NetlinkBuffer::new_checked(&room[..len]).ok()?;
    let is_genuine =
        SocketAddrNetlink::try_from(sender?).ok()?.pid() == 0 && answer.sequence_number() == sequence;
    (is_genuine && answer.message_type() != NLMSG_ERROR).then(|| decode(answer.payload()))?
}
