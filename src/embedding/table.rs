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

/// Names one table of one [store](super::EmbeddingStore), to its writers and snapshots. It is cheap
/// to clone, and keeps no rows alive.
#[derive(Clone)]
pub struct Table(pub(super) Arc<Handle>);

/// What all clones of a [`Table`] share.
pub(super) struct Handle {
    /// The id of the store's timeline, which identifies the store.
    timeline: u64,
    /// The table's number, which is how many tables had been added to the store before it.
    pub(super) number: usize,
    name: String,
    /// The table's random stream, for initial rows and stochastic rounding.
    pub(super) noise: Noise,
    /// An empty table with the original settings. A snapshot from before the table was added reads
    /// this.
    pub(super) blank: Storage,
    /// The buffers of pushes that steps have finished with, for later pushes to reuse.
    pub(super) spares: Spares<Push>,
}

/// A table's rows, and the settings that they were written under. A step that applies new settings
/// makes a new `Storage`.
pub(super) struct Storage {
    pub(super) setup: Setup,
    pub(super) rows: Arc<RowMap>,
    /// The ids that are waiting to be admitted, if `admit_after` is more than 1.
    pub(super) waiting: Option<Arc<RowMap>>,
    /// The writer's side of `rows` and `waiting`. It is stored here until the next step takes
    /// ownership of it.
    pub(super) maps: Slot<Maps>,
    /// The rows of a follower that has a cache. If this is set, it is read in place of `rows`.
    fixed: Option<Box<dyn FixedRows>>,
}

/// The writer's side of one table's maps: its rows, and its waiting ids if it has any.
pub(super) struct Maps {
    pub(super) rows: RowMapWriter,
    pub(super) waiting: Option<RowMapWriter>,
}

impl Maps {
    pub(super) fn all(&self) -> impl Iterator<Item = &RowMapWriter> {
        std::iter::once(&self.rows).chain(&self.waiting)
    }

    /// Gives the maps the order of eviction that `config` needs. If that changes a map's order, the
    /// map must have no unsettled changes.
    pub(super) fn order_for(&mut self, config: &TableConfig) -> Result<()> {
        let maps = std::iter::once(&mut self.rows).chain(&mut self.waiting);
        maps.zip(config.classes())
            .try_for_each(|(map, classes)| map.order_by(classes))
    }
}

/// Makes the map of rows for a table with this `config`, and the map of waiting ids if it needs
/// one. `make` is given the number of words in each map's rows.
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

    /// A storage that holds `maps` until the next step takes them. They must have been
    /// [made](make_maps) for these settings.
    pub(super) fn owning(setup: Setup, maps: Maps) -> Self {
        let storage = Self::of(setup, &maps);
        Self {
            maps: Slot::new(Some(maps)),
            ..storage
        }
    }

    /// A storage with only the readers' side of `maps`. The caller keeps the writer's side.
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

    /// An empty table for a follower. Its rows have only weights, so `setup.format` need not be the
    /// format that `setup.config` implies.
    #[cfg(feature = "checkpoint")]
    pub(super) fn for_serving(lease: &Lease, setup: Setup) -> Result<Self> {
        let (rows, waiting) = (RowMapWriter::new(lease, setup.format.words)?, None);
        Ok(Self::owning(setup, Maps { rows, waiting }))
    }

    /// A storage with the same settings that reads the fixed `rows`.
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

    /// Fills `row` with the weights that `id` starts with under these settings, as they will be
    /// stored.
    #[inline(always)]
    pub(super) fn initial_row(&self, setup: &Setup, id: u64, row: &mut [f32]) {
        // No update is made by step 0, so that step's random stream is free for initial rows.
        setup.config.init.fill(self.0.noise.of(0).of(id), row);
        setup.format.precision.round(row);
    }

    /// Returns an error unless the table belongs to the same store as `lease`.
    pub(super) fn check(&self, lease: &Lease) -> Result<()> {
        match self.0.timeline == lease.timeline() {
            true => Ok(()),
            false => Err(Error::invalid(
                "table",
                format!("`{}` belongs to another store", self.name()),
            )),
        }
    }

    /// Keeps the buffers of `push` for a later push, unless they are very large.
    pub(super) fn recycle(&self, push: Box<Push>) {
        if push.is_worth_keeping() {
            self.0.spares.give(push);
        }
    }

    /// The error for a NaN or an infinity in this table. `key` is that of the writer which gave the
    /// value, if one did.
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
    /// Adds `table`, and returns whether it was not in the set before.
    pub(super) fn insert(&mut self, table: &Table) -> bool {
        let (word, bit) = (table.0.number / 64, 1 << (table.0.number % 64));
        self.0.resize(self.0.len().max(word + 1), 0);
        let is_new = self.0[word] & bit == 0;
        self.0[word] |= bit;
        is_new
    }
}
