//! What one writer asks of one table.

use std::array;
use std::collections::TryReserveError;
use std::sync::Arc;

use ndarray::ArrayView2;

use crate::embedding::bags::Bags;
use crate::embedding::versions::{SHARDS, shard_of};
use crate::rows::kernel::prefetch_line_to_write;

/// How many occurrences ahead a shard's list is prefetched. They are too many for the processor to follow.
const LOOKAHEAD: usize = 8;

/// One occurrence of an id, and where its gradient or its new row is.
#[derive(Clone, Copy)]
pub(crate) struct Occurrence {
    pub(crate) id: u64,
    /// A row of the list's values, or `REMOVAL`.
    pub(crate) row: u32,
    pub(crate) weight: f32,
}

impl Occurrence {
    pub(crate) const REMOVAL: u32 = u32::MAX;
}

/// Occurrences of ids, and the rows of values that they refer to.
#[derive(Default)]
pub(crate) struct List {
    /// Each shard's, in the order of the calls. Absent until there is one.
    shards: Option<Box<[Vec<Occurrence>; SHARDS]>>,
    len: usize,
    /// Any that follow the first `rows` rows are only staged.
    values: Vec<f32>,
    rows: u32,
    /// By row, the occurrences that another rank has summed in it, if a table's admission needs them.
    counts: Vec<u32>,
}

impl List {
    /// A row of `values` for each of the distinct `ids`, which number fewer than a writer's limit.
    pub(crate) fn of_sums(
        ids: &[u64],
        values: Vec<f32>,
        counts: Vec<u32>,
    ) -> Result<Self, TryReserveError> {
        let (rows, weight) = (ids.len() as u32, 1.0);
        let mut list = Self {
            values,
            rows,
            counts,
            ..Self::default()
        };
        list.add(
            ids.len(),
            ids.iter()
                .zip(0..)
                .map(|(&id, row)| Occurrence { id, row, weight }),
        )?;
        Ok(list)
    }

    /// How many pushes an occurrence with this `row` stands for.
    pub(crate) fn count_of(&self, row: u32) -> u32 {
        self.counts.get(row as usize).copied().unwrap_or(1)
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(crate) fn values(&self) -> &[f32] {
        &self.values
    }

    pub(crate) fn in_shard(&self, shard: usize) -> &[Occurrence] {
        self.shards.as_ref().map_or(&[], |shards| &shards[shard])
    }

    pub(super) fn has_room(&self, occurrences: usize, rows: usize) -> bool {
        let most = self
            .len
            .saturating_add(occurrences)
            .max(rows + self.rows as usize);
        most < Occurrence::REMOVAL as usize
    }

    /// Gives each of `ids` one of the [staged](Self::stage) rows.
    pub(crate) fn add_each(&mut self, ids: &[u64]) -> Result<(), TryReserveError> {
        let (first, weight) = (self.rows, 1.0);
        self.add(
            ids.len(),
            ids.iter()
                .zip(first..)
                .map(|(&id, row)| Occurrence { id, row, weight }),
        )?;
        self.rows += ids.len() as u32;
        Ok(())
    }

    /// Gives each of `bags` one of the [staged](Self::stage) rows, which have `dim` values.
    pub(super) fn add_pooled(
        &mut self,
        bags: &Bags<'_>,
        dim: usize,
    ) -> Result<(), TryReserveError> {
        let first = self.rows;
        let copies = self.values[first as usize * dim..]
            .chunks_exact_mut(dim)
            .enumerate();
        copies.for_each(|(bag, copy)| bags.average(bag, copy));
        let occurrences = (0..bags.len()).zip(first..).flat_map(|(bag, row)| {
            let positions = bags.positions(bag);
            let ids = bags.ids[positions.clone()].iter().zip(positions);
            ids.map(move |(&id, position)| Occurrence {
                id,
                row,
                weight: bags.weight(position),
            })
        });
        self.add(bags.ids.len(), occurrences)?;
        self.rows += bags.len() as u32;
        Ok(())
    }

    pub(crate) fn add_removals(&mut self, ids: &[u64]) -> Result<(), TryReserveError> {
        let (row, weight) = (Occurrence::REMOVAL, 1.0);
        self.add(
            ids.len(),
            ids.iter().map(|&id| Occurrence { id, row, weight }),
        )
    }

    /// Copies `rows` for the next call that adds ids, and returns the copy for the caller to check. It takes
    /// the place of any rows that were staged and then refused.
    pub(crate) fn stage(&mut self, rows: ArrayView2<'_, f32>) -> Result<&[f32], TryReserveError> {
        let start = self.rows as usize * rows.ncols();
        self.values.truncate(start);
        self.values.try_reserve(rows.len())?;
        match rows.as_slice() {
            Some(values) => self.values.extend_from_slice(values),
            None => self.values.extend(rows),
        }
        Ok(&self.values[start..])
    }

    /// Adds the `occurrences`, of which there are `count`: all, or on an error none.
    fn add(
        &mut self,
        count: usize,
        mut occurrences: impl Iterator<Item = Occurrence>,
    ) -> Result<(), TryReserveError> {
        let shards = self
            .shards
            .get_or_insert_with(|| Box::new(array::from_fn(|_| Vec::new())));
        let before = shards.each_ref().map(Vec::len);
        let added = occurrences.try_for_each(
            #[inline(always)]
            |occurrence| {
                let shard = &mut shards[shard_of(occurrence.id)];
                if shard.len() == shard.capacity() {
                    shard.try_reserve(count / SHARDS * 5 / 4 + 1)?;
                }
                prefetch_line_to_write(shard.as_ptr().wrapping_add(shard.len() + LOOKAHEAD));
                shard.push(occurrence);
                Ok(())
            },
        );
        match added {
            Ok(()) => self.len += count,
            Err(_) => shards
                .iter_mut()
                .zip(before)
                .for_each(|(shard, len)| shard.truncate(len)),
        }
        added
    }
}

#[derive(Default)]
pub(crate) struct Batch {
    /// Assignments and removals. They are shared so that a commit can be remade without its gradients.
    pub(crate) edits: Arc<List>,
    pub(crate) gradients: List,
    /// Whether it is part of another rank's batch, and that has a gradient for any shard.
    pub(crate) has_gradient_elsewhere: bool,
}

impl Batch {
    pub(crate) fn has_gradient(&self) -> bool {
        self.gradients.len() > 0 || self.has_gradient_elsewhere
    }
}

pub(crate) struct Commit {
    pub(crate) key: u64,
    /// By the table's number, up to the last that was written.
    pub(crate) batches: Vec<Batch>,
    /// Why a writer of a sharded store had a call refused. The other ranks learn of it from the step.
    pub(crate) refusal: Option<String>,
}

impl Commit {
    pub(crate) fn new(key: u64, batches: Vec<Batch>) -> Self {
        Self {
            key,
            batches,
            refusal: None,
        }
    }

    /// Whether it has neither a gradient nor a refusal.
    pub(super) fn has_only_edits(&self) -> bool {
        self.refusal.is_none() && !self.batches.iter().any(Batch::has_gradient)
    }

    /// A commit of its assignments and removals alone, if it has any. No row is copied.
    pub(super) fn edits(&self) -> Option<Self> {
        let edits = |batch: &Batch| Batch {
            edits: batch.edits.clone(),
            ..Batch::default()
        };
        (self.batches.iter().any(|batch| batch.edits.len() > 0))
            .then(|| Self::new(self.key, self.batches.iter().map(edits).collect()))
    }
}
