//! Peers that send anything that is nearly right, to programs that do anything that is allowed.

mod forge;

use std::time::Duration;

use tasio_fastpath::Instant;
use tasio_queues::{Command, Congestion, SocketOption, State};
use tasio_sim::{ALICE, BOB, Listener, Socket};
use tasio_slowpath::Config;
use tasio_wire::{Flags, Headers, Seq};

use crate::addresses::HERE;
use crate::input::{Input, trace};
use crate::packets;
use crate::program::Program;
use crate::rig::Rig;

const MAX_PEERS: usize = 4;

/// What a program writes in all. More would only make a run slower.
const MAX_WRITTEN: usize = 400_000;

/// No series of segments may make the service panic, work without end, deliver, send or acknowledge
/// a wrong byte, leave a connection stuck, or keep state for ever.
pub(crate) fn segments(bytes: &[u8]) {
    let mut input = Input::new(bytes);
    let mut run = Run::new(&mut input);
    run.open(&mut input);
    while !input.is_empty() {
        run.step(&mut input);
    }
    for end in &mut run.ends {
        if let End::Open(program) = end {
            program.read(&mut run.rig, usize::MAX);
            program.assert_recovers(&mut run.rig, 6);
        }
    }
    run.rig.finish([ALICE, BOB]);
}

/// What the program has of a peer's connection.
enum End {
    Nothing,
    Connecting(Socket),
    Open(Program),
}

struct Run {
    rig: Rig,
    listener: Listener,
    /// One for each peer.
    ends: Vec<End>,
    /// The peer that the steps are about.
    current: usize,
}

impl Run {
    fn new(input: &mut Input<'_>) -> Self {
        let congestion = input.pick(&Congestion::ALL);
        let control_interval = input.pick(&[None, None, Some(50), Some(20_000)]).map(Duration::from_micros);
        trace!("{congestion:?}, with a control interval of {control_interval:?}");
        let mut rig = Rig::new(Config { congestion, control_interval, ..Config::default() }, false);
        // Clocks of 32 bits, in microseconds and in milliseconds, are about to wrap.
        rig.jump(Instant(input.pick(&[0, 1000 << 32, 1_000_000_u64 << 32]).saturating_sub(5_000_000)));
        let listener = rig.listen(ALICE, 80);
        if input.percent(20) {
            listener.accept_queue.options.set(SocketOption::KeepAlive, Some(1));
            listener.accept_queue.options.set(SocketOption::KeepIdle, Some(1));
        }
        Self { rig, listener, ends: Vec::new(), current: 0 }
    }

    /// Starts a connection from either side, and usually sees it through its handshake.
    fn open(&mut self, input: &mut Input<'_>) {
        let family = input.index(HERE.len());
        let calling =
            input.percent(40).then(|| self.rig.node.connect(ALICE, self.rig.vacant_address(family)));
        let (index, end) = match calling {
            Some(Ok(socket)) => (self.rig.add_callee(&socket), End::Connecting(socket)),
            _ => (self.rig.add_caller(family, 80), End::Nothing),
        };
        let peer = &mut self.rig.peers[index];
        (peer.offer, peer.is_checked) = (forge::offer(input), true);
        trace!("{} offers {:?}", peer.tuple.local, peer.offer);
        if index == 0 && matches!(end, End::Nothing) && input.percent(30) {
            self.wait_for_wrap(input.below(20_000));
        }
        self.current = index;
        self.ends.push(end);
        self.rig.flush();
        if !input.percent(15) {
            let syn = forge::syn(input, &self.rig.peers[index]);
            self.send(&[(syn, 0)]);
            self.rig.wait(input.pick(&[50, 0, 1000, 80_000].map(Duration::from_micros)));
            self.send(&[(self.rig.peers[index].ack(), 0)]);
        }
    }

    /// Learns the service's initial number, and waits until that is `short` of wrapping (RFC 6528, 3).
    fn wait_for_wrap(&mut self, short: u32) {
        self.send(&[(self.rig.peers[0].syn(), 0)]);
        self.send(&[(Headers { flags: Flags::RST, ..self.rig.peers[0].ack() }, 0)]);
        let ticks = Seq(0) - (self.rig.peers[0].service_initial + short);
        self.rig.wait(Duration::from_nanos(64) * ticks);
    }

    fn step(&mut self, input: &mut Input<'_>) {
        let peer = &self.rig.peers[self.current];
        let oldest = match &self.ends[self.current] {
            End::Open(program) => program.unacknowledged(&self.rig),
            _ => peer.service_initial + 1,
        };
        match input.below(64) {
            0..28 => {
                let now = self.rig.node.now;
                let burst = (0..input.pick(&[1, 1, 2, 4])).map(|_| forge::segment(input, peer, oldest, now));
                self.send(&Vec::from_iter(burst));
            }
            28..32 => self.send(&[(peer.ack(), input.pick(&[0, 1000]))]),
            32 => self.send(&forge::crumbs(input, peer, oldest)),
            33 => {
                let seq = input.pick(&[oldest, peer.service_initial]) + input.error();
                trace!("an ICMP error about {}", seq.offset_from(peer.service_initial));
                self.rig.node.deliver(&[packets::icmp_error(input, peer.tuple, seq)]);
            }
            34..42 => self.rig.wait(input.time()),
            42 => self.rig.jump(self.rig.node.now + input.time()),
            43 if self.ends.len() < MAX_PEERS => self.open(input),
            43 | 44 => self.current = input.index(self.ends.len()),
            45..48 => self.set_option(input),
            48 if input.percent(40) => self.hang_up(input),
            _ => self.act(input),
        }
        // A busy service takes several things in before it transmits.
        if !input.percent(20) {
            self.rig.flush();
        }
    }

