//! The types that weights are stored in, and rounding to them.

use bytemuck::{cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::halves::{narrow_bf16, narrow_f16};
use super::noise::Noise;
use super::quantised::{store_4, store_8};
use crate::error::{Error, Result};
use crate::tensor::DType;

/// How weights are stored. A table trains in one of the three float types, and can be served or
/// exported in any of the five.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// 32-bit floats.
    F32,
    /// IEEE 16-bit floats.
    F16,
    /// 16-bit floats with the range of an `f32`.
    BF16,
    /// One byte for each weight, plus 8 bytes for the row's scale and bias, as from PyTorch's
    /// `embedding_bag_byte_prepack`.
    Int8,
    /// Half a byte for each weight, plus 4 bytes for the row's scale and bias, as from PyTorch's
    /// `embedding_bag_4bit_prepack`.
    Int4,
}

/// Compiles `body` once for each precision, with `name` bound to that precision as a constant.
macro_rules! with_precision {
    ($precision:expr, |$name:ident| $body:expr) => {
        with_precision!($precision, $name, $body, F32, F16, BF16, Int8, Int4)
    };
    ($precision:expr, $name:ident, $body:expr, $($each:ident),*) => {
        match $precision {
            $($crate::embedding::row::Precision::$each => {
                let $name = $crate::embedding::row::Precision::$each;
                $body
            })*
        }
    };
}
pub(crate) use with_precision;

const NOT_TRAINED: &str = "no step writes a quantised row";

impl Precision {
    pub(crate) fn of(dtype: DType) -> Result<Self> {
        match dtype {
            DType::F32 => Ok(Self::F32),
            DType::F16 => Ok(Self::F16),
            DType::BF16 => Ok(Self::BF16),
            _ => {
                let reason = format!("a table stores f32, f16 or bf16, not {}", dtype.name());
                Err(Error::invalid("element type", reason))
            }
        }
    }

    /// The largest magnitude that a weight can have. For a quantised row, the limit keeps the row's
    /// range and its bias finite.
    #[inline(always)]
    pub(crate) fn largest(self) -> f32 {
        match self {
            Self::F32 => f32::MAX,
            Self::Int8 => f32::MAX / 2.0,
            Self::F16 | Self::Int4 => const { f16::MAX.to_f32_const() },
            Self::BF16 => const { bf16::MAX.to_f32_const() },
        }
    }

    /// Whether all `values` can be stored without becoming a NaN or an infinity, whichever way they
    /// are rounded.
    #[inline(always)]
    pub(crate) fn holds(self, values: &[f32]) -> bool {
        let largest = self.largest();
        // No early exit, so that it vectorises.
        values
            .iter()
            .fold(true, |all, value| all & (value.abs() <= largest))
    }

    /// Returns two sizes in bytes for a row of `dim` weights: that of its elements, and that of its
    /// scale and bias.
    #[inline(always)]
    pub(crate) fn bytes(self, dim: usize) -> (usize, usize) {
        match self {
            Self::F32 => (4 * dim, 0),
            Self::F16 | Self::BF16 => (2 * dim, 0),
            Self::Int8 => (dim, 8),
            Self::Int4 => (dim.div_ceil(2), 4),
        }
    }

    /// The number of 32-bit words that hold `dim` weights, including any scale and bias.
    #[inline(always)]
    pub(crate) fn words(self, dim: usize) -> usize {
        let (elements, rest) = self.bytes(dim);
        elements.div_ceil(4) + rest / 4
    }

    /// Rounds `values` to the nearest and stores them. Returns false, and stores nothing, if any
    /// value is too large or not finite.
    #[inline(always)]
    #[cfg_attr(not(feature = "checkpoint"), expect(dead_code))]
    pub(crate) fn encode(self, values: &[f32], stored: &mut [u32]) -> bool {
        if !self.holds(values) {
            return false;
        }
        match self {
            Self::F32 => stored.copy_from_slice(cast_slice(values)),
            Self::F16 => {
                cast_slice_mut::<_, f16>(stored)[..values.len()].convert_from_f32_slice(values)
            }
            Self::BF16 => {
                cast_slice_mut::<_, bf16>(stored)[..values.len()].convert_from_f32_slice(values)
            }
            Self::Int8 => store_8(values, stored),
            Self::Int4 => store_4(values, stored),
        }
        true
    }

    /// Rounds `values` in place to the nearest numbers that can be stored.
    #[inline(always)]
    pub(crate) fn round(self, values: &mut [f32]) {
        match self {
            Self::F32 => {}
            Self::Int8 | Self::Int4 => unreachable!("{NOT_TRAINED}"),
            Self::F16 => values
                .iter_mut()
                .for_each(|value| *value = f16::from_f32(*value).into()),
            Self::BF16 => values
                .iter_mut()
                .for_each(|value| *value = bf16::from_f32(*value).into()),
        }
    }

    /// Stores `values` with stochastic rounding. A value between two numbers of the type becomes
    /// one or the other, with probabilities that make the rounding unbiased. The caller must have
    /// checked [`holds`](Self::holds).
    #[inline(always)]
    pub(crate) fn store(self, values: &[f32], noise: Noise, stored: &mut [u32]) {
        #[inline(always)]
        fn each(
            values: &[f32],
            noise: Noise,
            stored: &mut [u16],
            narrow: impl Fn(f32, u32) -> u16,
        ) {
            for (column, (stored, &value)) in stored.iter_mut().zip(values).enumerate() {
                *stored = narrow(value, noise.bits(column));
            }
        }
        match self {
            Self::F32 => stored.copy_from_slice(cast_slice(values)),
            Self::F16 => each(values, noise, cast_slice_mut(stored), narrow_f16),
            Self::BF16 => each(values, noise, cast_slice_mut(stored), narrow_bf16),
            Self::Int8 | Self::Int4 => unreachable!("{NOT_TRAINED}"),
        }
    }
}
