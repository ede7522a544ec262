//! A handle on one table.

use std::fmt;
use std::sync::Arc;

use super::admission::WAITING_WORDS;
use super::config::TableConfig;
use super::row::{Format, Noise};
use super::versions::{Lease, Map, Versioned, Versions};
use crate::error::{Error, Result};
use crate::sync::Slot;

/// Names one table of one [store](super::EmbeddingStore), to its writers and snapshots. It is cheap to
/// clone, and keeps the table's memory allocated.
#[derive(Clone)]
pub struct Table(pub(super) Arc<Shared>);

pub(super) struct Shared {
    /// Identifies the store.
    timeline: u64,
    /// The table's position in the store.
    pub(super) number: usize,
    name: String,
    pub(super) config: TableConfig,
    pub(super) format: Format,
    pub(super) noise: Noise,
    pub(super) rows: Arc<Versions>,
    /// The ids that have not been admitted, each with its occurrences so far and its class.
    pub(super) waiting: Arc<Versions>,
    /// Until the next step takes them.
    pub(super) shards: Slot<Vec<TableShard>>,
}

/// What a step writes in one shard.
pub(super) struct TableShard {
    pub(super) rows: Versioned,
    pub(super) waiting: Versioned,
}

impl Table {
    pub(super) fn new(
        lease: &Lease,
        seed: u64,
        number: usize,
        name: &str,
        config: TableConfig,
    ) -> Result<Self> {
        let format = config.format().map_err(|error| error.about_table(name))?;
        let rows = Versioned::new(lease, format.words, config.row_limits());
        let waiting = Versioned::new(lease, WAITING_WORDS, config.waiting_limits());
        Self::with_maps(lease, seed, number, name, config, [rows, waiting])
    }

    /// A table with these rows and waiting ids, whose maps were made for `config`.
    pub(super) fn with_maps(
        lease: &Lease,
        seed: u64,
        number: usize,
        name: &str,
        config: TableConfig,
        [(rows, row_shards), (waiting, waiting_shards)]: [Map; 2],
    ) -> Result<Self> {
        let shards = row_shards.into_iter().zip(waiting_shards);
        let shards = shards.map(|(rows, waiting)| TableShard { rows, waiting });
        Ok(Self(Arc::new(Shared {
            timeline: lease.timeline(),
            number,
            name: name.into(),
            format: config.format()?,
            config,
            noise: Noise::of_table(seed, name),
            rows,
            waiting,
            shards: Slot::new(Some(shards.collect())),
        })))
    }

    /// The name that it was added under.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The number of weights in a row.
    pub fn dim(&self) -> usize {
        self.0.format.dim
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

    /// Refuses an array that is not `rows` rows of this table, one for each id or bag.
    pub(super) fn check_shape(
        &self,
        what: &'static str,
        shape: (usize, usize),
        rows: usize,
    ) -> Result<()> {
        let expected = (rows, self.dim());
        if shape == expected {
            return Ok(());
        }
        let reason = format!("expected the shape {expected:?}, got {shape:?}");
        Err(Error::invalid(what, reason).about_table(self.name()))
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

    /// Fills `row` with the weights that `id` starts with, as they will be stored.
    #[inline(always)]
    pub(super) fn initial_row(&self, id: u64, row: &mut [f32]) {
        // No update is made by step 0, so its stream is free for this.
        self.0.config.init.fill(self.0.noise.of(0).of(id), row);
        self.0.format.precision.round(row);
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = f.debug_struct("Table");
        table
            .field("name", &self.0.name)
            .field("config", &self.0.config)
            .finish()
    }
}