    /// Sends a burst. A SYN ends it early and is answered, so that the peer knows which one was taken.
    fn send(&mut self, burst: &[(Headers, u32)]) {
        let is_syn = |(headers, _): &(Headers, u32)| headers.flags.contains(Flags::SYN);
        for part in burst.split_inclusive(is_syn) {
            let peer = &mut self.rig.peers[self.current];
            let frames = Vec::from_iter(part.iter().map(|&(headers, len)| peer.frame(headers, len)));
            self.rig.node.deliver(&frames);
            self.notice_connections();
            if part.iter().any(is_syn) {
                self.rig.flush();
            }
        }
    }

    /// Has the peer send its FIN in order, perhaps after the program's, and then maybe call again.
    fn hang_up(&mut self, input: &mut Input<'_>) {
        if let (End::Open(program), true) = (&self.ends[self.current], input.percent(70)) {
            program.shut_down(&mut self.rig);
        }
        self.rig.flush();
        let ack = self.rig.peers[self.current].ack();
        self.send(&[(Headers { flags: Flags::ACK | Flags::FIN, ack: ack.ack - input.below(2), ..ack }, 0)]);
        if input.percent(30) {
            self.rig.wait(input.time());
            let peer = &self.rig.peers[self.current];
            self.send(&[(Headers { seq: peer.next + input.error(), ..peer.syn() }, 0)]);
        }
    }

    fn notice_connections(&mut self) {
        let socket = match self.ends.get(self.current) {
            Some(End::Connecting(socket)) if !socket.is_connecting() => Some(socket.clone()),
            _ => self.rig.node.accept(&self.listener),
        };
        let Some(socket) = socket else { return };
        if let End::Open(dead) = std::mem::replace(&mut self.ends[self.current], End::Nothing) {
            dead.close(&mut self.rig);
        }
        self.ends[self.current] = End::Open(Program::new(&mut self.rig, socket, self.current));
    }

    fn set_option(&mut self, input: &mut Input<'_>) {
        let keep_alive = [SocketOption::KeepIdle, SocketOption::KeepInterval, SocketOption::KeepCount];
        let (setting, values): (_, &[u64]) = match input.below(12) {
            0..3 => (SocketOption::Congestion, &[0, 1, 2, 3, 4]),
            3 | 4 => (SocketOption::ReceiveBuffer, &[2304, 5000, 70_000, 1 << 30]),
            5 => (SocketOption::SendBuffer, &[4608, 50_000, 1 << 30]),
            6 | 7 => (input.pick(&keep_alive), &[1, 3, 127]),
            8 => (SocketOption::UserTimeout, &[0, 1, 500, 100_000]),
            9 => (SocketOption::Linger, &[0, 5]),
            10 => (SocketOption::DeferAccept, &[0, 1, 100]),
            _ => (SocketOption::KeepAlive, &[1, 0]),
        };
        let value = input.pick(values);
        trace!("the program sets {setting:?} to {value}");
        match &self.ends[self.current] {
            End::Connecting(socket) | End::Open(Program { socket, .. })
                if setting != SocketOption::DeferAccept =>
            {
                self.rig.node.set(socket, setting, value);
            }
            _ => self.listener.accept_queue.options.set(setting, Some(value)),
        }
    }

    fn act(&mut self, input: &mut Input<'_>) {
        let (rig, end) = (&mut self.rig, &mut self.ends[self.current]);
        let size = input.pick(&[1, 100, 1448, 3000, 15_000, 15_000, 70_000]);
        match (input.below(64), end) {
            (0..36, End::Open(program)) => {
                program.write(rig, size.min(MAX_WRITTEN - rig.peers[program.peer].written as usize));
            }
            (36..58, End::Open(program)) => drop(program.read(rig, size)),
            (58 | 59, End::Open(program)) => {
                let info = rig.node.paths.info(ALICE, program.socket.handle);
                trace!("{info:?}");
            }
            (60 | 61, End::Open(program)) => program.shut_down(rig),
            (62, End::Open(program)) => {
                trace!("the program shuts down reading");
                program.socket.end.endpoint().set(State::READ_SHUT, true);
                rig.node.command(ALICE, Command::OptionsChanged(program.socket.handle));
            }
            (63, end) => match std::mem::replace(end, End::Nothing) {
                End::Open(program) => program.close(rig),
                End::Connecting(socket) => rig.node.close(&socket),
                End::Nothing => {}
            },
            _ => {}
        }
    }
}
