//! Rows of 8-bit and of 4-bit codes, each with a scale and a bias of its own. A code stands for
//! `code · scale + bias`.
//!
//! The codes, scales and biases are those of PyTorch's `embedding_bag_byte_prepack` and
//! `embedding_bag_4bit_prepack`. A row has its codes first, padded to whole words. Two `f32`s
//! follow 8-bit codes, and two `f16`s follow 4-bit ones.

use bytemuck::cast_slice_mut;
use half::f16;

#[inline(always)]
fn range_of(values: &[f32]) -> (f32, f32) {
    let widen = |(low, high): (f32, f32), &value| {
        (
            if value < low { value } else { low },
            if value > high { value } else { high },
        )
    };
    values
        .iter()
        .fold((f32::INFINITY, f32::NEG_INFINITY), widen)
}

/// Quantises `values` to 8-bit codes, followed by the scale and the bias.
#[inline(always)]
pub(super) fn store_8(values: &[f32], stored: &mut [u32]) {
    let ((low, high), (codes, ends)) = (
        range_of(values),
        stored.split_at_mut(values.len().div_ceil(4)),
    );
    let inverse = 255.0 / (high - low + 1e-8);
    codes.fill(0);
    for (code, value) in cast_slice_mut::<_, u8>(codes).iter_mut().zip(values) {
        *code = ((value - low) * inverse).round_ties_even() as u8;
    }
    ends.copy_from_slice(&[((high - low) / 255.0).to_bits(), low.to_bits()]);
}

/// Quantises `values` to 4-bit codes, low half of each byte first, followed by the scale and the
/// bias.
#[inline(always)]
pub(super) fn store_4(values: &[f32], stored: &mut [u32]) {
    let ((low, high), (codes, end)) = (
        range_of(values),
        stored.split_at_mut(values.len().div_ceil(8)),
    );
    let bias = f16::from_f32(low);
    let scale =
        Some(f16::from_f32((high - f32::from(bias)) / 15.0)).filter(|&scale| scale != f16::ZERO);
    let scale = scale.unwrap_or(f16::ONE);
    let (low, inverse) = (f32::from(bias), 1.0 / f32::from(scale));
    let code = |value: &f32| (((value - low) * inverse).round_ties_even() as u8).min(15);
    codes.fill(0);
    for (byte, pair) in cast_slice_mut::<_, u8>(codes)
        .iter_mut()
        .zip(values.chunks(2))
    {
        *byte = code(&pair[0]) | pair.get(1).map_or(0, code) << 4;
    }
    end[0] = u32::from(scale.to_bits()) | u32::from(bias.to_bits()) << 16;
}
