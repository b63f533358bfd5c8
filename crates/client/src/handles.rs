//! What a session holds, kept in step with what it has told the service.

use std::sync::Arc;

use foldhash::HashMap;
use tasio_queues::{Arena, ArenaId, Handle};

/// Handle zero is never a socket's, so that a waiter can be woken with its tokens.
pub(crate) const NO_SOCKET: Handle = Handle(0);

#[derive(Clone, Default)]
pub(crate) struct HandleTable {
    /// Whether the service has a holder record for each handle after `NO_SOCKET`.
    held: Vec<bool>,
    /// Reused last in, first out, to keep the ready sets' bitmaps dense.
    free: Vec<Handle>,
    arenas: HashMap<ArenaId, Arc<Arena>>,
    /// How many arenas there were after the last search for retired ones.
    searched_at: usize,
}

impl HandleTable {
    /// Sets a handle aside while the service is asked about it.
    pub(crate) fn reserve(&mut self) -> Option<Handle> {
        self.free.pop().or_else(|| {
            let fresh = u32::try_from(self.held.len() + 1).ok().filter(|&fresh| fresh < Handle::LIMIT)?;
            self.held.push(false);
            Some(Handle(fresh))
        })
    }

    pub(crate) fn hold(&mut self, handle: Handle) {
        self.held[handle.0 as usize - 1] = true;
    }

    pub(crate) fn free(&mut self, handle: Handle) {
        self.held[handle.0 as usize - 1] = false;
        self.free.push(handle);
    }

    pub(crate) fn held(&self) -> impl Iterator<Item = Handle> {
        (1..).map(Handle).zip(&self.held).filter_map(|(handle, &held)| held.then_some(handle))
    }

    pub(crate) fn arena(&self, id: ArenaId) -> Option<Arc<Arena>> {
        self.arenas.get(&id).cloned()
    }

    /// Keeps an arena mapped, and now and then unmaps those that the service has retired.
    pub(crate) fn add_arena(&mut self, id: ArenaId, arena: Arc<Arena>) {
        if self.arenas.len() > self.searched_at + self.searched_at / 4 {
            self.arenas.retain(|_, arena| !arena.is_retired());
            self.searched_at = self.arenas.len();
        }
        self.arenas.insert(id, arena);
    }
}
