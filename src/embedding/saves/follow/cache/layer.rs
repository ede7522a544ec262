//! A layer, which is one file of a cache. The file has four arrays in their in-memory layout: the
//! rows, the buckets of their hash index, the ids of the rows, and the ids that the layer removes.
//!
//! Ids are sorted as in a save, by shard and then by id. Whatever the file contains, a read cannot
//! panic or go outside the file.

use std::fs::File;
use std::hash::Hasher;
use std::io::{self, Write};
use std::ops::{ControlFlow, Range};

use bytemuck::{Pod, Zeroable, cast_slice};
use memmap2::Mmap;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use crate::checkpoint::fault::Fallible;
use crate::embedding::saves::follow::weights::WHAT;
use crate::embedding::versions::{mix, shard_of};
use crate::rows::kernel::prefetch_line;
use crate::rows::room;

/// The number of ids in a bucket.
const WIDTH: usize = 5;

/// The position that the index gives for an id that the layer removes.
const REMOVED: u32 = u32::MAX;

/// A bucket of the hash index, which fills one cache line. A full bucket overflows into the next.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C, align(64))]
struct Bucket {
    ids: [u64; WIDTH],
    positions: [u32; WIDTH],
    len: u32,
}

/// An id with its row, or with none if it is removed.
pub(super) type Entry<'a> = (u64, Option<&'a [u32]>);

/// What entries are sorted by.
#[inline(always)]
pub(super) fn order(id: u64) -> (usize, u64) {
    (shard_of(id), id)
}

/// What a catalog knows of a layer's contents.
#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
pub(super) struct Shape {
    /// A random number that names the file. It also seeds the index's hash, so that nobody can
    /// choose ids that collide.
    pub(super) id: u64,
    pub(super) rows: u32,
    pub(super) removed: u32,
    pub(super) words: u32,
}

impl Shape {
    pub(super) fn entries(self) -> usize {
        self.rows as usize + self.removed as usize
    }

    /// The number of buckets. They are three fifths full on average, so few searches go past their
    /// first bucket.
    fn buckets(self) -> usize {
        self.entries() / 3 + 1
    }

    /// The byte ranges of the four arrays in the file, or `None` if the sizes overflow.
    fn spans(self) -> Option<[Range<usize>; 4]> {
        let rows = (self.rows as usize)
            .checked_mul(self.words as usize)?
            .checked_mul(size_of::<u32>())?;
        let buckets = rows.checked_next_multiple_of(size_of::<Bucket>())?;
        let ids = buckets.checked_add(self.buckets().checked_mul(size_of::<Bucket>())?)?;
        let removed = ids.checked_add(size_of::<u64>().checked_mul(self.rows as usize)?)?;
        let end = removed.checked_add(size_of::<u64>().checked_mul(self.removed as usize)?)?;
        Some([0..rows, buckets..ids, ids..removed, removed..end])
    }

    /// The index of the bucket where the search for `id` starts. It is derived from `mix(id)`,
    /// which choosing the part and the filter also need, so that a search computes that hash only
    /// once.
    #[inline(always)]
    fn home(self, buckets: usize, id: u64) -> usize {
        ((u128::from(mix(id).wrapping_mul(self.id | 1)) * buckets as u128) >> 64) as usize
    }
}

/// A layer's file, mapped into memory.
pub(super) struct Layer {
    map: Mmap,
    pub(super) shape: Shape,
    spans: [Range<usize>; 4],
}

/// The bucket at which the search for one id in one layer starts.
#[derive(Clone, Copy)]
pub(super) struct Home<'a> {
    layer: &'a Layer,
    bucket: &'a Bucket,
}

