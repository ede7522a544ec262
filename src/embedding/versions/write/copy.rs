//! Copies a map's rows into a new map, which has no spare slot and may lay its rows out
//! differently.
//!
//! The old map is left as it is, for the snapshots that still refer to it. Each id is written once
//! and nothing is freed, so any lease may read the copy.

use super::map::RowMapWriter;
use super::replace::replace;
use crate::embedding::versions::heads::Heads;
use crate::embedding::versions::memory::{Row, RowMut};
use crate::error::Result;
use crate::rows::room;

const BLOCK: usize = 4096;
const LOOKAHEAD: usize = 16;

impl RowMapWriter {
    /// Returns a new map with the newest row of each id. Its rows have `words` words, and `convert`
    /// gets each id with its old row and the new one to write. Each row keeps the step that made
    /// it. The copy has no order of eviction until it is [given](Self::order_by) one.
    pub(crate) fn copy(
        &self,
        words: usize,
        mut convert: impl FnMut(u64, Row<'_>, RowMut<'_>),
    ) -> Result<Self> {
        let (old, mut rows, mut heads) = (&self.chains, Vec::new(), Heads::default());
        room::reserve(&mut rows, old.rows(), "a copy of a table")?;
        rows.extend((old.index.directory().linked()).filter(|(_, link)| link.is_row()));

        let (mut copy, step) = (Self::on(old.map().timeline, words)?, old.stamp.written);
        let Self {
            chains, changes, ..
        } = &mut copy;
        chains.begin_write(step);
        (chains.index).reserve(rows.len(), rows.iter().map(|&(id, _)| id))?;
        for block in rows.chunks(BLOCK) {
            heads.set(block.iter().map(|&(id, _)| id))?;
            replace(chains, changes, step, &mut [&mut heads], |lists| {
                for (position, &(id, link)) in block.iter().enumerate() {
                    if let Some(&(_, later)) = block.get(position + LOOKAHEAD) {
                        old.row_slot(later).prefetch_header();
                        old.row_slot(later).prefetch(words.min(64));
                    }
                    let made = old.row_slot(link).step();
                    convert(id, old.row(link), lists[0].next_made_by(made));
                }
                Ok(())
            })?;
            changes.clear();
        }
        chains.index.free_replaced();
        (*changes, chains.free) = Default::default();
        Ok(copy)
    }

    /// Returns a [copy](Self::copy) whose rows are unchanged.
    pub(crate) fn duplicate(&self) -> Result<Self> {
        self.copy(self.chains.map().words(), |_, from, to| {
            to.words.copy_from_slice(from.words);
            *to.extra = *from.extra;
        })
    }
}
