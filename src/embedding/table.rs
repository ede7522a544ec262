//! A handle on one table, and where a table's rows are kept.

use std::fmt;
use std::sync::Arc;

use super::config::{Setup, TableConfig};
use super::plan::{Push, Spares};
use super::policy::admission::WAITING_WORDS;
use super::row::Noise;
use super::state::{FixedRows, Rows};
use super::versions::{Lease, RowMap, RowMapWriter};
use crate::error::{Error, Result};
use crate::sync::Slot;

/// Names one table of one [store](super::EmbeddingStore), to its writers and snapshots. It is cheap to clone, and
/// keeps no rows alive.
#[derive(Clone)]
pub struct Table(pub(super) Arc<Handle>);

pub(super) struct Handle {
    /// Identifies the store.
    timeline: u64,
    /// The number of tables that the store had ever been given before this one.
    pub(super) number: usize,
    name: String,
    pub(super) noise: Noise,
    /// The table with no rows, which is what a reader of an earlier step sees.
    pub(super) blank: Storage,
    /// The memory of pushes that steps have finished with.
    pub(super) spares: Spares<Push>,
}

/// A table's rows, and the settings that they were written under. A step that takes up new settings makes a new one.
pub(super) struct Storage {
    pub(super) setup: Setup,
    pub(super) rows: Arc<RowMap>,
    /// The ids that have not been admitted, if the table makes any wait.
    pub(super) waiting: Option<Arc<RowMap>>,
    /// The writer's side of those two. It is stored here until the next step takes ownership of it.
    pub(super) maps: Slot<Maps>,
    /// A follower that has a cache has its rows here instead.
    fixed: Option<Box<dyn FixedRows>>,
}

/// What a step writes in one table.
pub(super) struct Maps {
    pub(super) rows: RowMapWriter,
    pub(super) waiting: Option<RowMapWriter>,
}

impl Maps {
    pub(super) fn all(&self) -> impl Iterator<Item = &RowMapWriter> {
        std::iter::once(&self.rows).chain(&self.waiting)
    }

    /// Puts maps that nothing is writing in the order of eviction that `config` needs.
    pub(super) fn order_for(&mut self, config: &TableConfig) -> Result<()> {
        let maps = std::iter::once(&mut self.rows).chain(&mut self.waiting);
        maps.zip(config.classes())
            .try_for_each(|(map, classes)| map.order_by(classes))
    }
}

/// Makes the maps of a table with this `config`, each from its number of words.
pub(super) fn make_maps<M>(
    config: &TableConfig,
    make: impl Fn(usize) -> Result<M>,
) -> Result<(M, Option<M>)> {
    let waiting = (config.admit_after > 1).then(|| make(WAITING_WORDS));
    Ok((make(config.format()?.words)?, waiting.transpose()?))
}

impl Storage {
    pub(super) fn empty(lease: &Lease, config: TableConfig) -> Result<Self> {
        let (rows, waiting) = make_maps(&config, |words| RowMapWriter::new(lease, words))?;
        Ok(Self::owning(Setup::new(config)?, Maps { rows, waiting }))
    }

    /// It holds the `maps` for the next step. They were [made](make_maps) for these settings.
    pub(super) fn owning(setup: Setup, maps: Maps) -> Self {
        let storage = Self::of(setup, &maps);
        Self {
            maps: Slot::new(Some(maps)),
            ..storage
        }
    }

    /// The readers' side of `maps` that stay with their writer.
    pub(super) fn of(setup: Setup, maps: &Maps) -> Self {
        let waiting = maps
            .waiting
            .as_ref()
            .filter(|_| setup.config.admit_after > 1);
        Self {
            setup,
            rows: maps.rows.for_readers(),
            waiting: waiting.map(RowMapWriter::for_readers),
            maps: Slot::empty(),
            fixed: None,
        }
    }

    /// An empty table of weights alone, whose format need not be that of its settings.
    #[cfg(feature = "checkpoint")]
    pub(super) fn for_serving(lease: &Lease, setup: Setup) -> Result<Self> {
        let (rows, waiting) = (RowMapWriter::new(lease, setup.format.words)?, None);
        Ok(Self::owning(setup, Maps { rows, waiting }))
    }

    /// This table with other `rows`.
    #[cfg(feature = "checkpoint")]
    pub(super) fn with_fixed(&self, rows: impl FixedRows) -> Self {
        Self {
            setup: self.setup.clone(),
            rows: self.rows.clone(),
            waiting: None,
            maps: Slot::empty(),
            fixed: Some(Box::new(rows)),
        }
    }

    /// The rows at the step that `lease` is on.
    #[inline(always)]
    pub(super) fn at<'a>(&'a self, lease: &'a Lease) -> Rows<'a> {
        match &self.fixed {
            Some(rows) => Rows::Fixed(&**rows),
            None => Rows::Versioned(self.rows.at(lease)),
        }
    }
}

impl Table {
    pub(super) fn new(
        lease: &Lease,
        seed: u64,
        number: usize,
        name: &str,
        config: &TableConfig,
    ) -> Result<Self> {
        let blank =
            Storage::empty(lease, config.clone()).map_err(|error| error.about_table(name))?;
        drop(blank.maps.take());
        Ok(Self(Arc::new(Handle {
            timeline: lease.timeline(),
            number,
            name: name.into(),
            noise: Noise::of_table(seed, name),
            blank,
            spares: Spares::new(),
        })))
    }

    /// The name that it was added under.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The number of weights in a row.
    pub fn dim(&self) -> usize {
        self.0.blank.setup.format.dim
    }

    /// Fills `row` with the weights that `id` starts with under these settings, as they will be stored.
    #[inline(always)]
    pub(super) fn initial_row(&self, setup: &Setup, id: u64, row: &mut [f32]) {
        // No update is made by step 0, so its stream is free for this.
        setup.config.init.fill(self.0.noise.of(0).of(id), row);
        setup.format.precision.round(row);
    }

    /// Refuses a table of another store than `lease`'s.
    pub(super) fn check(&self, lease: &Lease) -> Result<()> {
        match self.0.timeline == lease.timeline() {
            true => Ok(()),
            false => Err(Error::invalid(
                "table",
                format!("`{}` belongs to another store", self.name()),
            )),
        }
    }

    /// Keeps the memory of `push` for a later one.
    pub(super) fn recycle(&self, push: Box<Push>) {
        if push.is_worth_keeping() {
            self.0.spares.give(push);
        }
    }

    pub(super) fn not_finite(
        &self,
        what: &'static str,
        id: Option<u64>,
        key: Option<u64>,
    ) -> Error {
        Error::NotFiniteEmbedding {
            what,
            table_name: self.name().into(),
            id,
            key,
        }
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = f.debug_struct("Table");
        table
            .field("name", &self.0.name)
            .field("dim", &self.dim())
            .finish()
    }
}

/// Some tables of one store, with a bit for each.
#[derive(Clone, Default)]
pub(super) struct TableSet(Vec<u64>);

impl TableSet {
    /// Says whether `table` is new to the set.
    pub(super) fn insert(&mut self, table: &Table) -> bool {
        let (word, bit) = (table.0.number / 64, 1 << (table.0.number % 64));
        self.0.resize(self.0.len().max(word + 1), 0);
        let is_new = self.0[word] & bit == 0;
        self.0[word] |= bit;
        is_new
    }
}
