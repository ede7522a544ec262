//! A handle on one table, and where a table's rows are kept.

use std::fmt;
use std::sync::Arc;

use super::admission::{self, WAITING_WORDS};
use super::config::TableConfig;
use super::plan::{Push, Spares};
use super::row::{Format, Noise};
use super::versions::{Lease, Versioned, Versions};
use crate::error::{Error, Result};
use crate::sync::Slot;

/// Names one table of one [store](super::EmbeddingStore), to its writers and snapshots. It is cheap to clone, and
/// keeps no rows alive.
#[derive(Clone)]
pub struct Table(pub(super) Arc<Handle>);

pub(super) struct Handle {
    /// Identifies the store.
    timeline: u64,
    /// The table's position in the store.
    pub(super) number: usize,
    name: String,
    pub(super) noise: Noise,
    /// The table with no rows, which is what a reader of an earlier step sees.
    pub(super) blank: Storage,
    /// The memory of pushes that steps have finished with.
    pub(super) spares: Spares<Push>,
}

/// A table's settings and its rows, at any step.
pub(super) struct Storage {
    pub(super) config: TableConfig,
    pub(super) format: Format,
    pub(super) rows: Arc<Versions>,
    /// The ids that have not been admitted, if the table makes any wait.
    pub(super) waiting: Option<Arc<Versions>>,
    /// The writer's side of those two. It is stored here until the next step takes ownership of it.
    pub(super) maps: Slot<Maps>,
}

/// What a step writes in one table.
pub(super) struct Maps {
    pub(super) rows: Versioned,
    pub(super) waiting: Option<Versioned>,
}

impl Maps {
    pub(super) fn all(&self) -> impl Iterator<Item = &Versioned> {
        std::iter::once(&self.rows).chain(&self.waiting)
    }
}

/// Makes the maps of a table with this `config`, each from its number of words and of classes.
pub(super) fn make_maps<M>(
    config: &TableConfig,
    make: impl Fn(usize, usize) -> Result<M>,
) -> Result<(M, Option<M>)> {
    let is_ordered = config.evict_idle.is_some() || config.max_rows.is_some();
    let waiting = (config.admit_after > 1)
        .then(|| make(WAITING_WORDS, admission::classes(config.waiting_limit())));
    Ok((
        make(config.format()?.words, is_ordered.into())?,
        waiting.transpose()?,
    ))
}

impl Storage {
    pub(super) fn empty(lease: &Lease, config: TableConfig) -> Result<Self> {
        let (rows, waiting) = make_maps(&config, |words, classes| {
            Versioned::new(lease, words, classes)
        })?;
        Self::new(config, Maps { rows, waiting })
    }

    /// `maps` were [made](make_maps) for `config`.
    pub(super) fn new(config: TableConfig, maps: Maps) -> Result<Self> {
        Ok(Self {
            format: config.format()?,
            config,
            rows: maps.rows.versions(),
            waiting: maps.waiting.as_ref().map(Versioned::versions),
            maps: Slot::new(Some(maps)),
        })
    }

    /// Fills `row` with the weights that `id` starts with in `table`, as they will be stored.
    #[inline(always)]
    pub(super) fn initial_row(&self, table: &Table, id: u64, row: &mut [f32]) {
        // No update is made by step 0, so its stream is free for this.
        self.config.init.fill(table.0.noise.of(0).of(id), row);
        self.format.precision.round(row);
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
        self.0.blank.format.dim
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
        let table = self.name().into();
        Error::NotFiniteEmbedding {
            what,
            table,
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
            .field("config", &self.0.blank.config)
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
