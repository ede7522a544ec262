//! An index as its readers see it: a list of segments, of which some bits of an id's hash choose one.

use std::sync::Arc;

use super::segment::{Probe, Segment};
use crate::embedding::versions::hash::Hasher;
use crate::embedding::versions::memory::Link;
use crate::error::Result;
use crate::rows::kernel::{prefetch_line, prefetch_line_to_write};
use crate::sync::ArcCell;

/// The directory that the index's writer last published.
pub(in crate::embedding::versions) type Index = ArcCell<Directory>;

/// A place in one directory.
#[derive(Clone, Copy, Default)]
pub(in crate::embedding::versions) struct Entry {
    pub(super) segment: u32,
    pub(super) place: u32,
}

#[derive(Clone)]
pub(in crate::embedding::versions) struct Directory {
    /// Their number is a power of two. A segment that has been split fewer times than others is listed repeatedly.
    pub(super) segments: Vec<Arc<Segment>>,
    pub(super) hasher: Hasher,
}

/// The bits of a hash whose lowest choose its segment. The place in a segment comes from the top bits.
#[inline(always)]
pub(super) fn segment_bits(hash: u64) -> usize {
    (hash >> 16) as usize
}

impl Directory {
    /// The entry at which the search for `id` starts.
    #[inline(always)]
    pub(in crate::embedding::versions) fn home(&self, id: u64) -> Entry {
        let hash = self.hasher.hash(id);
        let segment = segment_bits(hash) & (self.segments.len() - 1);
        let place = self.segments[segment].home(hash);
        Entry {
            segment: segment as u32,
            place,
        }
    }

    #[inline(always)]
    pub(super) fn segment(&self, entry: Entry) -> &Segment {
        &self.segments[entry.segment as usize]
    }

    #[inline(always)]
    pub(in crate::embedding::versions) fn prefetch(&self, entry: Entry) {
        prefetch_line(self.segment(entry).bucket(entry.place));
    }

    #[inline(always)]
    pub(in crate::embedding::versions) fn prefetch_to_write(&self, entry: Entry) {
        prefetch_line_to_write(self.segment(entry).bucket(entry.place));
    }

    /// Looks for `id` in the bucket that starts with `entry`, which is its home or was given by the last look. Returns its
    /// entry and link, or else where to look next. If it has no link, its entry means nothing.
    #[inline(always)]
    pub(in crate::embedding::versions) fn probe(
        &self,
        entry: Entry,
        id: u64,
    ) -> (Entry, Option<Link>) {
        let (place, link) = match self.segment(entry).probe(entry.place, id) {
            Probe::Found(place, link) => (place, Some(link)),
            Probe::Vacant(place) => (place, Some(Link::NONE)),
            Probe::GoOn(place) => (place, None),
        };
        (Entry { place, ..entry }, link)
    }

    pub(in crate::embedding::versions) fn find(&self, id: u64) -> (Entry, Link) {
        let mut entry = self.home(id);
        loop {
            match self.probe(entry, id) {
                (entry, Some(link)) => return (entry, link),
                (next, None) => entry = next,
            }
        }
    }

    #[inline(always)]
    pub(in crate::embedding::versions) fn link(&self, entry: Entry) -> Link {
        self.segment(entry).link(entry.place)
    }

    /// Each segment once, with its first position.
    pub(super) fn distinct(&self) -> impl Iterator<Item = (usize, &Arc<Segment>)> {
        self.segments
            .iter()
            .enumerate()
            .filter(|(position, segment)| position >> segment.depth == 0)
    }

    pub(in crate::embedding::versions) fn regain_huge_pages(&self) {
        self.distinct()
            .for_each(|(_, segment)| segment.regain_huge_pages());
    }

    /// Visits what [`linked`](Self::linked) gives, in batches.
    #[inline(always)]
    pub(in crate::embedding::versions) fn for_each_batch(
        &self,
        mut visit: impl FnMut(&[(u64, Link)]) -> Result<()>,
    ) -> Result<()> {
        self.distinct()
            .try_for_each(|(_, segment)| segment.for_each_batch(&mut visit))
    }

    /// The ids that have a link, in no meaningful order.
    pub(in crate::embedding::versions) fn linked(&self) -> impl Iterator<Item = (u64, Link)> {
        self.distinct().flat_map(|(_, segment)| segment.linked())
    }
}
