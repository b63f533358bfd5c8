//! Connections that are made before their program asks for them.

use rustix::io::Errno;
use tasio_queues::Command;
use tasio_slowpath::{Policy, Rule};
use tasio_wire::Flags;

use crate::harness::*;

fn prepared() -> (Script, Socket) {
    let mut net = Script::new();
    let handle = net.new_handle();
    let place = net.paths.prepare(ALICE, handle, THERE).unwrap();
    let socket = net.socket_at(ALICE, handle, place);
    (net, socket)
}

#[test]
fn nothing_is_sent_until_the_program_dials_and_then_only_once() {
    let (mut net, socket) = prepared();
    net.wait(seconds(5));
    net.expect_nothing();
    (0..2).for_each(|_| net.command(ALICE, Command::Dial(socket.handle)));
    net.expect(syn().with(Flags::ECE | Flags::CWR));
    net.expect_nothing();
    net.send(syn_ack());
    assert_eq!((socket.is_connecting(), socket.error()), (false, None));
}

#[test]
fn one_that_is_never_used_goes_without_a_word() {
    let (mut net, socket) = prepared();
    net.close(&socket);
    net.expect_nothing();
    assert_eq!(net.control_blocks(), 0);
}

#[test]
fn one_that_is_forgotten_gives_up_its_name() {
    let (mut net, socket) = prepared();
    net.wait(seconds(10));
    net.expect_nothing();
    assert_eq!((net.control_blocks(), socket.is_connecting()), (0, false));
}

#[test]
fn none_is_made_to_this_host() {
    let mut net = Script::new();
    let (_listener, handle) = (net.listen(8), net.new_handle());
    assert_eq!(net.paths.prepare(ALICE, handle, HERE), None);
}

#[test]
fn one_that_the_rules_have_come_to_forbid_is_not_dialled() {
    let (mut net, socket) = prepared();
    net.paths.set_policy(Policy { rules: vec![Rule::default()], ..Policy::default() });
    net.command(ALICE, Command::Dial(socket.handle));
    net.expect_nothing();
    assert_eq!(socket.error(), Some(Errno::PERM));
}

#[test]
fn none_is_made_to_a_peer_that_needs_ipsec() {
    let mut net = Script::new();
    net.paths.env.host.ipsec_peers.push(THERE.into());
    let handle = net.new_handle();
    assert_eq!(net.paths.prepare(ALICE, handle, THERE), None);
    assert_eq!(net.control_blocks(), 0);
}
