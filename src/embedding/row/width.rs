//! Compiles a loop over rows for each instruction set, and again for the most usual rows.
//!
//! With the width known, a row stays in registers and the loops over it unroll. That matters because
//! the loops wait for memory: the fewer instructions a row takes, the more rows' misses overlap.

use pulp::{Arch, Simd, WithSimd};

use super::format::Format;
use super::precision::Precision;
use crate::sync::with_enough_stack;

/// The `DIM` of the code that takes rows of any width and precision. Any other is for `f32` rows.
pub(crate) const ANY: usize = 0;

/// A loop over a table's rows. Mark it, and all it calls, `#[inline(always)]`.
pub(crate) trait Kernel {
    type Output;

    fn run<S: Simd, const DIM: usize>(self, simd: S) -> Self::Output;
}

struct Width<K, const DIM: usize>(K);

impl<K: Kernel, const DIM: usize> WithSimd for Width<K, DIM> {
    type Output = K::Output;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> K::Output {
        self.0.run::<S, DIM>(simd)
    }
}

impl Format {
    pub(crate) fn dispatch<K: Kernel>(&self, arch: Arch, kernel: K) -> K::Output {
        // Not inlined, so that a build with no optimisation has one of them on its stack.
        #[inline(never)]
        fn run<K: Kernel, const DIM: usize>(arch: Arch, kernel: K) -> K::Output {
            with_enough_stack(|| arch.dispatch(Width::<K, DIM>(kernel)))
        }
        if cfg!(tensorhold_model) {
            // Our models have no use for the other copies, which take long to compile.
            return kernel.run::<_, ANY>(pulp::Scalar::new());
        }
        // A load cannot take its value from a masked store that is still under way, so narrow rows use vectors that they fill.
        #[cfg(target_arch = "x86_64")]
        let arch = match arch {
            Arch::V4(simd) if self.dim % 16 == 8 && self.dim < 64 => Arch::V3(*simd),
            other => other,
        };
        match (self.precision, self.dim) {
            (Precision::F32, 8) => run::<K, 8>(arch, kernel),
            (Precision::F32, 16) => run::<K, 16>(arch, kernel),
            (Precision::F32, 32) => run::<K, 32>(arch, kernel),
            (Precision::F32, 64) => run::<K, 64>(arch, kernel),
            (Precision::F32, 128) => run::<K, 128>(arch, kernel),
            _ => run::<K, ANY>(arch, kernel),
        }
    }

    /// This format, with what `DIM` tells the optimiser about it.
    #[inline(always)]
    pub(crate) fn known<const DIM: usize>(&self) -> Self {
        match DIM {
            ANY => *self,
            _ => Self::new(DIM, Precision::F32, self.state, self.has_count),
        }
    }
}
