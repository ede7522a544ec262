//! One logical worker's reads and gradients.

use std::fmt;
use std::sync::Arc;

use ndarray::{Array2, ArrayView2, ArrayViewMut2};
use pulp::Arch;

use super::batch::{Batch, Commit, List};
use super::pending::Pending;
use crate::embedding::bags::Bags;
use crate::embedding::placement::Placement;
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
/// In a store that [spans](crate::embedding::EmbeddingStore::sharded) several ranks, reading another rank's id is an
/// [`Error::Invalid`] unless it was fetched first, and any refused call fails the next step on all ranks.
///
/// **Progress:** every method is lock-free.
/// **Memory:** until it is committed or dropped, it keeps what a snapshot of its step would.
#[must_use = "a writer does nothing until it is committed"]
pub struct StoreWriter {
    key: u64,
    snapshot: StoreSnapshot,
    pending: Arc<Pending>,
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
        pending: Arc<Pending>,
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
        self.read(table, |lookup| lookup.rows(ids))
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
        self.read(table, |lookup| lookup.rows_into(ids, out))
    }

    /// A row for each of `bags`.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a table of another store, or [`Error::Exhausted`].
    pub fn pool(&self, table: &Table, bags: &Bags<'_>) -> Result<Array2<f32>> {
        self.read(table, |lookup| lookup.pooled(bags))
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
        self.read(table, |lookup| lookup.pooled_into(bags, out))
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
        self.write(|writer| {
            table.check_shape("gradients", gradients.dim(), ids.len())?;
            let list = writer.list(table, Kind::Gradient, ids.len(), gradients, |row| {
                Some(ids[row])
            })?;
            list.add_each(ids).map_err(|_| out_of_memory(table))
        })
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
        self.write(|writer| {
            table.check_shape("gradients", gradients.dim(), bags.len())?;
            let first_id = |bag| bags.ids[bags.positions(bag)].first().copied();
            let list = writer.list(table, Kind::Gradient, bags.ids.len(), gradients, first_id)?;
            list.add_pooled(bags, table.dim())
                .map_err(|_| out_of_memory(table))
        })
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
        self.write(|writer| {
            table.check_shape("rows", rows.dim(), ids.len())?;
            let list = writer.list(table, Kind::Edit, ids.len(), rows, |row| Some(ids[row]))?;
            list.add_each(ids).map_err(|_| out_of_memory(table))
        })
    }

    /// Makes the table forget `ids`: their rows, or their counts if they are waiting. An id that it does
    /// not know is no error. The order is as for [`assign`](Self::assign).
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a table of another store, or [`Error::Exhausted`].
    pub fn remove(&mut self, table: &Table, ids: &[u64]) -> Result<()> {
        self.write(|writer| {
            let no_rows = Array2::zeros((0, table.dim()));
            let list = writer.list(table, Kind::Edit, ids.len(), no_rows.view(), |_| None)?;
            list.add_removals(ids).map_err(|_| out_of_memory(table))
        })
    }

    /// Hands all its calls, for all tables at once, to the next step that begins.
    ///
    /// **Linearizes** at the compare-and-swap that adds it to the pending commits.
    ///
    /// # Errors
    ///
    /// None at present: each call was checked when it was made.
    pub fn commit(self) -> Result<()> {
        drop(self.snapshot);
        if !self.batches.is_empty() {
            self.pending.push(Commit::new(self.key, self.batches));
        }
        Ok(())
    }

    fn read<R>(&self, table: &Table, read: impl FnOnce(Lookup<'_>) -> Result<R>) -> Result<R> {
        let lookup = Lookup::new(&self.snapshot.0, table, Unknown::InitialRow);
        lookup
            .and_then(read)
            .inspect_err(|error| self.tell_other_ranks(error))
    }

    fn write(&mut self, write: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        write(self).inspect_err(|error| self.tell_other_ranks(error))
    }

    /// Makes the next step fail, whether or not this writer commits.
    #[cold]
    fn tell_other_ranks(&self, error: &Error) {
        if self.snapshot.0.placement != Placement::WHOLE {
            let refusal = Some(error.to_string());
            self.pending.push(Commit {
                refusal,
                ..Commit::new(self.key, Vec::new())
            });
        }
    }

    /// The list to which so many `ids` are to be added, with a checked copy of their `rows` staged in it.
    ///
    /// It checks the copy and not the original, which may be a buffer that another language is refilling.
    fn list(
        &mut self,
        table: &Table,
        kind: Kind,
        ids: usize,
        rows: ArrayView2<'_, f32>,
        id_of: impl Fn(usize) -> Option<u64>,
    ) -> Result<&mut List> {
        table.check(&self.snapshot.0.lease)?;
        if self.batches.len() <= table.0.number {
            self.batches.resize_with(table.0.number + 1, Batch::default);
        }
        let Batch {
            edits, gradients, ..
        } = &mut self.batches[table.0.number];
        let (list, what, precision) = match kind {
            Kind::Gradient => (gradients, "gradient", Precision::F32),
            Kind::Edit => {
                let edits = Arc::get_mut(edits).expect("they are shared only after the commit");
                (edits, "assigned row", table.0.format.precision)
            }
        };
        if !list.has_room(ids, rows.nrows()) {
            let reason = "a writer takes fewer than 2^32 of them; commit sooner";
            return Err(Error::invalid("number of ids or bags", reason).about_table(table.name()));
        }
        let copy = list.stage(rows).map_err(|_| out_of_memory(table))?;
        let holds_all = dispatch(
            Arch::new(),
            #[inline(always)]
            || precision.holds(copy),
        );
        if !holds_all
            && let Some(row) = copy
                .chunks_exact(table.dim())
                .position(|row| !precision.holds(row))
        {
            return Err(table.not_finite(what, id_of(row), Some(self.key)));
        }
        Ok(list)
    }
}

fn out_of_memory(table: &Table) -> Error {
    Error::out_of_memory(&format!("a writer's changes to table `{}`", table.name()))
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
