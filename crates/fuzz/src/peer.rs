//! The far end of one connection. It follows the numbers, and checks what the service sends.
//!
//! The peer's byte at a sequence number is the pattern's byte at that number, so whatever mix of
//! segments the service takes, the right stream is known.

use tasio_sim::pattern;
use tasio_wire::{Flags, FourTuple, Headers, Segment, Seq, TcpOptions, Timestamps};

use crate::addresses::{HERE_MAC, THERE_MAC};
use crate::input::trace;

#[derive(Default)]
pub(crate) struct Peer {
    /// As the peer sees it.
    pub(crate) tuple: FourTuple,
    /// What its SYNs offer.
    pub(crate) offer: TcpOptions,
    /// Whether nothing but this peer and an honest program have a hand in the connection.
    pub(crate) is_checked: bool,

    /// The number of its SYN that the service took.
    pub(crate) initial: Seq,
    /// Whether the service is in SYN-SENT, and so will take the next.
    pub(crate) is_called: bool,
    /// The service's latest acknowledgment, and its window field.
    pub(crate) next: Seq,
    pub(crate) window: u16,
    /// The start and length of all that it has sent.
    pub(crate) sent: Vec<(Seq, u32)>,

    pub(crate) service_initial: Seq,
    /// Where each of the service's new segments has ended, in order.
    pub(crate) edges: Vec<Seq>,
    /// How far the service's segments reach with no gap. Setting it back forgets them.
    pub(crate) received: Seq,
    /// The service's latest timestamps.
    pub(crate) stamps: Timestamps,
    /// How much the program has written, and whether that is all.
    pub(crate) written: u32,
    pub(crate) is_finished: bool,
}

impl Peer {
    /// A peer that offers every option, and whose numbers soon wrap.
    pub(crate) fn new(tuple: FourTuple) -> Self {
        let offer = TcpOptions {
            mss: Some(1460),
            window_scale: Some(2),
            sack_permitted: true,
            timestamps: Some(Timestamps::default()),
            ..TcpOptions::default()
        };
        let initial = Seq(u32::MAX - 3000);
        Self { tuple, offer, initial, next: initial + 1, edges: vec![Seq(0)], ..Self::default() }
    }

    /// The ACK that an honest peer would send now.
    pub(crate) fn ack(&self) -> Headers {
        let timestamps =
            self.offer.timestamps.map(|_| Timestamps { value: self.stamps.echo, echo: self.stamps.value });
        Headers {
            local_mac: THERE_MAC,
            remote_mac: HERE_MAC,
            tuple: self.tuple,
            seq: self.next,
            ack: self.received,
            flags: Flags::ACK,
            window: u16::MAX,
            options: TcpOptions { timestamps, ..TcpOptions::default() },
            ..Headers::default()
        }
    }

    /// Its SYN, or its SYN-ACK if it has been called.
    pub(crate) fn syn(&self) -> Headers {
        let (ack, flags) = (self.ack(), if self.is_called { Flags::SYN | Flags::ACK } else { Flags::SYN });
        let options = TcpOptions { timestamps: ack.options.timestamps, ..self.offer };
        Headers { seq: self.initial, flags, options, ..ack }
    }

    /// The end of all that the service has sent.
    pub(crate) fn highest(&self) -> Seq {
        self.edges[self.edges.len() - 1]
    }

    /// Writes a segment with `len` bytes of the pattern, and counts it as sent.
    pub(crate) fn frame(&mut self, headers: Headers, len: u32) -> Vec<u8> {
        let [syn, fin] = [Flags::SYN, Flags::FIN].map(|flag| u32::from(headers.flags.contains(flag)));
        if syn == 1 && self.is_called {
            (self.initial, self.next) = (headers.seq, headers.seq + 1);
        }
        trace!("  {} > {}", self.tuple.local, outline(&headers, len, self.initial, self.service_initial));
        self.sent.push((headers.seq, syn + len + fin));
        let mut frame = vec![0; headers.size()];
        frame.extend(pattern((headers.seq + syn).0 as usize, len as usize));
        headers.emit(&mut frame, len as usize);
        frame
    }

    /// Takes a segment from the service.
    pub(crate) fn receive(&mut self, segment: &Segment<'_>) {
        let (Headers { flags, seq, ack, window, options, .. }, len) = (segment.headers, segment.seq_len());
        if flags.contains(Flags::SYN) {
            (self.service_initial, self.received, self.edges) = (seq, seq + 1, vec![seq + 1]);
            self.is_called = !flags.contains(Flags::ACK);
            if !self.is_called {
                (self.initial, self.next) = (ack - 1, ack);
            }
        }
        let local = self.tuple.local;
        trace!("  {local} < {}", outline(&segment.headers, len, self.service_initial, self.initial));
        if flags.contains(Flags::RST) {
            return;
        }
        if self.is_checked {
            self.check(segment);
        }
        if flags.contains(Flags::ACK) {
            (self.next, self.window, self.is_called) = (ack, window, false);
        }
        self.stamps = options.timestamps.unwrap_or(self.stamps);
        if len != 0 && seq + len > self.highest() {
            self.edges.push(seq + len);
        }
        if self.received.is_within(seq, len) {
            self.received = seq + len;
        }
    }

    fn check(&self, Segment { headers, payload }: &Segment<'_>) {
        let start = (headers.seq - self.service_initial).wrapping_sub(1) as usize;
        if !payload.is_empty() {
            assert!(start + payload.len() <= self.written as usize, "the service sent what nobody wrote");
            assert!(*payload == pattern(start, payload.len()), "the service sent wrong bytes at {start}");
        }
        if headers.flags.contains(Flags::FIN) {
            assert!(self.is_finished && start + payload.len() == self.written as usize, "a FIN is misplaced");
        }
        if headers.flags.contains(Flags::ACK) {
            assert!(headers.ack >= self.next, "the service took back an acknowledgment");
            assert!(self.has_sent(self.next, headers.ack), "the service acknowledged what was never sent");
        }
        for block in headers.options.sack.iter() {
            let is_true = block.start < block.end && self.has_sent(block.start, block.end);
            assert!(is_true, "the service reported a block that was never sent");
        }
    }

    fn has_sent(&self, mut from: Seq, to: Seq) -> bool {
        while from < to {
            let covering = self.sent.iter().rfind(|&&(start, len)| from.is_within(start, len));
            let Some(&(start, len)) = covering else { return false };
            from = start + len;
        }
        true
    }
}

/// A segment in one line, with its numbers counted from the SYNs.
fn outline(headers: &Headers, len: u32, sender: Seq, receiver: Seq) -> String {
    let Headers { flags, seq, ack, window, ecn, options, .. } = headers;
    let (seq, ack) = (seq.offset_from(sender), ack.offset_from(receiver));
    let flags = Vec::from_iter(flags.iter_names().map(|(name, _)| name)).join(",");
    let blocks = options.sack.iter();
    let sack = Vec::from_iter(blocks.map(|it| it.start.offset_from(receiver)..it.end.offset_from(receiver)));
    let stamps = options.timestamps.map(|stamps| (stamps.value, stamps.echo));
    format!("{flags} {seq}+{len} ack {ack} window {window} sack {sack:?} stamps {stamps:?} {ecn:?}")
}
