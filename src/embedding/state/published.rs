//! One published state.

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
    pub(in crate::embedding) id: u64,
    /// The save has the tables below this number that the store had after so many `changes` to its tables.
    pub(in crate::embedding) tables: usize,
    pub(in crate::embedding) changes: u64,
    /// Tells whether the dense weights have changed, and does not keep them alive.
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

/// The save that a state was read from, or has been trained on from.
#[cfg_attr(not(feature = "checkpoint"), expect(dead_code))]
pub(in crate::embedding) struct Origin {
    pub(in crate::embedding) base: Base,
    pub(in crate::embedding) step: Step,
    pub(in crate::embedding) metadata: BTreeMap<String, String>,
}

/// Tells a store's saves from those of other stores.
#[cfg(feature = "checkpoint")]
#[derive(Clone, Copy)]
pub(in crate::embedding) struct Identity {
    /// A random id of the training run, which a restored store inherits.
    pub(in crate::embedding) run: u64,
    /// A random id of this store, which a restored store does not inherit.
    pub(in crate::embedding) saver: u64,
}

#[derive(Clone)]
pub(in crate::embedding) struct State {
    pub(in crate::embedding) lease: Lease,
    pub(in crate::embedding) tables: Tables,
    pub(in crate::embedding) dense: Option<Snapshot>,
    pub(in crate::embedding) seed: u64,
    #[cfg(feature = "checkpoint")]
    pub(in crate::embedding) identity: Identity,
    pub(in crate::embedding) origin: Option<Arc<Origin>>,
    /// A follower's has no optimiser's state, and its leases count saves rather than steps.
    pub(in crate::embedding) is_followed: bool,
    pub(in crate::embedding) placement: Placement,
    /// The other ranks' rows of this step that were last fetched, by their table's number.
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

    pub(in crate::embedding) fn step(&self) -> Step {
        let followed = self.origin.as_ref().filter(|_| self.is_followed);
        followed.map_or(self.lease.step(), |origin| origin.step)
    }

    /// Refuses a table of another store, or one that has been dropped.
    #[inline]
    pub(in crate::embedding) fn check(&self, table: &Table) -> Result<()> {
        table.check(&self.lease)?;
        match self.tables.get(table.0.number) {
            None if table.0.number < self.tables.end() => Err(Error::no_such_table(table.name())),
            _ => Ok(()),
        }
    }

    /// Refuses those, and also a table that was added later.
    pub(in crate::embedding) fn find(&self, table: &Table) -> Result<&TableState> {
        table.check(&self.lease)?;
        let found = self.tables.get(table.0.number);
        found.ok_or_else(|| Error::no_such_table(table.name()))
    }

    /// Nothing for a table that [`find`](Self::find) refuses.
    pub(in crate::embedding) fn of(&self, table: &Table) -> Option<&TableState> {
        table
            .check(&self.lease)
            .ok()
            .and(self.tables.get(table.0.number))
    }

    /// The settings and the rows of a `table` of this store. One that was added later has no rows.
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

    /// The settings for the next step of such a table.
    pub(in crate::embedding) fn setup<'a>(&'a self, table: &'a Table) -> &'a Setup {
        let state = self.tables.get(table.0.number);
        state.map_or(&table.0.blank.setup, TableState::setup)
    }

    pub(in crate::embedding) fn fetched(&self, table: &Table) -> Option<&Fetched> {
        self.fetched.as_ref()?.get(&table.0.number)
    }

    /// The weights of an `id` that has no row on this rank, if another rank has given one.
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
