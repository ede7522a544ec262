//! Random bits that are a pure function of the seed, table, step, id and column, so that they do
//! not depend on the order in which threads do their work.

use crate::embedding::versions::mix;

/// A stream of random bits, from which further streams can be derived.
#[derive(Clone, Copy)]
pub(crate) struct Noise(u64);

impl Noise {
    pub(crate) fn of_table(seed: u64, name: &str) -> Self {
        (name.bytes()).fold(Self(0).of(seed), |noise, byte| noise.of(byte.into()))
    }

    /// Derives the stream for one step or one id from this stream.
    #[inline(always)]
    pub(crate) fn of(self, number: u64) -> Self {
        Self(mix(self.0.wrapping_add(0x9e37_79b9_7f4a_7c15) ^ mix(number)))
    }

    /// Returns the random bits for one column. It uses only 32-bit multiplications, which vectorise
    /// on every instruction set.
    #[inline(always)]
    pub(super) fn bits(self, column: usize) -> u32 {
        let mut bits = (column as u32)
            .wrapping_mul(0x9e37_79b9)
            .wrapping_add(self.0 as u32);
        bits = (bits ^ bits >> 16).wrapping_mul(0x85eb_ca6b) ^ (self.0 >> 32) as u32;
        bits = (bits ^ bits >> 13).wrapping_mul(0xc2b2_ae35);
        bits ^ bits >> 16
    }
}

/// Maps random bits to a uniform number in `[0, 1)`.
#[inline(always)]
pub(super) fn unit(bits: u32) -> f32 {
    (bits >> 8).cast_signed() as f32 / (1 << 24) as f32
}
