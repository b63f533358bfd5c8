//! The clients that hold a socket.

use smallvec::SmallVec;
use tasio_queues::ClientId;

/// Each client with the number of its handles for the socket. They are kept in order, so that a
/// socket with thousands of holders makes no signal slow.
#[derive(Default)]
pub(super) struct Holders(SmallVec<[(ClientId, u32); 2]>);

impl Holders {
    #[inline]
    fn find(&self, client: ClientId) -> Result<usize, usize> {
        self.0.binary_search_by_key(&client, |&(holder, _)| holder)
    }

    #[inline]
    pub(super) fn contains(&self, client: ClientId) -> bool {
        self.find(client).is_ok()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn has_several(&self) -> bool {
        self.0.len() > 1
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = ClientId> {
        self.0.iter().map(|&(holder, _)| holder)
    }

    pub(super) fn add(&mut self, client: ClientId) {
        match self.find(client) {
            Ok(index) => self.0[index].1 += 1,
            Err(index) => self.0.insert(index, (client, 1)),
        }
    }

    /// Takes away one of a client's handles, and says whether that was its last.
    pub(super) fn remove(&mut self, client: ClientId) -> bool {
        let Ok(index) = self.find(client) else { return true };
        self.0[index].1 -= 1;
        let was_last = self.0[index].1 == 0;
        if was_last {
            self.0.remove(index);
        }
        was_last
    }
}
