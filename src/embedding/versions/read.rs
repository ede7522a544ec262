//! What readers share, and their walk from an id to its version.

#![allow(unsafe_code)]

use std::array;
use std::convert::Infallible;
use std::sync::Arc;

use arrayvec::ArrayVec;

use super::hash::{Hasher, SHARDS, shard_of};
use super::index::{Bucket, Index};
use super::slots::{Link, Slots, Version};
use super::timeline::Lease;
use crate::rows::kernel::prefetch_line;
use crate::sync::ArcCell;

/// How many ids pass through a stage of a lookup together.
const BLOCK: usize = if cfg!(any(tensorhold_model, fuzzing)) {
    2
} else {
    32
};
/// How many ids ahead a lookup prefetches whole rows.
const LOOKAHEAD: usize = BLOCK.div_ceil(4);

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

/// A [`View`] that may be kept. It keeps alive any index that the map outgrows meanwhile.
#[cfg(feature = "checkpoint")]
pub(crate) struct KeptView<'a> {
    versions: &'a Versions,
    indexes: crate::sync::Arc<Indexes>,
    lease: &'a Lease,
}

#[cfg(feature = "checkpoint")]
impl<'a> KeptView<'a> {
    /// # Panics
    ///
    /// If the lease is of another timeline.
    pub(crate) fn new(versions: &'a Versions, lease: &'a Lease) -> Self {
        assert_eq!(
            lease.timeline, versions.timeline,
            "a lease of another store"
        );
        let indexes = versions.indexes.load();
        Self {
            versions,
            indexes,
            lease,
        }
    }

    pub(crate) fn view(&self) -> View<'_> {
        View {
            versions: self.versions,
            indexes: &self.indexes,
            step: self.lease.step,
        }
    }
}

/// A map at one step, for as long as its lease is borrowed.
#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    versions: &'a Versions,
    indexes: &'a Indexes,
    step: u64,
}

/// The version of a row that a view sees.
#[derive(Clone, Copy)]
pub(crate) struct Row<'a> {
    /// The step that made it.
    pub(crate) made: u64,
    pub(crate) words: &'a [u32],
}

/// A walk met a slot that had left its chain.
struct Reused;

impl<'a> View<'a> {
    pub(crate) fn get(self, id: u64) -> Option<&'a [u32]> {
        Some(
            self.resolve(id, self.indexes[shard_of(id)].link_of(id))?
                .words,
        )
    }

    /// The rows of `ids`, of which the caller will read the first so many `words`.
    #[inline(always)]
    pub(crate) fn get_all(
        self,
        ids: &'a [u64],
        words: usize,
        rings: &'a mut Rings<'a>,
    ) -> Found<'a> {
        rings.prefetch_homes(self, ids);
        rings.find_block(self, ids, 0);
        rings.heads[..LOOKAHEAD]
            .iter()
            .flatten()
            .for_each(|head| head.prefetch(words));
        Found {
            view: self,
            ids,
            words,
            position: 0,
            rings,
        }
    }

    /// Visits the ids of `shard` that have rows, in no meaningful order.
    pub(crate) fn for_each_id(self, shard: usize, mut visit: impl FnMut(u64)) {
        let Ok(()) = self.try_for_each_since(shard, 0, |id, _| {
            visit(id);
            Ok::<_, Infallible>(())
        });
    }

    /// Visits the rows of `shard` that were made after `step`, in no meaningful order.
    pub(crate) fn try_for_each_since<E>(
        self,
        shard: usize,
        step: u64,
        mut visit: impl FnMut(u64, Row<'a>) -> Result<(), E>,
    ) -> Result<(), E> {
        let index = &self.indexes[shard];
        let mut linked = index.linked();
        // In batches, so that the cache misses on their headers overlap.
        let mut batch = ArrayVec::<_, { 8 * BLOCK }>::new();
        loop {
            for (entry, link) in linked.by_ref().take(batch.capacity()) {
                self.version(link).prefetch(0);
                batch.push((index.id(entry), link));
            }
            if batch.is_empty() {
                return Ok(());
            }
            for (id, link) in batch.drain(..) {
                let head = link
                    .is_row()
                    .then(|| self.row_if_visible(self.version(link)));
                let row = head.flatten().or_else(|| self.resolve(id, link));
                if let Some(row) = row.filter(|row| row.made > step) {
                    visit(id, row)?;
                }
            }
        }
    }

    /// `link` is from one of this map's indexes, or from a header that one led to, and is not `NONE`.
    #[inline(always)]
    fn version(self, link: Link) -> Version<'a> {
        // SAFETY: such links are claimed before they are stored, and are loaded with Acquire.
        unsafe { self.versions.slots.get(link) }
    }

    /// A row's `version`, which was reached after the lease was taken, unless it is newer.
    #[inline(always)]
    fn row_if_visible(self, version: Version<'a>) -> Option<Row<'a>> {
        let made = version.step();
        // SAFETY: this is the version that the lease sees (fact 1 of the protocol). It was written
        // before the lease was made, and is not reused until the lease has ended.
        let words = (made <= self.step).then(|| unsafe { self.versions.slots.words(version) })?;
        Some(Row { made, words })
    }

    /// The row of `id`, whose chain started at `head`.
    #[cold]
    fn resolve(self, id: u64, head: Link) -> Option<Row<'a>> {
        self.walk(id, Some(head))
            .unwrap_or_else(|Reused| self.start_again(id))
    }

    /// The same, for a chain that started with a version that is `newer` than the lease.
    #[cold]
    fn resolve_behind(self, id: u64, newer: Version<'a>) -> Option<Row<'a>> {
        self.walk(id, newer.previous_of(id))
            .unwrap_or_else(|Reused| self.start_again(id))
    }

    fn start_again(self, id: u64) -> Option<Row<'a>> {
        loop {
            let head = self
                .versions
                .indexes
                .read(|indexes| indexes[shard_of(id)].link_of(id));
            if let Ok(row) = self.walk(id, Some(head)) {
                return row;
            }
        }
    }

    /// Follows a chain of `id` to the version that the lease sees, from a link that may have been torn.
    fn walk(self, id: u64, mut next: Option<Link>) -> Result<Option<Row<'a>>, Reused> {
        while let link = next.ok_or(Reused)?
            && link != Link::NONE
        {
            let version = self.version(link);
            if link.is_tombstone() {
                if version.step() <= self.step {
                    break;
                }
            } else if let Some(row) = self.row_if_visible(version) {
                return Ok(Some(row));
            }
            next = version.previous_of(id);
        }
        Ok(None)
    }
}

