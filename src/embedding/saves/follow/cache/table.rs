//! A table's layers, as a reader searches them.

use std::any::Any;
use std::sync::Arc;

use super::layer::{Entry, Home, Layer, merge};
use crate::embedding::state::{FixedRows, SCANNED, Scanner, Visitor};
use crate::embedding::versions::{Addresses, Found, SHARDS, mix, shard_of};
use crate::error::Result;
use crate::rows::kernel::{BURST, prefetch};
use crate::rows::room;

/// The layers that hold the rows of some consecutive shards.
#[derive(Clone, Default)]
pub(super) struct Part {
    pub(super) base: Option<Arc<Layer>>,
    pub(super) overlay: Option<Arc<Layer>>,
}

/// The index of the part that holds `id`, in a table whose number of parts is `parts`.
#[inline(always)]
pub(super) fn part_of(id: u64, parts: usize) -> usize {
    shard_of(id) * parts / SHARDS
}

impl Part {
    /// The part's layers, with the overlay first.
    pub(super) fn layers(&self) -> impl Iterator<Item = &Arc<Layer>> {
        self.overlay.iter().chain(&self.base)
    }

    /// The entries of the overlay, including removals.
    pub(super) fn overlaid(&self) -> impl Iterator<Item = Entry<'_>> {
        self.overlay.iter().flat_map(|layer| layer.entries())
    }

    /// The part's current rows, sorted by shard and then by id.
    pub(super) fn rows(&self) -> impl Iterator<Item = Entry<'_>> {
        merge(
            self.base.iter().flat_map(|layer| layer.entries()),
            self.overlaid(),
        )
        .filter(|(_, row)| row.is_some())
    }

    pub(super) fn get(&self, id: u64) -> Option<&[u32]> {
        self.search(id, true).finish(id)
    }

    #[inline(always)]
    fn search(&self, id: u64, may_be_overlaid: bool) -> Search<'_> {
        let overlay = self.overlay.as_ref().filter(|_| may_be_overlaid);
        Search(
            overlay.map(|layer| layer.home(id)),
            self.base.as_ref().map(|layer| layer.home(id)),
        )
    }
}

/// A Bloom filter of an overlay's ids, with one hash function and 16 bits for each id. It is small
/// enough to stay in the processor's cache, and lets most searches skip the overlay's bucket.
struct Filter(Vec<u64>);

impl Filter {
    fn of(overlay: Option<&Layer>) -> Result<Self> {
        let mut filter = Self(Vec::new());
        room::resize(
            &mut filter.0,
            overlay.map_or(0, |layer| layer.shape.entries()) / 4 + 1,
            "a cache's filter",
        )?;
        for &id in overlay
            .into_iter()
            .flat_map(|layer| layer.ids().iter().chain(layer.removed()))
        {
            let (word, bit) = filter.place(id);
            filter.0[word] |= bit;
        }
        Ok(filter)
    }

    /// Returns the word and the bit for `id`. The top bits of the hash choose the shard, so this
    /// uses the lower bits.
    #[inline(always)]
    fn place(&self, id: u64) -> (usize, u64) {
        let hash = mix(id);
        (
            ((u64::from(hash as u32) * self.0.len() as u64) >> 32) as usize,
            1 << (hash >> 32 & 63),
        )
    }

    #[inline(always)]
    fn may_have(&self, id: u64) -> bool {
        let (word, bit) = self.place(id);
        self.0[word] & bit != 0
    }
}

/// Where the search for an id starts, in an overlay and in its base.
#[derive(Clone, Copy, Default)]
struct Search<'a>(Option<Home<'a>>, Option<Home<'a>>);

impl<'a> Search<'a> {
    #[inline(always)]
    fn prefetch(&self) {
        self.0.inspect(|home| home.prefetch());
        self.1.inspect(|home| home.prefetch());
    }

    #[inline(always)]
    fn finish(&self, id: u64) -> Option<&'a [u32]> {
        match self.0.and_then(
            #[inline(always)]
            |home| home.get(id),
        ) {
            Some(overlaid) => overlaid,
            None => self.1?.get(id)?,
        }
    }
}

