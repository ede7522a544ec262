//! Loops over `f32` rows that name their vector instructions, for where the optimiser would not keep
//! sums in registers. Like those in [`kernel`](super::kernel), they give the same bits on every
//! instruction set.

use pulp::Simd;

use super::kernel::{LANES, add_lanes};

/// Some consecutive columns of a row: a whole vector's, or the few that are left at its end.
#[derive(Clone, Copy)]
pub(crate) struct Columns<S> {
    simd: S,
    start: usize,
    /// Where they end, if they are fewer than a vector's.
    end: Option<usize>,
}

impl<S: Simd> Columns<S> {
    /// Any lanes past the row's end are zero.
    #[inline(always)]
    pub(crate) fn load(self, row: &[f32]) -> S::f32s {
        match self.end {
            None => S::as_simd_f32s(&row[self.start..][..S::F32_LANES]).0[0],
            Some(end) => self.simd.partial_load_f32s(&row[self.start..end]),
        }
    }

    #[inline(always)]
    pub(crate) fn store(self, row: &mut [f32], values: S::f32s) {
        match self.end {
            None => S::as_mut_simd_f32s(&mut row[self.start..][..S::F32_LANES]).0[0] = values,
            Some(end) => self
                .simd
                .partial_store_f32s(&mut row[self.start..end], values),
        }
    }
}

/// Visits all columns of rows that have `len`, a vector at a time. Mark `visit` `#[inline(always)]`.
#[inline(always)]
pub(crate) fn for_each_vector<S: Simd>(simd: S, len: usize, mut visit: impl FnMut(Columns<S>)) {
    let whole = len / S::F32_LANES;
    for vector in 0..whole {
        visit(Columns {
            simd,
            start: vector * S::F32_LANES,
            end: None,
        });
    }
    if !len.is_multiple_of(S::F32_LANES) {
        visit(Columns {
            simd,
            start: whole * S::F32_LANES,
            end: Some(len),
        });
    }
}

/// Finds out whether many vectors are all finite, with no branch and no work across lanes for each.
pub(crate) struct FiniteCheck<S: Simd> {
    simd: S,
    /// A value minus itself is zero if it is finite, and otherwise a NaN. This has the bits of all those.
    differences: S::f32s,
}

impl<S: Simd> FiniteCheck<S> {
    #[inline(always)]
    pub(crate) fn new(simd: S) -> Self {
        Self {
            simd,
            differences: simd.splat_f32s(0.0),
        }
    }

    /// Returns `values` as they are.
    #[inline(always)]
    pub(crate) fn see(&mut self, values: S::f32s) -> S::f32s {
        self.differences = self
            .simd
            .or_f32s(self.differences, self.simd.sub_f32s(values, values));
        values
    }

    #[inline(always)]
    pub(crate) fn holds(&self) -> bool {
        self.simd.reduce_sum_f32s(self.differences) == 0.0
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

/// Sets `out` to the sum of the `weight · row` of `terms`, in their order. The sum starts from `out` if it is
/// `continued`, and else from zero. Columns stay in registers a block at a time, so it walks `terms` once for each block.
#[inline(always)]
pub(crate) fn weighted_sum<'a, S: Simd>(
    simd: S,
    terms: impl Iterator<Item = (f32, &'a [f32])> + Clone,
    out: &mut [f32],
    is_continued: bool,
) {
    let (len, zero) = (out.len(), simd.splat_f32s(0.0));
    let (mut vectors, tail) = S::as_mut_simd_f32s(out);
    let mut column = 0;
    macro_rules! in_blocks_of {
        ($($count:literal),*) => {$(
            while let Some(out) = vectors.split_off_mut(..$count) {
                let mut sums = [zero; $count];
                if is_continued {
                    sums.copy_from_slice(out);
                }
                for (weight, row) in terms.clone() {
                    let weight = simd.splat_f32s(weight);
                    let row = S::as_simd_f32s(&row[column..][..$count * S::F32_LANES]).0;
                    for i in 0..$count {
                        sums[i] = simd.add_f32s(sums[i], simd.mul_f32s(weight, row[i]));
                    }
                }
                for i in 0..$count {
                    out[i] = sums[i];
                }
                column += $count * S::F32_LANES;
            }
        )*};
    }
    in_blocks_of!(8, 4, 2, 1);

    if column < len {
        let mut sum = if is_continued {
            simd.partial_load_f32s(tail)
        } else {
            zero
        };
        for (weight, row) in terms {
            let row = simd.partial_load_f32s(&row[column..len]);
            sum = simd.add_f32s(sum, simd.mul_f32s(simd.splat_f32s(weight), row));
        }
        simd.partial_store_f32s(tail, sum);
    }
}
