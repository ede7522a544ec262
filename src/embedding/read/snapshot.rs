//! All of a store's tables at one step.

use std::fmt;

use ndarray::{Array2, ArrayViewMut2};

use super::lookup::{Reading, into_array, into_new_array};
use crate::embedding::bags::Bags;
use crate::embedding::config::TableConfig;
use crate::embedding::features::Features;
use crate::embedding::state::{State, TableStats};
use crate::embedding::table::Table;
use crate::embedding::threads::Team;
use crate::error::{Error, Result};
use crate::holder::Snapshot;
use crate::sync::Arc;

/// All of a [store](crate::embedding::EmbeddingStore)'s tables at one step. It never changes, and
/// it may outlive the store.
///
/// An id with no row reads as zeros, and [`found`](Self::found) tells which have one. A table that
/// was added later is empty, and reading one that had been dropped is an [`Error::NotFound`].
///
/// A snapshot of a [sharded](crate::embedding::EmbeddingStore::sharded) store counts, lists and
/// exports only its rank's rows. Unless another rank's id was fetched first, reading it is an
/// [`Error::NotFetched`], and [`contains`](Self::contains) is false.
///
/// **Progress:** taking, cloning and reading one are lock-free.
/// **Memory:** it keeps at most one old version of each row that is updated while it lives.
#[derive(Clone)]
pub struct StoreSnapshot(pub(in crate::embedding) Arc<State>);

impl StoreSnapshot {
    /// The number of steps that the store had taken when the snapshot was made.
    pub fn step(&self) -> u64 {
        self.0.step().get()
    }

    /// A row for each of `ids`.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a table of another store, or [`Error::Exhausted`].
    pub fn lookup(&self, table: &Table, ids: &[u64]) -> Result<Array2<f32>> {
        self.pool(table, &Bags::singletons(ids))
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
        self.pool_into(table, &Bags::singletons(ids), out)
    }

    /// A row for each of `bags`.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a table of another store, or [`Error::Exhausted`].
    pub fn pool(&self, table: &Table, bags: &Bags<'_>) -> Result<Array2<f32>> {
        self.pool_many(&[(table, bags)])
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
        self.pool_many_into(&[(table, bags)], out)
    }

    /// Pools many `features` at once, as [a writer does](crate::embedding::StoreWriter::pool_many),
    /// but always on this thread.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for no feature, unequal numbers of bags or a table of another store, or
    /// [`Error::Exhausted`].
    pub fn pool_many(&self, features: &[(&Table, &Bags<'_>)]) -> Result<Array2<f32>> {
        let features = Features::new(features, &self.0)?;
        into_new_array(features, |out| self.read(features, out))
    }

    /// Like [`pool_many`](Self::pool_many), into your array.
    ///
    /// # Errors
    ///
    /// Also [`Error::Invalid`] if `out` has another shape.
    pub fn pool_many_into(
        &self,
        features: &[(&Table, &Bags<'_>)],
        out: ArrayViewMut2<'_, f32>,
    ) -> Result<()> {
        let features = Features::new(features, &self.0)?;
        into_array(features, out, |out| self.read(features, out))
    }

    /// The number of ids that have a row. A table of another store has none here.
    pub fn len(&self, table: &Table) -> usize {
        self.stats(table).rows
    }

    /// Whether `id` has a row. In a table of another store it has none here, and nor has another
    /// rank's id that was not fetched.
    pub fn contains(&self, table: &Table, id: u64) -> bool {
        self.0
            .of(table)
            .is_some_and(|state| match self.0.placement.holds(id) {
                true => state.storage.at(&self.0.lease).contains(id),
                false => self
                    .0
                    .fetched(table)
                    .and_then(|fetched| fetched.get(id)?)
                    .is_some(),
            })
    }

    /// Whether each of `ids` has a row, and so which ones a read gives zeros for.
    ///
    /// # Errors
    ///
    /// Those of [`lookup`](Self::lookup).
    pub fn found(&self, table: &Table, ids: &[u64]) -> Result<Vec<bool>> {
        self.0.check(table)?;
        Reading::found(&self.0, table, ids)
    }

    /// The settings that the table had been given. A follower reports its trainer's settings.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a table of another store.
    pub fn config(&self, table: &Table) -> Result<TableConfig> {
        self.0.check(table)?;
        Ok(self.0.setup(table).config.clone())
    }

    /// The rank that holds `id`, in every table. It is 0 unless the store is sharded.
    pub fn rank_of(&self, id: u64) -> usize {
        self.0.placement.rank_of(id)
    }

    /// The table's counts. Those of a table of another store are zeros.
    pub fn stats(&self, table: &Table) -> TableStats {
        self.0
            .of(table)
            .map(|state| state.progress.stats)
            .unwrap_or_default()
    }

    /// The ids that have a row, in ascending order.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a table of another store, or [`Error::Exhausted`].
    pub fn ids(&self, table: &Table) -> Result<Vec<u64>> {
        self.0.check(table)?;
        let mut ids = Vec::new();
        let refused = |_| Error::out_of_memory(&format!("the ids of table `{}`", table.name()));
        ids.try_reserve_exact(self.len(table)).map_err(refused)?;
        self.0.rows(table).for_each_id(|id| {
            ids.push(id);
            Ok(())
        })?;
        ids.sort_unstable();
        Ok(ids)
    }

    /// The [`ids`](Self::ids) and their rows.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a table of another store, or [`Error::Exhausted`].
    pub fn export(&self, table: &Table) -> Result<(Vec<u64>, Array2<f32>)> {
        let ids = self.ids(table)?;
        let rows = self.lookup(table, &ids)?;
        Ok((ids, rows))
    }

    /// The tables, in the order that they were added. A follower has them in the order that it
    /// first met their names.
    pub fn tables(&self) -> impl ExactSizeIterator<Item = &Table> {
        self.0.tables.iter().map(|state| &state.table)
    }

    /// The dense weights of the latest [`step_with`](crate::embedding::EmbeddingStore::step_with)
    /// up to this step.
    pub fn dense(&self) -> Option<&Snapshot> {
        self.0.dense.as_ref()
    }

    fn read(&self, features: Features<'_>, out: ArrayViewMut2<'_, f32>) -> Result<()> {
        let jobs = features.jobs(Team::ALONE, out, ArrayViewMut2::split_at);
        Reading::prefetch(&self.0, &jobs);
        jobs.into_iter()
            .try_for_each(|job| Reading::for_a_snapshot(&self.0, job))
    }
}

impl fmt::Debug for StoreSnapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = Vec::from_iter(self.tables().map(|table| (table.name(), self.len(table))));
        let mut snapshot = f.debug_struct("StoreSnapshot");
        snapshot
            .field("step", &self.step())
            .field("rows", &rows)
            .finish()
    }
}
