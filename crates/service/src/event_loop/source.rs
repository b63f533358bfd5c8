//! What the first thread's descriptors stand for, as `epoll` hands it back.

use rustix::event::epoll;
use tasio_queues::ClientId;

/// What a readable descriptor is.
#[derive(Clone, Copy)]
pub(crate) enum Source {
    Orders,
    Doorway,
    Netlink,
    Device,
    Threads,
    Control(ClientId),
    Wake(ClientId),
}

impl From<Source> for epoll::EventData {
    fn from(source: Source) -> Self {
        let (kind, client) = match source {
            Source::Orders => (0, 0),
            Source::Doorway => (1, 0),
            Source::Netlink => (2, 0),
            Source::Device => (3, 0),
            Source::Threads => (6, 0),
            Source::Control(client) => (4, client.get()),
            Source::Wake(client) => (5, client.get()),
        };
        Self::new_u64(u64::from(client) << 32 | kind)
    }
}

impl From<epoll::EventData> for Source {
    fn from(data: epoll::EventData) -> Self {
        match (data.u64() & 0xff, u32::try_from(data.u64() >> 32).ok().and_then(ClientId::new)) {
            (4, Some(client)) => Self::Control(client),
            (5, Some(client)) => Self::Wake(client),
            (1, _) => Self::Doorway,
            (2, _) => Self::Netlink,
            (3, _) => Self::Device,
            (6, _) => Self::Threads,
            _ => Self::Orders,
        }
    }
}
