//! Gives many ids new rows at once.
//!
//! The map's writer finds the ids' entries and sets free slots aside. Any number of threads then
//! fill those slots, which are in no chain yet, and read the old rows, which nobody writes. Finally
//! the writer points the index at all the new slots.

#![allow(unsafe_code)]

use arrayvec::ArrayVec;

use super::chains::{Chains, Change};
use crate::embedding::versions::heads::{Head, Heads};
use crate::embedding::versions::memory::{Link, Row, RowMut, Slot};
use crate::embedding::versions::step::Step;
use crate::error::Result;
use crate::rows::kernel::BURST;
use crate::rows::room;

/// One list of ids with their new slots, which one thread fills in order.
pub(crate) struct Replacing<'a> {
    chains: &'a Chains,
    step: Step,
    ids: &'a [u64],
    heads: &'a [Head],
    /// The new slot of each id.
    new: &'a [Link],
    /// How many of the new slots have been handed out to be filled.
    done: usize,
}

impl<'a> Replacing<'a> {
    #[inline(always)]
    pub(crate) fn ids(&self) -> &'a [u64] {
        self.ids
    }

    /// The row that is being replaced for the id at `position`, and the step that made it.
    #[inline(always)]
    pub(crate) fn old(&self, position: usize) -> Option<(Row<'a>, Step)> {
        let link = Some(self.heads[position].link).filter(|link| link.is_row())?;
        Some((self.chains.row(link), self.chains.row_slot(link).step()))
    }

    /// The new row of the id at `position`, which [`next`](Self::next) must already have handed
    /// out.
    pub(crate) fn filled(&self, position: usize) -> Row<'_> {
        self.chains.row(self.new[..self.done][position])
    }

    /// Hands out the new row of the next id. It still has the slot's old contents, which the caller
    /// must overwrite.
    #[inline(always)]
    pub(crate) fn next(&mut self) -> RowMut<'_> {
        self.next_made_by(self.step)
    }

    /// Like [`next`](Self::next), but records `step` as the step that made the row. An earlier step
    /// than the current one is allowed only in a map that has no reader.
    #[inline(always)]
    pub(super) fn next_made_by(&mut self, step: Step) -> RowMut<'_> {
        self.fill(self.chains.row_slot(self.new[self.done]), step)
    }

    /// Writes the header of `slot`, which is the new slot of the next id, and returns its row.
    #[inline(always)]
    fn fill(&mut self, slot: Slot<'a>, step: Step) -> RowMut<'_> {
        slot.rewrite(self.ids[self.done], step, self.heads[self.done].link);
        self.done += 1;
        // SAFETY: the slot was free, so the leases that saw it have ended, and it is handed out
        // only here and only once. No reader looks at its row until the step is published, which is
        // after `replace` has returned.
        unsafe { slot.row_mut() }
    }
}

/// Wraps a [`Replacing`] for a loop that prefetches. It keeps the addresses of the slots for a
/// sliding window of positions, so that each address is computed only once.
pub(crate) struct Window<'a, 'rows> {
    rows: &'rows mut Replacing<'a>,
    /// A ring buffer with the old and the new slot of the last `LEN` positions before `found`.
    /// Position `p` is at index `p % LEN`.
    slots: ArrayVec<(Option<Slot<'a>>, Slot<'a>), { Window::LEN }>,
    /// The number of ids whose slots have been found, which is where the window ends.
    found: usize,
}

impl<'a, 'rows> Window<'a, 'rows> {
    pub(crate) const LEN: usize = 4 * BURST;

    #[inline(always)]
    pub(crate) fn new(rows: &'rows mut Replacing<'a>) -> Self {
        Self {
            rows,
            slots: ArrayVec::new(),
            found: 0,
        }
    }

