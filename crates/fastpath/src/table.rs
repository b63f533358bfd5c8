//! Finds a flow by its four-tuple, through a hash that peers cannot make collide.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, Hasher, RandomState};

use tasio_wire::FourTuple;

use crate::FlowId;

pub(crate) type FlowTable = HashMap<TupleKey, FlowId, HashKey>;

#[derive(PartialEq, Eq)]
pub(crate) struct TupleKey(pub(crate) FourTuple);

impl Hash for TupleKey {
    #[inline]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write(zerocopy::IntoBytes::as_bytes(&self.0));
    }
}

/// The key of a pair-multiply-shift hash (Thorup, "High Speed Hashing for Integers and Strings"). That is strongly
/// universal: any two tuples that a peer picks without the key collide as seldom as random ones. It costs five
/// multiplications, where SipHash would add a quarter to the cost of a segment.
#[derive(Clone, Copy)]
pub(crate) struct HashKey([u64; WORDS + 2]);

const WORDS: usize = size_of::<FourTuple>() / 4;

impl Default for HashKey {
    fn default() -> Self {
        let random = RandomState::new();
        Self(std::array::from_fn(|index| random.hash_one(index)))
    }
}

pub(crate) struct TupleHasher(HashKey, u64);

impl BuildHasher for HashKey {
    type Hasher = TupleHasher;

    #[inline]
    fn build_hasher(&self) -> TupleHasher {
        TupleHasher(*self, 0)
    }
}

impl Hasher for TupleHasher {
    #[inline]
    fn write(&mut self, name: &[u8]) {
        let (HashKey(key), (words, _)) = (&self.0, name.as_chunks());
        let term = |index: usize| {
            key[index].wrapping_add(words.get(index).map_or(0, |&word| u32::from_ne_bytes(word).into()))
        };
        let products = (0..WORDS).step_by(2).map(|index| term(index).wrapping_mul(term(index + 1)));
        self.1 = products.fold(key[WORDS + 1], u64::wrapping_add);
    }

    /// Only the high half is sound, and the table takes bits from both ends. The multiplication
    /// breaks up the runs that consecutive ports would otherwise make.
    #[inline]
    fn finish(&self) -> u64 {
        let spread = (self.1 >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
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
            zerocopy::IntoBytes::as_mut_bytes(&mut tuple)[bit / 8] = 1 << (bit % 8);
            TupleKey(tuple)
        };
        let hashes = [HashKey::default(), HashKey::default()]
            .map(|key| (0..WORDS * 32).map(move |bit| key.hash_one(flipped(bit))));
        // Two of them are equal by chance once in thirty thousand runs.
        assert!(hashes.into_iter().flatten().collect::<HashSet<_>>().len() >= 2 * WORDS * 32 - 2);
    }
}
