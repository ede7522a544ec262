//! One logical worker's reads and gradients.

use std::{fmt, iter};

use ndarray::{Array2, ArrayView2, ArrayViewMut2};
use pulp::Arch;

use super::batch::{Batch, Commit, List, Source};
use super::pending::Pending;
use crate::embedding::bags::Bags;
use crate::embedding::read::{Lookup, StoreSnapshot, Unknown};
use crate::embedding::row::Precision;
use crate::embedding::table::Table;
use crate::error::{Error, Result};
use crate::rows::kernel::dispatch;

/// One logical worker's part of a step: it reads rows, and collects gradients until its
/// [`commit`](Self::commit). Dropping it discards them.
///
/// It reads the step that it was opened on, and not its own calls. An id with no row reads as the row
/// that it will start with. A call that is refused leaves the earlier ones as they were. For each table
/// it takes fewer than 2³² pushed ids, and as many assigned or removed.
///
/// **Progress:** every method is lock-free.
/// **Memory:** until it is committed or dropped, it keeps what a snapshot of its step would.
#[must_use = "a writer does nothing until it is committed"]
pub struct StoreWriter {
    key: u64,
    snapshot: StoreSnapshot,
    pending: std::sync::Arc<Pending>,
    batches: Vec<Batch>,
}

/// Which of a batch's lists a call adds to.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Gradient,
    Edit,
}

impl StoreWriter {
    pub(in crate::embedding) fn new(
        key: u64,
        snapshot: StoreSnapshot,
        pending: std::sync::Arc<Pending>,
    ) -> Self {
        let batches = Vec::new();
        Self {
            key,
            snapshot,
            pending,
            batches,
        }
    }

    /// The step that it reads, with that step's dense weights.
    pub fn snapshot(&self) -> &StoreSnapshot {
        &self.snapshot
    }

    /// A row for each of `ids`.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a table of another store, or [`Error::Exhausted`].
    pub fn lookup(&self, table: &Table, ids: &[u64]) -> Result<Array2<f32>> {
        self.reading(table)?.rows(ids)
    }

    /// Like [`lookup`](Self::lookup), into your array.
    ///
    /// # Errors
    ///
    /// Also [`Error::Invalid`] if `out` has another shape.
    pub fn lookup_into(
        &self,
        table: &Table,
        ids: &[u64],
        out: ArrayViewMut2<'_, f32>,
    ) -> Result<()> {
        self.reading(table)?.rows_into(ids, out)
    }

    /// A row for each of `bags`.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a table of another store, or [`Error::Exhausted`].
    pub fn pool(&self, table: &Table, bags: &Bags<'_>) -> Result<Array2<f32>> {
        self.reading(table)?.pooled(bags)
    }

    /// Like [`pool`](Self::pool), into your array.
    ///
    /// # Errors
    ///
    /// Also [`Error::Invalid`] if `out` has another shape.
    pub fn pool_into(
        &self,
        table: &Table,
        bags: &Bags<'_>,
        out: ArrayViewMut2<'_, f32>,
    ) -> Result<()> {
        self.reading(table)?.pooled_into(bags, out)
    }

    /// Adds a row of `gradients` to the gradient of each of `ids`, which may repeat.
    ///
    /// # Errors
    ///
    /// [`Error::NotFiniteEmbedding`] for a NaN or an infinity, [`Error::Invalid`] for another shape or a
    /// table of another store, or [`Error::Exhausted`].
    pub fn push(
        &mut self,
        table: &Table,
        ids: &[u64],
        gradients: ArrayView2<'_, f32>,
    ) -> Result<()> {
        self.add_row_for_each(table, Kind::Gradient, ids, gradients)
    }

    /// Adds the gradients that follow from those of [`pool`](Self::pool)'s result, a row for each bag.
    ///
    /// # Errors
    ///
    /// As for [`push`](Self::push).
    pub fn push_pooled(
        &mut self,
        table: &Table,
        bags: &Bags<'_>,
        gradients: ArrayView2<'_, f32>,
    ) -> Result<()> {
        table.check_shape("gradients", gradients.dim(), bags.len())?;
        let first_id = |bag| bags.ids[bags.positions(bag)].first().copied();
        let average = |bag, row: &mut [f32]| bags.average(bag, row);
        let (list, first) = self.add_rows(
            table,
            Kind::Gradient,
            gradients,
            bags.ids.len(),
            first_id,
            average,
        )?;
        for (bag, row) in (0..bags.len()).zip(first..) {
            let positions = bags.positions(bag);
            let ids = bags.ids[positions.clone()].iter().zip(positions);
            list.add(ids.map(|(&id, position)| {
                (
                    id,
                    Source {
                        row,
                        weight: bags.weight(position),
                    },
                )
            }));
        }
        Ok(())
    }

