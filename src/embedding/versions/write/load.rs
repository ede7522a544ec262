//! Fills a new map from a save. It has no reader yet, so a replaced row is freed at once.

use super::map::Versioned;
use super::replace::{refresh, replace};
use crate::embedding::versions::heads::{Head, Heads};
use crate::embedding::versions::memory::{Link, RowMut};
use crate::embedding::versions::timeline::Lease;
use crate::error::Result;

pub(crate) struct Loading {
    /// Nothing else has its versions until the load is finished.
    map: Versioned,
    /// The step of the first lease.
    step: u64,
    heads: Heads,
}

impl Loading {
    /// An empty map, as from [`Versioned::new`], whose rows the step of `lease` and all later ones will see.
    ///
    /// # Panics
    ///
    /// Unless that is the first step of its timeline. An older lease could follow a link to a row that the load has freed.
    pub(crate) fn new(lease: &Lease, words: usize) -> Result<Self> {
        assert!(lease.is_first, "a load after a step");
        let (map, step, heads) = (Versioned::new(lease, words)?, lease.step, Heads::default());
        Ok(Self { map, step, heads })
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
        steps: &[u64],
        mut fill: impl FnMut(usize, RowMut<'_>),
    ) -> Result<()> {
        let Versioned {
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

    /// The map, which has no order of eviction until it is [given](Versioned::order_by) one.
    pub(crate) fn finish(mut self) -> Versioned {
        self.map.chains.index.free_replaced();
        self.map
    }
}
