//! What a store publishes: one immutable value for each step, and for each change of its tables.

use super::table::Table;
use super::versions::Lease;
use crate::holder::Snapshot;

/// A table's counts, as one step left them.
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
}

#[derive(Clone)]
pub(super) struct State {
    pub(super) lease: Lease,
    /// In the order that they were added.
    pub(super) tables: Vec<TableState>,
    pub(super) dense: Option<Snapshot>,
}

impl State {
    /// Nothing for a table of another store, or one that was added later.
    pub(super) fn of(&self, table: &Table) -> Option<&TableState> {
        table
            .check(&self.lease)
            .ok()
            .and(self.tables.get(table.0.number))
    }

    pub(super) fn table(&self, name: &str) -> Option<&Table> {
        self.tables
            .iter()
            .map(|state| &state.table)
            .find(|table| table.name() == name)
    }
}
