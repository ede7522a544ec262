//! Sorts the edits and the pushes of a step's commits by table.

use std::iter;

use pulp::Simd;

use crate::embedding::commit::{Commit, Edit};
use crate::embedding::plan::Push;
use crate::rows::kernel::prefetch_line;
use crate::rows::vector::weighted_sum;

/// One push as a step reads it. The slices are those of `push`, copied here to save an indirection.
#[derive(Clone, Copy)]
pub(crate) struct Source<'a> {
    table: usize,
    /// The position of its commit in the step.
    pub(super) commit: usize,
    pub(super) push: &'a Push,
    starts: &'a [u32],
    terms: &'a [u32],
    weights: &'a [f32],
    values: &'a [f32],
}

impl Source<'_> {
    /// The push's distinct ids.
    pub(crate) fn ids(&self) -> &[u64] {
        self.push.heads.ids()
    }

    /// How many times the id that has this `number` was pushed.
    pub(super) fn occurrences(&self, number: usize) -> u32 {
        match self.starts {
            [] => self.push.counts.get(number).copied().unwrap_or(1),
            starts => starts[number + 1] - starts[number],
        }
    }

    /// Prefetches everything that [`sum`](Self::sum) reads, if it fits in the cache. That is
    /// worthwhile when another thread wrote the push.
    pub(super) fn prefetch(&self) {
        if self.values.len() + self.terms.len() < 1 << 19 {
            self.values
                .chunks(16)
                .for_each(|line| prefetch_line(line.as_ptr()));
            self.starts
                .chunks(16)
                .chain(self.terms.chunks(16))
                .for_each(|line| prefetch_line(line.as_ptr()));
        }
    }

    /// Sums the gradients of the id that has this `number` into `out`. If `is_continued` is set
    /// they are added to what `out` holds, and otherwise the sum starts from zero.
    #[inline(always)]
    pub(super) fn sum<S: Simd>(&self, simd: S, number: usize, out: &mut [f32], is_continued: bool) {
        let (
            Self {
                starts,
                terms,
                weights,
                values,
                ..
            },
            dim,
        ) = (*self, out.len());
        let row = |row: usize| &values[row * dim..][..dim];
        if starts.is_empty() {
            return weighted_sum(simd, iter::once((1.0, row(number))), out, is_continued);
        }
        let span = starts[number] as usize..starts[number + 1] as usize;
        let rows = terms[span.clone()].iter().map(
            #[inline(always)]
            |&term| row(term as usize),
        );
        match weights {
            [] => weighted_sum(simd, iter::repeat(1.0).zip(rows), out, is_continued),
            _ => weighted_sum(
                simd,
                weights[span].iter().copied().zip(rows),
                out,
                is_continued,
            ),
        }
    }
}

/// The edits and the pushes for one table. Each list is in the order of the commits, and then of
/// the calls.
#[derive(Clone, Copy)]
pub(crate) struct Input<'a> {
    pub(crate) edits: &'a [&'a Edit],
    pub(crate) sources: &'a [Source<'a>],
}

impl Input<'_> {
    pub(super) fn is_empty(&self) -> bool {
        self.edits.is_empty() && self.sources.is_empty()
    }

    /// How many ids the pushes have on this rank. Repeats count, except in a push from another
    /// rank, which sends only distinct ids.
    pub(crate) fn pushed(&self) -> usize {
        self.sources
            .iter()
            .map(|source| source.push.numbers.len().max(source.push.heads.len()))
            .sum()
    }

    /// How many ids were pushed, on all ranks together.
    pub(crate) fn given(&self) -> usize {
        self.sources.iter().map(|source| source.push.given).sum()
    }

    /// How many ids the edits have, with repeats.
    pub(crate) fn edited(&self) -> usize {
        self.edits.iter().map(|edit| edit.ids.len()).sum()
    }
}

/// The edits and the pushes for all tables, sorted by table number.
pub(crate) struct Inputs<'a> {
    edits: Vec<&'a Edit>,
    sources: Vec<Source<'a>>,
}

impl<'a> Inputs<'a> {
    pub(crate) fn new(commits: impl Iterator<Item = &'a Commit>) -> Self {
        let (mut edits, mut sources) = (Vec::new(), Vec::new());
        for (position, commit) in commits.enumerate() {
            edits.extend(commit.edits.iter().map(|edit| &**edit));
            sources.extend(commit.pushes.0.iter().map(|(table, push)| Source {
                table: table.0.number,
                commit: position,
                push,
                starts: &push.starts,
                terms: &push.terms,
                weights: &push.weights,
                values: push.values.get(),
            }));
        }
        edits.sort_by_key(|edit| edit.table);
        sources.sort_by_key(|source| source.table);
        Self { edits, sources }
    }

    /// The numbers of the tables that have any input, in order.
    pub(crate) fn tables(&self) -> Vec<usize> {
        let edited = self.edits.iter().map(|edit| edit.table);
        let mut tables =
            Vec::from_iter(edited.chain(self.sources.iter().map(|source| source.table)));
        tables.sort();
        tables.dedup();
        tables
    }

    pub(crate) fn of(&self, table: usize) -> Input<'_> {
        fn of<T>(list: &[T], table: usize, table_of: impl Fn(&T) -> usize) -> &[T] {
            let rest = &list[list.partition_point(|item| table_of(item) < table)..];
            &rest[..rest.partition_point(|item| table_of(item) == table)]
        }
        Input {
            edits: of(&self.edits, table, |edit| edit.table),
            sources: of(&self.sources, table, |source| source.table),
        }
    }
}
