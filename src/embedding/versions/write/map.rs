//! What one attempt at a step leaves in a map for the next.
//!
//! An attempt logs its changes, and alters nothing else that decides a later result. The next attempt
//! finds the log. If that step was published, it brings the order of eviction up to date and retires
//! what was replaced. If not, it undoes the changes.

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

/// The versions that a step may release in a map, beyond as many as the last one replaced.
const RELEASE_BUDGET: usize = if MODEL_OR_FUZZING { 1 } else { 8192 };

/// The part of a map that its writer uses.
pub(crate) struct RowMapWriter {
    pub(super) chains: Chains,
    retained: Retained,
    pub(super) order: Order,
    /// What the last attempt changed, in order, and the step that it was making.
    pub(super) changes: Vec<Change>,
    pub(super) step: Step,
    /// The step of the last attempt that came here, even if that failed before it had settled the map.
    visited: Step,
    /// The ids that the last attempt removed.
    pub(super) removed: Vec<u64>,
}

impl RowMapWriter {
    /// An empty map of rows of so many `words`, on the timeline of `lease`.
    pub(crate) fn new(lease: &Lease, words: usize) -> Result<Self> {
        Self::on(lease.timeline, words)
    }

    /// The same, on the timeline of this map.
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

    /// Keeps the rows in the order of eviction from now on, in so many `classes`, or in no order if there are none.
    ///
    /// # Panics
    ///
    /// If that is a change, and an attempt's changes have not been settled.
    pub(crate) fn order_by(&mut self, classes: usize) -> Result<()> {
        if classes != self.order.0.len() {
            assert!(self.changes.is_empty(), "the map is being written");
            self.order = Order::of(&self.chains, classes)?;
        }
        Ok(())
    }

    /// The part that readers use.
    pub(crate) fn for_readers(&self) -> Arc<RowMap> {
        self.chains.map().clone()
    }

    /// The ids that the last attempt removed or evicted.
    pub(crate) fn removed(&self) -> &[u64] {
        &self.removed
    }

    pub(crate) fn rows(&self) -> usize {
        self.chains.rows()
    }

    /// The slots that are in use, other than for those rows.
    pub(crate) fn retained(&self) -> usize {
        self.chains.retained()
    }

    pub(crate) fn bytes(&self) -> usize {
        let logs = self.changes.capacity() * size_of::<Change>()
            + self.removed.capacity() * size_of::<u64>();
        self.chains.bytes() + self.retained.bytes() + self.order.bytes() + logs
    }

    /// The share of those that a copy of the map would not need, at the least.
    pub(crate) fn spare_bytes(&self) -> usize {
        self.chains.spare_bytes()
    }

    /// Whether that share is over a quarter of its rows' size, and is large enough to be worth a copy.
    #[cfg(feature = "checkpoint")]
    pub(crate) fn is_wasteful(&self) -> bool {
        let few = if MODEL_OR_FUZZING { 0 } else { 4 << 20 };
        self.spare_bytes() > few.max(self.chains.bytes_of_rows() / 4)
    }

    /// Whether the next attempt has work here, even if it writes nothing.
    pub(crate) fn is_unsettled(&self) -> bool {
        !self.changes.is_empty() || self.retained.has_released() || self.chains.index.has_replaced()
    }

    /// The leases that the map has begun to keep versions for during the last step. The first attempt after the end
    /// of each must begin on this map, or those versions stay for good.
    pub(crate) fn new_leases(&self) -> &[Step] {
        &self.retained.new_leases
    }

    /// In a map that is settled, no row that can be evicted is older than this step.
    pub(crate) fn oldest_step(&self) -> Option<Step> {
        self.order
            .0
            .iter()
            .filter_map(|queue| queue.first_step())
            .min()
    }

    /// Deals with what the last attempt left, and makes the map `attempt`'s.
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
        // A log that one huge step left behind is given back.
        if room::is_oversized(&self.changes, count) {
            (self.changes, self.removed) = Default::default();
        }
        self.changes.clear();
        self.step = attempt.step();
        self.retained
            .release(&mut self.chains, attempt, count + RELEASE_BUDGET)
    }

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
