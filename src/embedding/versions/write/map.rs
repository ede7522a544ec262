//! The writer's state for one map, and what one attempt at a step leaves in it for the next.
//!
//! An attempt logs its changes, and alters nothing else that could affect a later result. The next
//! attempt on the map begins by *settling* that log. If the logged step was published, settling
//! brings the order of eviction up to date and hands the replaced versions to [garbage
//! collection](super::reclaim). If the step failed, settling undoes the changes.

use std::mem;
use std::sync::Arc;

use super::chains::{Chains, Change};
use super::order::Order;
use super::reclaim::{Retained, undo};
use crate::embedding::versions::read::RowMap;
use crate::embedding::versions::step::Step;
use crate::embedding::versions::timeline::{Attempt, Lease};
use crate::error::Result;
use crate::map::MODEL_OR_FUZZING;
use crate::rows::room;

/// Limits how many versions of ended leases one attempt frees in a map. The limit is this number
/// plus the number of changes that the map's last attempt made.
const RELEASE_BUDGET: usize = if MODEL_OR_FUZZING { 1 } else { 8192 };

/// The part of a map that its one writer uses. A step changes it through an
/// [`Editor`](super::Editor).
pub(crate) struct RowMapWriter {
    pub(super) chains: Chains,
    /// The replaced versions that have not been freed yet.
    retained: Retained,
    pub(super) order: Order,
    /// The log of the last attempt's changes, in order.
    pub(super) changes: Vec<Change>,
    /// The step that the last attempt was making.
    pub(super) step: Step,
    /// The step of the last attempt that began on this map. Unlike `step`, it is set even if
    /// settling fails.
    visited: Step,
    /// The ids that the last attempt removed.
    pub(super) removed: Vec<u64>,
}

impl RowMapWriter {
    /// An empty map whose rows have `words` words, on the timeline of `lease`.
    pub(crate) fn new(lease: &Lease, words: usize) -> Result<Self> {
        Self::on(lease.timeline, words)
    }

    /// Like [`new`](Self::new), on the timeline of this map.
    pub(crate) fn sibling(&self, words: usize) -> Result<Self> {
        Self::on(self.chains.map().timeline, words)
    }

    pub(super) fn on(timeline: u64, words: usize) -> Result<Self> {
        Ok(Self {
            chains: Chains::new(timeline, words)?,
            retained: Retained::default(),
            order: Order::default(),
            changes: Vec::new(),
            step: Step::ZERO,
            visited: Step::ZERO,
            removed: Vec::new(),
        })
    }

    /// Keeps the rows in the order of eviction from now on, divided into `classes` classes. With 0
    /// classes no order is kept.
    ///
    /// # Panics
    ///
    /// If the number of classes changes while an attempt's changes have not been settled.
    pub(crate) fn order_by(&mut self, classes: usize) -> Result<()> {
        if classes != self.order.0.len() {
            assert!(self.changes.is_empty(), "the map is being written");
            self.order = Order::of(&self.chains, classes)?;
        }
        Ok(())
    }

    /// The part of the map that readers use.
    pub(crate) fn for_readers(&self) -> Arc<RowMap> {
        self.chains.map().clone()
    }

    /// The ids that the last attempt removed or evicted.
    pub(crate) fn removed(&self) -> &[u64] {
        &self.removed
    }

    /// The number of ids that have a row.
    pub(crate) fn rows(&self) -> usize {
        self.chains.rows()
    }

    /// The number of slots that hold a replaced version or a tombstone.
    pub(crate) fn retained(&self) -> usize {
        self.chains.retained()
    }

    /// The memory of the map: its slots, its index, and the writer's lists.
    pub(crate) fn bytes(&self) -> usize {
        let logs = self.changes.capacity() * size_of::<Change>()
            + self.removed.capacity() * size_of::<u64>();
        self.chains.bytes() + self.retained.bytes() + self.order.bytes() + logs
    }

    /// A lower bound on how many of the map's [`bytes`](Self::bytes) a copy of it would not need.
    pub(crate) fn spare_bytes(&self) -> usize {
        self.chains.spare_bytes()
    }

    /// Whether the [spare bytes](Self::spare_bytes) exceed a quarter of the size of the rows, and
    /// are enough to be worth a copy.
    #[cfg(feature = "checkpoint")]
    pub(crate) fn is_wasteful(&self) -> bool {
        let few = if MODEL_OR_FUZZING { 0 } else { 4 << 20 };
        self.spare_bytes() > few.max(self.chains.bytes_of_rows() / 4)
    }

    /// Whether the next attempt has work to do on this map even if it writes nothing: a log to
    /// settle, or versions or index segments to free.
    pub(crate) fn is_unsettled(&self) -> bool {
        !self.changes.is_empty() || self.retained.has_released() || self.chains.index.has_replaced()
    }

    /// The steps of the leases for which the map began to retain versions during the last step.
    /// When such a lease ends, the first attempt after that must begin on this map. The end is not
    /// reported again, so otherwise those versions would never be freed.
    pub(crate) fn new_leases(&self) -> &[Step] {
        &self.retained.new_leases
    }

    /// A lower bound on the steps that made the map's rows. It is valid only if the map is settled,
    /// and is `None` if the order of eviction is empty or is not kept.
    pub(crate) fn oldest_step(&self) -> Option<Step> {
        self.order
            .0
            .iter()
            .filter_map(|queue| queue.first_step())
            .min()
    }

    /// Accepts or undoes the last attempt's changes, frees versions whose leases have ended, and
    /// prepares the map for `attempt`.
    pub(super) fn settle(&mut self, attempt: &Attempt<'_>) -> Result<()> {
        assert_eq!(
            attempt.timeline(),
            self.chains.map().timeline,
            "a step of another store"
        );
        let (count, has_failed) = (self.changes.len(), self.step == attempt.step());
        if mem::replace(&mut self.visited, attempt.step()) != attempt.step() {
            self.retained.new_leases.clear();
        }
        if !has_failed {
            self.chains.stamp.writes = 0;
        }
        self.retained.note_ended_leases(&self.chains, attempt);
        self.chains.index.free_replaced();
        self.removed.clear();
        if !has_failed {
            self.accept_changes(attempt)?;
        } else if count > 0 {
            self.chains.begin_write(self.step);
            undo(&mut self.chains, &self.changes)?;
        }
        // Free a log that one huge step has left much larger than is needed now.
        if room::is_oversized(&self.changes, count) {
            (self.changes, self.removed) = Default::default();
        }
        self.changes.clear();
        self.step = attempt.step();
        self.retained
            .release(&mut self.chains, attempt, count + RELEASE_BUDGET)
    }

    /// Processes the log of a step that was published. Retires the versions that it replaced, and
    /// appends its new rows to the order of eviction.
    fn accept_changes(&mut self, attempt: &Attempt<'_>) -> Result<()> {
        let Self {
            chains,
            retained,
            order,
            changes,
            step,
            ..
        } = self;
        if changes.is_empty() {
            return Ok(());
        } else if order.0.is_empty() {
            return retained.retire(chains, attempt, *step, changes, false);
        }
        let counts = order.count(chains, changes);
        order.reserve(&counts)?;
        retained.retire(chains, attempt, *step, changes, true)?;
        for change in changes.drain(..).filter(|change| change.new.is_row()) {
            order.push(chains, *step, change.new);
        }
        order.tidy(chains, &counts)
    }
}
