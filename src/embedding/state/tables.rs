//! The tables of one published state. They are kept in copy-on-write groups, so changing a table
//! copies only its group, and a step pays only for the tables that it touches.

use std::hash::{BuildHasher, Hash};
use std::ops::Index;
use std::sync::Arc;

use foldhash::quality::FixedState;

use super::removals::Removals;
use crate::embedding::config::Setup;
use crate::embedding::policy::Clock;
use crate::embedding::policy::frequency::Traffic;
use crate::embedding::table::{Storage, Table};
use crate::embedding::versions::RowMapWriter;

/// The most tables that a store has, since a save can list no more.
pub(crate) const MAX_TABLES: usize = 4096;

/// The number of tables in a copy-on-write group.
const GROUP: usize = 32;

/// A table's counts, as one step left them. In a sharded store they are of one rank's shards.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TableStats {
    /// The ids that have a row.
    pub rows: usize,
    /// The ids that are waiting to be admitted.
    pub waiting: usize,
    /// The old versions of rows, and the markers of removed ones, whose memory cannot be reused
    /// yet. They are those that this step replaced, and those that earlier snapshots or open
    /// writers could still read.
    pub retained: usize,
    /// The memory of the rows, in use or free, and of the indexes and lists around them.
    pub bytes: usize,
}

/// What steps change about a table, apart from its rows.
#[derive(Clone, Default)]
pub(crate) struct Progress {
    pub(crate) stats: TableStats,
    /// The number of steps that have had a gradient for the table, since its optimiser's state was
    /// last reset.
    pub(crate) updates: u64,
    /// The clock by which the table's rows grow idle.
    pub(crate) clock: Clock,
    /// How many ids have been pushed to the table. It is counted only while rows are evicted by
    /// frequency.
    pub(crate) traffic: Traffic,
    pub(crate) removals: Removals,
}

impl Progress {
    /// Brings `stats` up to date with the table's maps.
    pub(in crate::embedding) fn count(
        &mut self,
        rows: &RowMapWriter,
        waiting: Option<&RowMapWriter>,
    ) {
        let maps = || waiting.into_iter().chain([rows]);
        self.stats = TableStats {
            rows: rows.rows(),
            waiting: waiting.map_or(0, RowMapWriter::rows),
            retained: maps().map(RowMapWriter::retained).sum(),
            bytes: maps().map(RowMapWriter::bytes).sum::<usize>() + self.removals.bytes(),
        };
    }
}

/// One table in a published state.
#[derive(Clone)]
pub(crate) struct TableState {
    pub(crate) table: Table,
    pub(in crate::embedding) storage: Arc<Storage>,
    /// The settings for the next step, if they are not those of `storage`.
    pub(in crate::embedding) wanted: Option<Arc<Setup>>,
    /// Whether the table has been added and no step has visited it yet, so that it has no row on
    /// any rank. A restored table is not new.
    pub(crate) is_new: bool,
    pub(crate) learning_rate: f64,
    pub(crate) progress: Progress,
}

impl TableState {
    pub(in crate::embedding) fn new(table: Table, storage: Storage) -> Self {
        Self {
            table,
            learning_rate: storage.setup.config.optimizer.learning_rate,
            storage: storage.into(),
            wanted: None,
            is_new: true,
            progress: Progress::default(),
        }
    }

    /// The settings for the next step.
    #[inline]
    pub(in crate::embedding) fn setup(&self) -> &Setup {
        self.wanted.as_deref().unwrap_or(&self.storage.setup)
    }

    /// Makes `setup` the settings for the next step.
    pub(in crate::embedding) fn want(&mut self, setup: Setup) {
        self.wanted = (setup != self.storage.setup).then(|| setup.into());
    }

    /// Hashes `value` together with the table's number, in the same way on every rank.
    fn hash(&self, value: impl Hash) -> u64 {
        FixedState::default().hash_one((self.table.0.number, value))
    }

    fn settings_hash(&self) -> u64 {
        let setup = self.setup();
        self.hash((self.table.name(), setup.config.describe(), setup.restarts))
    }
}

type Group = Vec<Option<TableState>>;

