//! What a thread's descriptors stand for, as `epoll` hands it back.

use rustix::event::epoll;
use tasio_dataplane::QueueId;
use tasio_queues::ClientId;

/// What a readable descriptor is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum EventSource {
    Directives,
    ControlListener,
    Netlink,
    Firewall,
    Device,
    Queue(QueueId),
    Waker,
    Control(ClientId),
    Wake(ClientId),
}

impl From<EventSource> for epoll::EventData {
    fn from(source: EventSource) -> Self {
        let (kind, number) = match source {
            EventSource::Directives => (0, 0),
            EventSource::ControlListener => (1, 0),
            EventSource::Netlink => (2, 0),
            EventSource::Device => (3, 0),
            EventSource::Waker => (6, 0),
            EventSource::Firewall => (7, 0),
            EventSource::Queue(queue) => (8, queue.0.into()),
            EventSource::Control(client) => (4, client.get()),
            EventSource::Wake(client) => (5, client.get()),
        };
        Self::new_u64(u64::from(number) << 32 | kind)
    }
}

impl From<epoll::EventData> for EventSource {
    fn from(data: epoll::EventData) -> Self {
        match (data.u64() & 0xff, u32::try_from(data.u64() >> 32).ok().and_then(ClientId::new)) {
            (4, Some(client)) => Self::Control(client),
            (5, Some(client)) => Self::Wake(client),
            (1, _) => Self::ControlListener,
            (2, _) => Self::Netlink,
            (3, _) => Self::Device,
            (6, _) => Self::Waker,
            (7, _) => Self::Firewall,
            (8, _) => Self::Queue(QueueId(data.u64().to_le_bytes()[4])),
            _ => Self::Directives,
        }
    }
}
