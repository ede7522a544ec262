//! A table's settings.

use super::policy::{admission, frequency};
use super::row::{Format, Init, Optimizer, Precision};
use crate::error::{Error, Result};
use crate::tensor::DType;

const MAX_DIM: usize = 1 << 16;
const DEFAULT_MAX_WAITING: usize = 1 << 22;

/// Which rows a table loses when it has more than its [`max_rows`](TableConfig::max_rows()).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum EvictBy {
    /// Those that were updated longest ago, and of those the lowest ids.
    #[default]
    Recency,
    /// Those that have been pushed least often of late. So a burst of rare ids does not push the
    /// popular ones out.
    ///
    /// A row's count halves in the steps that it takes, on average, to push the table 16 ids for
    /// each row that it may have. So a row that was once popular still goes in the end. A count
    /// takes 8 bytes for each row.
    Frequency,
}

/// The settings of a table, which [`add_table`](super::EmbeddingStore::add_table) and
/// [`reconfigure`](super::EmbeddingStore::reconfigure) check. Each field is described at the method
/// that sets it. To lift a limit, set its field to `None`.
///
/// ```
/// use tensorhold::embedding::{DType, Init, Optimizer, TableConfig};
///
/// let config = TableConfig::new(64)
///     .init(Init::Normal(0.0, 0.01))
///     .optimizer(Optimizer::rowwise_adagrad(0.1))
///     .admit_after(2)
///     .max_rows(1 << 20)
///     .dtype(DType::BF16);
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
#[non_exhaustive]
pub struct TableConfig {
    /// The number of weights in a row.
    pub dim: usize,
    /// See [`init()`](Self::init()).
    pub init: Init,
    /// See [`optimizer()`](Self::optimizer()).
    pub optimizer: Optimizer,
    /// See [`dtype()`](Self::dtype()).
    pub dtype: DType,
    /// See [`admit_after()`](Self::admit_after()).
    pub admit_after: u32,
    /// See [`evict_idle()`](Self::evict_idle()).
    pub evict_idle: Option<u64>,
    /// See [`max_rows()`](Self::max_rows()).
    pub max_rows: Option<usize>,
    /// See [`evict_by()`](Self::evict_by()).
    pub evict_by: EvictBy,
    /// See [`max_waiting()`](Self::max_waiting()).
    pub max_waiting: Option<usize>,
    /// See [`frozen()`](Self::frozen()).
    pub frozen: bool,
    /// Whether a training framework chooses the optimiser, as PyTorch does for a table that Python
    /// gave none. The store saves this mark, and does nothing else with it.
    pub borrows_optimizer: bool,
}

impl TableConfig {
    /// Rows of `dim` weights, from 1 to 65,536. Unless set otherwise they are `f32`, start as
    /// `Uniform(-0.05, 0.05)`, learn by `sgd(0.01)`, are admitted at once and are never evicted.
    pub fn new(dim: usize) -> Self {
        Self {
            dim,
            init: Init::Uniform(-0.05, 0.05),
            optimizer: Optimizer::sgd(0.01),
            dtype: DType::F32,
            admit_after: 1,
            evict_idle: None,
            max_rows: None,
            evict_by: EvictBy::Recency,
            max_waiting: None,
            frozen: false,
            borrows_optimizer: false,
        }
    }

    /// Sets what a row holds before its first update.
    pub fn init(mut self, init: Init) -> Self {
        self.init = init;
        self
    }

    /// Sets the optimiser, and with it the first learning rate.
    pub fn optimizer(mut self, optimizer: Optimizer) -> Self {
        self.optimizer = optimizer;
        self
    }

    /// Stores weights as `F32`, `F16` or `BF16`. Updates in half precision round stochastically, so
    /// small ones add up. Initial and assigned rows round to the nearest. The optimiser's state is
    /// always `f32`.
    pub fn dtype(mut self, dtype: DType) -> Self {
        self.dtype = dtype;
        self
    }

    /// Gives an id its row only in the step that brings its pushed occurrences to `count`, which is
    /// at least 1. That step's whole gradient is applied, and earlier ones are dropped. Until then
    /// the id *waits*, and no lookup sees it.
    pub fn admit_after(mut self, count: u32) -> Self {
        self.admit_after = count;
        self
    }

    /// Evicts a row, or forgets a waiting id, once `steps` steps in a row have not updated it.
    /// `steps` is at least 1. Loads, and the steps during which the table is frozen, do not count.
    pub fn evict_idle(mut self, steps: u64) -> Self {
        self.evict_idle = Some(steps);
        self
    }

    /// Keeps at most `rows` rows after any step, over all ranks. `rows` is at least 1.
    pub fn max_rows(mut self, rows: usize) -> Self {
        self.max_rows = Some(rows);
        self
    }

    /// Chooses the rows that go when there are more than `max_rows`. The default is recency.
    pub fn evict_by(mut self, policy: EvictBy) -> Self {
        self.evict_by = policy;
        self
    }

    /// Freezes the table, or thaws it. Steps ignore the gradients of a frozen table, and its rows
    /// do not grow idle. Assignments, removals and `max_rows` still apply.
    pub fn frozen(mut self, frozen: bool) -> Self {
        self.frozen = frozen;
        self
    }

