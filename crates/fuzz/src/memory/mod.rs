//! A user whose processes write anything into all that they share with the service, beside an honest one.

mod taken_over;
mod vandal;

use std::net::SocketAddr;
use std::time::Duration;

use tasio_queues::{Congestion, WaiterId};
use tasio_sim::{ALICE, BOB, Listener, Socket};
use tasio_slowpath::Config;

use crate::addresses::HERE;
use crate::input::{Input, trace};
use crate::program::Program;
use crate::rig::Rig;
use vandal::Vandal;

const HONEST_PORT: u16 = 80;
const VANDAL_PORT: u16 = 81;

/// Nothing that one user writes may make the service panic, work without end or keep state for ever,
/// nor evict, wake, expose or hold up another user.
pub(crate) fn memory(bytes: &[u8]) {
    let mut input = Input::new(bytes);
    let (congestion, splice) = (input.pick(&Congestion::ALL), !input.percent(30));
    let config = Config { congestion, splice, ..Config::default() };
    if input.percent(30) {
        return taken_over::play(&mut input, Rig::new(config, true));
    }
    let mut rig = Rig::new(config, false);
    let (mut honest, mut vandal) = (Honest::new(&mut rig), Vandal::new(&mut rig));
    while !input.is_empty() {
        match input.below(32) {
            0..27 => vandal.step(&mut input, &mut rig),
            27..30 => rig.wait(input.time()),
            30 => honest.meet_vandal(&mut input, &mut rig),
            _ => honest.converse(&mut rig),
        }
        if !input.percent(30) {
            vandal.be_served(&mut rig);
            rig.flush();
        }
        honest.assert_undisturbed(&mut rig);
        vandal.be_evicted(&mut rig);
    }
    honest.converse(&mut rig);
    honest.assert_undisturbed(&mut rig);
    rig.node.paths.env.host.open_cookies.clear();
    rig.finish(vandal.clients().chain([ALICE, BOB]));
}

/// Alice, who has a connection on the wire, and may have some with the vandal.
struct Honest {
    listener: Listener,
    program: Program,
    with_vandal: Vec<Socket>,
}

impl Honest {
    fn new(rig: &mut Rig) -> Self {
        let (listener, peer) = (rig.listen(ALICE, HONEST_PORT), rig.add_caller(0, HONEST_PORT));
        rig.peers[peer].is_checked = true;
        rig.shake_hands(peer);
        let socket = rig.node.accept(&listener).expect("an honest peer is accepted");
        Self { listener, program: Program::new(rig, socket, peer), with_vandal: Vec::new() }
    }

    /// Moves checked bytes both ways.
    fn converse(&mut self, rig: &mut Rig) {
        let peer = self.program.peer;
        self.program.write(rig, 2500);
        let end = rig.peers[peer].service_initial + 1 + rig.peers[peer].written;
        for _ in 0..4 {
            rig.wait_until(Duration::from_secs(1), |rig| rig.peers[peer].received == end);
            rig.send(peer, 0);
        }
        assert_eq!(self.program.unacknowledged(rig), end, "the honest user's bytes did not leave");
        rig.send(peer, 700);
        assert_eq!(self.program.read(rig, usize::MAX), 700, "the honest user's bytes did not arrive");
        let next = rig.peers[peer].next + 700;
        assert!(rig.wait_until(Duration::from_secs(1), |rig| rig.peers[peer].next == next), "no ACK came");
    }

    /// Calls the vandal or takes its call, and uses such a connection. Its bytes can be anything.
    fn meet_vandal(&mut self, input: &mut Input<'_>, rig: &mut Rig) {
        trace!("the honest user meets the vandal");
        self.with_vandal.extend(rig.node.accept(&self.listener));
        if self.with_vandal.len() < 4 && input.any() {
            self.with_vandal.extend(rig.node.connect(ALICE, SocketAddr::new(HERE[0], VANDAL_PORT)));
        }
        if let Some(socket) = input.among(&self.with_vandal).filter(|socket| !socket.is_connecting()) {
            rig.node.read(socket);
            rig.node.write(socket, &[0; 5000]);
        }
    }

    fn assert_undisturbed(&self, rig: &mut Rig) {
        let host = &mut rig.node.paths.env.host;
        assert!(!host.evicted.contains(&ALICE), "the honest user was evicted");
        // She watches nothing, so any such watch is forged.
        let has_marks = host.marks.drain(..).any(|(watch, _)| watch.waiter == WaiterId(ALICE));
        assert!(!has_marks, "a forged watch worked");
        assert!(!self.program.is_aborted(), "the honest user's connection was ended");
    }
}
