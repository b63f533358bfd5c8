//! A peer that sends one segment and expects one. Numbers count from each side's SYN.

use std::ops::{Deref, DerefMut, Range};
use std::time::Duration;

use tasio_wire::{
    Ecn, Flags, FourTuple, Headers, Ip, Mac, Packet, SackBlock, Segment, Seq, TcpOptions, Timestamps, parse,
};

use super::{ALICE, HERE, HERE_MAC, Node, Socket, THERE, THERE_MAC, pattern, seconds};

/// The payload of a full segment with [`syn`]'s options.
pub(crate) const MSS: u32 = 1000;

/// The peer's numbers wrap after its first few segments.
pub(crate) const PEER_INITIAL: Seq = Seq(u32::MAX - 1500);

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Seg {
    pub(crate) flags: Flags,
    pub(crate) seq: u32,
    pub(crate) ack: u32,
    pub(crate) len: u32,
    pub(crate) window: u16,
    pub(crate) ecn: Ecn,
    pub(crate) options: TcpOptions,
}

pub(crate) fn ack(seq: u32, ack: u32) -> Seg {
    Seg { flags: Flags::ACK, seq, ack, window: u16::MAX, ..Seg::default() }
}

pub(crate) fn fin(seq: u32, acknowledged: u32) -> Seg {
    ack(seq, acknowledged).with(Flags::FIN)
}

pub(crate) fn rst(seq: u32) -> Seg {
    Seg { flags: Flags::RST, seq, ..Seg::default() }
}

/// A SYN whose only option is the MSS.
pub(crate) fn syn() -> Seg {
    Seg {
        flags: Flags::SYN,
        options: TcpOptions { mss: MSS.try_into().ok(), ..TcpOptions::default() },
        ..ack(0, 0)
    }
}

pub(crate) fn syn_ack() -> Seg {
    Seg { ack: 1, ..syn().with(Flags::ACK) }
}

impl Seg {
    pub(crate) fn with(self, flags: Flags) -> Self {
        Self { flags: self.flags | flags, ..self }
    }

    pub(crate) fn data(self, len: u32) -> Self {
        Self { len, ..self }
    }

    pub(crate) fn window(self, window: u16) -> Self {
        Self { window, ..self }
    }

    pub(crate) fn stamped(mut self, value: u32) -> Self {
        self.options.timestamps = Some(Timestamps { value, echo: 0 });
        self
    }

    pub(crate) fn permitting_sack(mut self) -> Self {
        self.options.sack_permitted = true;
        self
    }

    pub(crate) fn sack(mut self, range: Range<u32>) -> Self {
        self.options.sack.push(SackBlock { start: Seq(range.start), end: Seq(range.end) });
        self
    }

    fn outline(&self) -> (Flags, u32, u32, u32) {
        (self.flags - Flags::PSH, self.seq, self.ack, self.len)
    }
}

pub(crate) struct Script {
    node: Node,
    /// As the peer sees it.
    pub(crate) tuple: FourTuple,
    pub(crate) service_initial: Seq,
    /// Where the peer is, and every other neighbour.
    pub(crate) mac: Mac,
    /// Whether ARP requests and neighbour solicitations are answered.
    pub(crate) answers_arp: bool,
    /// The addresses that they have asked about, each with whether the whole link was asked.
    pub(crate) asked_for: Vec<(Ip, bool)>,
}

impl Deref for Script {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.node
    }
}

impl DerefMut for Script {
    fn deref_mut(&mut self) -> &mut Node {
        &mut self.node
    }
}

impl Script {
    pub(crate) fn new() -> Self {
        Self::against(Node::owning(HERE, HERE_MAC))
    }

    pub(crate) fn against(node: Node) -> Self {
        let tuple = FourTuple::new(THERE, HERE);
        Self {
            node,
            tuple,
            service_initial: Seq(0),
            mac: THERE_MAC,
            answers_arp: true,
            asked_for: Vec::new(),
        }
    }

    /// A connection that the peer opened with this SYN, and the service's socket for it.
    pub(crate) fn accepted(syn: Seg) -> (Self, Socket) {
        let mut net = Self::new();
        let listener = net.listen(8);
        net.handshake(syn);
        let socket = net.accept(&listener).unwrap();
        (net, socket)
    }

    pub(crate) fn handshake(&mut self, syn: Seg) {
        self.send(syn);
        assert!(self.receive().flags.contains(Flags::SYN | Flags::ACK));
        self.send(ack(1, 1));
    }

    /// Starts a connection to the peer, and takes its first SYN.
    pub(crate) fn start_connecting(&mut self) -> Socket {
        let socket = self.node.connect(ALICE, self.tuple.local.into()).unwrap();
        self.expect(syn().with(Flags::ECE | Flags::CWR));
        socket
    }

    /// Writes the next bytes of the pattern.
    pub(crate) fn write_next(&mut self, socket: &Socket, len: u32) {
        let data = pattern(socket.end.outgoing().staged().position() as usize, len as usize);
        assert_eq!(self.write(socket, &data), data.len());
    }

