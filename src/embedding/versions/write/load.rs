//! Fills a new map from a save. It has no reader yet, so a replaced row is freed at once.

use super::map::RowMapWriter;
use super::replace::{refresh, replace};
use crate::embedding::versions::heads::{Head, Heads};
use crate::embedding::versions::memory::{Link, RowMut};
use crate::embedding::versions::step::Step;
use crate::embedding::versions::timeline::{Attempt, Lease};
use crate::error::Result;

pub(crate) struct Loading {
    /// Nothing else has its versions until the load is finished.
    map: RowMapWriter,
    /// The step of the first lease.
    step: Step,
    heads: Heads,
}

impl Loading {
    /// An empty map, as from [`RowMapWriter::new`], whose rows the step of `lease` and all later ones will see.
    pub(crate) fn new(lease: &Lease, words: usize) -> Result<Self> {
        Ok(Self::of(RowMapWriter::new(lease, words)?, lease.step))
    }

    /// The same, for the step that `attempt` is making.
    pub(crate) fn during(attempt: &Attempt<'_>, words: usize) -> Result<Self> {
        Ok(Self::of(
            RowMapWriter::on(attempt.timeline(), words)?,
            attempt.step(),
        ))
    }

    /// A map that starts with the newest rows of another, and that `step` will see.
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

    /// Moves to a copy, if the map [is wasteful](RowMapWriter::is_wasteful).
    pub(crate) fn compact(&mut self) -> Result<()> {
        if self.map.is_wasteful() {
            *self = Self::copy_of(&self.map, self.step)?;
        }
        Ok(())
    }

    /// Makes room in the index for these ids, unless they have entries.
    pub(crate) fn reserve(&mut self, ids: &[u64]) -> Result<()> {
        self.map.chains.begin_write(self.step);
        self.map
            .chains
            .index
            .reserve(ids.len(), ids.iter().copied())
            .map(drop)
    }

    /// Gives each of the distinct `ids` a row, which `fill` gets with its position. `steps` made those rows.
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

    /// The map, which has no order of eviction until it is [given](RowMapWriter::order_by) one.
    pub(crate) fn finish(mut self) -> RowMapWriter {
        self.map.chains.index.free_replaced();
        self.map
    }
}
