//! The items that may have an event, in the order in which they came to.

use std::collections::VecDeque;

/// A queue of keys, each in it at most once. Removing one only outdates its entry, so that is quick.
#[derive(Default)]
pub(super) struct ReadyList {
    /// Each key, with the version that it had when it was added.
    entries: VecDeque<(usize, u32)>,
    /// For each key, how often it has been added or removed. It is odd while the key is in the list.
    versions: Vec<u32>,
    len: usize,
}

impl ReadyList {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Adds a key at the back, unless it has a place already.
    #[inline]
    pub(super) fn push(&mut self, key: usize) {
        if key >= self.versions.len() {
            self.versions.resize(key + 1, 0);
        }
        if self.versions[key].is_multiple_of(2) {
            self.versions[key] = self.versions[key].wrapping_add(1);
            self.entries.push_back((key, self.versions[key]));
            self.len += 1;
        }
    }

    #[inline]
    pub(super) fn remove(&mut self, key: usize) {
        if let Some(version) = self.versions.get_mut(key).filter(|version| !version.is_multiple_of(2)) {
            *version = version.wrapping_add(1);
            self.len -= 1;
            // A program that never waits must not make the queue grow.
            if self.entries.len() > 2 * self.versions.len() {
                self.entries.retain(|&(key, version)| self.versions[key] == version);
            }
        }
    }

    #[inline]
    pub(super) fn front(&mut self) -> Option<usize> {
        while self.entries.front().is_some_and(|&(key, version)| self.versions[key] != version) {
            self.entries.pop_front();
        }
        self.entries.front().map(|&(key, _)| key)
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<usize> {
        let key = self.front()?;
        self.entries.pop_front();
        self.remove(key);
        Some(key)
    }

    #[inline]
    pub(super) fn iter(&self) -> impl Iterator<Item = usize> {
        self.entries.iter().filter(|&&(key, version)| self.versions[key] == version).map(|&(key, _)| key)
    }
}
