//! The readers' side of an index: a list of segments, from which some bits of an id's hash choose
//! one.

use std::sync::Arc;

use super::segment::{Probe, Segment};
use crate::embedding::versions::hash::Hasher;
use crate::embedding::versions::memory::Link;
use crate::error::Result;
use crate::rows::kernel::{prefetch_line, prefetch_line_to_write};
use crate::sync::ArcCell;

/// The directory that the index's writer last published.
pub(in crate::embedding::versions) type Index = ArcCell<Directory>;

/// The location of an entry: a segment's position in the directory, and a place in that segment. It
/// is valid until that directory is replaced.
#[derive(Clone, Copy, Default)]
pub(in crate::embedding::versions) struct Entry {
    pub(super) segment: u32,
    pub(super) place: u32,
}

#[derive(Clone)]
pub(in crate::embedding::versions) struct Directory {
    /// The segments. The list's length is a power of two, and a segment that has been split fewer
    /// times than others appears in it several times.
    pub(super) segments: Vec<Arc<Segment>>,
    pub(super) hasher: Hasher,
}

/// The part of a hash whose lowest bits choose the segment. The place within the segment comes from
/// the hash's top bits.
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

    /// Looks for `id` in the one bucket that starts at `entry`, which is the id's
    /// [home](Self::home) or came from the previous probe.
    ///
    /// If the search is over, returns the id's entry and `Some` link. That link is `NONE` for an id
    /// with no version, and the entry then means nothing. Otherwise returns the entry to probe
    /// next, and `None`.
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

    /// Probes until the search for `id` is over, and returns its entry and its link.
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

    /// Yields each segment once, with the first position at which the directory lists it.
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

    /// Visits the same pairs as [`linked`](Self::linked), in batches.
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
