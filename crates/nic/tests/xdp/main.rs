//! The AF_XDP device on a veth pair, against Linux's own TCP.

mod attaching;
mod carrying;
mod hosts;
mod injecting;
mod ipv6;
mod sightings;
mod steering;
#[path = "../support/mod.rs"]
mod support;
mod syns;

use std::net::{IpAddr, SocketAddr, TcpStream};

use tasio_nic::Device;
use tasio_wire::{Flags, Headers, Packet, Seq, TcpOptions, parse};

use crate::hosts::{HOST_IP, HOST_V6, Hosts, OWNED_IP};

const PORT: u16 = 7000;
const SERVER: SocketAddr = SocketAddr::new(IpAddr::V4(HOST_IP), PORT);
const SERVER_V6: SocketAddr = SocketAddr::new(IpAddr::V6(HOST_V6), PORT);
/// A port on the address that the device has and the kernel lacks.
const OWNED: SocketAddr = SocketAddr::new(IpAddr::V4(OWNED_IP), PORT);

/// Waits for a segment that satisfies `wanted`, passing over retransmissions and the like.
fn expect_segment(device: &mut dyn Device, wanted: impl Fn(&Headers, &[u8]) -> bool) -> Headers {
    loop {
        for frame in support::receive(device) {
            if let Packet::Tcp(segment) = parse(&frame).unwrap()
                && wanted(&segment.headers, segment.payload)
            {
                return segment.headers;
            }
        }
    }
}

fn expect_syn(device: &mut dyn Device, client: &TcpStream) -> Headers {
    let port = client.local_addr().unwrap().port();
    expect_segment(device, |headers, _| {
        headers.flags.contains(Flags::SYN) && headers.tuple.remote.port == port
    })
}

fn frame(headers: &Headers, payload: &[u8]) -> Vec<u8> {
    let mut frame = [&vec![0; headers.size()], payload].concat();
    headers.emit(&mut frame, payload.len());
    frame
}

/// Completes the client's handshake from the device. Gives the headers of the device's next segment.
fn accept(device: &mut dyn Device, client: &TcpStream) -> Headers {
    let syn = expect_syn(device, client);
    let options = TcpOptions { mss: u16::try_from(device.mtu() - 40).ok(), ..TcpOptions::default() };
    let next = Headers {
        seq: Seq(1),
        ack: syn.seq + 1,
        flags: Flags::ACK,
        window: u16::MAX,
        options: TcpOptions::default(),
        ..syn
    };
    support::send(
        device,
        &frame(&Headers { seq: Seq(0), flags: Flags::SYN | Flags::ACK, options, ..next }, &[]),
    );
    device.flush();
    expect_segment(device, |headers, _| headers.flags == Flags::ACK && headers.tuple == syn.tuple);
    next
}

/// Connects the peer to the device, which must own [`OWNED_IP`].
fn connect(hosts: &Hosts, device: &mut dyn Device) -> (TcpStream, Headers) {
    let client = hosts.peer.start_connecting(0, OWNED);
    let next = accept(device, &client);
    (client, next)
}