impl Layer {
    /// Maps a file of this `shape`, or returns `None` if the file has the wrong length.
    pub(super) fn map(file: &File, shape: Shape) -> io::Result<Option<Self>> {
        let len = file.metadata()?.len();
        let Some(spans) = shape
            .spans()
            .filter(|spans| spans[3].end as u64 == len && shape.words > 0)
        else {
            return Ok(None);
        };
        #[allow(unsafe_code)]
        // SAFETY: the file is in a cache's folder, and the caller of `FollowerOptions::cache`
        // guarantees that nothing else writes there. A follower writes a file only before it maps
        // the file and before any catalog lists it.
        let map = unsafe { Mmap::map(file)? };
        // If the system refuses this advice, reads are only slower.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Some(Self { map, shape, spans }))
    }

    /// Writes a layer of these `entries`, which are in [`order`]. Returns its shape and its
    /// checksum.
    pub(super) fn write(
        file: &File,
        id: u64,
        words: usize,
        entries: &[Entry<'_>],
    ) -> Fallible<(Shape, u64)> {
        let (rows, removed) = (
            entries.iter().filter(|(_, row)| row.is_some()),
            entries.iter().filter(|(_, row)| row.is_none()),
        );
        let count = |count: usize| u32::try_from(count).map_err(io::Error::other);
        let shape = Shape {
            id,
            rows: count(rows.clone().count())?,
            removed: count(removed.clone().count())?,
            words: count(words)?,
        };

        let mut buckets = Vec::<Bucket>::new();
        room::resize(&mut buckets, shape.buckets(), WHAT)?;
        let (len, mut next) = (buckets.len(), 0);
        for &(id, row) in entries {
            let mut number = shape.home(len, id);
            while buckets[number].len as usize == WIDTH {
                number = (number + 1) % len;
            }
            let Bucket {
                ids,
                positions,
                len,
            } = &mut buckets[number];
            (ids[*len as usize], positions[*len as usize]) = (id, row.map_or(REMOVED, |_| next));
            (*len, next) = (*len + 1, next + u32::from(row.is_some()));
        }

        // Write a whole huge page at a time, so that the system can cache the file in huge pages.
        let mut out = Chunks {
            file,
            chunk: Vec::new(),
            hasher: XxHash3_64::new(),
        };
        room::reserve(
            &mut out.chunk,
            CHUNK.min(shape.spans().map_or(CHUNK, |spans| spans[3].end)),
            WHAT,
        )?;
        rows.clone()
            .filter_map(|&(_, row)| row)
            .try_for_each(|row| out.append(cast_slice(row)))?;
        out.append(
            &[0; size_of::<Bucket>()][..(shape.rows as usize * words * size_of::<u32>())
                .wrapping_neg()
                % size_of::<Bucket>()],
        )?;
        out.append(cast_slice(&buckets))?;
        rows.chain(removed)
            .try_for_each(|(id, _)| out.append(&id.to_ne_bytes()))?;
        out.flush()?;
        Ok((shape, out.hasher.finish()))
    }

    pub(super) fn bytes(&self) -> usize {
        self.map.len()
    }

    pub(super) fn checksum(&self) -> u64 {
        XxHash3_64::oneshot(&self.map)
    }

    /// Faults in the pages of the rows and the index now, so that readers do not take those faults.
    pub(super) fn warm(&self) {
        #[cfg(target_os = "linux")]
        let _ = self
            .map
            .advise_range(memmap2::Advice::PopulateRead, 0, self.spans[1].end);
    }

    /// One of the four arrays, by its position in the file.
    #[inline(always)]
    fn array<T: Pod>(&self, number: usize) -> &[T] {
        cast_slice(&self.map[self.spans[number].clone()])
    }

    #[inline(always)]
    pub(super) fn home(&self, id: u64) -> Home<'_> {
        let buckets = self.array(1);
        Home {
            layer: self,
            bucket: &buckets[self.shape.home(buckets.len(), id)],
        }
    }