/// A store's tables, by number. Tables are numbered in the order that they were added. A dropped
/// table's number is never given to another, so no old handle or commit can reach the wrong table.
#[derive(Clone, Default)]
pub(crate) struct Tables {
    /// The groups of `GROUP` tables each. A group whose tables have all been dropped is `None`, and
    /// takes no memory.
    groups: Vec<Option<Arc<Group>>>,
    /// The number of tables that have not been dropped.
    len: usize,
    end: usize,
    /// How many times a table has been dropped or reconfigured. A step looks for such tables only
    /// if this count has grown.
    pub(crate) changes: u64,
    /// A hash of all tables' names and settings, by which ranks check that they agree. It is the
    /// XOR of one hash for each table, so it can be updated a table at a time.
    pub(crate) settings_hash: u64,
    /// The same kind of hash, of all tables' learning rates.
    pub(crate) rates_hash: u64,
}

impl Tables {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// The number that the next table gets.
    #[inline]
    pub(crate) fn end(&self) -> usize {
        self.end
    }

    #[inline]
    pub(crate) fn get(&self, number: usize) -> Option<&TableState> {
        self.groups
            .get(number / GROUP)?
            .as_ref()?
            .get(number % GROUP)?
            .as_ref()
    }

    pub(crate) fn iter(&self) -> impl ExactSizeIterator<Item = &TableState> + Clone {
        let mut all = self
            .groups
            .iter()
            .flatten()
            .flat_map(|group| group.iter().flatten());
        (0..self.len).map(move |_| all.next().expect("they have been counted"))
    }

    fn place(&mut self, number: usize) -> &mut Option<TableState> {
        let group = Arc::make_mut(self.groups[number / GROUP].get_or_insert_default());
        group.resize_with(group.len().max(number % GROUP + 1), || None);
        &mut group[number % GROUP]
    }

    fn get_mut(&mut self, number: usize) -> &mut TableState {
        self.find_mut(number).expect("the store has the table")
    }

    #[inline]
    fn find_mut(&mut self, number: usize) -> Option<&mut TableState> {
        let group = self.groups.get_mut(number / GROUP)?.as_mut()?;
        Arc::make_mut(group).get_mut(number % GROUP)?.as_mut()
    }

    /// Returns an empty set of tables that will not reuse any number which this one has given out.
    #[cfg(feature = "checkpoint")]
    pub(crate) fn emptied(&self) -> Self {
        Self {
            end: self.end,
            ..Self::default()
        }
    }

    /// Adds a table. No other table may have its number.
    pub(crate) fn insert(&mut self, state: TableState) {
        let number = state.table.0.number;
        self.toggle_hashes(&state);
        (self.len, self.end) = (self.len + 1, self.end.max(number + 1));
        self.groups.resize(self.end.div_ceil(GROUP), None);
        *self.place(number) = Some(state);
    }

    pub(crate) fn remove(&mut self, number: usize) {
        let state = self.place(number).take().expect("the store has the table");
        self.groups[number / GROUP].take_if(|group| group.iter().all(Option::is_none));
        self.toggle_hashes(&state);
        (self.len, self.changes) = (self.len - 1, self.changes + 1);
    }

    /// Adds a table to both hashes, or takes it out if it was in them.
    fn toggle_hashes(&mut self, state: &TableState) {
        self.settings_hash ^= state.settings_hash();
        self.rates_hash ^= state.hash(state.learning_rate.to_bits());
    }

    pub(in crate::embedding) fn reconfigure(&mut self, number: usize, setup: Setup) {
        let state = self.get_mut(number);
        let before = state.settings_hash();
        state.want(setup);
        self.settings_hash ^= before ^ state.settings_hash();
        self.changes += 1;
    }

    /// Records a step's `progress` for a table, and its new `storage` if it has any. Does nothing
    /// if the table was dropped while the step ran. If it was reconfigured while the step ran,
    /// those settings are left for the next step.
    pub(in crate::embedding) fn advance(
        &mut self,
        number: usize,
        progress: &Progress,
        storage: Option<&Arc<Storage>>,
    ) {
        if let Some(state) = self.find_mut(number) {
            state.is_new = false;
            state.progress.clone_from(progress);
            if let Some(storage) = storage {
                let wanted = state.setup().clone();
                state.storage = storage.clone();
                state.want(wanted);
            }
        }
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
        self.get(number).expect("the store has the table")
    }
}
