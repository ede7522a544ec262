//! Conversions between `f32` and the two 16-bit float types, `f16` and `bf16`.
//!
//! The conversions are branch-free bit arithmetic, so that they vectorise and give the same bits on
//! every processor. Stored weights are always finite, so widening does not handle NaN or infinity.

use super::noise::unit;

/// The difference between the exponent biases of `f32` and `f16`, shifted to the exponent field of
/// an `f32`.
const REBIAS: u32 = (127 - 15) << 23;
/// The smallest normal `f16`, which is 1,024 times the smallest subnormal one.
const SMALLEST_NORMAL: f32 = 1.0 / (1 << 14) as f32;
const SMALLEST: f32 = SMALLEST_NORMAL / 1024.0;
/// An `f32` of this size has no fractional bits. So adding it to a small whole number leaves that
/// number in the low bits of the sum.
const WHOLE: f32 = (1 << 23) as f32;

#[inline(always)]
pub(super) fn widen_f16(bits: u16) -> f32 {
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

/// Rounds `value` stochastically to an `f16`. The `random` bits decide the direction.
#[inline(always)]
pub(super) fn narrow_f16(value: f32, random: u32) -> u16 {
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
pub(super) fn widen_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// Rounds `value` stochastically to a `bf16`. The `random` bits decide the direction.
#[inline(always)]
pub(super) fn narrow_bf16(value: f32, random: u32) -> u16 {
    (value.to_bits().wrapping_add(random >> 16) >> 16) as u16
}

#[cfg(all(test, not(tensorhold_model)))]
mod tests {
    use half::{bf16, f16};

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
