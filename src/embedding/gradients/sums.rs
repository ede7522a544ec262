//! Sums each id's gradients before a step, so that the caller can read or change the sums.

use std::fmt;
use std::sync::Arc;

use pulp::{Arch, Simd};

use super::held::Gradients;
use crate::embedding::commit::Commit;
use crate::embedding::row::Kernel;
use crate::embedding::state::State;
use crate::embedding::step::{Gathered, Input, Inputs};
use crate::embedding::store::EmbeddingStore;
use crate::embedding::table::Table;
use crate::embedding::versions::Heads;
use crate::error::{Error, Result};
use crate::rows::kernel::all_finite;
use crate::rows::room;

const WHAT: &str = "the sums of some gradients";

/// The distinct ids of some [`Gradients`] that have been summed. Each id's sum has the same bits
/// that a step would compute.
///
/// ```
/// use tensorhold::embedding::{EmbeddingStore, Init, Optimizer, TableConfig};
/// use tensorhold::ndarray::array;
///
/// let store = EmbeddingStore::new(1);
/// let items = store.add_table("items", TableConfig::new(2).init(Init::Zeros).optimizer(Optimizer::sgd(1)))?;
/// let mut writer = store.writer(0);
/// writer.push(&items, &[7, 7], array![[3.0, 0.0], [0.0, 4.0]].view())?;
///
/// // Clips the norm of the whole gradient to 1.
/// let (sums, mut values) = store.sum_gradients(&[writer.take_gradients()], |_| true)?;
/// let norm = values.iter().map(|value| value * value).sum::<f32>().sqrt();
/// values.iter_mut().for_each(|value| *value /= norm.max(1.0));
/// store.next_step().with_gradients([sums.with_values(&values)?]).take()?;
///
/// assert_eq!(store.snapshot().lookup(&items, &[7])?, array![[-0.6, -0.8]]);
/// # Ok::<(), tensorhold::Error>(())
/// ```
pub struct GradientSums {
    key: u64,
    timeline: u64,
    tables: Vec<Summed>,
}

/// The distinct ids of one table.
struct Summed {
    table: Table,
    heads: Heads,
    /// How often each id was pushed.
    counts: Vec<u32>,
    /// The total number of ids that were pushed, including repeats.
    given: usize,
}

impl EmbeddingStore {
    /// Sums each id's `gradients`, in the tables for which `keeps` returns true. Returns the ids,
    /// and a flat vector with a row of sums for each id, in the order of
    /// [`ids`](GradientSums::ids).
    ///
    /// **Progress:** lock-free.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for gradients of another store, or [`Error::Exhausted`].
    pub fn sum_gradients(
        &self,
        gradients: &[Gradients],
        keeps: impl Fn(&Table) -> bool,
    ) -> Result<(GradientSums, Vec<f32>)> {
        let state = self.snapshot().0;
        GradientSums::of(
            &state,
            &Gradients::commits(gradients, &state.lease)?,
            keeps,
            |_| true,
        )
    }
}

