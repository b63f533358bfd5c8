//! TCP segments, read and written, against etherparse.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use etherparse::{
    IpEcn, IpHeaders, Ipv4Header, Ipv6Header, LinkSlice, NetSlice, PacketBuilder, SlicedPacket, TcpHeader,
    TcpOptionElement, TransportSlice, ip_number,
};
use proptest::prelude::*;
use proptest::{collection, option};
use tasio_wire::checksum::checksum;
use tasio_wire::{
    Ecn, Flags, FourTuple, Headers, Mac, Malformed, Packet, SackBlock, Segment, Seq, TcpOptions, Timestamps,
    parse,
};

const IP: usize = 14;
const TCP: usize = IP + 20;

fn addresses() -> impl Strategy<Value = [IpAddr; 2]> {
    let v4 = || (0x0100_0000..0xe000_0000_u32).prop_map(|bits| IpAddr::V4(Ipv4Addr::from_bits(bits)));
    let v6 = || (1_u128 << 64..0xff << 120).prop_map(|bits| IpAddr::V6(Ipv6Addr::from_bits(bits)));
    prop_oneof![[v4(), v4()], [v6(), v6()]]
}

prop_compose! {
    fn options()(
        (mss, window_scale, sack_permitted) in prop_oneof![
            Just((None, None, false)),
            (any::<Option<u16>>(), option::of(0..=14_u8), any::<bool>()),
        ],
        timestamps: Option<(u32, u32)>,
        edges in prop_oneof![Just(vec![]), collection::vec(any::<(u32, u32)>(), 1..=4)],
    ) -> TcpOptions {
        let timestamps = timestamps.map(|(value, echo)| Timestamps { value, echo });
        let mut options = TcpOptions { mss, window_scale, sack_permitted, timestamps, ..TcpOptions::default() };
        let room = (36 - options.size()) / 8;
        let blocks = edges.into_iter().map(|(start, end)| SackBlock { start: Seq(start), end: Seq(end) });
        options.sack = blocks.take(room).collect();
        options
    }
}

prop_compose! {
    fn headers()(
        macs: [[u8; 6]; 2],
        ips in addresses(),
        ports: [u16; 2],
        ecn in prop::sample::select(&[Ecn::NotCapable, Ecn::Capable1, Ecn::Capable0, Ecn::CongestionExperienced]),
        (seq, ack, flags, window) in any::<(u32, u32, u8, u16)>(),
        options in options(),
    ) -> Headers {
        let tuple = FourTuple::new(SocketAddr::new(ips[0], ports[0]), SocketAddr::new(ips[1], ports[1]));
        let (local_mac, remote_mac, flags) = (Mac(macs[0]), Mac(macs[1]), Flags::from_bits_retain(flags));
        Headers { local_mac, remote_mac, tuple, ecn, seq: Seq(seq), ack: Seq(ack), flags, window, options }
    }
}

fn payload() -> impl Strategy<Value = Vec<u8>> {
    prop_oneof![collection::vec(any::<u8>(), 0..20), collection::vec(any::<u8>(), 0..1500)]
}

fn emit(headers: &Headers, payload: &[u8]) -> Vec<u8> {
    let mut frame = [&vec![0xaa; headers.size()], payload].concat();
    assert_eq!(headers.emit(&mut frame, payload.len()), frame.len());
    frame
}

/// The headers as the receiver sees them.
fn received(sent: Headers) -> Headers {
    Headers { local_mac: sent.remote_mac, remote_mac: sent.local_mac, tuple: sent.tuple.reversed(), ..sent }
}

/// The oracle's options, unpadded, in the order that tasio emits.
fn oracle_options(options: &TcpOptions) -> Vec<TcpOptionElement> {
    let edges = |index| options.sack.get(index).map(|block: &SackBlock| (block.start.0, block.end.0));
    let all = [
        options.timestamps.map(|stamps| TcpOptionElement::Timestamp(stamps.value, stamps.echo)),
        options.mss.map(TcpOptionElement::MaximumSegmentSize),
        options.window_scale.map(TcpOptionElement::WindowScale),
        options.sack_permitted.then_some(TcpOptionElement::SelectiveAcknowledgementPermitted),
        edges(0).map(|first| TcpOptionElement::SelectiveAcknowledgement(first, [1, 2, 3].map(edges))),
    ];
    all.into_iter().flatten().collect()
}

