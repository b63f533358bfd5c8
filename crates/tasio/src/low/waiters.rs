//! A reactor's waiters, and the splices that it follows. There is a waiter for each service and each audience that its
//! sockets come from, and mostly just one.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::{Arc, Weak};

use rustix::event::epoll::{self, EventData, EventFlags};
use tasio_client::{Errno, OwnedConnection, ReadyList, Session, Splice, Waiter, Watchable};

/// What `epoll` reports for a doorbell is this plus its descriptor. No key is so large.
pub(super) const DOORBELLS: u64 = 1 << 62;

struct Channel {
    waiter: Waiter,
    /// The keys of its sockets, by handle.
    keys: Vec<Option<usize>>,
    /// Whether it follows sockets that the service carries, which have yet to be told of its end.
    has_carried: bool,
}

impl Channel {
    fn data(&self) -> u64 {
        DOORBELLS + u64::from(self.waiter.doorbell().as_raw_fd().unsigned_abs())
    }

    fn report_all(&self, ready: &mut ReadyList) {
        self.keys.iter().flatten().for_each(|&key| ready.push(key));
    }
}

struct Spliced {
    connection: Weak<OwnedConnection>,
    /// If no waiter follows it, it has been given back, and is reported at each tick until it is finished.
    is_watched: bool,
}

impl Spliced {
    fn with_splice<T>(&self, work: impl FnOnce(&Splice) -> T) -> Option<T> {
        self.connection.upgrade()?.with_splice(work)
    }
}

#[derive(Default)]
pub(super) struct Waiters {
    channels: Vec<Channel>,
    /// By key.
    splices: Vec<Option<Spliced>>,
}

impl Waiters {
    /// The session to spin for, if there is any waiter.
    #[inline]
    pub(super) fn session(&self) -> Option<&Arc<Session>> {
        self.channels.last().map(|channel| channel.waiter.session())
    }

    /// Has the socket's marks report `key`. A new waiter's doorbell is added to the epoll set.
    pub(super) fn watch(
        &mut self,
        socket: Watchable<'_>,
        key: usize,
        set: BorrowedFd<'_>,
    ) -> Result<(), Errno> {
        let known = self.channels.iter().position(|channel| channel.waiter.suits(socket));
        let position = known.unwrap_or(self.channels.len());
        if known.is_none() {
            let waiter = socket.session().waiter(socket.audience()).ok_or(Errno::NOBUFS)?;
            let channel = Channel { waiter, keys: Vec::new(), has_carried: false };
            epoll::add(set, channel.waiter.doorbell(), EventData::new_u64(channel.data()), EventFlags::IN)?;
            self.channels.push(channel);
        }
        let channel = &mut self.channels[position];
        if !channel.waiter.watch(socket, false) {
            return Err(Errno::NOBUFS);
        }
        let index = socket.handle().0 as usize;
        channel.keys.resize(channel.keys.len().max(index + 1), None);
        channel.keys[index] = Some(key);
        channel.has_carried |= !matches!(socket, Watchable::Splice(_));
        Ok(())
    }

    /// Follows the splice that a connection now has, if any. Its kernel socket is in the epoll set already.
    pub(super) fn watch_splice(
        &mut self,
        connection: &Arc<OwnedConnection>,
        key: usize,
        set: BorrowedFd<'_>,
    ) {
        let is_watched = connection.with_splice(|splice| {
            // Nobody told it of the events that came since it began.
            splice.note_kernel_event();
            self.watch(Watchable::Splice(splice), key, set).inspect_err(|_| splice.give_back()).is_ok()
        });
        self.splices.resize_with(self.splices.len().max(key + 1), || None);
        self.splices[key] =
            is_watched.map(|is_watched| Spliced { connection: Arc::downgrade(connection), is_watched });
    }

    /// Follows an event on the kernel's socket with this key.
    #[inline]
    pub(super) fn note_kernel_event(&self, key: usize) {
        if let Some(Some(spliced)) = self.splices.get(key) {
            spliced.with_splice(Splice::note_kernel_event);
        }
    }

    #[inline]
    pub(super) fn take_marks(&mut self, ready: &mut ReadyList) {
        for channel in &mut self.channels {
            channel.waiter.drain(|handle, _| {
                if let Some(&Some(key)) = channel.keys.get(handle.0 as usize) {
                    ready.push(key);
                }
            });
            // Each socket that the service carried then finds that it has failed.
            if channel.has_carried && !channel.waiter.session().is_alive() {
                channel.has_carried = false;
                channel.report_all(ready);
            }
        }
    }

    /// Notices a service that has died, and gives up the waiters that follow nothing. Without any, no wait spins.
    pub(super) fn tick(&mut self, ready: &mut ReadyList, set: BorrowedFd<'_>) {
        for (key, slot) in self.splices.iter_mut().enumerate() {
            slot.take_if(|spliced| spliced.connection.strong_count() == 0);
            if slot.as_ref().is_some_and(|spliced| !spliced.is_watched) {
                ready.push(key);
            }
        }
        let is_unused = |channel: &mut Channel| {
            channel.waiter.session().check_alive();
            let suits = |splice: &Splice| channel.waiter.suits(Watchable::Splice(splice));
            !channel.has_carried
                && !self.splices.iter().flatten().any(|spliced| spliced.with_splice(suits) == Some(true))
        };
        for channel in self.channels.extract_if(.., is_unused) {
            let _ = epoll::delete(set, channel.waiter.doorbell());
        }
        self.take_marks(ready);
    }

    /// Follows a ring of the doorbell with this data. If a peer has misused it, its splices go back to the kernel.
    pub(super) fn silence(&mut self, data: u64, ready: &mut ReadyList, set: BorrowedFd<'_>) {
        let Some(position) = self.channels.iter().position(|channel| channel.data() == data) else { return };
        self.channels[position].waiter.silence();
        if !self.channels[position].waiter.is_broken() {
            return;
        }
        let channel = self.channels.remove(position);
        let _ = epoll::delete(set, channel.waiter.doorbell());
        let give_back =
            |splice: &Splice| channel.waiter.suits(Watchable::Splice(splice)).then(|| splice.give_back());
        for spliced in self.splices.iter_mut().flatten() {
            spliced.is_watched &= spliced.with_splice(give_back).flatten().is_none();
        }
        channel.report_all(ready);
    }

    /// Asks to be rung at the next mark. It is false if there is a mark already.
    pub(super) fn announce_sleep(&self) -> bool {
        self.channels.iter().all(|channel| channel.waiter.announce_sleep())
    }

    pub(super) fn cancel_sleep(&self) {
        self.channels.iter().for_each(|channel| channel.waiter.cancel_sleep());
    }
}
