//! Frames that the service puts on the kernel's interface.

use std::io::{Read, Write};

use tasio_nic::{Device, Injector};
use tasio_wire::FourTuple;

use crate::SERVER;
use crate::hosts::{self, Connection, HOST_IP, Hosts, PEER_IP};
use crate::steering::syn;
use crate::support::receive;

#[test]
fn a_frame_that_the_device_took_can_be_given_to_the_kernel() {
    let Some(hosts) = Hosts::join("") else { return };
    let mut device = hosts.open();
    let Connection { mut client, mut server, tuple, .. } = hosts.establish(SERVER);
    // The claim stays, so no retransmission can bring the kernel these bytes.
    device.steering().unwrap().claim(tuple).unwrap();
    client.write_all(b"held").unwrap();
    let frames = receive(&mut device);

    let interface = device.interface().unwrap();
    hosts.host.run(|| Injector::open().unwrap().receive(interface, &frames[0]));
    let mut bytes = [0; 4];
    server.read_exact(&mut bytes).unwrap();
    assert_eq!(&bytes, b"held");
}

#[test]
fn a_frame_that_is_sent_reaches_the_peer_unchanged() {
    let Some(hosts) = Hosts::join("") else { return };
    let interface = hosts.open().interface().unwrap();
    let mut peer = hosts::open(&hosts.peer);
    let tuple = FourTuple::new((HOST_IP, 4000).into(), (PEER_IP, 80).into());
    peer.steering().unwrap().claim(tuple.reversed()).unwrap();

    hosts.host.run(|| Injector::open().unwrap().send(interface, &syn(tuple)));
    assert_eq!(receive(&mut peer), [syn(tuple)]);
}