    /// Continues a search whose first bucket was full and did not have `id`.
    #[inline(never)]
    fn position_after_home(&self, id: u64) -> Option<u32> {
        let buckets: &[Bucket] = self.array(1);
        let (before, after) = buckets.split_at(self.shape.home(buckets.len(), id) + 1);
        after
            .iter()
            .chain(before)
            .find_map(|bucket| bucket.position(id).break_value())?
    }

    pub(super) fn rows(&self) -> std::slice::ChunksExact<'_, u32> {
        self.array(0).chunks_exact(self.shape.words as usize)
    }

    /// The ids of its rows.
    pub(super) fn ids(&self) -> &[u64] {
        self.array(2)
    }

    pub(super) fn removed(&self) -> &[u64] {
        self.array(3)
    }

    /// The layer's rows and removals, sorted by [`order`].
    pub(super) fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        let rows = self.ids().iter().copied().zip(self.rows().map(Some));
        merge(rows, self.removed().iter().map(|&id| (id, None)))
    }
}

impl Bucket {
    /// Searches this bucket. It breaks with the position of `id`'s row, or with `None` if the layer
    /// lacks `id`. It continues if the bucket is full, because `id` may then be in the next one.
    #[inline(always)]
    fn position(&self, id: u64) -> ControlFlow<Option<u32>> {
        let (mut found, len) = (WIDTH, self.len as usize);
        for place in (0..WIDTH).rev() {
            found = std::hint::select_unpredictable(self.ids[place] == id, place, found);
        }
        match self.positions.get(found).filter(|_| found < len) {
            None if len >= WIDTH => ControlFlow::Continue(()),
            position => ControlFlow::Break(position.copied()),
        }
    }
}

impl<'a> Home<'a> {
    #[inline(always)]
    pub(super) fn prefetch(self) {
        prefetch_line(self.bucket);
    }

    /// Returns `None` if the layer has no entry for `id`, `Some(None)` if the layer removes it, and
    /// otherwise its row.
    #[inline(always)]
    pub(super) fn get(self, id: u64) -> Option<Option<&'a [u32]>> {
        let position = self
            .bucket
            .position(id)
            .break_value()
            .unwrap_or_else(|| self.layer.position_after_home(id))?;
        let (Shape { rows, words, .. }, map) = (self.layer.shape, &self.layer.map);
        let bytes = size_of::<u32>() * words as usize;
        Some((position < rows).then(|| cast_slice(&map[position as usize * bytes..][..bytes])))
    }
}

/// Merges two lists that are sorted by [`order`]. If both have an id, the `newer` entry wins.
pub(super) fn merge<'a>(
    older: impl Iterator<Item = Entry<'a>>,
    newer: impl Iterator<Item = Entry<'a>>,
) -> impl Iterator<Item = Entry<'a>> {
    let keyed = |entry: Entry<'a>| (order(entry.0), entry);
    let (mut older, mut newer) = (older.map(keyed).peekable(), newer.map(keyed).peekable());
    std::iter::from_fn(move || {
        let Some(&(next, _)) = newer.peek() else {
            return older.next().map(|(_, entry)| entry);
        };
        match older.next_if(|&(key, _)| key <= next) {
            Some((key, entry)) if key < next => Some(entry),
            _ => newer.next().map(|(_, entry)| entry),
        }
    })
}

const CHUNK: usize = crate::sync::HUGE_PAGE;

/// Writes a file in chunks of [`CHUNK`] bytes, and computes its checksum.
struct Chunks<'a> {
    file: &'a File,
    chunk: Vec<u8>,
    hasher: XxHash3_64,
}

impl Chunks<'_> {
    #[inline]
    fn append(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while let Some(rest_of_chunk) = bytes.split_off(..CHUNK - self.chunk.len()) {
            self.chunk.extend_from_slice(rest_of_chunk);
            self.flush()?;
        }
        self.chunk.extend_from_slice(bytes);
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.hasher.write(&self.chunk);
        self.file
            .write_all(&self.chunk)
            .map(|()| self.chunk.clear())
    }
}
