//! The loop that computes new rows from their gradients. It is compiled for each instruction set.

use bytemuck::{cast_slice, cast_slice_mut};
use pulp::Simd;

use super::gather::Lists;
use super::inputs::Source;
use crate::embedding::config::Setup;
use crate::embedding::policy::frequency::Decay;
use crate::embedding::row::{Format, Kernel, Noise, Precision, Update};
use crate::embedding::table::Table;
use crate::embedding::versions::{Replacing, Row, Window};
use crate::error::Result;
use crate::rows::kernel::all_finite;
use crate::rows::room::Floats;
use crate::rows::vector::{FiniteCheck, sum_of_squares};

/// Rows are updated this many at a time, and are prefetched this many ahead. Their headers are
/// prefetched earlier still, so their pages are in the TLB by then.
const BLOCK: usize = 16;

/// What all of one table's updates in a step share.
#[derive(Clone, Copy)]
pub(super) struct Updates<'a> {
    pub(super) table: &'a Table,
    pub(super) setup: &'a Setup,
    /// How counts decay, if rows are evicted by frequency.
    pub(super) decay: Option<Decay>,
    pub(super) update: &'a Update,
    pub(super) noise: Noise,
    pub(super) sources: &'a [Source<'a>],
}

/// The kernel that updates the rows of one list of ids.
pub(super) struct Updating<'a, 'rows> {
    pub(super) updates: Updates<'a>,
    pub(super) lists: &'a Lists,
    pub(super) rows: &'a mut Replacing<'rows>,
    pub(super) memory: &'a mut Floats,
}

impl Updates<'_> {
    /// Returns the weights that an update of `id` starts from. They are borrowed from `row` if that
    /// stores `f32`. Otherwise they are decoded into `buffer`, or initialised there if the id has
    /// no row.
    #[inline(always)]
    fn weights<'a>(
        &self,
        format: &Format,
        id: u64,
        row: Option<Row<'a>>,
        buffer: &'a mut [f32],
    ) -> &'a [f32] {
        match row.map(|row| &row.words[..format.weights]) {
            Some(weights) if format.precision == Precision::F32 => return cast_slice(weights),
            Some(weights) => format.precision.load(weights, buffer),
            None => self.table.initial_row(self.setup, id, buffer),
        }
        buffer
    }
}

impl Kernel for Updating<'_, '_> {
    /// The lowest id whose new row is not finite.
    type Output = Result<Option<u64>>;

