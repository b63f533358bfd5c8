//! The TCP header (RFC 9293 section 3.1), and whole segments.

use zerocopy::network_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::checksum::{PayloadSum, Sum};
use crate::ethernet::{put, view};
use crate::ip::{self, Datagram, Envelope};
use crate::{Ecn, FourTuple, IpEndpoint, Mac, Malformed, Seq, TcpOptions};

bitflags::bitflags! {
    /// A segment's control bits.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Flags: u8 {
        /// The sender has no more data.
        const FIN = 0x01;
        /// Opens a connection.
        const SYN = 0x02;
        /// Resets the connection.
        const RST = 0x04;
        /// The sender's queue ran empty here.
        const PSH = 0x08;
        /// The acknowledgment number is valid.
        const ACK = 0x10;
        /// The urgent pointer is valid.
        const URG = 0x20;
        /// Echoes a congestion mark (RFC 3168).
        const ECE = 0x40;
        /// The sender has reduced its congestion window (RFC 3168).
        const CWR = 0x80;
    }
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct TcpHeader {
    source_port: U16,
    destination_port: U16,
    seq: U32,
    ack: U32,
    data_offset: u8,
    flags: u8,
    window: U16,
    checksum: [u8; 2],
    urgent_pointer: U16,
}

/// The values in a segment's Ethernet, IP and TCP headers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Headers {
    /// The destination of a received frame; the source of an emitted one.
    pub local_mac: Mac,
    /// The source of a received frame; the destination of an emitted one.
    pub remote_mac: Mac,
    /// The connection. Its addresses choose between IPv4 and IPv6.
    pub tuple: FourTuple,
    /// The IP header's congestion bits.
    pub ecn: Ecn,
    /// The sequence number.
    pub seq: Seq,
    /// The acknowledgment number.
    pub ack: Seq,
    /// The control bits.
    pub flags: Flags,
    /// The window field, before scaling.
    pub window: u16,
    /// The options.
    pub options: TcpOptions,
}

/// A received segment whose checksums are right.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment<'a> {
    /// Its header values.
    pub headers: Headers,
    /// Its data, still in the frame.
    pub payload: &'a [u8],
}

impl Segment<'_> {
    /// How many sequence numbers the segment takes: its data, and one each for SYN and FIN.
    #[inline]
    pub fn seq_len(&self) -> u32 {
        let controls = (self.headers.flags & (Flags::SYN | Flags::FIN)).bits().count_ones();
        u32::try_from(self.payload.len()).unwrap_or(u32::MAX).saturating_add(controls)
    }
}

impl Headers {
    /// The most that [`Self::size`] can be.
    pub const MAX_SIZE: usize = 14 + 40 + 60;

    /// The length of all three headers once emitted, which is where the payload goes in the frame.
    #[inline(always)]
    pub fn size(&self) -> usize {
        ip::headers_len(self.tuple.remote.ip) + size_of::<TcpHeader>() + self.options.size()
    }

    /// Writes the headers before a payload that is already at `frame[self.size()..]`, with both checksums
    /// finished. Returns the frame's length.
    ///
    /// # Panics
    /// If the headers and the payload do not fit in `frame`, or in an IP packet.
    #[inline(always)]
    pub fn emit(&self, frame: &mut [u8], payload_len: usize) -> usize {
        self.write(frame, payload_len, |payload| Some(Sum::of(payload)))
    }

    /// The same as [`Self::emit`], for a payload that was summed as it was copied in, and is not read again.
    #[inline(always)]
    pub fn emit_summed(&self, frame: &mut [u8], payload: PayloadSum) -> usize {
        self.write(frame, payload.len, |_| Some(payload.sum))
    }

    /// The same as [`Self::emit`], for a device that finishes TCP's checksum. The field is left holding the
    /// pseudo-header's sum, and the payload is not read.
    #[inline(always)]
    pub fn emit_unfinished(&self, frame: &mut [u8], payload_len: usize) -> usize {
        self.write(frame, payload_len, |_| None)
    }

    #[inline(always)]
    fn write(
        &self,
        frame: &mut [u8],
        payload_len: usize,
        sum_of: impl FnOnce(&[u8]) -> Option<Sum>,
    ) -> usize {
        let frame_len = self.size() + payload_len;
        let Self { local_mac, remote_mac, tuple: FourTuple { local, remote }, ecn, .. } = *self;
        let envelope =
            Envelope { local_mac, remote_mac, local: local.ip, remote: remote.ip, ecn, protocol: ip::TCP };
        let (segment, pseudo_header) = envelope.emit(&mut frame[..frame_len]);
        let (fixed, rest) = segment.split_at_mut(size_of::<TcpHeader>());
        let (options, payload) = rest.split_at_mut(self.options.size());
        let data_offset = (fixed.len() + options.len()).to_le_bytes()[0] << 2;
        let short_fields =
            [local.port, remote.port, u16::from_be_bytes([data_offset, self.flags.bits()]), self.window];
        let sum = pseudo_header
            + Sum::of_number(short_fields.into_iter().map(u32::from).sum::<u32>())
            + Sum::of_number(self.seq.0)
            + Sum::of_number(self.ack.0)
            + self.options.emit(options);
        let header = TcpHeader {
            source_port: local.port.into(),
            destination_port: remote.port.into(),
            seq: self.seq.0.into(),
            ack: self.ack.0.into(),
            data_offset,
            flags: self.flags.bits(),
            window: self.window.into(),
            checksum: sum_of(payload).map_or(pseudo_header.fold(), |payload| (sum + payload).finish()),
            urgent_pointer: U16::ZERO,
        };
        put(fixed, header);
        frame_len
    }
}

#[inline(always)]
pub(crate) fn parse<'a>(datagram: &Datagram<'a>) -> Result<Segment<'a>, Malformed> {
    if !datagram.is_unicast {
        return Err(Malformed::BadAddress);
    }
    let (header, rest) = view::<TcpHeader>(datagram.payload)?;
    if !(datagram.pseudo_header + Sum::of(datagram.payload)).is_valid() {
        let unfinished = header.checksum == datagram.pseudo_header.fold();
        return Err(if unfinished { Malformed::UnfinishedTcpChecksum } else { Malformed::BadTcpChecksum });
    }
    let (options, payload) = (usize::from(header.data_offset >> 4) * 4)
        .checked_sub(size_of::<TcpHeader>())
        .and_then(|options_len| rest.split_at_checked(options_len))
        .ok_or(Malformed::BadTcpHeader)?;
    let envelope = &datagram.envelope;
    let headers = Headers {
        local_mac: envelope.local_mac,
        remote_mac: envelope.remote_mac,
        tuple: FourTuple {
            local: IpEndpoint { ip: envelope.local, port: header.destination_port.get() },
            remote: IpEndpoint { ip: envelope.remote, port: header.source_port.get() },
        },
        ecn: envelope.ecn,
        seq: Seq(header.seq.get()),
        ack: Seq(header.ack.get()),
        flags: Flags::from_bits_retain(header.flags),
        window: header.window.get(),
        options: TcpOptions::parse(options)?,
    };
    Ok(Segment { headers, payload })
}
