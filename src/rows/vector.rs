//! Loops over `f32` rows that name their vector instructions, for where the optimiser would not keep
//! sums in registers. Like those in [`kernel`](super::kernel), they give the same bits on every
//! instruction set.

use pulp::Simd;

use super::kernel::{LANES, add_lanes};

/// Adds `weight · row` to `out`.
#[inline(always)]
pub(crate) fn add_scaled<S: Simd>(simd: S, out: &mut [f32], weight: f32, row: &[f32]) {
    let (row, row_tail) = S::as_simd_f32s(&row[..out.len()]);
    let (out, out_tail) = S::as_mut_simd_f32s(out);
    let weights = simd.splat_f32s(weight);
    for (out, &row) in out.iter_mut().zip(row) {
        *out = simd.add_f32s(*out, simd.mul_f32s(weights, row));
    }
    for (out, row) in out_tail.iter_mut().zip(row_tail) {
        *out += weight * row;
    }
}

/// `dot(values, values)`, with its bits.
#[inline(always)]
pub(crate) fn sum_of_squares<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let ((chunks, tail), mut lanes) = (values.as_chunks::<LANES>(), [0.0; LANES]);
    for chunk in chunks {
        for (sum, &value) in S::as_mut_simd_f32s(&mut lanes)
            .0
            .iter_mut()
            .zip(S::as_simd_f32s(chunk).0)
        {
            *sum = simd.add_f32s(*sum, simd.mul_f32s(value, value));
        }
    }
    (tail.iter()).fold(add_lanes(&lanes), |sum, value| sum + value * value)
}

/// Sums the `weight · row` of `terms` from zero, in their order, and then sets `out` to that sum, or adds
/// it if `adding`. Columns stay in registers a block at a time, so it walks `terms` once for each block.
/// Returns them as a walk leaves them.
#[inline(always)]
pub(crate) fn weighted_sum<'a, S: Simd, I>(simd: S, terms: I, out: &mut [f32], adding: bool) -> I
where
    I: Iterator<Item = (f32, &'a [f32])> + Clone,
{
    let len = out.len();
    let (mut vectors, tail) = S::as_mut_simd_f32s(out);
    let mut column = 0;
    macro_rules! in_blocks_of {
        ($($count:literal),*) => {$(
            while let Some(out) = vectors.split_off_mut(..$count) {
                let mut sums = [simd.splat_f32s(0.0); $count];
                let mut walked = terms.clone();
                for (weight, row) in &mut walked {
                    let weight = simd.splat_f32s(weight);
                    let row = S::as_simd_f32s(&row[column..][..$count * S::F32_LANES]).0;
                    for i in 0..$count {
                        sums[i] = simd.add_f32s(sums[i], simd.mul_f32s(weight, row[i]));
                    }
                }
                for i in 0..$count {
                    out[i] = if adding { simd.add_f32s(out[i], sums[i]) } else { sums[i] };
                }
                column += $count * S::F32_LANES;
                if column == len {
                    return walked;
                }
            }
        )*};
    }
    in_blocks_of!(8, 4, 2, 1);

    let mut sum = simd.splat_f32s(0.0);
    let mut walked = terms;
    for (weight, row) in &mut walked {
        let row = simd.partial_load_f32s(&row[column..len]);
        sum = simd.add_f32s(sum, simd.mul_f32s(simd.splat_f32s(weight), row));
    }
    if adding {
        sum = simd.add_f32s(simd.partial_load_f32s(tail), sum);
    }
    simd.partial_store_f32s(tail, sum);
    walked
}
