//! The ceiling: dense rows in one array, which threads update in place and in a race.
//!
//! It has the store's kernels, prefetching and huge pages, and a width that is known when it is
//! compiled. It runs the optimiser for each occurrence of a row, so it has no duplicates to remove.

#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::array;

use pulp::Arch;
use rayon::prelude::*;

use crate::workload::{BAG, DIM, RATE, Workload};

const LOOKAHEAD: usize = 16;

#[repr(C, align(32))]
struct Row {
    weights: [f32; DIM],
    squares: f32,
}

pub struct Hogwild {
    rows: *mut Row,
    layout: Layout,
}

// SAFETY: it is not. The race is what is being measured, and the values are never used.
unsafe impl Sync for Hogwild {}

impl Hogwild {
    pub fn new(rows: usize) -> Self {
        let layout = Layout::array::<Row>(rows).and_then(|layout| layout.align_to(2 << 20));
        let layout = layout.expect("the table fits in memory");
        // SAFETY: the layout is not empty, and the memory is checked before it is zeroed.
        let rows = unsafe {
            let memory = alloc::alloc(layout);
            assert!(!memory.is_null(), "the table fits in memory");
            #[cfg(target_os = "linux")]
            libc::madvise(memory.cast(), layout.size(), libc::MADV_HUGEPAGE);
            memory.write_bytes(0, layout.size());
            memory.cast()
        };
        Self { rows, layout }
    }

    /// Pools and then updates a share of the batch on each thread of the current pool.
    pub fn step(&self, workload: &Workload, batch: usize) {
        let share = workload.bags / rayon::current_num_threads();
        let gradients = workload.gradients.as_slice().expect("it is contiguous");
        let shares = gradients.as_chunks::<DIM>().0.par_chunks(share).enumerate();
        shares.for_each(|(thread, gradients)| {
            let rows = &workload.dense[workload.positions(batch, thread * share, share)];
            Arch::new().dispatch(Work {
                table: self,
                rows,
                gradients,
            });
        });
    }

    /// The row at `position` of `rows`, which are in the table.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    fn row(&self, rows: &[u64], position: usize) -> &mut Row {
        #[cfg(target_arch = "x86_64")]
        if let Some(&ahead) = rows.get(position + LOOKAHEAD) {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            let start = self.rows.wrapping_add(ahead as usize).cast::<i8>();
            // SAFETY: every x86-64 processor has this instruction, and it accesses no memory.
            (0..5).for_each(|line| unsafe {
                _mm_prefetch::<_MM_HINT_T0>(start.wrapping_add(64 * line))
            });
        }
        // SAFETY: the row is in the table. See `Sync` for the rest.
        unsafe { &mut *self.rows.add(rows[position] as usize) }
    }
}

impl Drop for Hogwild {
    fn drop(&mut self) {
        // SAFETY: `new` allocated it with this layout.
        unsafe { alloc::dealloc(self.rows.cast(), self.layout) };
    }
}

struct Work<'a> {
    table: &'a Hogwild,
    rows: &'a [u64],
    gradients: &'a [[f32; DIM]],
}

impl pulp::WithSimd for Work<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: pulp::Simd>(self, _: S) {
        let Self {
            table,
            rows,
            gradients,
        } = self;
        let mut pooled = Vec::with_capacity(gradients.len());
        for bag in 0..gradients.len() {
            let mut sum = [0.0; DIM];
            for position in bag * BAG..(bag + 1) * BAG {
                let row = table.row(rows, position);
                (0..DIM).for_each(|i| sum[i] += row.weights[i]);
            }
            pooled.push(sum);
        }
        std::hint::black_box(pooled);

        for (bag, &gradient) in gradients.iter().enumerate() {
            let lane = |i: usize| {
                (0..DIM / 16)
                    .map(|j| gradient[16 * j + i].powi(2))
                    .sum::<f32>()
            };
            let squares = array::from_fn::<_, 16, _>(lane).iter().sum::<f32>() / DIM as f32;
            for position in bag * BAG..(bag + 1) * BAG {
                let row = table.row(rows, position);
                row.squares += squares;
                let rate = RATE / (row.squares.sqrt() + 1e-8);
                (0..DIM).for_each(|i| row.weights[i] -= rate * gradient[i]);
            }
        }
    }
}
