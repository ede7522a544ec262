//! An id's shard, and its place in a hash table.

use std::hash::{BuildHasher, RandomState};

use crate::map::MODEL_OR_FUZZING;

/// The number of shards in every table: the unit in which rows are placed on ranks and in a save's
/// files.
pub const SHARDS: usize = if cfg!(tensorhold_model) { 2 } else { 64 };

/// The finaliser of SplitMix64: a bijection in which every bit affects every other. Results depend
/// on it, so it never changes.
#[inline(always)]
pub(crate) fn mix(bits: u64) -> u64 {
    let bits = mix_top(bits);
    bits ^ bits >> 31
}

/// A cheaper hash whose top 31 bits equal those of [`mix`].
#[inline(always)]
fn mix_top(bits: u64) -> u64 {
    let bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb)
}

/// The shard that `id` belongs to, which is the same in every table and every process.
#[inline(always)]
pub(crate) fn shard_of(id: u64) -> usize {
    (mix_top(id) >> (u64::BITS - SHARDS.ilog2())) as usize
}

/// The hash function for in-memory hash tables. It is seeded at random, so that nobody can choose
/// ids that collide. No result of the store may therefore depend on the order of its hashes.
#[derive(Clone, Copy)]
pub(crate) struct Hasher([u64; 2]);

impl Hasher {
    pub(crate) fn new() -> Self {
        Self(match MODEL_OR_FUZZING {
            true => [0x243f_6a88_85a3_08d3, 0x9e37_79b9_7f4a_7c15],
            false => [0, 1].map(|word| RandomState::new().hash_one(word) | 1),
        })
    }

    /// Hashes `id`. With an unlucky seed, the first multiplication maps consecutive ids to
    /// clusters, and the second one spreads those out.
    #[inline(always)]
    pub(crate) fn hash(self, id: u64) -> u64 {
        let product = u128::from(id ^ self.0[0]) * u128::from(self.0[1]);
        (product as u64 ^ (product >> 64) as u64).wrapping_mul(0xbf58_476d_1ce4_e5b9)
    }
}

/// Maps `hash` to a number below `places`, using its top bits.
#[inline(always)]
pub(super) fn place(hash: u64, places: usize) -> usize {
    ((u128::from(hash) * places as u128) >> 64) as usize
}
