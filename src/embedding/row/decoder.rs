//! Decodes a stored row to `f32` a few columns at a time, so that the decoded values stay in
//! registers.

use bytemuck::cast_slice;

use super::halves::{widen_bf16, widen_f16};
use super::precision::{Precision, with_precision};
use crate::rows::kernel::LANES;

/// Decodes one stored row. Its code vectorises if the precision is [a compile-time
/// constant](with_precision).
#[derive(Clone, Copy)]
pub(crate) struct Decoder<'a> {
    precision: Precision,
    row: &'a [u32],
    scale: f32,
    bias: f32,
}

impl Precision {
    /// Makes a decoder for `row`, which must have only the words of the weights, without any
    /// optimiser state.
    #[inline(always)]
    pub(crate) fn decoder(self, row: &[u32]) -> Decoder<'_> {
        let (scale, bias) = match (self, row) {
            (Self::Int8, &[.., scale, bias]) => (f32::from_bits(scale), f32::from_bits(bias)),
            (Self::Int4, &[.., both]) => (widen_f16(both as u16), widen_f16((both >> 16) as u16)),
            _ => (1.0, 0.0),
        };
        Decoder {
            precision: self,
            row,
            scale,
            bias,
        }
    }

    /// Decodes all the weights of a `stored` row into `out`.
    #[inline(always)]
    pub(crate) fn load(self, stored: &[u32], out: &mut [f32]) {
        if self == Self::F32 {
            return out.copy_from_slice(cast_slice(stored));
        }
        with_precision!(self, |precision| {
            let (decoder, (chunks, tail)) =
                (precision.decoder(stored), out.as_chunks_mut::<LANES>());
            for (number, chunk) in chunks.iter_mut().enumerate() {
                *chunk = decoder.columns(number * LANES);
            }
            for (column, value) in (chunks.len() * LANES..).zip(tail) {
                [*value] = decoder.columns(column);
            }
        })
    }
}

impl Decoder<'_> {
    /// Decodes `N` weights, beginning at the column `start`. `N` must be 1 or a multiple of 8, and
    /// `start` a multiple of `N`.
    #[inline(always)]
    pub(crate) fn columns<const N: usize>(self, start: usize) -> [f32; N] {
        let Self {
            precision,
            row,
            scale,
            bias,
        } = self;
        let mut out = [0.0; N];
        match precision {
            Precision::F32 => out.copy_from_slice(cast_slice(&row[start..][..N])),
            Precision::F16 | Precision::BF16 => {
                for (out, &bits) in out.iter_mut().zip(&cast_slice(row)[start..][..N]) {
                    *out = if precision == Precision::F16 {
                        widen_f16(bits)
                    } else {
                        widen_bf16(bits)
                    };
                }
            }
            Precision::Int8 => {
                for (out, &code) in out.iter_mut().zip(&cast_slice::<_, u8>(row)[start..][..N]) {
                    *out = f32::from(code).mul_add(scale, bias);
                }
            }
            Precision::Int4 => {
                let words = &row[start / 8..][..N.div_ceil(8)];
                for (lane, out) in out.iter_mut().enumerate() {
                    let place = if N == 1 { start % 8 } else { lane % 8 };
                    let code = u32::from_le(words[lane / 8]) >> (4 * place) & 15;
                    *out = (code.cast_signed() as f32).mul_add(scale, bias);
                }
            }
        }
        out
    }
}
