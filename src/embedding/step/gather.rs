//! Collects what all commits ask of each id in one shard, and sums its gradients.

use std::collections::TryReserveError;
use std::hint::select_unpredictable;
use std::iter;

use pulp::Simd;

use crate::embedding::commit::{Batch, List, Occurrence};
use crate::embedding::versions::Hasher;
use crate::rows::vector::weighted_sum;

/// An occurrence, in a list of those of its id.
#[derive(Clone, Copy, Default)]
struct Node {
    /// The commit's position in the step.
    batch: u32,
    row: u32,
    weight: f32,
    /// The next gradient of this id, or `END`.
    next: u32,
}

/// No node has this number.
const END: u32 = 0;

/// What the last assignment or removal of an id asks for.
#[derive(Clone, Copy)]
pub(crate) enum Edit<'a> {
    Assign(&'a [f32]),
    Remove,
}

/// One shard's occurrences, by id. Its memory serves one shard after another.
pub(crate) struct Gathered<'a> {
    batches: &'a [&'a Batch],
    dim: usize,
    hasher: Hasher,
    /// A hash table of each id's number, plus one.
    table: Vec<u32>,
    /// The number of distinct ids.
    len: usize,
    /// By number, each id and the node of its first gradient. They are longer than `len`.
    ids: Vec<u64>,
    first: Vec<u32>,
    nodes: Vec<Node>,
    /// By number, since the ids that have an edit come first.
    edits: Vec<Edit<'a>>,
}

/// Makes `list` at least this long. What it holds does not matter.
fn lengthen<T: Clone + Default>(list: &mut Vec<T>, len: usize) -> Result<(), TryReserveError> {
    list.try_reserve(len.saturating_sub(list.len()))?;
    list.resize(len.max(list.len()), T::default());
    Ok(())
}

impl<'a> Gathered<'a> {
    pub(crate) fn new(batches: &'a [&'a Batch], dim: usize, hasher: Hasher) -> Self {
        let (table, len, ids, first, nodes, edits) = Default::default();
        Self {
            batches,
            dim,
            hasher,
            table,
            len,
            ids,
            first,
            nodes,
            edits,
        }
    }

    pub(crate) fn gather(&mut self, shard: usize) -> Result<(), TryReserveError> {
        let count = |list: fn(&Batch) -> &List| -> usize {
            self.batches
                .iter()
                .map(|batch| list(batch).in_shard(shard).len())
                .sum()
        };
        let (edits, gradients) = (count(|batch| &batch.edits), count(|batch| &batch.gradients));
        let count = edits + gradients;
        self.table.clear();
        self.edits.clear();
        // Past what the numbers can count, it asks for more memory than there is.
        lengthen(
            &mut self.table,
            if count < 1 << 30 {
                4 * count
            } else {
                usize::MAX
            },
        )?;
        lengthen(&mut self.ids, count)?;
        lengthen(&mut self.first, count)?;
        lengthen(&mut self.nodes, gradients + 1)?;
        self.first[..count].fill(END);
        self.edits.try_reserve(edits)?;
        let (first, nodes) = (&mut *self.first, &mut *self.nodes);
        let mut numbers = Numbers {
            hasher: self.hasher,
            table: &mut self.table,
            ids: &mut self.ids,
            len: 0,
        };

        // Both go backwards: the last edit is the one that counts, and a list is built from its end.
        for list in self.batches.iter().rev().map(|batch| &batch.edits) {
            for &Occurrence { id, row, .. } in list.in_shard(shard).iter().rev() {
                if numbers.of(id) == self.edits.len() {
                    self.edits.push(match row {
                        Occurrence::REMOVAL => Edit::Remove,
                        _ => Edit::Assign(&list.values()[row as usize * self.dim..][..self.dim]),
                    });
                }
            }
        }
        nodes[END as usize].batch = u32::MAX;
        let mut node = gradients;
        for (batch, list) in self
            .batches
            .iter()
            .map(|batch| &batch.gradients)
            .enumerate()
            .rev()
        {
            for &Occurrence { id, row, weight } in list.in_shard(shard).iter().rev() {
                let next = std::mem::replace(&mut first[numbers.of(id)], node as u32);
                nodes[node] = Node {
                    batch: batch as u32,
                    row,
                    weight,
                    next,
                };
                node -= 1;
            }
        }
        self.len = numbers.len;
        Ok(())
    }

    pub(crate) fn ids(&self) -> &[u64] {
        &self.ids[..self.len]
    }

    #[inline(always)]
    pub(crate) fn edit(&self, number: usize) -> Option<Edit<'a>> {
        self.edits.get(number).copied()
    }

    #[inline(always)]
    pub(crate) fn has_gradient(&self, number: usize) -> bool {
        self.first[number] != END
    }

    /// How many times the id was pushed.
    pub(crate) fn occurrences(&self, number: usize) -> u32 {
        let linked = |node: u32| Some(node).filter(|&node| node != END);
        iter::successors(linked(self.first[number]), |&node| {
            linked(self.nodes[node as usize].next)
        })
        .map(|node| self.nodes[node as usize])
        .map(|node| {
            self.batches[node.batch as usize]
                .gradients
                .count_of(node.row)
        })
        .fold(0, u32::saturating_add)
    }

    /// Sums each commit's gradients of the id from zero, and then those sums.
    #[inline(always)]
    pub(crate) fn sum(&self, simd: impl Simd, number: usize, out: &mut [f32]) {
        let (mut next, mut adding) = (self.first[number], false);
        while next != END {
            let (nodes, batch) = (&*self.nodes, self.nodes[next as usize].batch);
            let values = self.batches[batch as usize].gradients.values();
            next = weighted_sum(
                simd,
                Terms {
                    nodes,
                    next,
                    batch,
                    values,
                    dim: self.dim,
                },
                out,
                adding,
            )
            .next;
            adding = true;
        }
    }
}

/// One id's gradients in one commit.
#[derive(Clone)]
struct Terms<'a> {
    nodes: &'a [Node],
    next: u32,
    batch: u32,
    values: &'a [f32],
    dim: usize,
}

impl<'a> Iterator for Terms<'a> {
    type Item = (f32, &'a [f32]);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        // The node at `END` is of no commit.
        let node = Some(&self.nodes[self.next as usize]).filter(|node| node.batch == self.batch)?;
        self.next = node.next;
        Some((node.weight, &self.values[node.row as usize * self.dim..]))
    }
}

/// Numbers ids in the order that they first come.
struct Numbers<'a> {
    hasher: Hasher,
    table: &'a mut [u32],
    ids: &'a mut [u64],
    len: usize,
}

impl Numbers<'_> {
    /// Whether an id is new is as good as random, so no branch depends on it: the id is first written
    /// down as if it were.
    #[inline(always)]
    fn of(&mut self, id: u64) -> usize {
        self.ids[self.len] = id;
        let mut place = self.hasher.place(id, self.table.len());
        loop {
            let held = self.table[place] as usize;
            let number = select_unpredictable(held == 0, self.len, held.wrapping_sub(1));
            if self.ids[number] == id {
                self.table[place] = number as u32 + 1;
                self.len += usize::from(held == 0);
                return number;
            }
            place = if place + 1 < self.table.len() {
                place + 1
            } else {
                0
            };
        }
    }
}
