//! One segment of an index: an open-addressed hash table whose buckets are one cache line each.
//!
//! Buckets fill from the front, and a full one overflows into the next. An entry has its whole id,
//! never moves and never passes to another id, so a reader cannot miss one that was there when it
//! began. An id whose last version has been freed keeps its entry, with the link `NONE`, until the
//! segment is rebuilt.

use std::array;
use std::hint::select_unpredictable;

use crate::embedding::versions::hash::place;
use crate::embedding::versions::memory::{Array, AtomicLink, Link};
use crate::error::{Error, Result};
use crate::sync::{AtomicU32, AtomicU64, Ordering, collapse_into_huge_pages};

/// The number of entries in a bucket.
const WIDTH: usize = if cfg!(tensorhold_model) { 2 } else { 5 };

/// A pass over all entries takes this many buckets at a time.
const BATCH: usize = if cfg!(any(tensorhold_model, fuzzing)) {
    2
} else {
    64
};

/// An entry's place in its segment is its bucket's number times this, plus its position in the
/// bucket.
const STRIDE: usize = WIDTH.next_power_of_two();

#[repr(align(64))]
pub(super) struct Bucket {
    ids: [AtomicU64; WIDTH],
    links: [AtomicLink; WIDTH],
    /// The number of entries in use, which are the first ones.
    len: AtomicU32,
}

const _: () = assert!(cfg!(tensorhold_model) || size_of::<Bucket>() == 64);

impl Bucket {
    fn new() -> Self {
        Self {
            ids: array::from_fn(|_| AtomicU64::new(0)),
            links: array::from_fn(|_| AtomicLink::none()),
            len: AtomicU32::new(0),
        }
    }

    /// Returns the position of `id` in the bucket, or else `Err` with the number of entries in use.
    #[inline(always)]
    fn position(&self, id: u64) -> Result<usize, usize> {
        // ORDERING: Acquire pairs with `occupy`, and brings the ids that it counts. Otherwise a new
        // entry could be mistaken for id 0, and a shortcut leads to a version whose id nobody
        // checks.
        let len = self.len.load(Ordering::Acquire) as usize;
        let mut found = WIDTH;
        for position in (0..WIDTH).rev() {
            let matches = self.ids[position].load(Ordering::Relaxed) == id;
            found = select_unpredictable(matches, position, found);
        }
        if found < len.min(WIDTH) {
            Ok(found)
        } else {
            Err(len)
        }
    }

    #[inline(always)]
    fn link(&self, position: usize) -> Link {
        // ORDERING: Acquire pairs with `set_link`. Without it, the reader could load an older value
        // of `RowMap::written`, and the header that the link leads to could show the slot's earlier
        // version.
        self.links[position].load(Ordering::Acquire)
    }
}

/// The result of looking for an id in one bucket. The `u32` is a place in the segment.
pub(super) enum Probe {
    /// The id has the entry at this place, with this link.
    Found(u32, Link),
    /// The id has no entry, and would get the one at this place.
    Vacant(u32),
    /// The bucket is full of other ids, and the search goes on at this place.
    GoOn(u32),
}

pub(super) struct Segment {
    buckets: Array<Bucket>,
    /// How many of the hash bits that choose a segment are the same for all ids in this one.
    pub(super) depth: u32,
}

impl Segment {
    pub(super) fn regain_huge_pages(&self) {
        collapse_into_huge_pages(self.buckets.as_ptr().cast(), size_of_val(&*self.buckets));
    }

    /// An empty segment whose [`limit`](Self::limit) is at least `entries`.
    pub(super) fn new(entries: usize, depth: u32) -> Result<Self> {
        let len = (entries * 5).div_ceil(4 * WIDTH).max(1);
        let buckets = Some(len)
            .filter(|&len| len < u32::MAX as usize / STRIDE)
            .and_then(|len| Array::new(len, Bucket::new));
        let buckets = buckets.ok_or_else(|| Error::out_of_memory("a table's index"))?;
        Ok(Self { buckets, depth })
    }

