//! A list of ids, with the result of searching a map's index for each. A lookup fills the list in,
//! and the next step can then write the same ids without searching again.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::index::{Directory, Entry};
use super::memory::Link;
use super::step::Step;
use crate::error::Result;
use crate::rows::kernel::BURST;
use crate::rows::room;

const WHAT: &str = "a list of ids";

/// Identifies one state of one map, so that a search can be checked for staleness. While a map's
/// stamp stays the same, so do the index entries and the links of its rows.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Stamp {
    /// The map's id.
    pub(super) map: u64,
    /// The last step that has written to the map, or tried to.
    pub(super) written: Step,
    /// How many times that step has begun a write. It is reset to 0 by the first attempt after the
    /// step was published, so that the writer's stamp then equals the one that readers made.
    pub(super) writes: u64,
}

/// The result of searching for one id: its entry in the index, and the link to its newest version.
/// If the link is `NONE`, the entry means nothing.
#[derive(Clone, Copy, Default)]
pub(super) struct Head {
    pub(super) entry: Entry,
    pub(super) link: Link,
}

impl Head {
    /// Looks for `id` in the bucket that `self.entry` names. Returns `true` if the search must go
    /// on to the next bucket, which it then prefetches.
    #[inline(always)]
    fn probe(&mut self, index: &Directory, id: u64) -> bool {
        let (entry, link) = index.probe(self.entry, id);
        (self.entry, self.link) = (entry, link.unwrap_or(Link::NONE));
        if link.is_none() {
            index.prefetch(entry);
        }
        link.is_none()
    }
}

/// A list of ids, and the cached [`Head`] of each.
#[derive(Default)]
pub(crate) struct Heads {
    pub(super) ids: Vec<u64>,
    /// The head of each id, as the last search found it.
    pub(super) heads: Vec<Head>,
    /// The state of the map that `heads` are right for, or `None` if a step must search again.
    pub(super) stamp: Option<Stamp>,
}

impl Heads {
    #[inline(always)]
    pub(crate) fn ids(&self) -> &[u64] {
        &self.ids
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.ids.len()
    }

    /// Returns the ids for changing, and marks their heads as stale.
    pub(crate) fn ids_mut(&mut self) -> &mut Vec<u64> {
        self.stamp = None;
        &mut self.ids
    }

    /// Replaces the list's ids by `ids`, and marks the heads as stale.
    pub(crate) fn set(&mut self, ids: impl ExactSizeIterator<Item = u64>) -> Result<()> {
        self.ids_mut().clear();
        room::extend(&mut self.ids, ids, WHAT)
    }

    /// Replaces the contents by the ids and heads at these `positions` of `other`.
    pub(crate) fn copy_from(&mut self, other: &Self, positions: Range<usize>) -> Result<()> {
        room::resize(self.ids_mut(), positions.len(), WHAT)?;
        self.ids.copy_from_slice(&other.ids[positions.clone()]);
        if other.stamp.is_some() {
            room::resize(&mut self.heads, positions.len(), WHAT)?;
            self.heads.copy_from_slice(&other.heads[positions]);
        }
        self.stamp = other.stamp;
        Ok(())
    }

    /// Replaces the contents by ids from several `lists`. Each of `picks` is the index of a list
    /// and a position in that list. The heads are copied too if all lists have the same stamp.
    pub(crate) fn pick_from(
        &mut self,
        lists: &[&Self],
        picks: impl ExactSizeIterator<Item = (usize, usize)>,
    ) -> Result<()> {
        let is_shared = |stamp: &Stamp| lists.iter().all(|list| list.stamp == Some(*stamp));
        let stamp = lists
            .first()
            .and_then(|first| first.stamp)
            .filter(is_shared);
        self.ids_mut().clear();
        self.heads.clear();
        room::reserve(&mut self.ids, picks.len(), WHAT)?;
        room::reserve(&mut self.heads, picks.len(), WHAT)?;
        for (list, position) in picks {
            self.ids.push(lists[list].ids[position]);
            self.heads
                .extend(stamp.map(|_| lists[list].heads[position]));
        }
        self.stamp = stamp;
        Ok(())
    }

    /// Keeps the ids at the positions that `keep` accepts. `keep` is called once for each position,
    /// in order.
    pub(crate) fn retain(&mut self, mut keep: impl FnMut(usize) -> bool) {
        let (stamp, mut kept) = (self.stamp.take(), 0);
        for position in 0..self.ids.len() {
            self.ids[kept] = self.ids[position];
            if stamp.is_some() {
                self.heads[kept] = self.heads[position];
            }
            kept += usize::from(keep(position));
        }
        self.ids.truncate(kept);
        self.heads.truncate(kept);
        self.stamp = stamp;
    }

    /// Whether the id at `position` had a row when the list was last searched for.
    #[inline(always)]
    pub(crate) fn has_row(&self, position: usize) -> bool {
        self.heads[position].link.is_row()
    }

    /// Searches `index` for the head of each id. The caller sets the stamp afterwards.
    ///
    /// The buckets of later ids are prefetched, so that many cache misses overlap. If an id's
    /// bucket has overflowed, the id is put aside until the next bucket has been prefetched too.
    pub(super) fn search(&mut self, index: &Directory) -> Result<()> {
        self.stamp = None;
        room::resize(&mut self.heads, self.ids.len(), WHAT)?;
        let (ids, heads) = (&self.ids[..], &mut self.heads[..]);
        let begin = |heads: &mut [Head], first: usize| {
            let burst = first.min(ids.len())..ids.len().min(first + 2 * BURST);
            for (head, &id) in heads[burst.clone()].iter_mut().zip(&ids[burst]) {
                head.entry = index.home(id);
                index.prefetch(head.entry);
            }
        };
        let mut put_off = ArrayVec::<usize, BURST>::new();
        begin(heads, 0);
        for (position, &id) in ids.iter().enumerate() {
            if position % (2 * BURST) == 0 {
                begin(heads, position + 2 * BURST);
            }
            if heads[position].probe(index, id) {
                while put_off.is_full() {
                    put_off.retain(|&mut position| heads[position].probe(index, ids[position]));
                }
                put_off.push(position);
            }
        }
        while !put_off.is_empty() {
            put_off.retain(|&mut position| heads[position].probe(index, ids[position]));
        }
        Ok(())
    }
}
