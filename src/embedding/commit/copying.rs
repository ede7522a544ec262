//! Copies a call's gradients, and checks that the copy is finite. Checking the original would not
//! be enough, since it may be a buffer that code in another language is refilling.

use ndarray::{ArrayView1, ArrayView2, ArrayViewMut1};
use pulp::Simd;

use crate::embedding::bags::Bags;
use crate::embedding::plan::Push;
use crate::embedding::row::{ANY, Kernel};
use crate::error::Result;
use crate::rows::kernel::prefetch_line;
use crate::rows::room;
use crate::rows::vector::{FiniteCheck, for_each_vector};

/// Rows are prefetched about this many floats ahead. With many tables, one table's rows are too far
/// apart for the hardware prefetcher to follow.
const LOOKAHEAD: usize = 1024;

const WHAT: &str = "a batch's gradients";

/// The kernel that copies one job's gradients into a [`Push`].
pub(super) struct Copying<'a> {
    pub(super) bags: Bags<'a>,
    /// A row for each bag.
    pub(super) gradients: ArrayView2<'a, f32>,
    /// The destination, whose ids have already been numbered. If it [is summed](Push::is_summed),
    /// it gets one row for each distinct id. Otherwise it gets one for each bag.
    pub(super) push: &'a mut Push,
}

impl Kernel for Copying<'_> {
    /// Whether all gradients were finite.
    type Output = Result<bool>;

    #[inline(always)]
    fn run<S: Simd, const DIM: usize>(self, simd: S) -> Result<bool> {
        let Self {
            bags,
            gradients,
            push,
        } = self;
        let dim = if DIM == ANY { gradients.ncols() } else { DIM };
        let (later, mut check) = (
            (LOOKAHEAD.div_ceil(dim).min(64) as isize).wrapping_mul(gradients.strides()[0]),
            FiniteCheck::new(simd),
        );
        let rows = bags.spans().zip(gradients.outer_iter());
        if !push.is_summed() {
            let copies = push.values.resize(gradients.len(), WHAT)?;
            for ((positions, row), copy) in rows.zip(copies.chunks_exact_mut(dim)) {
                copy_row(simd, row, later, copy, &mut check);
                bags.average(positions.len(), copy);
            }
            return Ok(check.holds());
        }

        let (distinct, numbers) = (push.heads.len(), &push.numbers[..]);
        let (sums, copy) = push
            .values
            .resize((distinct + 1) * dim, WHAT)?
            .split_at_mut(distinct * dim);
        room::resize(&mut push.counts, distinct, WHAT)?;
        let (counts, copy) = (&mut push.counts[..], &mut copy[..dim]);
        sums.fill(0.0);
        counts.fill(0);
        for (positions, row) in rows {
            copy_row(simd, row, later, copy, &mut check);
            bags.average(positions.len(), copy);
            for (position, &number) in positions.clone().zip(&numbers[positions]) {
                let (sum, weight) = (
                    &mut sums[number as usize * dim..][..dim],
                    simd.splat_f32s(bags.weight(position)),
                );
                counts[number as usize] += 1;
                for_each_vector(
                    simd,
                    dim,
                    #[inline(always)]
                    |at| {
                        let total =
                            simd.add_f32s(at.load(sum), simd.mul_f32s(weight, at.load(copy)));
                        at.store(sum, total);
                    },
                );
            }
        }
        Ok(check.holds())
    }
}

/// Copies `row` to `copy` and shows it to `check`. Also prefetches the row that starts `later`
/// floats further on.
#[inline(always)]
fn copy_row<S: Simd>(
    simd: S,
    row: ArrayView1<'_, f32>,
    later: isize,
    copy: &mut [f32],
    check: &mut FiniteCheck<S>,
) {
    let dim = copy.len();
    if let Some(row) = row.as_slice() {
        let (later, row) = (row.as_ptr().wrapping_offset(later), &row[..dim]);
        (0..dim)
            .step_by(16)
            .for_each(|column| prefetch_line(later.wrapping_add(column)));
        for_each_vector(
            simd,
            dim,
            #[inline(always)]
            |at| at.store(copy, check.see(at.load(row))),
        );
    } else {
        ArrayViewMut1::from(&mut *copy).assign(&row);
        for_each_vector(
            simd,
            dim,
            #[inline(always)]
            |at| _ = check.see(at.load(copy)),
        );
    }
}
