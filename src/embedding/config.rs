//! A table's settings.

use super::row::{Format, Init, Optimizer, Precision};
use crate::error::{Error, Result};
use crate::tensor::DType;

const MAX_DIM: usize = 1 << 16;
const DEFAULT_MAX_WAITING: usize = 1 << 22;

/// The settings of a table, which [`add_table`](super::EmbeddingStore::add_table) checks.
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
pub struct TableConfig {
    pub(super) dim: usize,
    pub(super) init: Init,
    pub(super) optimizer: Optimizer,
    pub(super) dtype: DType,
    pub(super) admit_after: u32,
    pub(super) evict_idle: Option<u64>,
    pub(super) max_rows: Option<usize>,
    pub(super) max_waiting: Option<usize>,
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
            max_waiting: None,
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

    /// Gives an id its row only in the step that brings its pushed occurrences to `count`, which is at
    /// least 1. That step's whole gradient is applied, and earlier ones are dropped. Until then the id
    /// *waits*, and no lookup sees it.
    pub fn admit_after(mut self, count: u32) -> Self {
        self.admit_after = count;
        self
    }

    /// Evicts a row, or forgets a waiting id, once `steps` steps in a row have not updated it. `steps`
    /// is at least 1.
    pub fn evict_idle(mut self, steps: u64) -> Self {
        self.evict_idle = Some(steps);
        self
    }

    /// Keeps at most `rows` rows after any step, over all ranks. A table with more loses those that were updated longest
    /// ago, and of those the lowest ids. `rows` is at least 1.
    pub fn max_rows(mut self, rows: usize) -> Self {
        self.max_rows = Some(rows);
        self
    }

    /// Keeps at most this many waiting ids after any step. The default is `max_rows`, or else 4,194,304.
    ///
    /// Mostly the ids that have waited longest are dropped, but a random few are kept for much longer. So admission
    /// goes on even if ids come again only after many more others than can wait.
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
        let precision = Precision::of(self.dtype)?;
        self.init.check(precision.largest())?;
        self.optimizer.check()?;
        Ok(Format::new(
            self.dim,
            precision,
            self.optimizer.state_len(self.dim),
        ))
    }

    /// Each setting, to follow "has".
    pub(super) fn describe(&self) -> [String; 8] {
        let Self {
            dim,
            init,
            optimizer,
            dtype,
            admit_after,
            evict_idle,
            max_rows,
            max_waiting,
        } = self;
        [
            format!("rows of {dim}"),
            format!("weights of {dtype}"),
            format!("the initial rows {init:?}"),
            format!("{optimizer:?}"),
            format!("`admit_after` {admit_after}"),
            format!("`evict_idle` {evict_idle:?}"),
            format!("`max_rows` {max_rows:?}"),
            format!("`max_waiting` {max_waiting:?}"),
        ]
    }

    pub(super) fn waiting_limit(&self) -> usize {
        self.max_waiting
            .or(self.max_rows)
            .unwrap_or(DEFAULT_MAX_WAITING)
    }
}