    #[inline(always)]
    fn run<S: Simd, const DIM: usize>(self, simd: S) -> Self::Output {
        let Self {
            updates,
            lists,
            rows,
            memory,
        } = self;
        let (
            Updates {
                setup,
                decay,
                update,
                noise,
                sources,
                ..
            },
            ids,
        ) = (updates, rows.ids());
        let format = &setup.format.known::<DIM>();
        let Format { dim, precision, .. } = *format;

        let stride = dim.next_multiple_of(16);
        let memory = memory.resize(
            (BLOCK.min(ids.len()) + 3) * stride + format.state,
            "a step's gradients",
        )?;
        let (total, memory) = memory.split_at_mut(stride);
        let (old_buffer, memory) = memory.split_at_mut(stride);
        let (new_buffer, memory) = memory.split_at_mut(stride);
        let (gradients, initial_state) = memory.split_at_mut(memory.len() - format.state);
        let (total, old_buffer, new_buffer) = (
            &mut total[..dim],
            &mut old_buffer[..dim],
            &mut new_buffer[..dim],
        );
        let initial = setup.config.optimizer.initial_state();
        initial_state.fill(initial);

        let mut not_finite = None;
        let mut rows = Window::new(rows);
        rows.advance(2 * BLOCK);
        (0..BLOCK.min(ids.len())).for_each(|position| rows.prefetch(position, format.words));
        for (first, ids) in (0..).step_by(BLOCK).zip(ids.chunks(BLOCK)) {
            if first % (Window::LEN / 2) == 0 {
                rows.advance(Window::LEN / 2);
            }
            let (mut squares, mut accumulators) = ([0.0; BLOCK], [initial; BLOCK]);
            for ((row, &id), gradient) in
                (0..BLOCK).zip(ids).zip(gradients.chunks_exact_mut(stride))
            {
                let (gradient, old) = (&mut gradient[..dim], rows.old(first + row));
                // `format.weights` is a constant in the kernels for fixed widths, so the first
                // arm's loop can be unrolled.
                match format.words == format.weights {
                    true => rows.prefetch(first + row + BLOCK, format.weights),
                    false => rows.prefetch(first + row + BLOCK, format.words),
                }
                lists.sum(simd, sources, first + row, gradient, total);
                if update.conditions() {
                    update.condition(gradient, updates.weights(format, id, old, old_buffer));
                }
                if update.is_rowwise() {
                    squares[row] = sum_of_squares(simd, gradient);
                    accumulators[row] = old.map_or(initial, |old| f32::from_bits(*old.extra));
                }
            }

            let mut check = FiniteCheck::new(simd);
            let rates = update.rates(simd, dim, &squares, &mut accumulators, &mut check);
            for ((row, &id), gradient) in (0..BLOCK).zip(ids).zip(gradients.chunks_exact(stride)) {
                let old = rows.old(first + row);
                let old_weights = updates.weights(format, id, old, old_buffer);
                let old_state = old.map_or(&*initial_state, |old| format.split(old).1);
                let count =
                    decay.map(|decay| count(decay, rows.rows(), lists, sources, first + row));
                let slot = rows.next();
                if let Some(count) = count {
                    slot.words[format.words - 1] = count;
                }
                let (weights, state) = format.split_mut(slot);
                let new = if precision == Precision::F32 {
                    cast_slice_mut(weights)
                } else {
                    &mut *new_buffer
                };
                update.apply(
                    simd,
                    rates[row],
                    &gradient[..dim],
                    (old_weights, old_state),
                    (new, state),
                    &mut check,
                );
                if update.is_rowwise() {
                    state[0] = accumulators[row];
                }
                if precision != Precision::F32 {
                    if !precision.holds(new_buffer) {
                        not_finite = lower(not_finite, id);
                    }
                    precision.store(new_buffer, noise.of(id), weights);
                }
            }
            if !check.holds() {
                not_finite = lowest_not_finite(format, rows.rows(), first, not_finite);
            }
        }
        Ok(not_finite)
    }
}

/// The new frequency count of the id at `position`. It is not inlined, since most tables run the
/// loop without it.
#[inline(never)]
fn count(
    decay: Decay,
    rows: &Replacing<'_>,
    lists: &Lists,
    sources: &[Source<'_>],
    position: usize,
) -> u32 {
    let old = rows
        .old(position)
        .and_then(|(row, step)| Some((*row.words.last()?, step)));
    decay.count(old, lists.occurrences(sources, position))
}

fn lower(lowest: Option<u64>, id: u64) -> Option<u64> {
    Some(lowest.map_or(id, |lowest| lowest.min(id)))
}

/// Returns the lowest id whose new row is not finite, among `lowest` and the block that starts at
/// position `first`. Weights of half precision have been checked already.
#[cold]
fn lowest_not_finite(
    format: &Format,
    rows: &Replacing<'_>,
    first: usize,
    lowest: Option<u64>,
) -> Option<u64> {
    let is_finite = |row| {
        let (weights, state) = format.split(row);
        all_finite(state)
            && (format.precision != Precision::F32 || all_finite::<f32>(cast_slice(weights)))
    };
    let ids = (first..).zip(rows.ids()[first..].iter().take(BLOCK));
    ids.filter(|&(position, _)| !is_finite(rows.filled(position)))
        .fold(lowest, |lowest, (_, &id)| lower(lowest, id))
}