    /// Gives each of `ids` a row of `rows`, such as a pretrained vector, and a fresh optimiser state. The
    /// id does not wait to be admitted.
    ///
    /// A step applies assignments and removals before its gradients, by key and then in the order of
    /// the calls, so the last one for an id counts.
    ///
    /// # Errors
    ///
    /// As for [`push`](Self::push). A number that the table's element type cannot hold counts as infinite.
    pub fn assign(&mut self, table: &Table, ids: &[u64], rows: ArrayView2<'_, f32>) -> Result<()> {
        self.add_row_for_each(table, Kind::Edit, ids, rows)
    }

    /// Makes the table forget `ids`: their rows, or their counts if they are waiting. An id that it does
    /// not know is no error. The order is as for [`assign`](Self::assign).
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a table of another store, or [`Error::Exhausted`].
    pub fn remove(&mut self, table: &Table, ids: &[u64]) -> Result<()> {
        let none = Array2::zeros((0, table.dim()));
        let (list, _) = self.add_rows(
            table,
            Kind::Edit,
            none.view(),
            ids.len(),
            |_| None,
            |_, _| (),
        )?;
        let removal = Source {
            row: Source::REMOVAL,
            weight: 1.0,
        };
        list.add(ids.iter().copied().zip(iter::repeat(removal)));
        Ok(())
    }

    /// Hands all its calls, for all tables at once, to the next step that begins.
    ///
    /// **Linearizes** at the compare-and-swap that adds it to the pending commits.
    ///
    /// # Errors
    ///
    /// [`Error::Exhausted`], and its calls are discarded.
    pub fn commit(self) -> Result<()> {
        drop(self.snapshot);
        if !self.batches.is_empty() {
            let commit = Commit::new(self.key, self.batches);
            self.pending
                .push(commit.map_err(|_| Error::out_of_memory("a commit"))?);
        }
        Ok(())
    }

    fn reading<'a>(&'a self, table: &'a Table) -> Result<Lookup<'a>> {
        Lookup::new(&self.snapshot.0.lease, table, Unknown::InitialRow)
    }

    fn add_row_for_each(
        &mut self,
        table: &Table,
        kind: Kind,
        ids: &[u64],
        rows: ArrayView2<'_, f32>,
    ) -> Result<()> {
        let what = if kind == Kind::Edit {
            "rows"
        } else {
            "gradients"
        };
        table.check_shape(what, rows.dim(), ids.len())?;
        let (list, first) = self.add_rows(
            table,
            kind,
            rows,
            ids.len(),
            |row| Some(ids[row]),
            |_, _| (),
        )?;
        list.add(
            ids.iter()
                .zip(first..)
                .map(|(&id, row)| (id, Source { row, weight: 1.0 })),
        );
        Ok(())
    }

    /// Checks `rows`, copies them into a list and has each copy `adjust`ed. Returns the list, with room
    /// for so many `occurrences`, and the first row's number there.
    fn add_rows(
        &mut self,
        table: &Table,
        kind: Kind,
        rows: ArrayView2<'_, f32>,
        occurrences: usize,
        id_of: impl Fn(usize) -> Option<u64>,
        adjust: impl Fn(usize, &mut [f32]),
    ) -> Result<(&mut List, u32)> {
        table.check(&self.snapshot.0.lease)?;
        let (number, dim) = (table.0.number, table.dim());
        if self.batches.len() <= number {
            self.batches.resize_with(number + 1, Batch::default);
        }
        let (list, what, precision) = match kind {
            Kind::Gradient => (
                &mut self.batches[number].gradients,
                "gradient",
                Precision::F32,
            ),
            Kind::Edit => (
                &mut self.batches[number].edits,
                "assigned row",
                table.0.format.precision,
            ),
        };
        let first = list.values().len() / dim;
        if (first + rows.nrows()).max(list.len() + occurrences) > List::LIMIT {
            let reason = format!(
                "one writer takes at most {} of them; commit sooner",
                List::LIMIT
            );
            return Err(Error::invalid("number of ids or bags", reason).about_table(table.name()));
        }

        let refused =
            |_| Error::out_of_memory(&format!("{occurrences} ids of table `{}`", table.name()));
        let copy = list.add_rows(rows, occurrences).map_err(refused)?;
        if !dispatch(
            Arch::new(),
            #[inline(always)]
            || precision.holds(copy),
        ) {
            let row = copy.chunks(dim).position(|row| !precision.holds(row));
            list.remove_values(rows.len());
            return Err(table.not_finite(what, row.and_then(id_of), Some(self.key)));
        }
        copy.chunks_mut(dim)
            .enumerate()
            .for_each(|(row, values)| adjust(row, values));
        Ok((list, first as u32))
    }
}

impl fmt::Debug for StoreWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut writer = f.debug_struct("StoreWriter");
        writer
            .field("key", &self.key)
            .field("step", &self.snapshot.step())
            .finish_non_exhaustive()
    }
}