/// The oracle's frame for these headers, with `options` in place of theirs.
fn oracle_frame(headers: &Headers, options: &[u8], payload: &[u8]) -> Vec<u8> {
    let FourTuple { local, remote } = headers.tuple;
    let ip = match (local.ip.v4(), remote.ip.v4()) {
        (Some(from), Some(to)) => {
            let header = Ipv4Header::new(0, 64, ip_number::TCP, from.octets(), to.octets()).unwrap();
            let ecn = IpEcn::try_new(headers.ecn as u8).unwrap();
            IpHeaders::Ipv4(Ipv4Header { ecn, ..header }, Default::default())
        }
        _ => {
            let (source, destination, traffic_class) = (local.ip.0, remote.ip.0, headers.ecn as u8);
            let header =
                Ipv6Header { source, destination, traffic_class, hop_limit: 64, ..Default::default() };
            IpHeaders::Ipv6(header, Default::default())
        }
    };
    let mut tcp = TcpHeader::new(local.port, remote.port, headers.seq.0, headers.window);
    tcp.acknowledgment_number = headers.ack.0;
    [tcp.fin, tcp.syn, tcp.rst, tcp.psh, tcp.ack, tcp.urg, tcp.ece, tcp.cwr] =
        [Flags::FIN, Flags::SYN, Flags::RST, Flags::PSH, Flags::ACK, Flags::URG, Flags::ECE, Flags::CWR]
            .map(|flag| headers.flags.contains(flag));
    tcp.set_options_raw(options).unwrap();
    let mut frame = Vec::new();
    let link = PacketBuilder::ethernet2(headers.local_mac.0, headers.remote_mac.0);
    link.ip(ip).tcp_header(tcp).write(&mut frame, payload).unwrap();
    frame
}

fn between(local: &str, remote: &str) -> Headers {
    Headers { tuple: FourTuple::new(local.parse().unwrap(), remote.parse().unwrap()), ..Headers::default() }
}

fn plain() -> Headers {
    between("10.0.0.1:1", "10.0.0.2:2")
}

fn plain_v6() -> Headers {
    between("[fd00::1]:1", "[fd00::2]:2")
}

/// An IPv4 frame after `edit`, with its header checksum put right.
fn edited(edit: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut frame = emit(&plain(), b"data");
    edit(&mut frame);
    frame[IP + 10..IP + 12].fill(0);
    let sum = checksum(&frame[IP..IP + usize::from(frame[IP] & 15) * 4]);
    frame[IP + 10..IP + 12].copy_from_slice(&sum.to_be_bytes());
    frame
}

fn segment(frame: &[u8]) -> Segment<'_> {
    match parse(frame) {
        Ok(Packet::Tcp(segment)) => segment,
        other => panic!("not a segment: {other:?}"),
    }
}

fn options_of(bytes: &[u8]) -> Result<TcpOptions, Malformed> {
    let frame = oracle_frame(&plain(), bytes, b"");
    parse(&frame).map(|_| segment(&frame).headers.options)
}

