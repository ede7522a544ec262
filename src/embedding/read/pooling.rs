//! The loop that copies or pools rows that have been found. It is compiled for each instruction set.

use bytemuck::cast_slice;
use ndarray::ArrayViewMut2;
use pulp::Simd;

use crate::embedding::bags::Bags;
use crate::embedding::row::{ANY, Format, Kernel, Precision};
use crate::embedding::versions::Found;
use crate::rows::kernel::{BURST, prefetch_line_to_write};
use crate::rows::vector::weighted_sum;

/// How many rows of the output ahead are prefetched. With many tables they are too far apart for the processor to follow.
const OUTPUT_LOOKAHEAD: isize = 8;

pub(super) struct Pooling<'a> {
    pub(super) format: &'a Format,
    pub(super) found: Found<'a>,
    /// For each id in the bags, its position in `found`.
    pub(super) numbers: &'a [u32],
    pub(super) bags: Bags<'a>,
    /// Each of its rows is contiguous.
    pub(super) out: ArrayViewMut2<'a, f32>,
}

impl Kernel for Pooling<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd, const DIM: usize>(self, simd: S) {
        let Self {
            format,
            found,
            numbers,
            bags,
            mut out,
        } = self;
        let found = &found;
        let Format {
            dim,
            precision,
            weights: words,
            ..
        } = format.known::<DIM>();
        // Wider rows take longer each, and more of the cache.
        let lookahead = if words < 128 { 24 } else { 12 };
        let (is_wide, mut begun) = (words > 16, 0);
        let later = OUTPUT_LOOKAHEAD * out.strides()[0];
        for (positions, out) in bags.spans().zip(out.outer_iter_mut()) {
            let out = &mut out.into_slice().expect("the row is contiguous")[..dim];
            // A burst finds the rows' pages. The other lines of a wide row are asked for later, so as not to fill the queues.
            while begun < numbers.len().min(positions.end + BURST) {
                let burst = numbers[begun..].iter().take(2 * BURST);
                burst.for_each(|&number| {
                    found.prefetch(number as usize, if is_wide { 16 } else { words })
                });
                begun += 2 * BURST;
            }
            prefetch_line_to_write(out.as_ptr().wrapping_offset(later));
            let rows = positions.clone().zip(&numbers[positions.clone()]).map(
                #[inline(always)]
                |(position, &number)| {
                    if DIM != ANY && is_wide {
                        prefetch(found, numbers, position + lookahead, words);
                    }
                    (bags.weight(position), found.get(number as usize, words))
                },
            );
            // Rows of other widths may be walked several times.
            if DIM == ANY && is_wide {
                positions
                    .clone()
                    .for_each(|position| prefetch(found, numbers, position + lookahead, words));
            }
            if bags.are_plain_ids() {
                // A sum from zero would lose the sign of a negative zero.
                rows.for_each(
                    #[inline(always)]
                    |(_, row)| precision.load(row, out),
                );
            } else if precision == Precision::F32 {
                weighted_sum(
                    simd,
                    rows.map(
                        #[inline(always)]
                        |(weight, row)| (weight, cast_slice(row)),
                    ),
                    out,
                    false,
                );
            } else {
                out.fill(0.0);
                rows.for_each(
                    #[inline(always)]
                    |(weight, row)| precision.add(weight, row, out),
                );
            }
            bags.average(positions.len(), out);
        }
    }
}

/// Starts loading so many `words` of the row of the id at `position`, if there is one.
#[inline(always)]
fn prefetch(found: &Found<'_>, numbers: &[u32], position: usize, words: usize) {
    if let Some(&number) = numbers.get(position) {
        found.prefetch(number as usize, words);
    }
}
