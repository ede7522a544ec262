//! The element types of stored weights, and rounding to them.
//!
//! The conversions are bit arithmetic with no branch, so that they vectorise and give the same bits on
//! every processor. Stored weights are finite, so widening has no case for the rest.

use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, f16};

use super::noise::{Noise, unit};
use crate::error::{Error, Result};
use crate::tensor::DType;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Precision {
    F32,
    F16,
    BF16,
}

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

    /// The largest finite number.
    #[inline(always)]
    pub(crate) fn largest(self) -> f32 {
        match self {
            Self::F32 => f32::MAX,
            Self::F16 => const { f16::MAX.to_f32_const() },
            Self::BF16 => const { bf16::MAX.to_f32_const() },
        }
    }

    /// Whether no rounding of `values` gives a NaN or an infinity.
    #[inline(always)]
    pub(crate) fn holds(self, values: &[f32]) -> bool {
        let largest = self.largest();
        // No early exit, so that it vectorises.
        values
            .iter()
            .fold(true, |all, value| all & (value.abs() <= largest))
    }

    /// The words that hold `dim` weights.
    #[inline(always)]
    pub(super) fn words(self, dim: usize) -> usize {
        if self == Self::F32 {
            dim
        } else {
            dim.div_ceil(2)
        }
    }

    #[inline(always)]
    pub(crate) fn load(self, stored: &[u32], out: &mut [f32]) {
        match self {
            Self::F32 => out.copy_from_slice(cast_slice(stored)),
            Self::F16 => zip(out, stored, |_, bits| widen_f16(bits)),
            Self::BF16 => zip(out, stored, |_, bits| widen_bf16(bits)),
        }
    }

    /// Adds `weight · stored` to `out`.
    #[inline(always)]
    pub(crate) fn add(self, weight: f32, stored: &[u32], out: &mut [f32]) {
        match self {
            Self::F32 => {
                crate::rows::kernel::zip(out, cast_slice(stored), |sum, value| sum + weight * value)
            }
            Self::F16 => zip(out, stored, |sum, bits| sum + weight * widen_f16(bits)),
            Self::BF16 => zip(out, stored, |sum, bits| sum + weight * widen_bf16(bits)),
        }
    }

    /// Rounds `values` in place to the nearest that can be stored.
    #[inline(always)]
    pub(crate) fn round(self, values: &mut [f32]) {
        match self {
            Self::F32 => {}
            Self::F16 => values
                .iter_mut()
                .for_each(|value| *value = f16::from_f32(*value).into()),
            Self::BF16 => values
                .iter_mut()
                .for_each(|value| *value = bf16::from_f32(*value).into()),
        }
    }

    /// Stores `values`, which it [holds](Self::holds). One that lies between two numbers of the type
    /// becomes either, with odds that make its expectation exact.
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
        }
    }
}

/// Sets each `out[i]` to `f` of itself and the `i`th half in `stored`.
#[inline(always)]
fn zip(out: &mut [f32], stored: &[u32], f: impl Fn(f32, u16) -> f32) {
    for (out, &bits) in out.iter_mut().zip(cast_slice(stored)) {
        *out = f(*out, bits);
    }
}

/// The difference between the exponent biases of `f32` and `f16`, in place in an `f32`.
const REBIAS: u32 = (127 - 15) << 23;
/// The smallest normal `f16`, which is 1,024 times the smallest of all.
const SMALLEST_NORMAL: f32 = 1.0 / (1 << 14) as f32;
const SMALLEST: f32 = SMALLEST_NORMAL / 1024.0;
/// A float of this size has no fraction, so its low bits are an integer.
const WHOLE: f32 = (1 << 23) as f32;

#[inline(always)]
fn widen_f16(bits: u16) -> f32 {
    let (sign, magnitude) = (u32::from(bits & 0x8000) << 16, u32::from(bits & 0x7fff));
    let subnormal = (magnitude.cast_signed() as f32 * SMALLEST).to_bits();
    f32::from_bits(
        sign | if magnitude < 1024 {
            subnormal
        } else {
            (magnitude << 13) + REBIAS
        },
    )
}

#[inline(always)]
fn narrow_f16(value: f32, random: u32) -> u16 {
    let (sign, magnitude) = (value.to_bits() >> 16 & 0x8000, value.abs());
    let normal = (magnitude.to_bits() + (random >> 19)).wrapping_sub(REBIAS) >> 13;
    let scaled = magnitude / SMALLEST;
    let floor = scaled.floor();
    let subnormal = ((floor + WHOLE).to_bits() & 0x7ff) + u32::from(unit(random) < scaled - floor);
    (sign
        | if magnitude < SMALLEST_NORMAL {
            subnormal
        } else {
            normal
        }) as u16
}

#[inline(always)]
fn widen_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

#[inline(always)]
fn narrow_bf16(value: f32, random: u32) -> u16 {
    (value.to_bits().wrapping_add(random >> 16) >> 16) as u16
}

#[cfg(all(test, not(tensorhold_model)))]
mod tests {
    use super::*;

    type Conversions = (fn(u16) -> f32, fn(u16) -> f32, fn(f32, u32) -> u16);

    /// The `half` crate's widening, ours, and our narrowing.
    const TYPES: [Conversions; 2] = [
        (|bits| f16::from_bits(bits).into(), widen_f16, narrow_f16),
        (|bits| bf16::from_bits(bits).into(), widen_bf16, narrow_bf16),
    ];

    #[test]
    fn every_finite_half_widens_exactly_and_narrows_to_itself() {
        for (exact, widen, narrow) in TYPES {
            for bits in (0..=u16::MAX).filter(|&bits| exact(bits).is_finite()) {
                assert_eq!(widen(bits).to_bits(), exact(bits).to_bits());
                assert_eq!(
                    [0, u32::MAX].map(|random| narrow(exact(bits), random)),
                    [bits; 2]
                );
            }
        }
    }

    #[test]
    fn a_value_a_quarter_of_the_way_to_the_next_rounds_up_a_quarter_of_the_time() {
        for (exact, _, narrow) in TYPES {
            for bits in (0..u16::MAX).filter(|&bits| (exact(bits) - exact(bits + 1)).is_finite()) {
                let value = exact(bits) + (exact(bits + 1) - exact(bits)) / 4.0;
                let steps = (0..16).map(|random| narrow(value, random << 28 | 1 << 27) - bits);
                assert_eq!(
                    steps.fold((0, 0), |(sum, most), step| (sum + step, step.max(most))),
                    (4, 1)
                );
            }
        }
    }
}
