//! Fills a new map from a save. The map has no reader yet, so a replaced row is freed at once.

use super::map::RowMapWriter;
use super::replace::{refresh, replace};
use crate::embedding::versions::heads::{Head, Heads};
use crate::embedding::versions::memory::{Link, RowMut};
use crate::embedding::versions::step::Step;
use crate::embedding::versions::timeline::{Attempt, Lease};
use crate::error::Result;

/// A map that is being filled before any reader can reach it.
pub(crate) struct Loading {
    /// The map. Its readers' side is not shared until the load is finished.
    map: RowMapWriter,
    /// The earliest step whose lease may read the map.
    step: Step,
    /// Scratch memory for searches.
    heads: Heads,
}

impl Loading {
    /// Starts with an empty map whose rows have `words` words. The step of `lease` and all later
    /// steps will see the rows that are loaded.
    pub(crate) fn new(lease: &Lease, words: usize) -> Result<Self> {
        Ok(Self::of(RowMapWriter::new(lease, words)?, lease.step))
    }

    /// Like [`new`](Self::new), for the step that `attempt` is making.
    pub(crate) fn during(attempt: &Attempt<'_>, words: usize) -> Result<Self> {
        Ok(Self::of(
            RowMapWriter::on(attempt.timeline(), words)?,
            attempt.step(),
        ))
    }

    /// Starts with a copy of the newest rows of `map`. `step` and all later steps will see the
    /// result.
    pub(crate) fn copy_of(map: &RowMapWriter, step: Step) -> Result<Self> {
        Ok(Self::of(map.duplicate()?, step))
    }

    fn of(mut map: RowMapWriter, step: Step) -> Self {
        map.chains.start_at(step);
        Self {
            map,
            step,
            heads: Heads::default(),
        }
    }

    /// The number of ids that have a row.
    pub(crate) fn len(&self) -> usize {
        self.map.rows()
    }

    /// Replaces the map by a copy without spare slots, if it [is
    /// wasteful](RowMapWriter::is_wasteful).
    pub(crate) fn compact(&mut self) -> Result<()> {
        if self.map.is_wasteful() {
            *self = Self::copy_of(&self.map, self.step)?;
        }
        Ok(())
    }

    /// Makes room in the index for an entry for each of `ids`, so that it need not grow piecemeal.
    pub(crate) fn reserve(&mut self, ids: &[u64]) -> Result<()> {
        self.map.chains.begin_write(self.step);
        self.map
            .chains
            .index
            .reserve(ids.len(), ids.iter().copied())
            .map(drop)
    }

    /// Gives each of `ids`, which must be distinct, a new row. `fill` gets each id's position and
    /// its row to write. `steps` has the step that made each row, and a step after the load's own
    /// counts as that one.
    pub(crate) fn put(
        &mut self,
        ids: &[u64],
        steps: &[Step],
        mut fill: impl FnMut(usize, RowMut<'_>),
    ) -> Result<()> {
        let RowMapWriter {
            chains, changes, ..
        } = &mut self.map;
        self.heads.set(ids.iter().copied())?;
        chains.reserve_free([ids.len(), 0])?;
        replace(
            chains,
            changes,
            self.step,
            &mut [&mut self.heads],
            |lists| {
                for (position, &step) in steps.iter().enumerate() {
                    fill(position, lists[0].next_made_by(step.min(self.step)));
                }
                Ok(())
            },
        )?;
        changes
            .drain(..)
            .filter(|change| change.old.is_row())
            .for_each(|change| chains.free(change.old));
        chains.index.free_replaced();
        Ok(())
    }

    pub(crate) fn remove(&mut self, ids: &[u64]) -> Result<()> {
        let chains = &mut self.map.chains;
        if chains.rows() == 0 {
            return Ok(());
        }
        self.heads.set(ids.iter().copied())?;
        refresh(chains, &mut self.heads)?;
        chains.reserve_free([ids.len(), 0])?;
        chains.begin_write(self.step);
        for &Head { link, .. } in self.heads.heads.iter().filter(|head| head.link.is_row()) {
            chains.pop(link, Link::NONE);
        }
        Ok(())
    }

    /// Returns the map. It has no order of eviction until it is [given](RowMapWriter::order_by)
    /// one.
    pub(crate) fn finish(mut self) -> RowMapWriter {
        self.map.chains.index.free_replaced();
        self.map
    }
}
