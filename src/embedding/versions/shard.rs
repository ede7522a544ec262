//! A shard's chains of versions, as their one writer sees them.
//!
//! Every link here, in the index and in the free lists was claimed from the map's slots by this
//! shard, and is in at most one place: a chain, or a free list.

#![allow(unsafe_code)]

use std::mem;
use std::sync::Arc;

use super::hash::SHARDS;
use super::index::{Entry, Index};
use super::read::Versions;
use super::slots::{Link, Slots, Version};
use crate::error::Result;

/// The most slots that a shard claims at a time.
const CLAIM: usize = if cfg!(tensorhold_model) { 1 } else { 32 };

pub(super) struct Shard {
    versions: Arc<Versions>,
    number: usize,
    index: Arc<Index>,
    /// How many more entries the index may be given.
    room: usize,
    /// Replaced indexes that readers still use. They are freed here, and not by a reader.
    replaced: Vec<Arc<Index>>,
    /// The slots of rows and of tombstones. The last were in use most lately, and may be in the cache.
    free: [Vec<Link>; 2],
    /// The slots that the shard has claimed.
    claimed: usize,
    /// The chains that start with a row, and with a tombstone.
    heads: [usize; 2],
}

impl Shard {
    pub(super) fn all(versions: &Arc<Versions>, empty: &Arc<Index>) -> impl Iterator<Item = Self> {
        (0..SHARDS).map(|number| Self {
            versions: versions.clone(),
            number,
            index: empty.clone(),
            room: 0,
            replaced: Vec::new(),
            free: [Vec::new(), Vec::new()],
            claimed: 0,
            heads: [0; 2],
        })
    }

    pub(super) fn timeline(&self) -> u64 {
        self.versions.timeline
    }

    #[inline(always)]
    pub(super) fn index(&self) -> &Index {
        &self.index
    }

    #[inline(always)]
    pub(super) fn slots(&self) -> &Slots {
        &self.versions.slots
    }

    pub(super) fn rows(&self) -> usize {
        self.heads[0]
    }

    pub(super) fn has_tombstones(&self) -> bool {
        self.heads[1] > 0
    }

    /// The versions that are not at the start of a chain, and the tombstones that are.
    pub(super) fn retained(&self) -> usize {
        self.claimed - self.free[0].len() - self.free[1].len() - self.rows()
    }

    /// The bytes of the index and the free lists.
    pub(super) fn bytes(&self) -> usize {
        self.index.bytes() + size_of::<Link>() * (self.free[0].capacity() + self.free[1].capacity())
    }

    /// `link` is one of this shard's.
    #[inline(always)]
    pub(super) fn version(&self, link: Link) -> Version<'_> {
        // SAFETY: this shard claimed it, and whatever moved the shard between threads ordered that.
        unsafe { self.versions.slots.get(link) }
    }

    /// A copy of the index that has room for `count` more entries, unless this one has.
    pub(super) fn rebuilt_for(&mut self, count: usize) -> Result<Option<Index>> {
        self.replaced.retain(|index| Arc::strong_count(index) > 1);
        if count <= self.room {
            return Ok(None);
        }
        // The spare eighth makes rebuilds rare in an index that only ever trades old ids for new.
        let needed = self.heads[0] + self.heads[1] + count;
        let index = self.index.sized_for(needed + needed / 8, self.number)?;
        for (entry, link) in self.index.linked() {
            let id = self.index.id(entry);
            let vacant = index.find(id).expect_err("an id has one entry");
            index.occupy(vacant, id);
            index.set_link(vacant, link);
        }
        Ok(Some(index))
    }

    /// Publishes an index from [`rebuilt_for`](Self::rebuilt_for).
    pub(super) fn replace_index(&mut self, index: Index) {
        self.room = index.limit() - self.heads[0] - self.heads[1];
        let index = Arc::new(index);
        self.versions.replace_index(self.number, &index);
        self.replaced.push(mem::replace(&mut self.index, index));
    }

    /// The entry of `id`, which gets one if it has none.
    #[inline(always)]
    pub(super) fn entry(&mut self, id: u64) -> Entry {
        self.index.find(id).unwrap_or_else(|vacant| {
            self.room = self.room.checked_sub(1).expect("room was made");
            self.index.occupy(vacant, id);
            vacant
        })
    }

    /// The slot that the `n`th next row will get, if it is free already.
    #[inline(always)]
    pub(super) fn upcoming(&self, n: usize) -> Option<Link> {
        self.free[0].iter().rev().nth(n).copied()
    }

    /// Starts the chain of `id` with a new row or `tombstone`, and returns the old head and the new.
    #[inline(always)]
    pub(super) fn push(
        &mut self,
        entry: Entry,
        id: u64,
        step: u64,
        tombstone: bool,
    ) -> Result<[Link; 2]> {
        let new = match self.free[usize::from(tombstone)].pop() {
            Some(link) => link,
            None => self.claim(tombstone)?,
        };
        let old = self.index.link(entry);
        self.version(new).rewrite(id, step, old);
        self.set_head(entry, old, new);
        Ok([old, new])
    }

    #[cold]
    fn claim(&mut self, tombstone: bool) -> Result<Link> {
        // A small table claims few, since it has this many shards.
        let count = (self.claimed / 8).clamp(1, CLAIM);
        let free = &mut self.free[usize::from(tombstone)];
        self.versions.slots.claim(tombstone, count, free)?;
        self.claimed += count;
        Ok(free.pop().expect("some were claimed"))
    }

    /// Frees the `head` of a chain, and starts the chain with `next`.
    pub(super) fn pop(&mut self, entry: Entry, head: Link, next: Link) {
        self.set_head(entry, head, next);
        self.free(head);
    }

    #[inline(always)]
    fn set_head(&mut self, entry: Entry, old: Link, new: Link) {
        self.index.set_link(entry, new);
        self.heads[usize::from(new.is_tombstone())] += usize::from(new != Link::NONE);
        self.heads[usize::from(old.is_tombstone())] -= usize::from(old != Link::NONE);
    }

    /// Takes back a slot that no lease sees, and that no reader can newly reach.
    #[inline(always)]
    pub(super) fn free(&mut self, link: Link) {
        self.free[usize::from(link.is_tombstone())].push(link);
    }

    /// Makes sure that so many slots of each kind can be freed without allocating.
    pub(super) fn reserve_free(&mut self, counts: [usize; 2]) -> Option<()> {
        let mut lists = self.free.iter_mut().zip(counts);
        lists.try_for_each(|(list, count)| list.try_reserve(count).ok())
    }
}
