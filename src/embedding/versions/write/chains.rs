//! The writer's view of a map's chains of versions, with the index and the free lists.
//!
//! Every link in the index and in the free lists was claimed from the map's slots, and is in at
//! most one place: a chain, or a free list.

#![allow(unsafe_code)]

use std::sync::Arc;

use crate::embedding::versions::heads::Stamp;
use crate::embedding::versions::index::{Entry, IndexWriter};
use crate::embedding::versions::memory::{Claims, Link, Row, Slot};
use crate::embedding::versions::read::RowMap;
use crate::embedding::versions::step::Step;
use crate::error::Result;
use crate::rows::room;
use crate::sync::Ordering;

/// One entry in an attempt's log: a `new` version, and the `old` head that it replaced. `old` is
/// `NONE` if the id had no version.
#[derive(Clone, Copy)]
pub(super) struct Change {
    pub(super) old: Link,
    pub(super) new: Link,
}

pub(super) struct Chains {
    map: Arc<RowMap>,
    claims: Claims,
    pub(super) index: IndexWriter,
    /// The free lists, for rows and for tombstones. Slots are taken from the end, where the most
    /// recently freed ones are, since those may still be in the cache.
    pub(super) free: [Vec<Link>; 2],
    /// How many chains start with a row, and how many with a tombstone.
    pub(super) head_counts: [usize; 2],
    /// The map's current state, against which cached searches are checked.
    pub(super) stamp: Stamp,
}

impl Chains {
    pub(super) fn new(timeline: u64, words: usize) -> Result<Self> {
        let index = IndexWriter::new()?;
        let map = Arc::new(RowMap::new(timeline, words, index.published()));
        Ok(Self {
            stamp: Stamp {
                map: map.id,
                written: Step::ZERO,
                writes: 0,
            },
            map,
            // SAFETY: the slots are new, and this file gives the claims no others.
            claims: unsafe { Claims::new() },
            index,
            free: Default::default(),
            head_counts: [0; 2],
        })
    }

    pub(super) fn map(&self) -> &Arc<RowMap> {
        &self.map
    }

    /// Keeps leases on steps before `first` from reading the map.
    ///
    /// # Panics
    ///
    /// If the readers' side of the map has already been shared.
    #[cfg(feature = "checkpoint")]
    pub(super) fn start_at(&mut self, first: Step) {
        Arc::get_mut(&mut self.map)
            .expect("the map is new")
            .first_readable = first;
    }

    pub(super) fn rows(&self) -> usize {
        self.head_counts[0]
    }

    /// Whether any chain starts with a tombstone.
    pub(super) fn has_tombstones(&self) -> bool {
        self.head_counts[1] > 0
    }

    /// Counts the slots that are neither free nor hold an id's newest row: the replaced versions,
    /// and the tombstones at the heads of chains.
    pub(super) fn retained(&self) -> usize {
        self.claims.count() - self.free[0].len() - self.free[1].len() - self.rows()
    }

    pub(super) fn bytes(&self) -> usize {
        let free = size_of::<Link>() * (self.free[0].capacity() + self.free[1].capacity());
        self.claims.bytes(&self.map.slots) + self.index.bytes() + free
    }

    /// The size of the slots that hold the newest row of an id.
    pub(super) fn bytes_of_rows(&self) -> usize {
        self.rows() * self.map.slots.bytes_of_a_row()
    }

    /// The size of all other claimed slots, whether they are free or retained.
    pub(super) fn spare_bytes(&self) -> usize {
        self.claims.bytes(&self.map.slots) - self.bytes_of_rows()
    }

    #[inline(always)]
    pub(super) fn slot(&self, link: Link) -> Slot<'_> {
        self.claims.get(&self.map.slots, link)
    }

    /// Like [`slot`](Self::slot), for the link of a row.
    #[inline(always)]
    pub(super) fn row_slot(&self, link: Link) -> Slot<'_> {
        self.claims.get_row(&self.map.slots, link)
    }

    #[inline(always)]
    pub(super) fn row(&self, link: Link) -> Row<'_> {
        // SAFETY: rows are written only through `replace`, which borrows the chains mutably.
        // Meanwhile it reads only rows that are in a chain, and new rows whose writer has finished
        // with them.
        unsafe { self.row_slot(link).row() }
    }

    /// Must be called before each batch of changes that `step` makes to the index entries or the
    /// links of rows. It tells readers of earlier steps to check headers, and makes every earlier
    /// search stale.
    pub(super) fn begin_write(&mut self, step: Step) {
        if self.stamp.written != step {
            // ORDERING: Relaxed, since the Release of each link that follows publishes it.
            self.map.written.store(step.get(), Ordering::Relaxed);
        }
        (self.stamp.written, self.stamp.writes) = (step, self.stamp.writes + 1);
    }

    /// Makes sure that the free list for rows, or the one for `tombstones`, has at least `count`
    /// slots. It claims unused slots if necessary.
    pub(super) fn ensure_free(&mut self, tombstones: bool, count: usize) -> Result<()> {
        let free = &mut self.free[usize::from(tombstones)];
        match count.saturating_sub(free.len()) {
            0 => Ok(()),
            lacking => self
                .claims
                .claim(&self.map.slots, tombstones, lacking, free),
        }
    }

    /// Reserves room in the two free lists for `counts` more slots, so that freeing those cannot
    /// fail.
    pub(super) fn reserve_free(&mut self, counts: [usize; 2]) -> Result<()> {
        let mut lists = self.free.iter_mut().zip(counts);
        lists.try_for_each(|(list, count)| room::reserve(list, count, "a table's free slots"))
    }

    /// Puts a slot on its free list. No lease may see its version, and no walk that starts from the
    /// current index may reach it. A reader that has an older link still can.
    #[inline(always)]
    pub(super) fn free(&mut self, link: Link) {
        self.free[usize::from(link.is_tombstone())].push(link);
    }

    /// Points the index `entry` at `new` in place of `old`, and updates the counts of heads.
    #[inline(always)]
    pub(super) fn set_head(&mut self, entry: Entry, old: Link, new: Link) {
        self.index.set_link(entry, new);
        self.head_counts[usize::from(new.is_tombstone())] += usize::from(new != Link::NONE);
        self.head_counts[usize::from(old.is_tombstone())] -= usize::from(old != Link::NONE);
    }

    /// If `head` is still the head of its chain, frees it and makes `next` the head.
    pub(super) fn pop(&mut self, head: Link, next: Link) {
        let (entry, link) = self.index.directory().find(self.slot(head).id());
        if link == head {
            self.set_head(entry, head, next);
            self.free(head);
        }
    }
}
