//! What a step did.

use std::sync::Arc;

use crate::embedding::table::Table;

/// What a [step](crate::embedding::EmbeddingStore::step) did, over all tables.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StepReport {
    /// The number of steps that have been taken, with this one.
    pub step: u64,
    /// The commits that it applied. Those of writers that were given nothing do not count.
    pub commits: usize,
    /// The rows that the optimiser ran for, new ones included.
    pub updated: usize,
    /// The rows that a gradient created.
    pub admitted: usize,
    /// The rows that were assigned.
    pub assigned: usize,
    /// The rows that writers removed.
    pub removed: usize,
    /// The rows that `evict_idle` or `max_rows` removed.
    pub evicted: usize,
    /// The waiting ids that `evict_idle` or `max_waiting` dropped, with their counts.
    pub dropped: usize,
}

impl StepReport {
    /// The counts that are summed over tables and over ranks.
    pub(crate) fn row_counts(&mut self) -> [&mut usize; 6] {
        [
            &mut self.updated,
            &mut self.admitted,
            &mut self.assigned,
            &mut self.removed,
            &mut self.evicted,
            &mut self.dropped,
        ]
    }

    pub(super) fn add_rows(&mut self, mut other: Self) {
        for (total, count) in self.row_counts().into_iter().zip(other.row_counts()) {
            *total += *count;
        }
    }
}

/// The ids whose rows one step [evicted](crate::embedding::NextStep::take_listing_evicted). In a
/// sharded store they are those of one rank's shards.
#[derive(Clone, Debug, Default)]
pub struct Evicted(pub(super) Vec<(Table, Vec<u64>)>);

impl Evicted {
    /// The ids that `table` lost, in ascending order.
    pub fn of(&self, table: &Table) -> &[u64] {
        let found = self.iter().find(|(ours, _)| Arc::ptr_eq(&ours.0, &table.0));
        found.map_or(&[], |(_, ids)| ids)
    }

    /// Each table that lost any rows, with their ids.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&Table, &[u64])> {
        self.0.iter().map(|(table, ids)| (table, &ids[..]))
    }
}
