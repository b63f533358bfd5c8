//! A table with an entry for each flow.

use std::ops::{Index, IndexMut};

use tasio_queues::prefetch;

use crate::FlowId;

/// A table indexed by [`FlowId`]. Unlike a slab, it finds an entry's address without reading the entry, and so can
/// prefetch it.
pub struct PerFlow<T>(Vec<Option<T>>);

impl<T> Default for PerFlow<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> PerFlow<T> {
    /// A flow's entry.
    #[inline]
    pub fn get(&self, id: FlowId) -> Option<&T> {
        self.0.get(id.index())?.as_ref()
    }

    /// A flow's entry, mutably.
    #[inline]
    pub fn get_mut(&mut self, id: FlowId) -> Option<&mut T> {
        self.0.get_mut(id.index())?.as_mut()
    }

    /// Starts loading a flow's entry.
    #[inline]
    pub fn prefetch(&self, id: FlowId) {
        if let Some(entry) = self.0.get(id.index()) {
            prefetch::all_of(entry);
        }
    }

    /// Gives a flow its entry.
    pub fn insert(&mut self, id: FlowId, entry: T) {
        self.0.resize_with(self.0.len().max(id.index() + 1), || None);
        self.0[id.index()] = Some(entry);
    }

    /// Takes a flow's entry away.
    pub fn remove(&mut self, id: FlowId) -> Option<T> {
        self.0.get_mut(id.index())?.take()
    }

    /// Every entry.
    pub fn iter(&self) -> impl Iterator<Item = (FlowId, &T)> {
        (0..).zip(&self.0).filter_map(|(index, entry)| Some((FlowId(index), entry.as_ref()?)))
    }
}

impl<T> Index<FlowId> for PerFlow<T> {
    type Output = T;

    #[inline]
    fn index(&self, id: FlowId) -> &T {
        self.get(id).expect("the flow is installed")
    }
}

impl<T> IndexMut<FlowId> for PerFlow<T> {
    #[inline]
    fn index_mut(&mut self, id: FlowId) -> &mut T {
        self.get_mut(id).expect("the flow is installed")
    }
}