proptest! {
    #[test]
    fn emitted_frames_are_the_oracles(headers in headers(), payload in payload()) {
        let frame = emit(&headers, &payload);
        let Some(TransportSlice::Tcp(tcp)) = SlicedPacket::from_ethernet(&frame).unwrap().transport else {
            panic!("not TCP")
        };
        let options = tcp.options_iterator().map(Result::unwrap).filter(|option| *option != TcpOptionElement::Noop);
        prop_assert_eq!(options.collect::<Vec<_>>(), oracle_options(&headers.options));
        prop_assert_eq!(&frame, &oracle_frame(&headers, tcp.options(), &payload));
        prop_assert_eq!(segment(&frame), Segment { headers: received(headers), payload: &payload });
    }

    #[test]
    fn the_oracles_frames_are_read_in_any_option_order_and_with_padding(
        (headers, options) in headers().prop_flat_map(|headers| {
            (Just(headers), Just(oracle_options(&headers.options)).prop_shuffle())
        }),
        payload in payload(),
        padding in collection::vec(any::<u8>(), 0..8),
    ) {
        let options = etherparse::TcpOptions::try_from_elements(&options).unwrap();
        let frame = [oracle_frame(&headers, options.as_slice(), &payload), padding].concat();
        prop_assert_eq!(segment(&frame), Segment { headers: received(headers), payload: &payload });
    }

    #[test]
    fn a_frame_cut_anywhere_is_truncated(headers in headers(), payload in payload(), cut: prop::sample::Index) {
        let frame = emit(&headers, &payload);
        prop_assert_eq!(parse(&frame[..cut.index(frame.len())]), Err(Malformed::Truncated));
    }

    #[test]
    fn a_flipped_bit_from_the_addresses_on_is_noticed(
        headers in headers(),
        payload in payload(),
        place: prop::sample::Index,
        bit in 0..8,
    ) {
        let mut frame = emit(&headers, &payload);
        *place.get_mut(&mut frame[IP + 8..]) ^= 1_u8 << bit;
        prop_assert!(parse(&frame).is_err());
    }

    #[test]
    fn any_option_bytes_are_read_or_refused(bytes in collection::vec(prop_oneof![0..11_u8, any::<u8>()], 0..=40)) {
        prop_assert!(matches!(options_of(&bytes), Ok(_) | Err(Malformed::BadOption)));
    }

    #[test]
    fn what_is_accepted_after_any_edits_is_what_the_oracle_reads(
        edits in collection::vec((0..TCP + 24, any::<u8>()), 1..4),
    ) {
        let frame = edited(|frame| {
            frame.resize(128, 0);
            edits.into_iter().for_each(|(place, byte)| frame[place] = byte);
        });
        if let Ok(Packet::Tcp(ours)) = parse(&frame) {
            let theirs = SlicedPacket::from_ethernet(&frame).unwrap();
            let (Some(LinkSlice::Ethernet2(link)), Some(NetSlice::Ipv4(ip)), Some(TransportSlice::Tcp(tcp))) =
                (theirs.link, theirs.net, theirs.transport)
            else {
                panic!("not TCP")
            };
            prop_assert_eq!(ours.headers.remote_mac, Mac(link.source()));
            prop_assert_eq!(ours.headers.ecn as u8, ip.header().ecn().value());
            prop_assert_eq!(ours.payload, tcp.payload());
        }
    }
}

#[test]
fn each_fault_has_its_reason() {
    let with = |place: usize, byte: u8| edited(|frame| frame[place] = byte);
    let mut stale_checksum = emit(&plain(), b"");
    stale_checksum[IP + 8] -= 1;
    // The two edits cancel in the checksum.
    let data_offset =
        |byte: u8| edited(|frame| [frame[TCP + 12], frame[TCP + 18]] = [byte, 0x50_u8.wrapping_sub(byte)]);
    let cases = [
        (with(IP, 0x65), Malformed::BadIpHeader),
        (with(IP, 0x44), Malformed::BadIpHeader),
        (with(IP + 3, 19), Malformed::BadIpHeader),
        (with(IP + 3, 39), Malformed::Truncated),
        (stale_checksum, Malformed::BadIpChecksum),
        (with(IP + 6, 0x20), Malformed::Fragment),
        (with(IP + 7, 1), Malformed::Fragment),
        (emit(&between("0.0.0.0:1", "10.0.0.2:2"), b""), Malformed::BadAddress),
        (emit(&between("10.0.0.1:1", "224.0.0.1:2"), b""), Malformed::BadAddress),
        (emit(&between("[ff02::1]:1", "[fd00::2]:2"), b""), Malformed::BadAddress),
        (data_offset(0x40), Malformed::BadTcpHeader),
        (with(TCP + 20, b'D'), Malformed::BadTcpChecksum),
    ];
    for (index, (frame, reason)) in cases.into_iter().enumerate() {
        assert_eq!(parse(&frame), Err(reason), "case {index}");
    }
}

