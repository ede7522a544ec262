//! The tables of one published state. Changing one copies only its neighbours, so a step costs the tables that it touches.

use std::hash::{BuildHasher, Hash};
use std::ops::Index;
use std::sync::Arc;

use foldhash::quality::FixedState;

use super::removals::Removals;
use crate::embedding::table::{Maps, Storage, Table};

/// The most tables that a store has, since a save can list no more.
pub(crate) const MAX_TABLES: usize = 4096;

/// So many tables are copied together.
const GROUP: usize = 32;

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

/// What steps change about a table, apart from its rows.
#[derive(Clone, Default)]
pub(crate) struct Progress {
    pub(crate) stats: TableStats,
    /// The steps that have had a gradient for it.
    pub(crate) updates: u64,
    pub(crate) removals: Removals,
}

impl Progress {
    /// Brings `stats` up to date with the table's `maps`.
    pub(in crate::embedding) fn count(&mut self, maps: &Maps) {
        self.stats = TableStats {
            rows: maps.rows.rows(),
            waiting: maps.waiting.as_ref().map_or(0, |waiting| waiting.rows()),
            retained: maps.all().map(|map| map.retained()).sum(),
            bytes: maps.all().map(|map| map.bytes()).sum::<usize>() + self.removals.bytes(),
        };
    }
}

#[derive(Clone)]
pub(crate) struct TableState {
    pub(crate) table: Table,
    pub(in crate::embedding) storage: Arc<Storage>,
    pub(crate) learning_rate: f64,
    pub(crate) progress: Progress,
}

impl TableState {
    pub(in crate::embedding) fn new(table: Table, storage: Storage) -> Self {
        let (learning_rate, progress) = (storage.config.optimizer.rate, Progress::default());
        Self {
            table,
            storage: storage.into(),
            learning_rate,
            progress,
        }
    }

    fn hash(&self, value: impl Hash) -> u64 {
        FixedState::default().hash_one((self.table.0.number, value))
    }
}

/// By their numbers, which are in the order that they were added.
#[derive(Clone, Default)]
pub(crate) struct Tables {
    groups: Vec<Arc<Vec<TableState>>>,
    /// Hashes of all names and settings, and of all learning rates, by which ranks compare theirs.
    pub(crate) settings_hash: u64,
    pub(crate) rates_hash: u64,
}

impl Tables {
    pub(crate) fn len(&self) -> usize {
        self.groups
            .last()
            .map_or(0, |last| (self.groups.len() - 1) * GROUP + last.len())
    }

    #[inline]
    pub(crate) fn get(&self, number: usize) -> Option<&TableState> {
        self.groups.get(number / GROUP)?.get(number % GROUP)
    }

    pub(crate) fn iter(&self) -> impl ExactSizeIterator<Item = &TableState> + Clone {
        (0..self.len()).map(|number| &self[number])
    }

    pub(crate) fn push(&mut self, state: TableState) {
        self.settings_hash ^= state.hash((state.table.name(), state.storage.config.describe()));
        self.rates_hash ^= state.hash(state.learning_rate.to_bits());
        match self.groups.last_mut().filter(|last| last.len() < GROUP) {
            Some(last) => Arc::make_mut(last).push(state),
            None => self.groups.push(vec![state].into()),
        }
    }

    fn get_mut(&mut self, number: usize) -> &mut TableState {
        &mut Arc::make_mut(&mut self.groups[number / GROUP])[number % GROUP]
    }

    pub(crate) fn progress_mut(&mut self, number: usize) -> &mut Progress {
        &mut self.get_mut(number).progress
    }

    pub(crate) fn set_learning_rate(&mut self, number: usize, rate: f64) {
        let state = self.get_mut(number);
        let change = state.hash(state.learning_rate.to_bits()) ^ state.hash(rate.to_bits());
        state.learning_rate = rate;
        self.rates_hash ^= change;
    }
}

impl Index<usize> for Tables {
    type Output = TableState;

    #[inline]
    fn index(&self, number: usize) -> &TableState {
        &self.groups[number / GROUP][number % GROUP]
    }
}
