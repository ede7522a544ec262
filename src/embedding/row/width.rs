//! Compiles a loop over rows for each instruction set, and for each common width of `f32` rows.
//!
//! When the width is a constant, a row stays in registers and the loops over it unroll. That
//! matters because the loops are limited by memory latency: the fewer instructions a row takes, the
//! more rows' cache misses overlap.

use pulp::{Arch, Simd, WithSimd};

use super::format::Format;
use super::precision::Precision;
use crate::sync::with_enough_stack;

/// The value of `DIM` for the general code, which takes rows of any width and precision. Any other
/// value means `f32` rows of that width.
pub(crate) const ANY: usize = 0;

/// A loop over a table's rows. Mark it, and all it calls, `#[inline(always)]`.
pub(crate) trait Kernel {
    type Output;

    fn run<S: Simd, const DIM: usize>(self, simd: S) -> Self::Output;
}

/// Adapts a [`Kernel`] for one width to `pulp`'s dispatch on the instruction set.
struct Width<K, const DIM: usize>(K);

impl<K: Kernel, const DIM: usize> WithSimd for Width<K, DIM> {
    type Output = K::Output;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> K::Output {
        // `dispatch` never asks for a fixed width that does not fill whole vectors, or for one in
        // scalar code. Saying so here keeps a third of the copies from being compiled.
        if const { DIM != ANY && (S::F32_LANES == 1 || !DIM.is_multiple_of(S::F32_LANES)) } {
            unreachable!("no loop is compiled for this width and instruction set");
        }
        self.0.run::<S, DIM>(simd)
    }
}

impl Format {
    /// Runs the copy of `kernel` that was compiled for `arch` and for rows of this format.
    pub(crate) fn dispatch<K: Kernel>(&self, arch: Arch, kernel: K) -> K::Output {
        // This is not inlined, so that an unoptimised build has the frame of only one copy of the
        // kernel on its stack.
        #[inline(never)]
        fn run<K: Kernel, const DIM: usize>(arch: Arch, kernel: K) -> K::Output {
            with_enough_stack(|| arch.dispatch(Width::<K, DIM>(kernel)))
        }
        if cfg!(tensorhold_model) {
            // The loom models do not need the specialised copies, which are slow to compile.
            return kernel.run::<_, ANY>(pulp::Scalar::new());
        }
        // The processor cannot forward a masked store to a later load. So narrow rows that would
        // half fill an AVX-512 vector use AVX2, whose vectors they fill exactly.
        #[cfg(target_arch = "x86_64")]
        let arch = match arch {
            Arch::V4(simd) if self.dim % 16 == 8 && self.dim < 64 => Arch::V3(*simd),
            other => other,
        };
        match (self.precision, self.dim) {
            _ if matches!(arch, Arch::Scalar) => run::<K, ANY>(arch, kernel),
            (Precision::F32, 8) => run::<K, 8>(arch, kernel),
            (Precision::F32, 16) => run::<K, 16>(arch, kernel),
            (Precision::F32, 32) => run::<K, 32>(arch, kernel),
            (Precision::F32, 64) => run::<K, 64>(arch, kernel),
            (Precision::F32, 128) => run::<K, 128>(arch, kernel),
            _ => run::<K, ANY>(arch, kernel),
        }
    }

    /// Returns this format, with the width and precision that `DIM` implies as compile-time
    /// constants.
    #[inline(always)]
    pub(crate) fn known<const DIM: usize>(&self) -> Self {
        match DIM {
            ANY => *self,
            _ => Self::new(DIM, Precision::F32, self.state, self.has_count),
        }
    }
}