    /// The most entries that may be in use. Some are always vacant, so every search ends.
    pub(super) fn limit(&self) -> usize {
        self.buckets.len() * WIDTH * 4 / 5
    }

    pub(super) fn bytes(&self) -> usize {
        size_of_val(&*self.buckets)
    }

    /// The place at which the search for an id with this `hash` starts.
    #[inline(always)]
    pub(super) fn home(&self, hash: u64) -> u32 {
        (place(hash, self.buckets.len()) * STRIDE) as u32
    }

    #[inline(always)]
    pub(super) fn bucket(&self, place: u32) -> &Bucket {
        &self.buckets[place as usize / STRIDE]
    }

    /// Looks for `id` in the one bucket that starts at `place`.
    #[inline(always)]
    pub(super) fn probe(&self, place: u32, id: u64) -> Probe {
        let (bucket, next) = (self.bucket(place), place as usize / STRIDE + 1);
        match bucket.position(id) {
            Ok(position) => Probe::Found(place + position as u32, bucket.link(position)),
            Err(len) if len < WIDTH => Probe::Vacant(place + len as u32),
            Err(_) if next < self.buckets.len() => Probe::GoOn(place + STRIDE as u32),
            Err(_) => Probe::GoOn(0),
        }
    }

    /// Searches for `id` from `place` on. Returns its place and its link, or else `Err` with the
    /// vacant place that it would get.
    #[inline(always)]
    pub(super) fn find(&self, mut place: u32, id: u64) -> Result<(u32, Link), u32> {
        loop {
            match self.probe(place, id) {
                Probe::Found(place, link) => return Ok((place, link)),
                Probe::Vacant(place) => return Err(place),
                Probe::GoOn(next) => place = next,
            }
        }
    }

    /// Gives `id` the `vacant` place that a search for it ended at. For the writer.
    #[inline(always)]
    pub(super) fn occupy(&self, vacant: u32, id: u64) {
        let (bucket, position) = (self.bucket(vacant), vacant as usize % STRIDE);
        // ORDERING: Relaxed, since the next store publishes it.
        bucket.ids[position].store(id, Ordering::Relaxed);
        // ORDERING: Release pairs with the load in `Bucket::position`.
        bucket.len.store(position as u32 + 1, Ordering::Release);
    }

    #[inline(always)]
    pub(super) fn link(&self, place: u32) -> Link {
        self.bucket(place).link(place as usize % STRIDE)
    }

    /// Only the writer may call this.
    #[inline(always)]
    pub(super) fn set_link(&self, place: u32, link: Link) {
        // ORDERING: Release pairs with `Bucket::link`, and publishes `RowMap::written`, the header
        // and the entry's id.
        self.bucket(place).links[place as usize % STRIDE].store(link, Ordering::Release);
    }

    /// Visits the same pairs as [`linked`](Self::linked), in batches. No branch depends on whether
    /// an entry is vacant.
    #[inline(always)]
    pub(super) fn for_each_batch(
        &self,
        mut visit: impl FnMut(&[(u64, Link)]) -> Result<()>,
    ) -> Result<()> {
        let mut batch = [(0, Link::NONE); BATCH * WIDTH];
        for buckets in self.buckets.chunks(BATCH) {
            let mut len = 0;
            for bucket in buckets {
                for position in 0..WIDTH {
                    let link = bucket.link(position);
                    // ORDERING: Relaxed, since the id came with the link, and is dropped if there
                    // is none.
                    batch[len] = (bucket.ids[position].load(Ordering::Relaxed), link);
                    len += usize::from(link != Link::NONE);
                }
            }
            visit(&batch[..len])?;
        }
        Ok(())
    }

    /// The ids that have a link, in no meaningful order.
    pub(super) fn linked(&self) -> impl Iterator<Item = (u64, Link)> {
        self.buckets.iter().flat_map(|bucket| {
            let links = (0..WIDTH).map(|position| (position, bucket.link(position)));
            // ORDERING: Relaxed, since the id came with the link.
            links
                .filter(|&(_, link)| link != Link::NONE)
                .map(|(position, link)| (bucket.ids[position].load(Ordering::Relaxed), link))
        })
    }
}
