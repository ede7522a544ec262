//! The loop that copies or pools rows that have been found. It is compiled for each instruction
//! set.

use bytemuck::cast_slice;
use ndarray::ArrayViewMut2;
use pulp::Simd;

use crate::embedding::bags::Bags;
use crate::embedding::row::{ANY, Decoder, Format, Kernel, Precision, with_precision};
use crate::embedding::versions::Found;
use crate::rows::kernel::{BURST, LANES, prefetch_line_to_write};
use crate::rows::vector::weighted_sum;

/// The output is prefetched this many rows ahead. With many tables, one table's rows in it are too
/// far apart for the hardware prefetcher to follow.
const OUTPUT_LOOKAHEAD: isize = 8;

/// The kernel that writes one row of output for each bag.
pub(super) struct Pooling<'a> {
    pub(super) format: &'a Format,
    pub(super) found: Found<'a>,
    /// For each id in the bags, its position in `found`.
    pub(super) numbers: &'a [u32],
    pub(super) bags: Bags<'a>,
    /// The output, with a row for each bag. Each row must be contiguous.
    pub(super) out: ArrayViewMut2<'a, f32>,
}

impl Kernel for Pooling<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd, const DIM: usize>(self, simd: S) {
        let format = self.format.known::<DIM>();
        // Pooling is the only kernel that reads quantised rows, so it is specialised for their
        // usual widths here. The `const` condition keeps these copies out of the kernels for fixed
        // widths.
        if const { DIM == ANY && !cfg!(tensorhold_model) } && format.precision == Precision::Int8 {
            let bytes = |dim| Format::new(dim, Precision::Int8, 0, false);
            return match format.dim {
                16 => self.pool::<S, ANY>(simd, bytes(16)),
                32 => self.pool::<S, ANY>(simd, bytes(32)),
                64 => self.pool::<S, ANY>(simd, bytes(64)),
                dim => self.pool::<S, ANY>(simd, bytes(dim)),
            };
        }
        self.pool::<S, DIM>(simd, format);
    }
}

impl Pooling<'_> {
    #[inline(always)]
    fn pool<S: Simd, const DIM: usize>(self, simd: S, format: Format) {
        let Self {
            format: _,
            found,
            numbers,
            bags,
            mut out,
        } = self;
        let Format {
            dim,
            precision,
            weights: words,
            ..
        } = format;
        // The hardware prefetcher loads the rest of a very wide row.
        let (prefetched, mut begun) = (words.min(256), 0);
        let later = OUTPUT_LOOKAHEAD * out.strides()[0];
        for (positions, out) in bags.spans().zip(out.outer_iter_mut()) {
            let out = &mut out.into_slice().expect("the row is contiguous")[..dim];
            while begun < numbers.len().min(positions.end + BURST) {
                let burst = numbers[begun..].iter().take(2 * BURST);
                burst.for_each(|&number| found.prefetch(number as usize, prefetched));
                begun += 2 * BURST;
            }
            prefetch_line_to_write(out.as_ptr().wrapping_offset(later));
            let rows = positions.clone().zip(&numbers[positions.clone()]).map(
                #[inline(always)]
                |(position, &number)| (bags.weight(position), found.get(number as usize, words)),
            );
            if bags.are_plain_ids() {
                // A sum from zero would lose the sign of a negative zero.
                for (_, row) in rows {
                    if const { DIM != ANY } {
                        out.copy_from_slice(cast_slice(row));
                    } else {
                        precision.load(row, out);
                    }
                }
            } else if const { DIM != ANY } || precision == Precision::F32 {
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
                with_precision!(precision, |precision| {
                    let terms = rows.map(
                        #[inline(always)]
                        |(weight, row)| (weight, precision.decoder(row)),
                    );
                    decoded_sum(terms, out)
                });
            }
            bags.average(positions.len(), out);
        }
    }
}

/// Like [`weighted_sum`], for rows that are decoded in registers.
#[inline(always)]
fn decoded_sum<'a>(terms: impl Iterator<Item = (f32, Decoder<'a>)> + Clone, mut out: &mut [f32]) {
    let mut column = 0;
    macro_rules! in_blocks_of {
        ($($count:literal of $lanes:expr),*) => {$(
            while let Some(out) = out.split_off_mut(..$count * $lanes) {
                let mut sums = [[0.0; $lanes]; $count];
                for (weight, row) in terms.clone() {
                    for (number, sums) in sums.iter_mut().enumerate() {
                        let values = row.columns::<{ $lanes }>(column + number * $lanes);
                        for lane in 0..$lanes {
                            sums[lane] += weight * values[lane];
                        }
                    }
                }
                out.copy_from_slice(sums.as_flattened());
                column += $count * $lanes;
            }
        )*};
    }
    in_blocks_of!(4 of LANES, 1 of LANES, 1 of 8, 1 of 1);
}
