//! What readers share, and their walk from an id to its version.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::{array, iter};

use super::hash::{Hasher, SHARDS, shard_of};
use super::index::Index;
use super::slots::{Link, Slots, Version};
use super::timeline::Lease;
use crate::sync::ArcCell;

/// How many ids a lookup works ahead, first in the index and again in the slots.
const LOOKAHEAD: usize = 16;

type Indexes = [Arc<Index>; SHARDS];

/// The part of a map that readers use.
pub(crate) struct Versions {
    pub(super) timeline: u64,
    pub(super) slots: Slots,
    /// All in one cell, so that a lookup of many ids loads it once.
    indexes: ArcCell<Indexes>,
}

impl Versions {
    /// Also returns the index that every shard starts with, which none may write.
    pub(super) fn new(lease: &Lease, words: usize) -> (Self, Arc<Index>) {
        let empty = Arc::new(Index::empty(Hasher::new()));
        let versions = Self {
            timeline: lease.timeline,
            slots: Slots::new(words),
            indexes: ArcCell::new(array::from_fn(|_| empty.clone())),
        };
        (versions, empty)
    }

    /// The bytes of the slots.
    pub(crate) fn bytes(&self) -> usize {
        self.slots.bytes()
    }

    /// For the writer of `shard`. It races only with other shards' writers.
    pub(super) fn replace_index(&self, shard: usize, index: &Arc<Index>) {
        loop {
            let current = self.indexes.load();
            let mut next = (*current).clone();
            next[shard] = index.clone();
            if self.indexes.replace(&current, next) {
                return;
            }
        }
    }

    /// Runs `work` with a view of the step that `lease` is on.
    ///
    /// # Panics
    ///
    /// If the lease is of another timeline.
    pub(crate) fn read<R>(&self, lease: &Lease, work: impl FnOnce(View<'_>) -> R) -> R {
        assert_eq!(lease.timeline, self.timeline, "a lease of another store");
        let (versions, step) = (self, lease.step);
        self.indexes.read(|indexes| {
            work(View {
                versions,
                indexes,
                step,
            })
        })
    }
}

/// A map at one step, for as long as its lease is borrowed.
#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    versions: &'a Versions,
    indexes: &'a Indexes,
    step: u64,
}

/// The start of a chain.
#[derive(Clone, Copy)]
struct Head<'a> {
    link: Link,
    version: Version<'a>,
}

/// A walk met a slot that had left its chain.
struct Reused;

impl<'a> View<'a> {
    pub(crate) fn get(self, id: u64) -> Option<&'a [u32]> {
        let index = &self.indexes[shard_of(id)];
        self.resolve(id, self.search(index, index.home(id), id)?)
    }

    /// The rows of `ids`, of which the caller will read the first so many `words`.
    #[inline(always)]
    pub(crate) fn get_all(self, ids: &'a [u64], words: usize) -> Found<'a> {
        let mut found = Found {
            view: self,
            ids,
            words,
            position: 0,
            homes: [(&self.indexes[0], 0); LOOKAHEAD],
            heads: [None; LOOKAHEAD],
        };
        (0..LOOKAHEAD).for_each(|position| found.prefetch_home(position));
        (0..LOOKAHEAD).for_each(|position| found.prefetch_head(position));
        found
    }

    /// The ids that have rows, in no meaningful order.
    pub(crate) fn ids(self) -> impl Iterator<Item = u64> {
        self.indexes.iter().flat_map(move |index| {
            index.linked().filter_map(move |(entry, link)| {
                let id = index.id(entry);
                self.resolve(id, self.head(link)?).map(|_| id)
            })
        })
    }

    #[inline(always)]
    fn search(self, index: &Index, home: usize, id: u64) -> Option<Head<'a>> {
        self.head(index.link(index.find_from(home, id).ok()?))
    }

    /// `link` is from one of this map's indexes, or from a header that one led to.
    #[inline(always)]
    fn head(self, link: Link) -> Option<Head<'a>> {
        // SAFETY: such links are claimed before they are stored, and loaded with Acquire.
        let version = (link != Link::NONE).then(|| unsafe { self.versions.slots.get(link) })?;
        Some(Head { link, version })
    }

    #[inline(always)]
    fn resolve(self, id: u64, head: Head<'a>) -> Option<&'a [u32]> {
        self.if_visible(head)
            .unwrap_or_else(|| self.resolve_newer(id, head))
    }

    /// What the version says of its row, unless it is newer than the lease.
    #[inline(always)]
    fn if_visible(self, Head { link, version }: Head<'a>) -> Option<Option<&'a [u32]>> {
        // SAFETY: this is the version that the lease sees (fact 1 of the protocol). It was written
        // before the lease was made, and is not reused until the lease has ended.
        (version.step() <= self.step).then(|| link.is_row().then(|| unsafe { version.words() }))
    }

    #[inline(never)]
    fn resolve_newer(self, id: u64, head: Head<'a>) -> Option<&'a [u32]> {
        let again = || {
            let head = self.versions.indexes.read(|indexes| {
                let index = &indexes[shard_of(id)];
                self.search(index, index.home(id), id)
            });
            let Some(head) = head else { return Ok(None) };
            self.if_visible(head)
                .map_or_else(|| self.walk(id, head), Ok)
        };
        let mut walks = iter::once(self.walk(id, head)).chain(iter::repeat_with(again));
        walks.find_map(Result::ok).flatten()
    }

    /// Follows the chain from a version that is newer than the lease.
    fn walk(self, id: u64, mut newer: Head<'a>) -> Result<Option<&'a [u32]>, Reused> {
        while let Some(previous) = self.head(newer.version.previous_of(id).ok_or(Reused)?) {
            match self.if_visible(previous) {
                Some(row) => return Ok(row),
                None => newer = previous,
            }
        }
        Ok(None)
    }
}

/// The rows of a list of ids, in order. Each id passes through three stages, so that the cache misses
/// of many overlap: its bucket is prefetched, then its slot, and then it is read.
pub(crate) struct Found<'a> {
    view: View<'a>,
    ids: &'a [u64],
    words: usize,
    position: usize,
    /// Rings, by position, of what the first two stages found.
    homes: [(&'a Index, usize); LOOKAHEAD],
    heads: [Option<Head<'a>>; LOOKAHEAD],
}

impl<'a> Found<'a> {
    /// The next id and its row.
    ///
    /// # Panics
    ///
    /// If there is no id left.
    #[inline(always)]
    pub(crate) fn next(&mut self) -> (u64, Option<&'a [u32]>) {
        let (id, head) = (
            self.ids[self.position],
            self.heads[self.position % LOOKAHEAD],
        );
        self.prefetch_head(self.position + LOOKAHEAD);
        self.position += 1;
        (id, head.and_then(|head| self.view.resolve(id, head)))
    }

    #[inline(always)]
    fn prefetch_home(&mut self, position: usize) {
        if let Some(&id) = self.ids.get(position) {
            let index = &*self.view.indexes[shard_of(id)];
            let home = index.home(id);
            index.prefetch(home);
            self.homes[position % LOOKAHEAD] = (index, home);
        }
    }

    #[inline(always)]
    fn prefetch_head(&mut self, position: usize) {
        if let Some(&id) = self.ids.get(position) {
            let (index, home) = self.homes[position % LOOKAHEAD];
            self.prefetch_home(position + LOOKAHEAD);
            let head = self.view.search(index, home, id);
            if let Some(head) = head {
                head.version.prefetch(self.words);
            }
            self.heads[position % LOOKAHEAD] = head;
        }
    }
}
