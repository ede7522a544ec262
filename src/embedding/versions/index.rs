//! One shard's hash table from ids to their newest versions: one writer, any number of readers.
//!
//! Buckets fill from the front, and a full one overflows into the next. An entry has its whole id,
//! never moves and never passes to another id, so a reader cannot miss one that was there when it
//! began. An id that has gone keeps its entry, with no link, until the index is rebuilt.

use std::array;

use super::chunk::release_pages;
use super::hash::{Hasher, SHARDS};
use super::slots::Link;
use crate::error::{Error, Result};
use crate::rows::kernel::prefetch_line_to_write;
use crate::sync::{AtomicU32, AtomicU64, Ordering};

/// The entries in a bucket.
const WIDTH: usize = if cfg!(tensorhold_model) { 2 } else { 5 };
/// How many times larger each size of index is than the one before. With `limit`, it keeps the index of
/// a growing table between 53% and 80% full.
const GROWTH: f64 = 1.5;

#[repr(align(64))]
pub(super) struct Bucket {
    ids: [AtomicU64; WIDTH],
    links: [AtomicU32; WIDTH],
    len: AtomicU32,
}

const _: () = assert!(cfg!(tensorhold_model) || size_of::<Bucket>() == 64);

impl Bucket {
    fn new() -> Self {
        Self {
            ids: array::from_fn(|_| AtomicU64::new(0)),
            links: array::from_fn(|_| AtomicU32::new(Link::NONE.0)),
            len: AtomicU32::new(0),
        }
    }

    /// Where `id` is, or else how many entries are in use.
    #[inline(always)]
    fn position(&self, id: u64) -> Result<usize, usize> {
        // ORDERING: Relaxed. An entry that the caller's lease sees came with the lease. A later one
        // may be missed, or be mistaken for id 0, but it leads to a header that is checked.
        let len = self.len.load(Ordering::Relaxed) as usize;
        let mut found = WIDTH;
        for position in (0..WIDTH).rev() {
            let matches = self.ids[position].load(Ordering::Relaxed) == id;
            found = std::hint::select_unpredictable(matches, position, found);
        }
        if found < len.min(WIDTH) {
            Ok(found)
        } else {
            Err(len)
        }
    }

    /// The link of `id`, whose home this is, unless the search has to go on to the next bucket.
    #[inline(always)]
    pub(super) fn link_of(&self, id: u64) -> Option<Link> {
        match self.position(id) {
            Ok(position) => Some(self.link(position)),
            Err(len) => (len < WIDTH).then_some(Link::NONE),
        }
    }

    #[inline(always)]
    fn link(&self, position: usize) -> Link {
        // ORDERING: Acquire pairs with `set_link`. Without it, the header that the link leads to could
        // show the step of the slot's earlier version, which may be another id's.
        Link(self.links[position].load(Ordering::Acquire))
    }
}

/// A place in one index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Entry(pub(super) u32);

impl Entry {
    /// A power of two, so that an entry is taken apart by a shift.
    const STRIDE: usize = WIDTH.next_power_of_two();

    #[inline(always)]
    fn new(bucket: usize, position: usize) -> Self {
        Self((bucket * Self::STRIDE + position) as u32)
    }

    #[inline(always)]
    fn bucket(self) -> usize {
        self.0 as usize / Self::STRIDE
    }

    #[inline(always)]
    fn position(self) -> usize {
        self.0 as usize % Self::STRIDE
    }

    /// Numbers the entries from 0, with no gaps.
    #[inline(always)]
    pub(super) fn number(self) -> usize {
        self.bucket() * WIDTH + self.position()
    }
}

pub(super) struct Index {
    buckets: Box<[Bucket]>,
    hasher: Hasher,
}

impl Index {
    pub(super) fn empty(hasher: Hasher) -> Self {
        let buckets = Box::new([Bucket::new()]);
        Self { buckets, hasher }
    }

