//! Finds a flow by its four-tuple, through a hash that peers cannot make collide.

use std::hash::{BuildHasher, RandomState};

use hashbrown::HashTable;
use tasio_wire::FourTuple;
use zerocopy::IntoBytes;

use crate::{FastPath, FlowId};

/// The flows' ids. Their tuples are in their own state, which a segment needs anyway, so this stays in the cache.
#[derive(Default)]
pub(crate) struct FlowTable {
    ids: HashTable<FlowId>,
    key: HashKey,
}

impl FlowTable {
    #[inline]
    pub(crate) fn hash(&self, tuple: &FourTuple) -> u64 {
        self.key.hash(tuple)
    }
}

impl FastPath {
    /// The flow with this four-tuple.
    #[inline]
    pub fn find(&self, tuple: &FourTuple) -> Option<FlowId> {
        self.find_hashed(tuple, self.index.hash(tuple))
    }

    #[inline]
    pub(crate) fn find_hashed(&self, tuple: &FourTuple, hash: u64) -> Option<FlowId> {
        self.index.ids.find(hash, |&id| self.flows[id].tuple(&self.cold[id.index()]) == *tuple).copied()
    }

    /// Starts loading the flow that most likely has this hash.
    #[inline]
    pub(crate) fn prefetch_hashed(&self, hash: u64) {
        if let Some(&id) = self.index.ids.find(hash, |_| true) {
            self.flows.prefetch(id);
        }
    }

    /// A number above every flow's id.
    #[inline]
    pub fn id_bound(&self) -> u32 {
        self.cold.len().try_into().unwrap_or(u32::MAX)
    }

    /// How many flows are installed.
    pub fn flows(&self) -> usize {
        self.index.ids.len()
    }

    /// Lets a flow be found, in place of any other with its tuple.
    pub(crate) fn add_to_index(&mut self, id: FlowId) {
        let FlowTable { ids, key } = &mut self.index;
        let tuple_of = |id: &FlowId| &self.cold[id.index()].tuple;
        let is_same = |other: &FlowId| tuple_of(other) == tuple_of(&id);
        ids.entry(key.hash(tuple_of(&id)), is_same, |other| key.hash(tuple_of(other))).insert(id);
    }

    pub(crate) fn remove_from_index(&mut self, id: FlowId) {
        let hash = self.index.hash(&self.cold[id.index()].tuple);
        if let Ok(entry) = self.index.ids.find_entry(hash, |&other| other == id) {
            entry.remove();
        }
    }
}

/// The key of a pair-multiply-shift hash (Thorup, "High Speed Hashing for Integers and Strings"). That is strongly
/// universal: any two tuples that a peer picks without the key collide as seldom as random ones. It costs five
/// multiplications, where SipHash would add a quarter to the cost of a segment.
struct HashKey([u64; WORDS + 2]);

const WORDS: usize = size_of::<FourTuple>() / 4;

impl Default for HashKey {
    fn default() -> Self {
        let random = RandomState::new();
        Self(std::array::from_fn(|index| random.hash_one(index)))
    }
}

impl HashKey {
    #[inline]
    fn hash(&self, tuple: &FourTuple) -> u64 {
        let (Self(key), (words, _)) = (self, tuple.as_bytes().as_chunks());
        let term = |index: usize| {
            key[index].wrapping_add(words.get(index).map_or(0, |&word| u32::from_ne_bytes(word).into()))
        };
        let products = (0..WORDS).step_by(2).map(|index| term(index).wrapping_mul(term(index + 1)));
        let sum = products.fold(key[WORDS + 1], u64::wrapping_add);
        // Only the high half is sound, and the table takes bits from both ends. The multiplication breaks up the runs
        // that consecutive ports would otherwise make.
        let spread = (sum >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        spread ^ spread >> 32
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn every_bit_of_a_name_counts_and_so_does_the_key() {
        let flipped = |bit: usize| {
            let mut tuple = FourTuple::default();
            tuple.as_mut_bytes()[bit / 8] = 1 << (bit % 8);
            tuple
        };
        let hashes = [HashKey::default(), HashKey::default()]
            .map(|key| (0..WORDS * 32).map(move |bit| key.hash(&flipped(bit))));
        // Two of them are equal by chance once in thirty thousand runs.
        assert!(hashes.into_iter().flatten().collect::<HashSet<_>>().len() >= 2 * WORDS * 32 - 2);
    }
}
