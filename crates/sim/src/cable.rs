//! What the network does to a frame.

use std::time::Duration;

use tasio_wire::{ETHERNET_HEADER_LEN, Ecn, Flags, Headers, Packet, TcpOptions, parse};

use crate::Random;

/// The preamble, the frame check and the gap, which take time on a wire too.
const FRAMING: usize = 24;

/// The links, the switch's queues and the faults. Chances are in percent.
#[derive(Clone, Copy, Debug)]
pub struct Cable {
    /// From one node to another, with no queue.
    pub delay: Duration,
    /// Each link's bits a second. Without it nothing ever queues.
    pub rate: Option<f64>,
    /// The bytes that the switch holds for each node.
    pub queue: usize,
    /// The switch marks an ECN-capable frame that finds this many bytes ahead of it.
    pub mark_at: usize,
    /// Larger packets vanish, with no ICMP error.
    pub mtu: usize,
    /// The chance that a frame is lost, having crossed the link.
    pub lost: f64,
    /// A further chance of that for a frame with data.
    pub data_lost: f64,
    /// The chance that it is late.
    pub late: f64,
    /// By how much, at most.
    pub lateness: Duration,
    /// The chance that it arrives twice.
    pub repeated: f64,
    /// The chance that one bit of its packet flips.
    pub corrupted: f64,
    /// Whether SYNs lose all but their MSS, so that each end takes the other for an old stack.
    pub strips_options: bool,
    /// Nodes take in frames only at multiples of this, and so in bursts.
    pub polling: Duration,
}

impl Default for Cable {
    fn default() -> Self {
        Self {
            delay: Duration::from_micros(50),
            rate: None,
            queue: usize::MAX,
            mark_at: usize::MAX,
            mtu: 1500,
            lost: 0.0,
            data_lost: 0.0,
            late: 0.0,
            lateness: Duration::from_millis(3),
            repeated: 0.0,
            corrupted: 0.0,
            strips_options: false,
            polling: Duration::from_nanos(1),
        }
    }
}

impl Cable {
    /// How long a frame takes to send.
    pub(crate) fn sending_time(&self, frame: &[u8]) -> Duration {
        let bits = (frame.len() + FRAMING) as f64 * 8.0;
        self.rate.map_or(Duration::ZERO, |rate| Duration::from_secs_f64(bits / rate))
    }

    /// Lets a frame into a queue of `ahead` bytes, perhaps marked, or refuses it.
    pub(crate) fn admit(&self, frame: &mut Vec<u8>, ahead: f64) -> bool {
        if ahead >= self.mark_at as f64 {
            rewrite(frame, |headers| {
                if headers.ecn != Ecn::NotCapable {
                    headers.ecn = Ecn::CongestionExperienced;
                }
            });
        }
        if self.strips_options {
            rewrite(frame, |headers| {
                if headers.flags.contains(Flags::SYN) {
                    headers.options = TcpOptions { mss: headers.options.mss, ..TcpOptions::default() };
                }
            });
        }
        ahead + frame.len() as f64 <= self.queue as f64 && frame.len() <= ETHERNET_HEADER_LEN + self.mtu
    }

    /// What arrives of one copy of a frame, and how late.
    pub(crate) fn carry(&self, mut frame: Vec<u8>, random: &mut Random) -> Option<(Vec<u8>, Duration)> {
        let has_data = || matches!(parse(&frame), Ok(Packet::Tcp(segment)) if !segment.payload.is_empty());
        if random.percent(self.lost) || random.percent(self.data_lost) && has_data() {
            return None;
        }
        // Only IP has checksums of its own: a real link's check would catch the rest.
        if random.percent(self.corrupted) && matches!(parse(&frame), Ok(Packet::Tcp(_))) {
            let at = ETHERNET_HEADER_LEN
                + random.below((frame.len() - ETHERNET_HEADER_LEN).try_into().unwrap()) as usize;
            frame[at] ^= 1 << random.below(8);
        }
        let lateness =
            if random.percent(self.late) { self.lateness.mul_f64(random.fraction()) } else { Duration::ZERO };
        Some((frame, self.delay + lateness))
    }
}

/// Changes a segment's headers, as its sender sees them.
fn rewrite(frame: &mut Vec<u8>, change: impl FnOnce(&mut Headers)) {
    let Ok(Packet::Tcp(segment)) = parse(frame) else { return };
    let seen = segment.headers;
    let (local_mac, remote_mac) = (seen.remote_mac, seen.local_mac);
    let mut headers = Headers { local_mac, remote_mac, tuple: seen.tuple.reversed(), ..seen };
    change(&mut headers);
    let mut changed = vec![0; headers.size()];
    changed.extend(segment.payload);
    headers.emit(&mut changed, segment.payload.len());
    *frame = changed;
}