    /// An empty index whose limit is at least `entries`. Each shard has its own series of sizes, so
    /// that they do not all grow in one step.
    pub(super) fn sized_for(&self, entries: usize, shard: usize) -> Result<Self> {
        let mut size = 1.0 + (GROWTH - 1.0) * shard as f64 / SHARDS as f64;
        while limit(size as usize) < entries {
            size *= GROWTH;
        }
        let (mut buckets, size) = (Vec::new(), size as usize);
        if size >= u32::MAX as usize / Entry::STRIDE || buckets.try_reserve_exact(size).is_err() {
            return Err(Error::out_of_memory("a table's index"));
        }
        buckets.resize_with(size, Bucket::new);
        let buckets = buckets.into();
        Ok(Self { buckets, ..*self })
    }

    /// The most entries that may be in use. Some are always vacant, so every search ends.
    pub(super) fn limit(&self) -> usize {
        limit(self.buckets.len())
    }

    /// One more than the highest [number](Entry::number) of an entry.
    pub(super) fn capacity(&self) -> usize {
        self.buckets.len() * WIDTH
    }

    pub(super) fn bytes(&self) -> usize {
        size_of_val(&*self.buckets)
    }

    /// The bucket at which a search for `id` starts.
    #[inline(always)]
    pub(super) fn home(&self, id: u64) -> usize {
        self.hasher.place(id, self.buckets.len())
    }

    #[inline(always)]
    pub(super) fn bucket(&self, bucket: usize) -> &Bucket {
        &self.buckets[bucket]
    }

    /// Starts loading a bucket, for the shard's writer.
    #[inline(always)]
    pub(super) fn prefetch(&self, bucket: usize) {
        prefetch_line_to_write(self.bucket(bucket));
    }

    /// The entry of `id`, or else the vacant one that it would get.
    #[inline(always)]
    pub(super) fn find(&self, id: u64) -> Result<Entry, Entry> {
        self.find_from(self.home(id), id)
    }

    #[inline(always)]
    pub(super) fn find_from(&self, home: usize, id: u64) -> Result<Entry, Entry> {
        let mut bucket = home;
        loop {
            match self.buckets[bucket].position(id) {
                Ok(position) => return Ok(Entry::new(bucket, position)),
                Err(len) if len < WIDTH => return Err(Entry::new(bucket, len)),
                Err(_) if bucket + 1 < self.buckets.len() => bucket += 1,
                Err(_) => bucket = 0,
            }
        }
    }

    /// The link of `id`, if it has an entry.
    #[cold]
    pub(super) fn link_of(&self, id: u64) -> Link {
        self.find(id).map_or(Link::NONE, |entry| self.link(entry))
    }

    /// Gives `id` the `vacant` entry that a search for it ended at. For the shard's writer.
    #[inline(always)]
    pub(super) fn occupy(&self, vacant: Entry, id: u64) {
        let bucket = &self.buckets[vacant.bucket()];
        // ORDERING: Relaxed, since the entry has no link yet.
        bucket.ids[vacant.position()].store(id, Ordering::Relaxed);
        bucket
            .len
            .store(vacant.position() as u32 + 1, Ordering::Relaxed);
    }

    #[inline(always)]
    pub(super) fn link(&self, entry: Entry) -> Link {
        self.buckets[entry.bucket()].link(entry.position())
    }

    /// For the shard's writer.
    #[inline(always)]
    pub(super) fn set_link(&self, entry: Entry, to: Link) {
        let link = &self.buckets[entry.bucket()].links[entry.position()];
        // ORDERING: Release pairs with `link`, and publishes the header and the entry's id.
        link.store(to.0, Ordering::Release);
    }

    /// The id of an entry whose link the caller has seen.
    #[inline(always)]
    pub(super) fn id(&self, entry: Entry) -> u64 {
        // ORDERING: Relaxed, since it came with the link.
        self.buckets[entry.bucket()].ids[entry.position()].load(Ordering::Relaxed)
    }

    /// The entries that have a link, in no meaningful order.
    pub(super) fn linked(&self) -> impl Iterator<Item = (Entry, Link)> {
        let entries = |bucket| (0..WIDTH).map(move |position| Entry::new(bucket, position));
        let links = (0..self.buckets.len())
            .flat_map(entries)
            .map(|entry| (entry, self.link(entry)));
        links.filter(|&(_, link)| link != Link::NONE)
    }
}

impl Drop for Index {
    fn drop(&mut self) {
        release_pages(std::mem::take(&mut self.buckets));
    }
}

fn limit(buckets: usize) -> usize {
    buckets * WIDTH * 4 / 5
}