    /// Keeps at most this many waiting ids after any step. The default is `max_rows`, or else
    /// 4,194,304.
    ///
    /// Mostly the ids that have waited longest are dropped, but a random few are kept for much
    /// longer. So admission goes on even if ids come again only after many more others than can
    /// wait.
    pub fn max_waiting(mut self, ids: usize) -> Self {
        self.max_waiting = Some(ids);
        self
    }

    /// Checks the settings, and lays out a row.
    pub(super) fn format(&self) -> Result<Format> {
        if !(1..=MAX_DIM).contains(&self.dim) {
            let reason = format!("a row has from 1 to {MAX_DIM} weights, not {}", self.dim);
            return Err(Error::invalid("dimension", reason));
        }
        let counts = [
            ("`admit_after`", Some(self.admit_after.into())),
            ("`evict_idle`", self.evict_idle),
            ("`max_rows`", self.max_rows.map(|rows| rows as u64)),
            ("`max_waiting`", self.max_waiting.map(|ids| ids as u64)),
        ];
        if let Some((what, _)) = counts.iter().find(|(_, count)| *count == Some(0)) {
            return Err(Error::invalid(what, "it must be at least 1"));
        }
        let has_count = self.evict_by == EvictBy::Frequency;
        if has_count && self.max_rows.is_none() {
            return Err(Error::invalid(
                "`evict_by`",
                "eviction by frequency needs a `max_rows`",
            ));
        }
        let precision = Precision::of(self.dtype)?;
        self.init.check(precision.largest())?;
        self.optimizer.check()?;
        Ok(Format::new(
            self.dim,
            precision,
            self.optimizer.state_len(self.dim),
            has_count,
        ))
    }

    /// A phrase for each setting, which can follow "has" in an error message. Ranks compare their
    /// settings by these phrases.
    pub(super) fn describe(&self) -> [String; 10] {
        let Self {
            dim,
            init,
            optimizer,
            dtype,
            admit_after,
            evict_idle,
            max_rows,
            evict_by,
            max_waiting,
            frozen,
            borrows_optimizer: _,
        } = self;
        [
            format!("rows of {dim}"),
            format!("weights of {dtype}"),
            format!("the initial rows {init:?}"),
            format!("{:?}", optimizer.in_full()),
            format!("`admit_after` {admit_after}"),
            format!("`evict_idle` {evict_idle:?}"),
            format!("`max_rows` {max_rows:?}"),
            format!("eviction by {evict_by:?}"),
            format!("`max_waiting` {max_waiting:?}"),
            format!("`frozen` {frozen}"),
        ]
    }

    /// The most waiting ids that the table keeps, with the default filled in.
    pub(super) fn waiting_limit(&self) -> usize {
        self.max_waiting
            .or(self.max_rows)
            .unwrap_or(DEFAULT_MAX_WAITING)
    }

    /// The number of classes in the order of eviction, for the map of rows and for the map of
    /// waiting ids. It is 0 for rows that are never evicted, which need no order.
    pub(super) fn classes(&self) -> [usize; 2] {
        let rows = match self.evict_by {
            EvictBy::Frequency => frequency::CLASSES,
            EvictBy::Recency => usize::from(self.evict_idle.is_some() || self.max_rows.is_some()),
        };
        [rows, admission::classes(self.waiting_limit())]
    }

    /// Whether a step needs to know how often each id was pushed.
    pub(super) fn counts_occurrences(&self) -> bool {
        self.admit_after > 1 || self.evict_by == EvictBy::Frequency
    }

    /// Whether any limit is lower than it was in the `earlier` settings.
    pub(super) fn is_tighter_than(&self, earlier: &Self) -> bool {
        let limits = |of: &Self| {
            let rows = of.max_rows.map_or(u64::MAX, |rows| rows as u64);
            [
                rows,
                of.waiting_limit() as u64,
                of.evict_idle.unwrap_or(u64::MAX),
            ]
        };
        limits(self)
            .into_iter()
            .zip(limits(earlier))
            .any(|(now, then)| now < then)
    }
}

/// Settings that have been checked, and the layout of a row that follows from them.
#[derive(Clone, PartialEq)]
pub(super) struct Setup {
    pub(super) config: TableConfig,
    pub(super) format: Format,
    /// How many times the optimiser has been told to start afresh. A step resets the optimiser's
    /// state when this has changed.
    pub(super) restarts: u64,
}

impl Setup {
    pub(super) fn new(config: TableConfig) -> Result<Self> {
        let format = config.format()?;
        Ok(Self {
            config,
            format,
            restarts: 0,
        })
    }

    /// Whether the optimiser can go on from the state that it had under the `earlier` settings.
    pub(super) fn has_the_state_of(&self, earlier: &Self) -> bool {
        let kind = |of: &Self| (of.config.optimizer.method, of.format.state, of.restarts);
        kind(self) == kind(earlier)
    }

    /// Whether the rows that were written under the `earlier` settings can stay as they are.
    pub(super) fn has_the_rows_of(&self, earlier: &Self) -> bool {
        self.format == earlier.format && self.has_the_state_of(earlier)
    }
}
