//! Collects what all commits ask of each id in one shard, and sums its gradients.

use std::collections::TryReserveError;

use crate::embedding::commit::{Batch, Source};
use crate::embedding::versions::Hasher;

/// One occurrence of an id in a commit.
#[derive(Clone, Copy, Default)]
struct Occurrence {
    /// The commit's position in the step.
    batch: u32,
    source: Source,
}

/// What the last assignment or removal of an id asks for.
#[derive(Clone, Copy)]
pub(super) enum Edit<'a> {
    Assign(&'a [f32]),
    Remove,
}

/// One shard's occurrences, by id. Its memory serves one shard after another.
pub(super) struct Gathered<'a> {
    batches: &'a [&'a Batch],
    dim: usize,
    hasher: Hasher,
    /// A hash table of each id's number, plus one.
    table: Vec<u32>,
    /// The distinct ids, by number. Those with an edit come first.
    ids: Vec<u64>,
    edits: Vec<Occurrence>,
    /// The number of the id of each gradient, in the order of the commits.
    numbers: Vec<u32>,
    /// The gradients, by id and then in the order of the commits, and where each id's start.
    gradients: Vec<Occurrence>,
    starts: Vec<u32>,
}

fn refill<T: Clone + Default>(list: &mut Vec<T>, len: usize) -> Result<(), TryReserveError> {
    list.clear();
    list.try_reserve(len)?;
    list.resize(len, T::default());
    Ok(())
}

impl<'a> Gathered<'a> {
    pub(super) fn new(batches: &'a [&'a Batch], dim: usize, hasher: Hasher) -> Self {
        let [table, numbers, starts] = Default::default();
        let (ids, edits, gradients) = Default::default();
        Self {
            batches,
            dim,
            hasher,
            table,
            ids,
            edits,
            numbers,
            gradients,
            starts,
        }
    }

    pub(super) fn gather(&mut self, shard: usize) -> Result<(), TryReserveError> {
        let batches = (0..).zip(self.batches);
        let edits = batches
            .clone()
            .map(|(number, batch)| (number, batch.edits.in_shard(shard)));
        let gradients = batches.map(|(number, batch)| (number, batch.gradients.in_shard(shard)));
        let edit_count: usize = edits.clone().map(|(_, list)| list.len()).sum();
        let gradient_count: usize = gradients.clone().map(|(_, list)| list.len()).sum();
        let count = edit_count + gradient_count;
        self.ids.clear();
        self.edits.clear();
        if count == 0 {
            return Ok(());
        }
        // Past what the numbers can count, it asks for more memory than there is.
        refill(
            &mut self.table,
            if count < 1 << 31 {
                2 * count
            } else {
                usize::MAX
            },
        )?;
        refill(&mut self.starts, count + 2)?;
        refill(&mut self.gradients, gradient_count)?;
        self.numbers.clear();
        self.numbers.try_reserve(gradient_count)?;
        self.ids.try_reserve(count)?;
        self.edits.try_reserve(edit_count)?;

        for (batch, list) in edits {
            for &(id, source) in list {
                let number = self.number(id) as usize;
                self.edits.resize(self.ids.len(), Occurrence::default());
                self.edits[number] = Occurrence { batch, source };
            }
        }

        // A counting sort. Each id's count goes two places up, so that the sums leave its start one
        // place up, and filling moves that to where the next id's start belongs.
        for &(id, _) in gradients.clone().flat_map(|(_, list)| list) {
            let number = self.number(id);
            self.numbers.push(number);
            self.starts[number as usize + 2] += 1;
        }
        for number in 2..self.ids.len() + 2 {
            self.starts[number] += self.starts[number - 1];
        }
        let mut numbers = self.numbers.iter();
        for (batch, list) in gradients {
            for (&(_, source), &number) in list.iter().zip(&mut numbers) {
                let next = &mut self.starts[number as usize + 1];
                self.gradients[*next as usize] = Occurrence { batch, source };
                *next += 1;
            }
        }
        Ok(())
    }

    /// The number of `id`, which gets the next one if it is new.
    #[inline(always)]
    fn number(&mut self, id: u64) -> u32 {
        let mut place = self.hasher.place(id, self.table.len());
        while let Some(number) = self.table[place].checked_sub(1) {
            if self.ids[number as usize] == id {
                return number;
            }
            place = if place + 1 < self.table.len() {
                place + 1
            } else {
                0
            };
        }
        self.ids.push(id);
        self.table[place] = self.ids.len() as u32;
        self.table[place] - 1
    }

    pub(super) fn ids(&self) -> &[u64] {
        &self.ids
    }

    #[inline(always)]
    pub(super) fn edit(&self, number: usize) -> Option<Edit<'a>> {
        let Occurrence { batch, source } = *self.edits.get(number)?;
        let values = self.batches[batch as usize].edits.values();
        Some(match source.row {
            Source::REMOVAL => Edit::Remove,
            row => Edit::Assign(&values[row as usize * self.dim..][..self.dim]),
        })
    }

    /// How many times the id was pushed.
    #[inline(always)]
    pub(super) fn occurrences(&self, number: usize) -> u32 {
        self.starts[number + 1] - self.starts[number]
    }

    /// Sums each commit's gradients of the id from zero, and then those sums.
    #[inline(always)]
    pub(super) fn sum(&self, number: usize, out: &mut [f32]) {
        let gradients =
            &self.gradients[self.starts[number] as usize..self.starts[number + 1] as usize];
        let done = self.sum_blocks::<64>(gradients, 0, out);
        let done = self.sum_blocks::<16>(gradients, done, out);
        let done = self.sum_blocks::<4>(gradients, done, out);
        self.sum_blocks::<1>(gradients, done, out);
    }

    /// Sums blocks of `N` columns in registers, starting at `column`. Returns the first column left.
    #[inline(always)]
    fn sum_blocks<const N: usize>(
        &self,
        gradients: &[Occurrence],
        mut column: usize,
        out: &mut [f32],
    ) -> usize {
        for out in out[column..].as_chunks_mut::<N>().0 {
            let (mut total, mut rest) = ([0.0; N], gradients);
            while let Some(&Occurrence { batch, .. }) = rest.first() {
                let values = &self.batches[batch as usize].gradients.values()[column..];
                let mut sum = [0.0; N];
                while let [next, after @ ..] = rest
                    && next.batch == batch
                {
                    let Source { row, weight } = next.source;
                    let row = &values[row as usize * self.dim..][..N];
                    (0..N).for_each(|i| sum[i] += weight * row[i]);
                    rest = after;
                }
                (0..N).for_each(|i| total[i] += sum[i]);
            }
            *out = total;
            column += N;
        }
        column
    }
}
