//! One attempt's access to a map.

use super::chains::Change;
use super::map::RowMapWriter;
use super::order::Candidate;
use super::replace::{self, Replacing};
use crate::embedding::versions::heads::{Head, Heads};
use crate::embedding::versions::memory::{Link, Row};
use crate::embedding::versions::step::Step;
use crate::embedding::versions::timeline::Attempt;
use crate::error::Result;
use crate::rows::room;

const CANDIDATES: &str = "a list of rows to evict";

/// Reads and writes one map during an attempt. It borrows the attempt, so the step cannot be
/// published while an editor exists.
///
/// An id may be written several times. Readers then see only the last of those versions.
pub(crate) struct Editor<'a>(&'a mut RowMapWriter);

impl<'a> Editor<'a> {
    /// Begins `attempt` on `map`, by settling what the last attempt left there. Beginning the same
    /// attempt a second time undoes its changes to the map.
    ///
    /// # Panics
    ///
    /// If the attempt and the map belong to different timelines.
    pub(crate) fn begin(map: &'a mut RowMapWriter, attempt: &'a Attempt<'_>) -> Result<Self> {
        map.settle(attempt).map(|()| Self(map))
    }

    /// Calls [`RowMapWriter::order_by`]. This must be done before the editor makes any change.
    pub(crate) fn ordered_by(self, classes: usize) -> Result<Self> {
        self.0.order_by(classes).map(|()| self)
    }

    /// The step that is being made.
    pub(crate) fn step(&self) -> Step {
        self.0.step
    }

    #[cfg(feature = "checkpoint")]
    pub(crate) fn writer(&self) -> &RowMapWriter {
        self.0
    }

    /// The number of ids that have a row.
    pub(crate) fn len(&self) -> usize {
        self.0.rows()
    }

    /// Searches for the ids in `heads`, unless the map has not changed since they were last
    /// searched for.
    pub(crate) fn refresh(&self, heads: &mut Heads) -> Result<()> {
        replace::refresh(&self.0.chains, heads)
    }

    /// The newest row of the id at `position` in `heads`, including this attempt's changes.
    ///
    /// # Panics
    ///
    /// If the map has changed since `heads` were [refreshed](Self::refresh).
    #[inline(always)]
    pub(crate) fn row(&self, heads: &Heads, position: usize) -> Option<Row<'_>> {
        assert!(
            heads.stamp == Some(self.0.chains.stamp),
            "the search is stale"
        );
        heads
            .has_row(position)
            .then(|| self.0.chains.row(heads.heads[position].link))
    }

    /// Gives each id in `lists` a new row. `fill` gets a [`Replacing`] for each list, and must
    /// either fill every row or return an error.
    ///
    /// # Panics
    ///
    /// If an id is listed twice.
    pub(crate) fn replace<R>(
        &mut self,
        lists: &mut [&mut Heads],
        fill: impl FnOnce(&mut [Replacing<'_>]) -> Result<R>,
    ) -> Result<R> {
        let RowMapWriter {
            chains,
            changes,
            step,
            ..
        } = self.0;
        replace::replace(chains, changes, *step, lists, fill)
    }

    /// Like [`replace`](Self::replace), for one list.
    pub(crate) fn replace_list(
        &mut self,
        heads: &mut Heads,
        fill: impl FnOnce(&mut Replacing<'_>) -> Result<()>,
    ) -> Result<()> {
        match heads.len() {
            0 => Ok(()),
            _ => self.replace(&mut [heads], |lists| fill(&mut lists[0])),
        }
    }

    /// Removes the rows of the ids in `heads`, and returns how many had one.
    pub(crate) fn remove(&mut self, heads: &mut Heads) -> Result<usize> {
        self.refresh(heads)?;
        let RowMapWriter {
            chains,
            changes,
            step,
            removed,
            ..
        } = self.0;
        let (count, before) = (
            heads.heads.iter().filter(|head| head.link.is_row()).count(),
            chains.rows(),
        );
        if count > 0 {
            room::reserve(changes, count, "a step's changes")?;
            room::reserve(removed, count, "a step's changes")?;
            chains.ensure_free(true, count)?;
            chains.begin_write(*step);
        }
        for (&id, &Head { entry, link: old }) in heads.ids.iter().zip(&heads.heads) {
            // The second test skips an id that is listed twice and has just been removed.
            if old.is_row() && chains.index.directory().link(entry) == old {
                let new = chains.free[1].pop().expect("they were claimed");
                chains.slot(new).rewrite(id, *step, old);
                chains.set_head(entry, old, new);
                changes.push(Change { old, new });
                removed.push(id);
            }
        }
        Ok(before - chains.rows())
    }

    /// The number of rows in each class of the order of eviction, including this attempt's changes.
    pub(crate) fn census(&self) -> Vec<usize> {
        let counts = self.0.order.count(&self.0.chains, &self.0.changes);
        counts.into_iter().map(|[_, rows]| rows).collect()
    }

    /// The number of classes in the order of eviction.
    pub(crate) fn classes(&self) -> usize {
        self.0.order.0.len()
    }

    /// Returns the first `count` rows of `class` in the order of eviction, leaving out any that
    /// were made after step `last`. `heads` is scratch memory.
    pub(crate) fn oldest(
        &mut self,
        class: usize,
        count: usize,
        last: Step,
        heads: &mut Heads,
    ) -> Result<Vec<Candidate>> {
        let (mut found, mut batch, mut position) = (Vec::new(), Vec::new(), 0);
        // This step's changes are not in the queue yet, so the index has to confirm each row.
        while found.len() < count {
            let RowMapWriter { chains, order, .. } = &mut *self.0;
            while batch.len() < count - found.len()
                && let Some(row) = order.0[class].get(chains, position, last)?
            {
                room::push(&mut batch, row, CANDIDATES)?;
                position += 1;
            }
            if batch.is_empty() {
                break;
            }
            self.confirm(&mut batch, heads, &mut found)?;
        }

        let RowMapWriter {
            chains,
            order,
            changes,
            step,
            ..
        } = &*self.0;
        if found.len() < count && *step <= last {
            let ours = changes.iter().map(|change| change.new);
            for link in ours.filter(|&link| link.is_row() && order.class_of(chains, link) == class)
            {
                let (step, id) = (*step, chains.row_slot(link).id());
                room::push(&mut batch, (Candidate { step, id }, link), CANDIDATES)?;
            }
            batch.sort_unstable_by_key(|&(candidate, _)| candidate);
            self.confirm(&mut batch, heads, &mut found)?;
            found.truncate(count);
        }
        Ok(found)
    }

    /// Empties `batch`, and appends to `found` each of its rows that is still the newest version of
    /// its id.
    fn confirm(
        &self,
        batch: &mut Vec<(Candidate, Link)>,
        heads: &mut Heads,
        found: &mut Vec<Candidate>,
    ) -> Result<()> {
        heads.set(batch.iter().map(|(candidate, _)| candidate.id))?;
        self.refresh(heads)?;
        room::reserve(found, batch.len(), CANDIDATES)?;
        let is_head = |&((candidate, link), head): &((Candidate, Link), &Head)| {
            // The step is compared too, because a stale link's slot may have been reused for the
            // same id's newest row.
            head.link == link && self.0.chains.row_slot(link).step() == candidate.step
        };
        found.extend(
            batch
                .drain(..)
                .zip(&heads.heads)
                .filter(is_head)
                .map(|((candidate, _), _)| candidate),
        );
        Ok(())
    }
}
