//! Finds the rows of some bags in a table at one step, and pools them.

use ndarray::{Array2, ArrayViewMut2, Axis};
use pulp::Arch;

use super::pooling::Pooling;
use crate::embedding::bags::Bags;
use crate::embedding::features::{Features, Job};
use crate::embedding::placement::Placement;
use crate::embedding::plan::{Numbering, Push, with_scratch};
use crate::embedding::state::State;
use crate::embedding::table::{Storage, Table};
use crate::embedding::versions::{Addresses, Heads};
use crate::error::{Error, Result};
use crate::rows::kernel::dispatch;
use crate::rows::room;

/// A snapshot looks up about this many ids at a time, which bounds its scratch memory.
const BLOCK: usize = if cfg!(fuzzing) { 3 } else { 1 << 17 };

/// A snapshot does not deduplicate a list of up to this many ids, because too few of them recur to
/// make that worthwhile.
const FEW: usize = if cfg!(fuzzing) { 1 } else { 256 };

const WHAT: &str = "a lookup's rows";

/// The scratch memory of a thread's lookups.
#[derive(Default)]
pub(crate) struct Reading {
    numbering: Numbering,
    heads: Heads,
    numbers: Vec<u32>,
    rows: RowBuffers,
}

/// Scratch memory for the rows of one lookup.
#[derive(Default)]
struct RowBuffers {
    addresses: Addresses,
    /// The initial rows of the ids that have no row yet, in their stored form.
    initial: Vec<u32>,
    /// One initial row, before it is converted to that form.
    floats: Vec<f32>,
}

/// The table and the step that a lookup reads.
#[derive(Clone, Copy)]
struct Lookup<'a> {
    state: &'a State,
    table: &'a Table,
    storage: &'a Storage,
    /// Whether an id with no row reads as the row that it will start with, and not as zeros.
    has_initial_rows: bool,
}