    pub(crate) fn frame(&self, seg: Seg) -> Vec<u8> {
        let headers = Headers {
            local_mac: self.mac,
            remote_mac: HERE_MAC,
            tuple: self.tuple,
            ecn: seg.ecn,
            seq: PEER_INITIAL + seg.seq,
            ack: self.service_initial + seg.ack,
            flags: seg.flags,
            window: seg.window,
            options: shift_blocks(seg.options, self.service_initial.0),
        };
        let mut frame = vec![0; headers.size()];
        frame.extend(pattern(seg.seq.wrapping_sub(1) as usize, seg.len as usize));
        headers.emit(&mut frame, seg.len as usize);
        frame
    }

    pub(crate) fn send(&mut self, seg: Seg) {
        self.send_burst(&[seg]);
    }

    pub(crate) fn send_burst(&mut self, segs: &[Seg]) {
        let frames: Vec<_> = segs.iter().map(|&seg| self.frame(seg)).collect();
        self.deliver(&frames);
    }

    /// Takes the requests for neighbours out of what the service has sent, and answers them.
    pub(crate) fn answer_requests(&mut self) {
        self.flush();
        for mut frame in std::mem::take(&mut self.sent) {
            let (target, to) = match parse(&frame).unwrap() {
                Packet::Arp(request) => {
                    request.reply(self.mac).emit(&mut frame);
                    (request.target_ip.into(), request.target_mac)
                }
                Packet::Ndp(request) => {
                    request.reply(self.mac).emit(&mut frame);
                    (request.target, request.destination_mac)
                }
                _ => {
                    self.sent.push_back(frame);
                    continue;
                }
            };
            self.asked_for.push((target, !to.is_unicast()));
            if self.answers_arp && !self.paths.env.owns(target) && (to == self.mac || !to.is_unicast()) {
                self.deliver(&[frame]);
            }
        }
        self.flush();
    }

    /// Lets time pass, in which neighbours answer.
    pub(crate) fn wait(&mut self, time: Duration) {
        let until = self.now + time;
        loop {
            self.answer_requests();
            self.step(until);
            if self.now == until {
                return;
            }
        }
    }

    /// The next segment that the service sends with no time passing. Its data must be the pattern's.
    pub(crate) fn try_receive(&mut self) -> Option<Seg> {
        self.answer_requests();
        let frame = self.sent.pop_front()?;
        let Ok(Packet::Tcp(Segment { headers, payload })) = parse(&frame) else { panic!("{frame:?}") };
        assert_eq!((headers.local_mac, headers.remote_mac), (self.mac, HERE_MAC));
        if headers.flags.contains(Flags::SYN) {
            (self.tuple, self.service_initial) = (headers.tuple, headers.seq);
        }
        let seq = headers.seq - self.service_initial;
        assert_eq!(payload, pattern(seq.wrapping_sub(1) as usize, payload.len()));
        Some(Seg {
            flags: headers.flags,
            seq,
            ack: if headers.flags.contains(Flags::ACK) { headers.ack - PEER_INITIAL } else { 0 },
            len: payload.len().try_into().unwrap(),
            window: headers.window,
            ecn: headers.ecn,
            options: shift_blocks(headers.options, PEER_INITIAL.0.wrapping_neg()),
        })
    }

    #[track_caller]
    pub(crate) fn receive(&mut self) -> Seg {
        self.try_receive().expect("a segment")
    }

    pub(crate) fn receive_all(&mut self) -> Vec<Seg> {
        std::iter::from_fn(|| self.try_receive()).collect()
    }

    /// Checks the next segment's flags, numbers and length, and gives it for a closer look.
    #[track_caller]
    pub(crate) fn expect(&mut self, expected: Seg) -> Seg {
        let seg = self.receive();
        assert_eq!(seg.outline(), expected.outline());
        seg
    }

    #[track_caller]
    pub(crate) fn expect_nothing(&mut self) {
        assert_eq!(self.try_receive().as_ref().map(Seg::outline), None);
    }

    /// Lets time pass until the next segment, checks it, and says how long that took.
    #[track_caller]
    pub(crate) fn expect_later(&mut self, expected: Seg) -> Duration {
        let (start, limit) = (self.now, self.now + seconds(10_000));
        while self.now < limit {
            if let Some(seg) = self.try_receive() {
                assert_eq!(seg.outline(), expected.outline());
                return self.now - start;
            }
            self.step(limit);
        }
        panic!("no segment came");
    }

    /// The state of a socket's connection, as `TCP_INFO` numbers it.
    pub(crate) fn state(&mut self, socket: &Socket) -> u8 {
        self.paths.info(socket.client, socket.handle).unwrap().unwrap().state
    }

    pub(crate) fn congestion_window(&mut self, socket: &Socket) -> u32 {
        self.paths.info(socket.client, socket.handle).unwrap().unwrap().congestion_window
    }
}

fn shift_blocks(options: TcpOptions, by: u32) -> TcpOptions {
    let blocks = options.sack.iter().map(|block| SackBlock { start: block.start + by, end: block.end + by });
    TcpOptions { sack: blocks.collect(), ..options }
}
