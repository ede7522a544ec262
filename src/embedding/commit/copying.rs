//! Copies a call's gradients, and checks the copy. The original may be a buffer that another language is refilling.

use ndarray::{ArrayView2, ArrayViewMut1};
use pulp::Simd;

use crate::embedding::bags::Bags;
use crate::embedding::row::{ANY, Kernel};
use crate::rows::kernel::prefetch_line;
use crate::rows::vector::{FiniteCheck, for_each_vector};

/// How many rows ahead are prefetched. With many tables they are too far apart for the processor to follow.
const LOOKAHEAD: isize = 16;

pub(super) struct Copying<'a> {
    pub(super) bags: Bags<'a>,
    /// A row for each bag.
    pub(super) gradients: ArrayView2<'a, f32>,
    pub(super) copy: &'a mut [f32],
}

impl Kernel for Copying<'_> {
    /// Whether the copy is finite.
    type Output = bool;

    #[inline(always)]
    fn run<S: Simd, const DIM: usize>(self, simd: S) -> bool {
        let Self {
            bags,
            gradients,
            copy,
        } = self;
        let (dim, later) = (
            if DIM == ANY { gradients.ncols() } else { DIM },
            LOOKAHEAD * gradients.strides()[0],
        );
        let mut check = FiniteCheck::new(simd);
        for (row, copy) in gradients.outer_iter().zip(copy.chunks_exact_mut(dim)) {
            if let Some(row) = row.as_slice() {
                (0..dim).step_by(16).for_each(|column| {
                    prefetch_line(row.as_ptr().wrapping_offset(later).wrapping_add(column))
                });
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
        if bags.are_means() {
            bags.spans()
                .zip(copy.chunks_exact_mut(dim))
                .for_each(|(positions, copy)| bags.average(positions.len(), copy));
        }
        check.holds()
    }
}
