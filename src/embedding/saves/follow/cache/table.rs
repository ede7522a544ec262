//! A table's layers, as a reader searches them.

use std::any::Any;
use std::sync::Arc;

use super::layer::{Entry, Index, Layer, merge};
use crate::embedding::state::{FixedRows, SCANNED, Scanner, Visitor};
use crate::embedding::versions::{Addresses, Found, SHARDS, shard_of};
use crate::error::Result;
use crate::rows::kernel::prefetch;

/// The buckets of so many ids are prefetched together, and one such burst ahead of their search.
const BURST: usize = 16;

/// The rows of some consecutive shards.
#[derive(Clone, Default)]
pub(super) struct Part {
    pub(super) base: Option<Arc<Layer>>,
    pub(super) overlay: Option<Arc<Layer>>,
}

/// The part that has `id`, of so many.
#[inline(always)]
pub(super) fn part_of(id: u64, parts: usize) -> usize {
    shard_of(id) * parts / SHARDS
}

impl Part {
    /// The overlay comes first.
    pub(super) fn layers(&self) -> impl Iterator<Item = &Arc<Layer>> {
        self.overlay.iter().chain(&self.base)
    }

    pub(super) fn overlaid(&self) -> impl Iterator<Item = Entry<'_>> {
        self.overlay.iter().flat_map(|layer| layer.entries())
    }

    /// Its rows, in order.
    pub(super) fn rows(&self) -> impl Iterator<Item = Entry<'_>> {
        merge(
            self.base.iter().flat_map(|layer| layer.entries()),
            self.overlaid(),
        )
        .filter(|(_, row)| row.is_some())
    }

    pub(super) fn get(&self, id: u64) -> Option<&[u32]> {
        self.search(id).finish()
    }

    #[inline(always)]
    fn search(&self, id: u64) -> Search<'_> {
        #[inline(always)]
        fn begin(layer: &Option<Arc<Layer>>, id: u64) -> Option<(Index<'_>, usize)> {
            let index = layer.as_ref()?.index();
            Some((index, index.begin(id)))
        }
        Search {
            id,
            layers: [begin(&self.overlay, id), begin(&self.base, id)],
        }
    }
}

/// A search whose buckets are being loaded.
#[derive(Clone, Copy, Default)]
struct Search<'a> {
    id: u64,
    layers: [Option<(Index<'a>, usize)>; 2],
}

impl<'a> Search<'a> {
    #[inline(always)]
    fn finish(&self) -> Option<&'a [u32]> {
        for (index, home) in self.layers.iter().flatten() {
            if let Some(row) = index.get(*home, self.id) {
                return row;
            }
        }
        None
    }
}

pub(super) struct Mapped {
    /// Their number is a power of two, and at most that of the shards.
    pub(super) parts: Vec<Part>,
    /// What an id with no row reads as. It is as long as every layer's rows.
    pub(super) zeros: Vec<u32>,
}

impl Mapped {
    #[inline(always)]
    fn part(&self, id: u64) -> &Part {
        &self.parts[part_of(id, self.parts.len())]
    }
}

impl FixedRows for Mapped {
    fn find<'a>(&'a self, ids: &[u64], memory: &'a mut Addresses) -> Result<Found<'a>> {
        let mut searches = [Search::default(); 2 * BURST];
        let begin = |searches: &mut [Search<'a>; 2 * BURST], first: usize| {
            for (position, &id) in ids.iter().enumerate().skip(first).take(BURST) {
                searches[position % (2 * BURST)] = self.part(id).search(id);
            }
        };
        begin(&mut searches, 0);
        Found::new(memory, ids.len(), &self.zeros, |position| {
            if position % BURST == 0 {
                begin(&mut searches, position + BURST);
            }
            searches[position % (2 * BURST)].finish()
        })
    }

    fn prefetch_entries(&self, ids: &[u64]) {
        ids.iter().for_each(|&id| _ = self.part(id).search(id));
    }

    fn prefetch_rows(&self, ids: &[u64]) {
        ids.iter()
            .filter_map(|&id| self.part(id).get(id))
            .for_each(|row| prefetch(&row[..row.len().min(128)]));
    }

    fn contains(&self, id: u64) -> bool {
        self.part(id).get(id).is_some()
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
            for (layer, above) in [
                (&part.overlay, None),
                (&part.base, part.overlay.as_ref().map(|layer| layer.index())),
            ] {
                let Some(layer) = layer else { continue };
                let mut rows = layer.rows();
                for ids in layer.ids().chunks(SCANNED) {
                    block.clear();
                    block.extend(rows.by_ref().take(ids.len()));
                    let is_hidden =
                        |id| above.is_some_and(|above| above.get(above.begin(id), id).is_some());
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
