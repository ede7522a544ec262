//! The writer's side of an index, and how the index grows.

use std::sync::Arc;

use super::directory::{Directory, Entry, Index, segment_bits};
use super::segment::Segment;
use crate::embedding::versions::hash::{Hasher, mix};
use crate::embedding::versions::memory::Link;
use crate::error::Result;
use crate::map::MODEL_OR_FUZZING;

/// A segment that needs more entries than this is split. Each half is still large enough to fill
/// huge pages.
const MOST_ENTRIES: usize = if MODEL_OR_FUZZING { 3 } else { 500_000 };

/// No segment is split more often than this.
const MOST_DEPTH: u32 = if MODEL_OR_FUZZING { 2 } else { 14 };

pub(in crate::embedding::versions) struct IndexWriter {
    published: Arc<Index>,
    /// A copy of the published directory, which saves the writer an atomic load.
    directory: Directory,
    /// For each segment, how many more entries it can take. The count is stored at the segment's
    /// first position in the directory.
    rooms: Vec<usize>,
    /// A lower bound on the room of every segment, which lets most calls of `reserve` return at
    /// once.
    least_room: usize,
    /// The total size of the current segments.
    bytes: usize,
    /// Segments that have been replaced, and that readers may still be using. The writer keeps them
    /// until it can free them itself, so that a reader never pays for that.
    replaced: Vec<Arc<Segment>>,
}

impl IndexWriter {
    pub(in crate::embedding::versions) fn new() -> Result<Self> {
        let segment = Segment::new(0, 0)?;
        let (room, bytes) = (segment.limit(), segment.bytes());
        let directory = Directory {
            segments: vec![segment.into()],
            hasher: Hasher::new(),
        };
        Ok(Self {
            published: Index::new(directory.clone()).into(),
            directory,
            rooms: vec![room],
            least_room: room,
            bytes,
            replaced: Vec::new(),
        })
    }

    /// The index for readers.
    pub(in crate::embedding::versions) fn published(&self) -> Arc<Index> {
        self.published.clone()
    }

    #[inline(always)]
    pub(in crate::embedding::versions) fn directory(&self) -> &Directory {
        &self.directory
    }

    pub(in crate::embedding::versions) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Frees the replaced segments that no reader is using.
    pub(in crate::embedding::versions) fn free_replaced(&mut self) {
        self.replaced
            .retain(|segment| Arc::strong_count(segment) > 1);
    }

    pub(in crate::embedding::versions) fn has_replaced(&self) -> bool {
        !self.replaced.is_empty()
    }

    /// The first position at which the directory lists the segment of `entry`.
    #[inline(always)]
    fn first_position(&self, entry: Entry) -> usize {
        entry.segment as usize & ((1 << self.directory.segment(entry).depth) - 1)
    }

    /// Makes sure that each of `ids` can be given an entry. `count` is the number of those ids.
    /// Returns whether a segment was rebuilt, which makes every earlier [`Entry`] stale. That may
    /// also have happened after an error.
    pub(in crate::embedding::versions) fn reserve(
        &mut self,
        count: usize,
        ids: impl Iterator<Item = u64> + Clone,
    ) -> Result<bool> {
        let mut has_moved = false;
        while count > self.least_room {
            let mut wanted = vec![0; self.rooms.len()];
            ids.clone()
                .for_each(|id| wanted[self.first_position(self.directory.home(id))] += 1);
            let short = Vec::from_iter(
                (0..wanted.len()).filter(|&position| wanted[position] > self.rooms[position]),
            );
            short
                .iter()
                .try_for_each(|&position| self.rebuild(position, wanted[position]))?;
            self.least_room = self
                .directory
                .distinct()
                .map(|(position, _)| self.rooms[position])
                .min()
                .unwrap_or(0);
            if short.is_empty() {
                break;
            }
            has_moved = true;
        }
        Ok(has_moved)
    }

    /// Replaces the segment at `position` by one or more new segments, and publishes them. They
    /// have the old segment's ids that have a link, and room for about `more` others.
    #[cold]
    fn rebuild(&mut self, position: usize, more: usize) -> Result<()> {
        let (old, hasher) = (
            self.directory.segments[position].clone(),
            self.directory.hasher,
        );
        let mut counts = vec![old.linked().count()];
        let pieces = (counts[0] + more)
            .div_ceil(MOST_ENTRIES)
            .next_power_of_two();
        let depth = (old.depth + pieces.ilog2()).min(MOST_DEPTH);
        let pieces = 1 << (depth - old.depth);
        let piece_of = |bits: usize| (bits >> old.depth) & (pieces - 1);
        if pieces > 1 {
            counts = vec![0; pieces];
            old.linked()
                .for_each(|(id, _)| counts[piece_of(segment_bits(hasher.hash(id)))] += 1);
        }

        let sized = |count: &usize| {
            // A new segment gets between 20% and 45% of extra room, chosen by a hash. Segments that
            // fill at the same rate are then rebuilt in different steps.
            let needed = count + more.div_ceil(pieces);
            let spare = 52 + mix((needed + position) as u64) as usize % 64;
            Segment::new(needed + needed * spare / 256, depth).map(Arc::new)
        };
        let new = counts.iter().map(sized).collect::<Result<Vec<_>>>()?;
        old.linked().for_each(|(id, link)| {
            let hash = hasher.hash(id);
            let segment = &new[piece_of(segment_bits(hash))];
            let vacant = segment
                .find(segment.home(hash), id)
                .expect_err("an id has one entry");
            segment.occupy(vacant, id);
            segment.set_link(vacant, link);
        });

        let segments = &mut self.directory.segments;
        while segments.len() < 1 << depth {
            segments.extend_from_within(..);
        }
        self.rooms.resize(segments.len(), 0);
        for position in (position..segments.len()).step_by(1 << old.depth) {
            let piece = piece_of(position);
            (segments[position], self.rooms[position]) =
                (new[piece].clone(), new[piece].limit() - counts[piece]);
        }
        self.least_room = 0;
        self.bytes =
            self.bytes + new.iter().map(|segment| segment.bytes()).sum::<usize>() - old.bytes();
        self.published.swap(self.directory.clone());
        self.replaced.push(old);
        Ok(())
    }

    /// Returns the entry and the link of `id`, after giving it an entry if it has none.
    ///
    /// # Panics
    ///
    /// If no room was [reserved](Self::reserve) for it.
    #[inline(always)]
    pub(in crate::embedding::versions) fn entry(&mut self, id: u64) -> (Entry, Link) {
        let home = self.directory.home(id);
        let (position, segment) = (self.first_position(home), self.directory.segment(home));
        let (place, link) = segment.find(home.place, id).unwrap_or_else(|vacant| {
            self.rooms[position] = self.rooms[position].checked_sub(1).expect("room was made");
            self.least_room = self.least_room.saturating_sub(1);
            segment.occupy(vacant, id);
            (vacant, Link::NONE)
        });
        (Entry { place, ..home }, link)
    }

    #[inline(always)]
    pub(in crate::embedding::versions) fn set_link(&self, entry: Entry, link: Link) {
        self.directory.segment(entry).set_link(entry.place, link);
    }
}
