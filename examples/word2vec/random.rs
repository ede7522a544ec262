//! Random numbers that depend on nothing but the seed and the place where they are used.

/// A SplitMix64 generator. It is spelled out here so that no dependency can change a digest.
#[derive(Debug)]
pub struct Random(u64);

impl Random {
    /// The stream that fills the input table before the first round.
    pub fn for_initial_vectors(seed: u64) -> Self {
        Self(seed).branch(0)
    }

    /// The stream of one worker in one round.
    pub fn for_worker(seed: u64, round: usize, worker: usize) -> Self {
        let training = Self(seed).branch(1);
        training.branch(round as u64).branch(worker as u64)
    }

    fn branch(mut self, label: u64) -> Self {
        Self(self.bits() ^ Self(label).bits().rotate_left(32))
    }

    /// 64 uniform bits.
    #[inline]
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    /// A number in `0..bound`, and 32 more uniform bits left over from choosing it.
    #[inline]
    pub fn below_with_spare(&mut self, bound: usize) -> (usize, u32) {
        let product = u128::from(self.bits()) * bound as u128;
        ((product >> 64) as usize, (product >> 32) as u32)
    }

    /// A number in `0..bound`.
    #[inline]
    pub fn below(&mut self, bound: usize) -> usize {
        self.below_with_spare(bound).0
    }

    /// A number in `[-1, 1)`.
    pub fn signed_unit(&mut self) -> f32 {
        (self.bits() >> 40) as f32 / (1 << 23) as f32 - 1.0
    }
}
