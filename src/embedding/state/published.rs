//! One published state of a store: a lease on a step, and the tables as of that step.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::fetched::Fetched;
use super::rows::Rows;
use super::tables::{TableState, Tables};
#[cfg(feature = "checkpoint")]
use crate::checkpoint::fs::draft::random_id;
use crate::embedding::config::Setup;
use crate::embedding::placement::Placement;
use crate::embedding::table::{Storage, Table};
use crate::embedding::versions::{Lease, Step};
use crate::error::{Error, Result};
use crate::holder::Snapshot;
use crate::tensor::TensorId;

/// A save that this store wrote or was restored from, so that a delta can be based on it.
#[derive(Clone)]
#[cfg_attr(not(feature = "checkpoint"), expect(dead_code))]
pub(in crate::embedding) struct Base {
    /// The save's id.
    pub(in crate::embedding) id: u64,
    /// The number that the next table would have got at the time of the save. The save has every
    /// table with a lower number that had not been dropped by then.
    pub(in crate::embedding) tables: usize,
    /// The value of [`Tables::changes`] at the time of the save.
    pub(in crate::embedding) changes: u64,
    /// The names and ids of the saved dense tensors. They show whether the dense weights have
    /// changed since, without keeping them alive.
    pub(in crate::embedding) dense: Option<Vec<(String, TensorId)>>,
}

#[cfg(feature = "checkpoint")]
impl Base {
    pub(in crate::embedding) fn new(id: u64, state: &State) -> Self {
        let ids = |dense: &Snapshot| {
            dense
                .iter()
                .map(|(name, tensor)| (name.into(), tensor.id()))
                .collect()
        };
        Self {
            id,
            tables: state.tables.end(),
            changes: state.tables.changes,
            dense: state.dense.as_ref().map(ids),
        }
    }
}

/// The save that a state was read from, or that training resumed from.
#[cfg_attr(not(feature = "checkpoint"), expect(dead_code))]
pub(in crate::embedding) struct Origin {
    pub(in crate::embedding) base: Base,
    pub(in crate::embedding) step: Step,
    pub(in crate::embedding) metadata: BTreeMap<String, String>,
}

/// Distinguishes a store's saves from those of other stores.
#[cfg(feature = "checkpoint")]
#[derive(Clone, Copy)]
pub(in crate::embedding) struct Identity {
    /// A random id of the training run, which a restored store inherits.
    pub(in crate::embedding) run: u64,
    /// A random id of this store, which a restored store does not inherit.
    pub(in crate::embedding) saver: u64,
}

/// Everything that a snapshot reads. A state never changes once it is published.
#[derive(Clone)]
pub(in crate::embedding) struct State {
    /// The lease on the state's step, which keeps that step's rows from being reused.
    pub(in crate::embedding) lease: Lease,
    pub(in crate::embedding) tables: Tables,
    /// The dense weights that were last attached to a step.
    pub(in crate::embedding) dense: Option<Snapshot>,
    pub(in crate::embedding) seed: u64,
    #[cfg(feature = "checkpoint")]
    pub(in crate::embedding) identity: Identity,
    pub(in crate::embedding) origin: Option<Arc<Origin>>,
    /// Whether this is the state of a follower. A follower's rows have no optimiser state, and its
    /// leases are numbered by the saves that it has applied, not by the trainer's steps.
    pub(in crate::embedding) is_followed: bool,
    pub(in crate::embedding) placement: Placement,
    /// The rows that the last fetch brought from other ranks, by table number. The next step clears
    /// them.
    pub(in crate::embedding) fetched: Option<Arc<BTreeMap<usize, Fetched>>>,
}

impl State {
    pub(in crate::embedding) fn empty(lease: Lease, seed: u64) -> Self {
        Self {
            lease,
            tables: Tables::default(),
            dense: None,
            seed,
            #[cfg(feature = "checkpoint")]
            identity: Identity {
                run: random_id(),
                saver: random_id(),
            },
            origin: None,
            is_followed: false,
            placement: Placement::WHOLE,
            fetched: None,
        }
    }

    /// The step that users see. For a follower, it is the trainer's step as of the save that was
    /// last applied.
    pub(in crate::embedding) fn step(&self) -> Step {
        let followed = self.origin.as_ref().filter(|_| self.is_followed);
        followed.map_or(self.lease.step(), |origin| origin.step)
    }

    /// Returns an error for a table of another store, or one that has been dropped. A table that
    /// was added after this state passes, and reads as empty.
    #[inline]
    pub(in crate::embedding) fn check(&self, table: &Table) -> Result<()> {
        table.check(&self.lease)?;
        match self.tables.get(table.0.number) {
            None if table.0.number < self.tables.end() => Err(Error::no_such_table(table.name())),
            _ => Ok(()),
        }
    }

    /// Returns the state of `table`. Fails as [`check`](Self::check) does, and also for a table
    /// that was added after this state.
    pub(in crate::embedding) fn find(&self, table: &Table) -> Result<&TableState> {
        table.check(&self.lease)?;
        let found = self.tables.get(table.0.number);
        found.ok_or_else(|| Error::no_such_table(table.name()))
    }

    /// Like [`find`](Self::find), with `None` in place of an error.
    pub(in crate::embedding) fn of(&self, table: &Table) -> Option<&TableState> {
        table
            .check(&self.lease)
            .ok()
            .and(self.tables.get(table.0.number))
    }

    /// The settings and the rows of a `table` of this store. A table that was added after this
    /// state has no rows.
    #[inline]
    pub(in crate::embedding) fn storage<'a>(&'a self, table: &'a Table) -> &'a Storage {
        self.tables
            .get(table.0.number)
            .map_or(&table.0.blank, |state| &state.storage)
    }

    #[inline(always)]
    pub(in crate::embedding) fn rows<'a>(&'a self, table: &'a Table) -> Rows<'a> {
        self.storage(table).at(&self.lease)
    }

    /// The settings for the next step of a `table` of this store.
    pub(in crate::embedding) fn setup<'a>(&'a self, table: &'a Table) -> &'a Setup {
        let state = self.tables.get(table.0.number);
        state.map_or(&table.0.blank.setup, TableState::setup)
    }

    pub(in crate::embedding) fn fetched(&self, table: &Table) -> Option<&Fetched> {
        self.fetched.as_ref()?.get(&table.0.number)
    }

    /// For an `id` that has no row on this rank, returns the weights that were fetched from its
    /// owner, if it has a row there. Fails if the id belongs to another rank and was not fetched.
    #[inline(always)]
    pub(in crate::embedding) fn fetched_row(
        &self,
        table: &Table,
        id: u64,
    ) -> Result<Option<&[u32]>> {
        if self.placement.holds(id) {
            return Ok(None);
        }
        let row = self.fetched(table).and_then(|fetched| fetched.get(id));
        row.ok_or_else(|| self.not_fetched(table, id))
    }

    /// The error for reading another rank's `id` that was not fetched.
    fn not_fetched(&self, table: &Table, id: u64) -> Error {
        Error::NotFetched {
            table_name: table.name().into(),
            id,
            owner: self.placement.rank_of(id),
        }
    }

    pub(in crate::embedding) fn table(&self, name: &str) -> Option<&Table> {
        self.tables
            .iter()
            .map(|state| &state.table)
            .find(|table| table.name() == name)
    }
}