#[test]
fn a_checksum_of_the_pseudo_header_alone_is_unfinished() {
    let pseudo_header = [10, 0, 0, 1, 10, 0, 0, 2, 0, 6, 0, 24];
    let unfinished = (!checksum(&pseudo_header)).to_be_bytes();
    let frame = edited(|frame| frame[TCP + 16..TCP + 18].copy_from_slice(&unfinished));
    assert_eq!(parse(&frame), Err(Malformed::UnfinishedTcpChecksum));
}

#[test]
fn ip_options_and_extension_headers_are_skipped() {
    let frame = edited(|frame| {
        frame.splice(TCP..TCP, [1, 1, 1, 0]);
        frame[IP] += 1;
        frame[IP + 3] += 4;
    });
    assert_eq!(segment(&frame).payload, b"data");

    let mut frame = emit(&plain_v6(), b"data");
    frame.splice(IP + 40..IP + 40, [6, 0, 1, 4, 0, 0, 0, 0]);
    frame[IP + 5] += 8;
    frame[IP + 6] = 60;
    assert_eq!(segment(&frame).payload, b"data");
    frame[IP + 6] = 44;
    assert_eq!(parse(&frame), Err(Malformed::Fragment));
}

#[test]
fn an_extension_header_that_asks_something_of_us_is_refused() {
    let cases: [(u8, &[u8], bool); 7] = [
        (0, &[60, 0, 5, 2, 0, 0, 0, 0, 6, 0, 1, 4, 0, 0, 0, 0], true),
        (43, &[6, 0, 4, 0, 0, 0, 0, 0], true),
        (43, &[6, 0, 4, 1, 0, 0, 0, 0], false),
        (60, &[0, 0, 1, 4, 0, 0, 0, 0, 6, 0, 1, 4, 0, 0, 0, 0], false),
        (60, &[6, 0, 0x3e, 4, 0, 0, 0, 0], true),
        (60, &[6, 0, 0x7e, 4, 0, 0, 0, 0], false),
        (60, &[6, 0, 1, 5, 0, 0, 0, 0], false),
    ];
    for (first, headers, is_taken) in cases {
        let mut frame = emit(&plain_v6(), b"data");
        frame.splice(IP + 40..IP + 40, headers.iter().copied());
        frame[IP + 5] += u8::try_from(headers.len()).unwrap();
        frame[IP + 6] = first;
        assert_eq!(parse(&frame).err(), (!is_taken).then_some(Malformed::ExtensionHeader), "{headers:?}");
    }
}

#[test]
fn an_ipv6_packet_cannot_pose_as_ipv4() {
    let mut frame = emit(&plain_v6(), b"");
    frame[IP + 8..IP + 24].copy_from_slice(&plain().tuple.local.ip.0);
    assert_eq!(parse(&frame), Err(Malformed::BadAddress));
}

#[test]
fn odd_options_are_skipped_clamped_or_refused() {
    let scaled = TcpOptions { window_scale: Some(14), ..TcpOptions::default() };
    assert_eq!(options_of(&[254, 4, 9, 9, 3, 3, 200, 0, 2, 0, 0, 0]), Ok(scaled));
    for bad in
        [&[254, 0, 0, 0][..], &[254, 1, 0, 0], &[254, 5, 0, 0], &[1, 1, 1, 2], &[2, 3, 0, 0], &[5, 2, 0, 0]]
    {
        assert_eq!(options_of(bad), Err(Malformed::BadOption), "{bad:?}");
    }
}

#[test]
fn beside_timestamps_the_first_three_sack_blocks_are_sent() {
    let sack = (1..9).map(|n| SackBlock { start: Seq(n), end: Seq(n + 1) }).collect();
    let options = TcpOptions { timestamps: Some(Timestamps::default()), sack, ..TcpOptions::default() };
    let headers = Headers { options, ..plain_v6() };
    assert_eq!(headers.size(), Headers::MAX_SIZE);
    assert_eq!(*segment(&emit(&headers, b"")).headers.options.sack, sack[..3]);
}

#[test]
fn syn_and_fin_take_a_sequence_number_each() {
    let headers = Headers { flags: Flags::all(), ..plain() };
    assert_eq!(Segment { headers, payload: b"abc" }.seq_len(), 5);
}
