//! Computes the words of new rows.

use bytemuck::{cast_slice, cast_slice_mut};
use pulp::Simd;

use crate::embedding::row::{Format, Noise, Precision, Update};
use crate::embedding::table::Table;
use crate::rows::kernel::all_finite;

/// Makes one table's rows for one step, with memory that serves one row after another.
pub(super) struct RowMaker<'a> {
    table: &'a Table,
    update: &'a Update,
    noise: Noise,
    /// The next update's summed gradient.
    pub(super) gradient: Vec<f32>,
    /// Weights before and after an update, where the table's are not `f32` or not there yet.
    old: Vec<f32>,
    new: Vec<f32>,
    initial_state: Vec<f32>,
}

/// What an update starts from.
#[derive(Clone, Copy)]
pub(super) enum Start<'a> {
    Stored(&'a [u32]),
    Assigned(&'a [f32]),
    Initial,
}

impl<'a> RowMaker<'a> {
    pub(super) fn new(table: &'a Table, update: &'a Update, step: u64) -> Self {
        let (dim, optimizer) = (table.dim(), &table.0.config.optimizer);
        let [gradient, old, new] = [(); 3].map(|()| vec![0.0; dim]);
        Self {
            table,
            update,
            noise: table.0.noise.of(step),
            gradient,
            old,
            new,
            initial_state: vec![optimizer.initial_state(); optimizer.state_len(dim)],
        }
    }

    pub(super) fn format(&self) -> &Format {
        &self.table.0.format
    }

    #[inline(always)]
    pub(super) fn assign(&mut self, values: &[f32], row: &mut [u32]) {
        let format = &self.table.0.format;
        let (weights, state) = format.split_mut(row);
        self.new.copy_from_slice(values);
        format.precision.round(&mut self.new);
        format.precision.store(&self.new, self.noise, weights);
        state.copy_from_slice(&self.initial_state);
    }

    /// Applies the `gradient`, and says whether the result is finite.
    #[inline(always)]
    pub(super) fn update(
        &mut self,
        simd: impl Simd,
        format: &Format,
        id: u64,
        start: Start<'_>,
        row: &mut [u32],
    ) -> bool {
        let Format { dim, precision, .. } = *format;
        let old = match start {
            Start::Stored(old) => match format.split(old) {
                (weights, state) if precision == Precision::F32 => (cast_slice(weights), state),
                (weights, state) => {
                    precision.load(weights, &mut self.old);
                    (&*self.old, state)
                }
            },
            Start::Assigned(values) => {
                self.old.copy_from_slice(values);
                precision.round(&mut self.old);
                (&*self.old, &*self.initial_state)
            }
            Start::Initial => {
                self.table.initial_row(id, &mut self.old);
                (&*self.old, &*self.initial_state)
            }
        };

        let (weights, state) = format.split_mut(row);
        let in_place = precision == Precision::F32;
        let new = if in_place {
            cast_slice_mut(weights)
        } else {
            &mut *self.new
        };
        self.update.apply(
            simd,
            &mut self.gradient[..dim],
            (&old.0[..dim], old.1),
            (new, state),
        );
        let finite = precision.holds(new) & all_finite(state);
        if !in_place {
            precision.store(&self.new, self.noise.of(id), weights);
        }
        finite
    }
}
