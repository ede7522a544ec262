//! What one writer asks of one table.

use std::collections::TryReserveError;

use ndarray::ArrayView2;

use crate::embedding::versions::{SHARDS, shard_of};

/// Where the gradient, or the new row, of one occurrence of an id is.
#[derive(Clone, Copy, Default)]
pub(crate) struct Source {
    /// A row of the list's values, or `REMOVAL`.
    pub(crate) row: u32,
    pub(crate) weight: f32,
}

impl Source {
    pub(crate) const REMOVAL: u32 = u32::MAX;
}

/// Occurrences of ids, and the rows of values that they refer to.
#[derive(Default)]
pub(crate) struct List {
    occurrences: Vec<(u64, Source)>,
    values: Vec<f32>,
    /// Once it is sorted, where each shard's occurrences end. Empty if there are none.
    ends: Vec<u32>,
}

impl List {
    /// The most occurrences in a list, and the most rows.
    pub(super) const LIMIT: usize = u32::MAX as usize - 1;

    pub(crate) fn len(&self) -> usize {
        self.occurrences.len()
    }

    pub(crate) fn values(&self) -> &[f32] {
        &self.values
    }

    /// Copies `rows`, and makes room for so many `occurrences`. Returns the copy.
    pub(super) fn add_rows(
        &mut self,
        rows: ArrayView2<'_, f32>,
        occurrences: usize,
    ) -> Result<&mut [f32], TryReserveError> {
        self.occurrences.try_reserve(occurrences)?;
        self.values.try_reserve(rows.len())?;
        let start = self.values.len();
        match rows.as_slice() {
            Some(values) => self.values.extend_from_slice(values),
            None => self.values.extend(rows),
        }
        Ok(&mut self.values[start..])
    }

    /// Takes back the last so many `values`.
    pub(super) fn remove_values(&mut self, values: usize) {
        self.values.truncate(self.values.len() - values);
    }

    #[inline(always)]
    pub(super) fn add(&mut self, occurrences: impl Iterator<Item = (u64, Source)>) {
        self.occurrences.extend(occurrences);
    }

    /// A counting sort, which keeps each shard's occurrences in the order of the calls.
    fn sort_by_shard(&mut self) -> Result<(), TryReserveError> {
        if self.occurrences.is_empty() {
            return Ok(());
        }
        let (mut next, mut start, mut sorted) = ([0; SHARDS], 0, Vec::new());
        self.occurrences
            .iter()
            .for_each(|&(id, _)| next[shard_of(id)] += 1);
        for next in &mut next {
            start += std::mem::replace(next, start);
        }
        sorted.try_reserve_exact(self.len())?;
        sorted.resize(self.len(), Default::default());
        for &(id, source) in &self.occurrences {
            let next = &mut next[shard_of(id)];
            sorted[*next as usize] = (id, source);
            *next += 1;
        }
        (self.occurrences, self.ends) = (sorted, next.into());
        Ok(())
    }

    pub(crate) fn in_shard(&self, shard: usize) -> &[(u64, Source)] {
        let end = |shard: usize| self.ends.get(shard).map_or(0, |&end| end as usize);
        &self.occurrences[shard.checked_sub(1).map_or(0, end)..end(shard)]
    }
}

#[derive(Default)]
pub(crate) struct Batch {
    /// Assignments and removals.
    pub(crate) edits: List,
    pub(crate) gradients: List,
}

pub(crate) struct Commit {
    pub(crate) key: u64,
    /// By the table's number, up to the last that was written.
    pub(crate) batches: Vec<Batch>,
}

impl Commit {
    pub(super) fn new(key: u64, mut batches: Vec<Batch>) -> Result<Self, TryReserveError> {
        for batch in &mut batches {
            batch.edits.sort_by_shard()?;
            batch.gradients.sort_by_shard()?;
        }
        Ok(Self { key, batches })
    }
}
