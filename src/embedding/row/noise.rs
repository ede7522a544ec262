//! Random bits as a pure function of what they are for, so that no order of work can change them.

use crate::embedding::versions::mix;

/// A stream of random bits, from which others are derived.
#[derive(Clone, Copy)]
pub(crate) struct Noise(u64);

impl Noise {
    pub(crate) fn of_table(seed: u64, name: &str) -> Self {
        (name.bytes()).fold(Self(0).of(seed), |noise, byte| noise.of(byte.into()))
    }

    /// The stream for one step or one id within this one.
    #[inline(always)]
    pub(crate) fn of(self, number: u64) -> Self {
        Self(mix(self.0.wrapping_add(0x9e37_79b9_7f4a_7c15) ^ mix(number)))
    }

    /// The bits for one column. It multiplies in 32 bits, which vectorises on every instruction set.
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

/// A number from 0 up to 1, without 1.
#[inline(always)]
pub(super) fn unit(bits: u32) -> f32 {
    (bits >> 8).cast_signed() as f32 / (1 << 24) as f32
}