    #[inline(always)]
    pub(crate) fn rows(&self) -> &Replacing<'a> {
        self.rows
    }

    /// Moves the window forward by up to `count` ids, and prefetches the headers of their slots.
    #[inline(always)]
    pub(crate) fn advance(&mut self, count: usize) {
        let Replacing {
            chains, heads, new, ..
        } = *self.rows;
        let positions = self.found..heads.len().min(self.found + count);
        for (head, &new) in heads[positions.clone()].iter().zip(&new[positions]) {
            let (old, new) = (
                head.link.is_row().then(|| chains.row_slot(head.link)),
                chains.row_slot(new),
            );
            old.into_iter().chain([new]).for_each(Slot::prefetch_header);
            match self.slots.get_mut(self.found % Self::LEN) {
                Some(slots) => *slots = (old, new),
                None => self.slots.push((old, new)),
            }
            self.found += 1;
        }
    }

    /// Prefetches the first `words` words of the old and the new row at `position`. For a position
    /// outside the window it may prefetch other rows, which is harmless.
    #[inline(always)]
    pub(crate) fn prefetch(&self, position: usize, words: usize) {
        if let Some(&(old, new)) = self.slots.get(position % Self::LEN) {
            old.inspect(|old| old.prefetch(words));
            new.prefetch_to_write(words);
        }
    }

    /// The row that is being replaced for the id at `position`, which must be in the window.
    #[inline(always)]
    pub(crate) fn old(&self, position: usize) -> Option<Row<'a>> {
        // SAFETY: it is a row in a chain, which nobody writes while the chains are borrowed.
        self.slots[position % Self::LEN]
            .0
            .map(|slot| unsafe { slot.row() })
    }

    /// Hands out the new row of the next id. It still has the slot's old contents, which the caller
    /// must overwrite.
    #[inline(always)]
    pub(crate) fn next(&mut self) -> RowMut<'_> {
        let Replacing { done, step, .. } = *self.rows;
        assert!(
            self.found.wrapping_sub(done + 1) < Self::LEN,
            "the next id is not in the window"
        );
        self.rows.fill(self.slots[done % Self::LEN].1, step)
    }
}

/// Searches for the ids in `heads` again, unless the map is unchanged since their last search.
pub(super) fn refresh(chains: &Chains, heads: &mut Heads) -> Result<()> {
    if heads.stamp != Some(chains.stamp) {
        heads.search(chains.index.directory())?;
        heads.stamp = Some(chains.stamp);
    }
    Ok(())
}

/// Gives each id in `lists` a new row made by `step`, and appends the changes to `changes`. `fill`
/// gets a [`Replacing`] for each list, and must either fill every row or return an error. After an
/// error no id has a new row.
///
/// # Panics
///
/// If an id is listed twice.
pub(super) fn replace<R>(
    chains: &mut Chains,
    changes: &mut Vec<Change>,
    step: Step,
    lists: &mut [&mut Heads],
    fill: impl FnOnce(&mut [Replacing<'_>]) -> Result<R>,
) -> Result<R> {
    let count = lists.iter().map(|list| list.len()).sum();
    room::reserve(changes, count, "a step's changes")?;
    chains.ensure_free(false, count)?;
    lists
        .iter_mut()
        .try_for_each(|list| refresh(chains, list))?;
    if count > 0 {
        chains.begin_write(step);
    }
    let added = give_entries(chains, lists)?;

    let first = chains.free[0].len() - count;
    let mut new = &chains.free[0][first..];
    let items = lists.iter().map(|list| Replacing {
        chains,
        step,
        ids: &list.ids,
        heads: &list.heads,
        new: new.split_off(..list.len()).expect("they were claimed"),
        done: 0,
    });
    let mut items = Vec::from_iter(items);
    let filled = fill(&mut items)?;
    assert!(
        items.into_iter().all(|item| item.done == item.ids.len()),
        "a row was not filled"
    );

    let Chains {
        index,
        free: [free, _],
        head_counts: [rows, tombstones],
        ..
    } = chains;
    let mut new = free.drain(first..);
    for heads in lists.iter().map(|list| &list.heads) {
        let directory = index.directory();
        let prefetch = |first| {
            heads
                .iter()
                .skip(first)
                .take(BURST)
                .for_each(|head| directory.prefetch_to_write(head.entry))
        };
        prefetch(0);
        for ((position, &Head { entry, link: old }), new) in heads.iter().enumerate().zip(&mut new)
        {
            if position % BURST == 0 {
                prefetch(position + BURST);
            }
            assert!(directory.link(entry) == old, "an id is listed twice");
            index.set_link(entry, new);
            changes.push(Change { old, new });
            *tombstones -= usize::from(old.is_tombstone());
        }
    }
    *rows += added;
    Ok(filled)
}

/// Makes sure that each id which has no row has an index entry, and returns the number of those
/// ids. If that rebuilds part of the index, all heads in `lists` are searched for again.
fn give_entries(chains: &mut Chains, lists: &mut [&mut Heads]) -> Result<usize> {
    let is_new = |head: &Head| !head.link.is_row();
    let count = lists
        .iter()
        .map(|list| list.heads.iter().filter(|head| is_new(head)).count())
        .sum();
    if count == 0 {
        return Ok(0);
    }
    let pairs = lists
        .iter()
        .flat_map(|list| list.ids.iter().zip(&list.heads));
    let has_moved = chains.index.reserve(
        count,
        pairs.filter(|(_, head)| is_new(head)).map(|(&id, _)| id),
    )?;
    for list in lists {
        if has_moved {
            list.search(chains.index.directory())?;
        }
        for (&id, head) in list
            .ids
            .iter()
            .zip(&mut list.heads)
            .filter(|(_, head)| is_new(head))
        {
            (head.entry, head.link) = chains.index.entry(id);
        }
    }
    Ok(count)
}