impl GradientSums {
    /// Sums the gradients in `commits`, for the tables that `keeps` accepts and the ids that
    /// `holds` accepts.
    pub(in crate::embedding) fn of(
        state: &State,
        commits: &[Arc<Commit>],
        keeps: impl Fn(&Table) -> bool,
        holds: impl Fn(u64) -> bool + Copy,
    ) -> Result<(Self, Vec<f32>)> {
        let inputs = Inputs::new(commits.iter().map(|commit| &**commit));
        let (mut tables, mut values, mut gathered) = (Vec::new(), Vec::new(), Gathered::default());
        let states = inputs
            .tables()
            .into_iter()
            .filter_map(|number| state.tables.get(number));
        for state in states.filter(|state| keeps(&state.table)) {
            let (input, dim) = (inputs.of(state.table.0.number), state.table.dim());
            let needs_no_filter = input
                .sources
                .iter()
                .all(|source| source.ids().iter().all(|&id| holds(id)));
            gathered.gather(input.sources, 0, 1, (!needs_no_filter).then_some(holds))?;
            let (start, len) = (values.len(), gathered.heads.len());
            // The extra row at the end is scratch space.
            room::reserve(&mut values, (len + 1) * dim, WHAT)?;
            values.resize(start + (len + 1) * dim, 0.0);
            let summing = Summing {
                gathered: &gathered,
                input,
                dim,
                values: &mut values[start..],
            };
            state.setup().format.dispatch(Arch::new(), summing);
            values.truncate(start + len * dim);

            let mut counts = Vec::new();
            room::extend(
                &mut counts,
                (0..len).map(|position| gathered.lists.occurrences(input.sources, position)),
                WHAT,
            )?;
            tables.push(Summed {
                table: state.table.clone(),
                heads: std::mem::take(&mut gathered.heads),
                counts,
                given: input.given(),
            });
        }
        let (key, timeline) = (
            commits.first().map_or(0, |commit| commit.key),
            state.lease.timeline(),
        );
        Ok((
            Self {
                key,
                timeline,
                tables,
            },
            values,
        ))
    }

    /// Each table that has any gradient, with its distinct ids.
    pub fn ids(&self) -> impl ExactSizeIterator<Item = (&Table, &[u64])> {
        self.tables
            .iter()
            .map(|summed| (&summed.table, summed.heads.ids()))
    }

    /// Gradients that give each id these `values` in place of its sums. Admission still counts each
    /// id as often as it was pushed.
    ///
    /// # Errors
    ///
    /// [`Error::NotFiniteEmbedding`] for a NaN or an infinity, [`Error::Invalid`] for another
    /// number of values, or [`Error::Exhausted`].
    pub fn with_values(&self, mut values: &[f32]) -> Result<Gradients> {
        let len: usize = self.ids().map(|(table, ids)| table.dim() * ids.len()).sum();
        if values.len() != len {
            return Err(Error::invalid(
                "gradients",
                format!("expected {len} values, got {}", values.len()),
            ));
        }
        let mut commit = Commit::new(self.key);
        for Summed {
            table,
            heads,
            counts,
            given,
        } in &self.tables
        {
            let (mut push, len) = (table.0.spares.take(), heads.len() * table.dim());
            push.heads.copy_from(heads, 0..heads.len())?;
            room::resize(&mut push.counts, counts.len(), WHAT)?;
            push.counts.copy_from_slice(counts);
            push.numbers.clear();
            push.group_as_sums();
            push.given = *given;
            let copy = push.values.resize(len, WHAT)?;
            copy.copy_from_slice(values.split_off(..len).expect("they have been counted"));
            if !all_finite(copy) {
                let row = copy
                    .chunks_exact(table.dim())
                    .position(|row| !all_finite(row));
                return Err(table.not_finite(
                    "gradient",
                    row.map(|row| heads.ids()[row]),
                    Some(self.key),
                ));
            }
            commit.pushes.0.push((table.clone(), push));
        }
        Ok(Gradients {
            commit: commit.into(),
            timeline: self.timeline,
        })
    }
}

/// The kernel that sums each id's gradients into `values`.
struct Summing<'a> {
    gathered: &'a Gathered,
    input: Input<'a>,
    dim: usize,
    /// A row for each id, and one more as scratch space.
    values: &'a mut [f32],
}

impl Kernel for Summing<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd, const DIM: usize>(self, simd: S) {
        let (sums, total) = self
            .values
            .split_at_mut(self.gathered.heads.len() * self.dim);
        for (position, sum) in sums.chunks_exact_mut(self.dim).enumerate() {
            self.gathered
                .lists
                .sum(simd, self.input.sources, position, sum, total);
        }
    }
}

impl fmt::Debug for GradientSums {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map()
            .entries(self.ids().map(|(table, ids)| (table.name(), ids.len())))
            .finish()
    }
}