/// The rows of one table at one save, in mapped layers.
pub(super) struct Mapped {
    /// The table's parts. Their number is a power of two, and at most the number of shards.
    parts: Vec<Part>,
    /// The filter of each part's overlay.
    filters: Vec<Filter>,
    /// The row that a missing id reads as. It has the same length as the rows of every layer.
    zeros: Vec<u32>,
}

impl Mapped {
    pub(super) fn new(parts: Vec<Part>, words: usize) -> Result<Self> {
        let filters = parts
            .iter()
            .map(|part| Filter::of(part.overlay.as_deref()))
            .collect::<Result<_>>()?;
        Ok(Self {
            parts,
            filters,
            zeros: vec![0; words],
        })
    }

    #[inline(always)]
    fn search(&self, id: u64) -> Search<'_> {
        let number = part_of(id, self.parts.len());
        self.parts[number].search(id, self.filters[number].may_have(id))
    }
}

impl FixedRows for Mapped {
    fn find<'a>(&'a self, ids: &[u64], memory: &'a mut Addresses) -> Result<Found<'a>> {
        // Each burst of buckets is prefetched while the one before it is searched.
        let mut bursts = [[Search::default(); BURST]; 2];
        let begin = |bursts: &mut [[Search<'a>; BURST]; 2], number: usize| {
            let (ids, searches) = (
                ids.chunks(BURST).nth(number).unwrap_or_default(),
                &mut bursts[number % 2],
            );
            for (search, &id) in searches.iter_mut().zip(ids) {
                *search = self.search(id);
            }
            searches[..ids.len()].iter().for_each(Search::prefetch);
        };
        begin(&mut bursts, 0);
        Found::new(
            memory,
            ids.len(),
            &self.zeros,
            #[inline(always)]
            |position| {
                if position % BURST == 0 {
                    begin(&mut bursts, position / BURST + 1);
                }
                bursts[position / BURST % 2][position % BURST].finish(ids[position])
            },
        )
    }

    fn prefetch_entries(&self, ids: &[u64]) {
        ids.iter().for_each(|&id| self.search(id).prefetch());
    }

    fn prefetch_rows(&self, ids: &[u64]) {
        ids.iter()
            .filter_map(|&id| self.search(id).finish(id))
            .for_each(|row| prefetch(&row[..row.len().min(128)]));
    }

    fn contains(&self, id: u64) -> bool {
        self.search(id).finish(id).is_some()
    }

    fn for_each_id(&self, visit: Visitor<'_>) -> Result<()> {
        self.parts
            .iter()
            .flat_map(Part::rows)
            .try_for_each(|(id, _)| visit(id))
    }

    fn scan(&self, visit: Scanner<'_>) -> Result<()> {
        let mut block = Vec::with_capacity(SCANNED);
        for part in &self.parts {
            for (layer, above) in [(&part.overlay, None), (&part.base, part.overlay.as_ref())] {
                let Some(layer) = layer else { continue };
                let mut rows = layer.rows();
                for ids in layer.ids().chunks(SCANNED) {
                    block.clear();
                    block.extend(rows.by_ref().take(ids.len()));
                    let is_hidden =
                        |id| above.is_some_and(|above| above.home(id).get(id).is_some());
                    visit(&block, &|position| {
                        Some(ids[position]).filter(|&id| !is_hidden(id))
                    })?;
                }
            }
        }
        Ok(())
    }

    fn for_each_difference(&self, older: &dyn FixedRows, visit: Visitor<'_>) -> Result<()> {
        let older: &Self = (older as &dyn Any)
            .downcast_ref()
            .expect("a follower has one kind of rows");
        let has = |table: &Self, number: usize, layer: &Arc<Layer>| {
            self.parts.len() == older.parts.len()
                && table.parts[number]
                    .layers()
                    .any(|theirs| Arc::ptr_eq(theirs, layer))
        };
        for (ours, theirs) in [(self, older), (older, self)] {
            for (number, part) in ours.parts.iter().enumerate() {
                for layer in part.layers().filter(|layer| !has(theirs, number, layer)) {
                    layer
                        .ids()
                        .iter()
                        .chain(layer.removed())
                        .try_for_each(|&id| visit(id))?;
                }
            }
        }
        Ok(())
    }
}