/// What the first two stages of a lookup have found.
pub(crate) struct Rings<'a> {
    /// For the block that is next to be found.
    homes: [Option<&'a Bucket>; BLOCK],
    /// By position, for the block that is being read and the one after it.
    links: [Link; 2 * BLOCK],
    /// Where those lead, if it is to a row.
    heads: [Option<Version<'a>>; 2 * BLOCK],
}

impl Default for Rings<'_> {
    #[inline(always)]
    fn default() -> Self {
        Self {
            homes: [None; BLOCK],
            links: [Link::NONE; 2 * BLOCK],
            heads: [None; 2 * BLOCK],
        }
    }
}

impl<'a> Rings<'a> {
    /// Takes the first block of `ids` through the first stage.
    #[inline(always)]
    fn prefetch_homes(&mut self, view: View<'a>, ids: &[u64]) {
        for (home, &id) in self.homes.iter_mut().zip(ids) {
            let index = &view.indexes[shard_of(id)];
            *home = Some(index.bucket(index.home(id)));
        }
        self.homes
            .iter()
            .take(ids.len())
            .flatten()
            .for_each(|&home| prefetch_line(home));
    }

    /// Takes the block at `start` through the second stage, and the next through the first.
    #[inline(never)]
    fn find_block(&mut self, view: View<'a>, ids: &[u64], start: usize) {
        let (ids, half) = (ids.get(start..).unwrap_or_default(), start % (2 * BLOCK));
        let (links, heads) = (
            &mut self.links[half..][..BLOCK],
            &mut self.heads[half..][..BLOCK],
        );
        for (position, &id) in ids.iter().take(BLOCK).enumerate() {
            let link = match self.homes[position].and_then(|home| home.link_of(id)) {
                Some(link) => link,
                None => view.indexes[shard_of(id)].link_of(id),
            };
            (links[position], heads[position]) = (link, link.is_row().then(|| view.version(link)));
        }
        heads
            .iter()
            .take(ids.len())
            .flatten()
            .for_each(|head| head.prefetch_start());
        self.prefetch_homes(view, ids.get(BLOCK..).unwrap_or_default());
    }
}

/// The rows of a list of ids, in order. Each id passes through three stages, so that the cache misses
/// of many overlap with the work on others: its bucket is prefetched, then its slot, and then it is read.
///
/// A prefetch cannot retire until its address has been translated, so misses in the TLB overlap only if
/// their prefetches are close together. The first two stages therefore issue a block's in one burst, for
/// the first line of each slot. The rest of a row is prefetched just before it is read.
pub(crate) struct Found<'a> {
    view: View<'a>,
    ids: &'a [u64],
    words: usize,
    position: usize,
    /// Borrowed, so that the other fields can live in registers.
    rings: &'a mut Rings<'a>,
}

impl<'a> Found<'a> {
    /// The row of the next id, of which there must be one.
    #[inline(always)]
    pub(crate) fn next(&mut self) -> Option<&'a [u32]> {
        let (position, ring) = (self.position, self.position % (2 * BLOCK));
        debug_assert!(position < self.ids.len());
        if position.is_multiple_of(BLOCK) {
            self.rings.find_block(self.view, self.ids, position + BLOCK);
        }
        if let Some(later) = self.rings.heads[(ring + LOOKAHEAD) % (2 * BLOCK)] {
            later.prefetch(self.words);
        }
        self.position += 1;
        match (self.rings.heads[ring], self.rings.links[ring]) {
            (Some(head), _) => match self.view.row_if_visible(head) {
                Some(row) => Some(row.words),
                None => Some(self.view.resolve_behind(self.ids[position], head)?.words),
            },
            (None, Link::NONE) => None,
            (None, link) => Some(self.view.resolve(self.ids[position], link)?.words),
        }
    }
}
