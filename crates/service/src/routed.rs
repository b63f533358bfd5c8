//! Connections whose two ends are on this host, but whose kernel path leads through NAT or to another network namespace.
//!
//! Addresses prove nothing there: networks reuse them, NAT changes them, and anyone can make a namespace with any. Two
//! sockets are one connection if each has sent the sequence numbers that the other has received.
//!
//! A splice leaves that path, so it must not outlast the path's rules.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::time::{Duration, Instant};

use tasio_nic::{SequenceNumbers, SequenceReader, SocketPlace};
use tasio_queues::ClientId;
use tasio_queues::control::Party;
use tasio_slowpath::Charge;

/// Every such splice goes back to the kernel at this age, and is taken over again if it still flows. That keeps its
/// conntrack entries alive, and applies the changes that the service is not told of.
const LIFETIME: Duration = Duration::from_secs(30);
/// A connection still flows if each end has had a segment within this time, and since the last change.
const MAX_SILENCE: Duration = Duration::from_secs(1);
/// The kernel counts that silence in ticks of at most this length.
const KERNEL_TICK: Duration = Duration::from_millis(10);

/// An end that has been offered.
pub(crate) struct Sighting {
    pub(crate) client: ClientId,
    pub(crate) cookie: u64,
    /// Who owns the socket.
    pub(crate) party: Party,
    pub(crate) place: SocketPlace,
    /// The user who could have forged the socket, since they have made its namespace.
    pub(crate) maker: u32,
    pub(crate) numbers: SequenceNumbers,
    pub(crate) _charge: Charge,
}

fn began_together(sender: SequenceNumbers, receiver: SequenceNumbers) -> bool {
    receiver.first_received.wrapping_sub(sender.first_sent) <= 1
}

/// Whether the receiver was at a byte that the sender had in flight, or was about to send, between two readings.
fn is_in_step([before, after]: [SequenceNumbers; 2], receiver: SequenceNumbers) -> bool {
    let in_flight = after.send_next.wrapping_sub(before.unacknowledged);
    began_together(after, receiver) && receiver.receive_next.wrapping_sub(before.unacknowledged) <= in_flight
}

/// Whether these readings, which were taken of two sockets in turn, are of one connection.
fn are_one_connection([one, other, one_again, other_again]: [SequenceNumbers; 4]) -> bool {
    is_in_step([one, one_again], other) && is_in_step([other, other_again], one_again)
}

pub(crate) struct Routed {
    pub(crate) reader: SequenceReader,
    /// By the number of the first byte that each has received.
    sightings: BTreeMap<(u32, ClientId, u64), Sighting>,
    first_received: BTreeMap<(ClientId, u64), u32>,
    changed_at: Option<Instant>,
    /// When each end was given memory, with its serial number.
    granted: VecDeque<(Instant, u32)>,
}

impl Routed {
    pub(crate) fn open() -> io::Result<Self> {
        Ok(Self {
            reader: SequenceReader::open()?,
            sightings: BTreeMap::new(),
            first_received: BTreeMap::new(),
            changed_at: None,
            granted: VecDeque::new(),
        })
    }

    /// The end that began at the same numbers as this one, if it has been offered.
    pub(crate) fn peer_of(&self, own: &Sighting) -> Option<&Sighting> {
        let with_first =
            |first| self.sightings.range((first, ClientId::MIN, 0)..=(first, ClientId::MAX, u64::MAX));
        let firsts = [own.numbers.first_sent, own.numbers.first_sent.wrapping_add(1)];
        let mut alike = firsts.into_iter().flat_map(with_first).map(|(_, peer)| peer);
        alike.rfind(|peer| peer.cookie != own.cookie && began_together(peer.numbers, own.numbers))
    }

    /// Whether two such ends are at the same bytes now. A true pair can seem not to be, since a segment may be received
    /// before its sender has counted it.
    pub(crate) fn are_in_step(&self, one: &Sighting, other: &Sighting) -> bool {
        let read = |end: &Sighting| self.reader.read(end.place);
        let readings = || Some([read(one)?, read(other)?, read(one)?, read(other)?]);
        (0..4).map_while(|_| readings()).any(are_one_connection)
    }

    pub(crate) fn remember(&mut self, sighting: Sighting) {
        let Sighting { client, cookie, .. } = sighting;
        self.withdraw(client, cookie);
        self.first_received.insert((client, cookie), sighting.numbers.first_received);
        self.sightings.insert((sighting.numbers.first_received, client, cookie), sighting);
    }

    pub(crate) fn withdraw(&mut self, client: ClientId, cookie: u64) {
        if let Some(first) = self.first_received.remove(&(client, cookie)) {
            self.sightings.remove(&(first, client, cookie));
        }
    }

    pub(crate) fn remove_client(&mut self, client: ClientId) {
        let cookies = self.first_received.range((client, 0)..=(client, u64::MAX)).map(|(key, _)| key.1);
        for cookie in Vec::from_iter(cookies) {
            self.withdraw(client, cookie);
        }
    }

    /// Notes that the path of any connection may have been cut.
    pub(crate) fn note_change(&mut self) {
        self.changed_at = Some(Instant::now());
    }

    /// Whether an end that has had no segment for this long shows that its path is open.
    pub(crate) fn still_flows(&self, silent_for: Duration) -> bool {
        silent_for < MAX_SILENCE
            && self.changed_at.is_none_or(|then| silent_for + KERNEL_TICK < then.elapsed())
    }

    pub(crate) fn note_grant(&mut self, serial: u32) {
        self.granted.push_back((Instant::now(), serial));
    }

    /// When the next splice must end.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        let &(granted_at, _) = self.granted.front()?;
        Some(if self.changed_at >= Some(granted_at) { granted_at } else { granted_at + LIFETIME })
    }

    /// The serial number of an end whose splice must end now, if it is still there.
    pub(crate) fn pop_due(&mut self, now: Instant) -> Option<u32> {
        self.deadline().filter(|&deadline| deadline <= now)?;
        self.granted.pop_front().map(|(_, serial)| serial)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLIENT: SequenceNumbers = SequenceNumbers {
        first_sent: u32::MAX,
        unacknowledged: 50,
        send_next: 80,
        first_received: 7000,
        receive_next: 7100,
    };
    const SERVER: SequenceNumbers = SequenceNumbers {
        first_sent: 7000,
        unacknowledged: 7100,
        send_next: 7100,
        first_received: 0,
        receive_next: 80,
    };

    #[test]
    fn two_ends_match_in_either_order_while_bytes_are_in_flight() {
        assert!(are_one_connection([CLIENT, SERVER, CLIENT, SERVER]));
        assert!(are_one_connection([SERVER, CLIENT, SERVER, CLIENT]));
    }

    #[test]
    fn a_socket_that_differs_in_any_number_matches_nothing() {
        for forged in [
            SequenceNumbers { first_received: 1, ..SERVER },
            SequenceNumbers { first_sent: 7001, ..SERVER },
            SequenceNumbers { receive_next: 81, ..SERVER },
            SequenceNumbers { receive_next: 49, ..SERVER },
            SequenceNumbers { unacknowledged: 7101, send_next: 7101, ..SERVER },
            SequenceNumbers { unacknowledged: 7000, send_next: 7099, ..SERVER },
        ] {
            assert!(!are_one_connection([CLIENT, forged, CLIENT, forged]), "{forged:?}");
            assert!(!are_one_connection([forged, CLIENT, forged, CLIENT]), "{forged:?}");
        }
    }
}
