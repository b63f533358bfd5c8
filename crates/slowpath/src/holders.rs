//! The clients that hold a socket.

use smallvec::SmallVec;
use tasio_dataplane::Marked;
use tasio_queues::{Change, ClientId, Watch};

use crate::host::Host;

/// Each client with the number of its handles for the socket. They are kept in order, so that a
/// socket with thousands of holders makes no signal slow.
#[derive(Default)]
pub(crate) struct Holders(SmallVec<[(ClientId, u32); 2]>);

impl Holders {
    #[inline]
    fn find(&self, client: ClientId) -> Result<usize, usize> {
        self.0.binary_search_by_key(&client, |&(holder, _)| holder)
    }

    #[inline]
    pub(crate) fn contains(&self, client: ClientId) -> bool {
        self.find(client).is_ok()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = ClientId> {
        self.0.iter().map(|&(holder, _)| holder)
    }

    pub(crate) fn add(&mut self, client: ClientId) {
        match self.find(client) {
            Ok(index) => self.0[index].1 += 1,
            Err(index) => self.0.insert(index, (client, 1)),
        }
    }

    /// Takes away one of a client's handles. Returns true if that was its last.
    pub(crate) fn remove(&mut self, client: ClientId) -> bool {
        let Ok(index) = self.find(client) else { return true };
        self.0[index].1 -= 1;
        let was_last = self.0[index].1 == 0;
        if was_last {
            self.0.remove(index);
        }
        was_last
    }

    /// Passes a change on to a watch if its waiter is a holder's: watches lie in shared memory, so one could name
    /// any waiter. Returns true if the waiter was asleep.
    #[inline]
    pub(crate) fn mark(&self, host: &mut impl Host, watch: Watch, change: Change) -> bool {
        let holder = host.owner(watch.waiter).filter(|&owner| self.contains(owner));
        holder.is_some_and(|holder| host.mark(holder, watch, change) == Marked::Asleep)
    }
}