impl Reading {
    /// If a call has few ids in each of several tables, prefetches all their rows. Otherwise each
    /// table would wait for its own cache misses in turn.
    pub(in crate::embedding) fn prefetch<Block>(state: &State, jobs: &[Job<'_, Block>]) {
        if jobs.len() > 1 && !cfg!(tensorhold_model) {
            let small = jobs.iter().filter(|job| job.bags.ids.len() <= 4);
            let views = small.map(|job| (state.rows(job.table), job.bags.ids));
            views
                .clone()
                .for_each(|(view, ids)| view.prefetch_entries(ids));
            views.for_each(|(view, ids)| view.prefetch_rows(ids));
        }
    }

    /// Pools the bags of `job` for a snapshot. An id with no row reads as zeros.
    pub(in crate::embedding) fn for_a_snapshot(
        state: &State,
        job: Job<'_, ArrayViewMut2<'_, f32>>,
    ) -> Result<()> {
        let Job {
            table,
            bags,
            block: mut out,
        } = job;
        let lookup = Lookup {
            state,
            table,
            storage: state.storage(table),
            has_initial_rows: false,
        };
        let mut rest = bags;
        while !rest.is_empty() {
            let end = rest.first_from(BLOCK);
            let (bags, block) = (rest.part(0..end), out.view_mut().split_at(Axis(0), end).0);
            with_scratch(
                bags.ids.len(),
                |Self {
                     numbering,
                     heads,
                     numbers,
                     rows,
                 }| {
                    if bags.ids.len() > FEW {
                        numbering.number(bags.ids, heads.ids_mut(), numbers)?;
                    } else {
                        heads.set(bags.ids.iter().copied())?;
                        numbers.clear();
                        room::extend(numbers, 0..bags.ids.len() as u32, WHAT)?;
                    }
                    lookup.pool(heads, numbers, rows, bags, block)
                },
            )?;
            (rest, out) = (rest.part(end..rest.len()), out.split_at(Axis(0), end).1);
        }
        Ok(())
    }

    /// Whether each of `ids` has a row.
    pub(super) fn found(state: &State, table: &Table, ids: &[u64]) -> Result<Vec<bool>> {
        let (view, mut found) = (state.rows(table), Vec::new());
        room::extend(&mut found, ids.iter().map(|_| true), WHAT)?;
        for (ids, found) in ids.chunks(BLOCK).zip(found.chunks_mut(BLOCK)) {
            with_scratch(ids.len(), |Self { heads, rows, .. }| {
                heads.set(ids.iter().copied())?;
                for &position in view.find(heads, 0, &mut rows.addresses)?.missing() {
                    found[position as usize] =
                        state.fetched_row(table, ids[position as usize])?.is_some();
                }
                Ok::<_, Error>(())
            })?;
        }
        Ok(found)
    }

    /// Pools the bags of `job` for a writer, and leaves their plan in `push`. An id with no row
    /// reads as the row that it will start with.
    pub(in crate::embedding) fn for_a_writer(
        state: &State,
        job: Job<'_, ArrayViewMut2<'_, f32>>,
        push: &mut Push,
    ) -> Result<()> {
        let Job { table, bags, block } = job;
        let lookup = Lookup {
            state,
            table,
            storage: state.storage(table),
            has_initial_rows: true,
        };
        with_scratch(
            bags.ids.len(),
            |Self {
                 numbering, rows, ..
             }| {
                push.number(bags.ids, numbering)?;
                lookup.pool(&mut push.heads, &push.numbers, rows, bags, block)
            },
        )
    }
}

impl Lookup<'_> {
    /// Finds the rows of the ids in `heads`, and pools `bags` into `out`. `numbers` has the
    /// position in `heads` of each id in `bags`.
    fn pool(
        &self,
        heads: &mut Heads,
        numbers: &[u32],
        rows: &mut RowBuffers,
        bags: Bags<'_>,
        mut out: ArrayViewMut2<'_, f32>,
    ) -> Result<()> {
        let (
            Self {
                state,
                table,
                storage,
                ..
            },
            RowBuffers {
                addresses,
                initial,
                floats,
            },
        ) = (*self, rows);
        let format = &storage.setup.format;
        let mut found = storage
            .at(&state.lease)
            .find(heads, format.weights, addresses)?;

        let missing = found.missing();
        if !missing.is_empty() && (self.has_initial_rows || state.placement != Placement::WHOLE) {
            room::resize(
                initial,
                if self.has_initial_rows {
                    missing.len() * format.weights
                } else {
                    0
                },
                WHAT,
            )?;
            room::resize(floats, format.dim, WHAT)?;
            let mut initial = initial.chunks_exact_mut(format.weights);
            dispatch(
                Arch::new(),
                #[inline(always)]
                || {
                    for position in missing.iter().map(|&position| position as usize) {
                        let id = heads.ids()[position];
                        if let Some(row) = state.fetched_row(table, id)? {
                            found.set(position, row);
                        } else if let Some(row) = initial.next() {
                            table.initial_row(&storage.setup, id, floats);
                            format.precision.store(floats, table.0.noise, row);
                            found.set(position, row);
                        }
                    }
                    Ok::<_, Error>(())
                },
            )?;
        }
        format.dispatch(
            Arch::new(),
            Pooling {
                format,
                found,
                numbers,
                bags,
                out: out.view_mut(),
            },
        );
        Ok(())
    }
}

/// Allocates an array with the shape of `features`, and lets `work` fill it.
pub(in crate::embedding) fn into_new_array(
    features: Features<'_>,
    work: impl FnOnce(ArrayViewMut2<'_, f32>) -> Result<()>,
) -> Result<Array2<f32>> {
    let (rows, width) = features.shape;
    let values = rows
        .checked_mul(width)
        .and_then(|len| bytemuck::try_zeroed_vec(len).ok());
    let values =
        values.ok_or_else(|| Error::out_of_memory(&format!("{rows} rows of {width} weights")))?;
    let mut out = Array2::from_shape_vec(features.shape, values)?;
    work(out.view_mut()).map(|()| out)
}

/// Lets `work` fill `out`. If the rows of `out` are not contiguous, `work` fills a temporary array,
/// which is then copied.
pub(in crate::embedding) fn into_array(
    features: Features<'_>,
    mut out: ArrayViewMut2<'_, f32>,
    work: impl FnOnce(ArrayViewMut2<'_, f32>) -> Result<()>,
) -> Result<()> {
    features.check_shape("output", out.dim())?;
    if out.strides()[1] == 1 {
        return work(out);
    }
    into_new_array(features, work).map(|rows| out.assign(&rows))
}
