//! What a store publishes: one immutable value for each step, and for each change of its tables.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::fetched::Fetched;
use super::placement::Placement;
use super::removals::Removals;
use super::table::{Table, TableShard};
use super::versions::Lease;
#[cfg(feature = "checkpoint")]
use crate::checkpoint::fs::draft::random_id;
use crate::error::{Error, Result};
use crate::holder::Snapshot;
use crate::tensor::TensorId;

/// The most tables that a store has, since a save can list no more.
pub(super) const MAX_TABLES: usize = 4096;

/// A table's counts, as one step left them. In a sharded store they are of one rank's shards.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TableStats {
    /// The ids that have a row.
    pub rows: usize,
    /// The ids that are waiting to be admitted.
    pub waiting: usize,
    /// The old versions and marks of removal whose memory is not reused yet: those of that step, and
    /// those that earlier snapshots or open writers saw.
    pub retained: usize,
    /// The memory of the rows, in use or free, and of the indexes and lists around them.
    pub bytes: usize,
}

#[derive(Clone)]
pub(super) struct TableState {
    pub(super) table: Table,
    pub(super) stats: TableStats,
    pub(super) learning_rate: f64,
    /// The steps that have had a gradient for it.
    pub(super) updates: u64,
    pub(super) removals: Removals,
}

impl TableState {
    pub(super) fn new(table: Table) -> Self {
        Self {
            stats: TableStats::default(),
            learning_rate: table.0.config.optimizer.rate,
            updates: 0,
            removals: Removals::default(),
            table,
        }
    }

    /// Brings `stats` up to date with the table's `shards`.
    pub(super) fn count(&mut self, shards: &[TableShard]) {
        let (table, stats) = (&self.table.0, &mut self.stats);
        let bytes = table.rows.bytes() + table.waiting.bytes() + self.removals.bytes();
        *stats = TableStats {
            bytes,
            ..Default::default()
        };
        for TableShard { rows, waiting } in shards {
            stats.rows += rows.rows();
            stats.waiting += waiting.rows();
            stats.retained += rows.retained() + waiting.retained();
            stats.bytes += rows.bytes() + waiting.bytes();
        }
    }
}

/// A save that this store wrote or was restored from, so that a delta can be based on it.
#[derive(Clone)]
#[cfg_attr(not(feature = "checkpoint"), expect(dead_code))]
pub(super) struct Base {
    pub(super) id: u64,
    /// How many tables the store had.
    pub(super) tables: usize,
    /// Tells whether the dense weights have changed, and does not keep them alive.
    pub(super) dense: Option<Vec<(String, TensorId)>>,
}

#[cfg(feature = "checkpoint")]
impl Base {
    pub(super) fn new(id: u64, tables: usize, dense: Option<&Snapshot>) -> Self {
        let ids = |dense: &Snapshot| {
            dense
                .iter()
                .map(|(name, tensor)| (name.into(), tensor.id()))
                .collect()
        };
        Self {
            id,
            tables,
            dense: dense.map(ids),
        }
    }
}

/// The save that a state was read from, or has been trained on from.
#[cfg_attr(not(feature = "checkpoint"), expect(dead_code))]
pub(super) struct Origin {
    pub(super) base: Base,
    pub(super) step: u64,
    pub(super) metadata: BTreeMap<String, String>,
}

/// Tells a store's saves from those of other stores.
#[cfg(feature = "checkpoint")]
#[derive(Clone, Copy)]
pub(super) struct Identity {
    /// A random id of the training run, which a restored store inherits.
    pub(super) run: u64,
    /// A random id of this store, which a restored store does not inherit.
    pub(super) saver: u64,
}

#[derive(Clone)]
pub(super) struct State {
    pub(super) lease: Lease,
    /// In the order that they were added.
    pub(super) tables: Vec<TableState>,
    pub(super) dense: Option<Snapshot>,
    pub(super) seed: u64,
    #[cfg(feature = "checkpoint")]
    pub(super) identity: Identity,
    pub(super) origin: Option<Arc<Origin>>,
    /// A follower's has no optimiser's state, and its leases count saves rather than steps.
    pub(super) is_followed: bool,
    pub(super) placement: Placement,
    /// By the table's number, the other ranks' rows of this step that were last fetched.
    pub(super) fetched: Vec<Arc<Fetched>>,
}

impl State {
    pub(super) fn empty(lease: Lease, seed: u64) -> Self {
        Self {
            lease,
            tables: Vec::new(),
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
            fetched: Vec::new(),
        }
    }

    pub(super) fn step(&self) -> u64 {
        let followed = self.origin.as_ref().filter(|_| self.is_followed);
        followed.map_or(self.lease.step(), |origin| origin.step)
    }

    /// Nothing for a table of another store, or one that was added later.
    pub(super) fn of(&self, table: &Table) -> Option<&TableState> {
        table
            .check(&self.lease)
            .ok()
            .and(self.tables.get(table.0.number))
    }

    /// The row of an `id` of another rank, if it has one.
    pub(super) fn fetched(&self, table: &Table, id: u64) -> Result<Option<&[u32]>> {
        let fetched = self
            .fetched
            .get(table.0.number)
            .and_then(|fetched| fetched.get(id));
        fetched.ok_or_else(|| {
            let (owner, rank) = (self.placement.rank_of(id), self.placement.rank);
            let reason = format!("id {id} is on rank {owner}, and was not in the one fetch that rank {rank} last made before it opened this reader");
            Error::invalid("id", reason).about_table(table.name())
        })
    }

    pub(super) fn table(&self, name: &str) -> Option<&Table> {
        self.tables
            .iter()
            .map(|state| &state.table)
            .find(|table| table.name() == name)
    }
}
