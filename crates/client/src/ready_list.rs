//! The sockets that may have an event, in order of arrival.

use std::collections::VecDeque;

/// A queue of keys, each in it at most once. Removing one only outdates its entry, so that is quick.
#[derive(Default)]
pub struct ReadyList {
    /// Each key, with the version that it had when it was added.
    entries: VecDeque<(usize, u32)>,
    /// For each key, how often it has been added or removed. It is odd while the key is in the list.
    versions: Vec<u32>,
    len: usize,
}

impl ReadyList {
    /// How many keys it has.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Adds a key at the back, unless it has a place already.
    #[inline]
    pub fn push(&mut self, key: usize) {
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
    pub(crate) fn remove(&mut self, key: usize) {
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
    pub(crate) fn front(&mut self) -> Option<usize> {
        while self.entries.front().is_some_and(|&(key, version)| self.versions[key] != version) {
            self.entries.pop_front();
        }
        self.entries.front().map(|&(key, _)| key)
    }

    /// Takes the key at the front.
    #[inline]
    pub fn pop(&mut self) -> Option<usize> {
        let key = self.front()?;
        self.entries.pop_front();
        self.versions[key] = self.versions[key].wrapping_add(1);
        self.len -= 1;
        Some(key)
    }

    #[inline]
    pub(crate) fn iter(&self) -> impl Iterator<Item = usize> {
        self.entries.iter().filter(|&&(key, version)| self.versions[key] == version).map(|&(key, _)| key)
    }
}
