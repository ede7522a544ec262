//! Merges the pushes for one table into one list of distinct ids, and sums each id's gradients.

use std::{iter, mem};

use pulp::Simd;

use super::inputs::Source;
use crate::embedding::plan::Numbering;
use crate::embedding::versions::{Heads, mix};
use crate::error::Result;
use crate::rows::room;
use crate::rows::vector::for_each_vector;

const WHAT: &str = "a step's gradients";

/// A node in the linked list of the pushes that have gradients for one id.
#[derive(Clone, Copy, Default)]
struct Node {
    /// The push's position among the sources.
    source: u32,
    /// The id's number in that push.
    number: u32,
    /// The index of the id's next node, or `END`.
    next: u32,
}

const END: u32 = u32::MAX;

/// One part of the distinct ids that were pushed to a table, with where their gradients are. Its
/// memory is reused from one table to the next.
#[derive(Default)]
pub(crate) struct Gathered {
    pub(crate) heads: Heads,
    pub(crate) lists: Lists,
    /// Scratch memory for merging: the id of each node.
    ids: Vec<u64>,
    /// Scratch memory for merging: the position in `heads` of each node's id.
    numbers: Vec<u32>,
    numbering: Numbering,
}

/// For each gathered id, a linked list of the pushes that have gradients for it, in the step's
/// order.
#[derive(Default)]
pub(crate) struct Lists {
    /// The index of each id's first node. If the ids come from a single push with no filter, there
    /// are no nodes, and this holds each id's number in that push.
    first: Vec<u32>,
    nodes: Vec<Node>,
}

impl Gathered {
    /// Divides the ids in `sources` into `parts` disjoint parts, and gathers the one numbered
    /// `part`. If there is a filter, only the ids that it `keeps` are gathered.
    pub(crate) fn gather(
        &mut self,
        sources: &[Source<'_>],
        part: usize,
        parts: usize,
        keeps: Option<impl Fn(u64) -> bool>,
    ) -> Result<()> {
        let Self {
            heads,
            lists: Lists { first, nodes },
            ids,
            numbers,
            numbering,
        } = self;
        if let ([source], None) = (sources, &keeps) {
            let len = source.push.heads.len();
            let range = len * part / parts..len * (part + 1) / parts;
            first.clear();
            nodes.clear();
            room::extend(first, range.start as u32..range.end as u32, WHAT)?;
            return heads.copy_from(&source.push.heads, range);
        }

        let most = sources
            .iter()
            .map(|source| source.push.heads.len())
            .sum::<usize>()
            + 1;
        room::resize(ids, most, WHAT)?;
        room::resize(nodes, most, WHAT)?;
        let mut len = 0;
        for (source, pushed) in (0..).zip(sources) {
            for (number, &id) in (0..).zip(pushed.push.heads.ids()) {
                // Whether an id is ours is as good as random, so no branch depends on it.
                (ids[len], nodes[len]) = (
                    id,
                    Node {
                        source,
                        number,
                        next: END,
                    },
                );
                let is_in_part =
                    parts == 1 || (u64::from(mix(id) as u32) * parts as u64) >> 32 == part as u64;
                len += usize::from(is_in_part & keeps.as_ref().is_none_or(|keeps| keeps(id)));
            }
        }
        numbering.number(&ids[..len], heads.ids_mut(), numbers)?;
        room::resize(first, heads.len(), WHAT)?;
        first.fill(END);
        for (node, &number) in numbers.iter().enumerate().rev() {
            nodes[node].next = mem::replace(&mut first[number as usize], node as u32);
        }
        let picks = first
            .iter()
            .map(|&node| nodes[node as usize])
            .map(|node| (node.source as usize, node.number as usize));
        heads.pick_from(
            &Vec::from_iter(sources.iter().map(|source| &source.push.heads)),
            picks,
        )
    }

    /// Keeps the ids at the positions that `keep` accepts. `keep` is called once for each position,
    /// in order.
    pub(super) fn retain(&mut self, mut keep: impl FnMut(usize) -> bool) {
        let (first, mut kept) = (&mut self.lists.first, 0);
        self.heads.retain(|position| {
            let is_kept = keep(position);
            first[kept] = first[position];
            kept += usize::from(is_kept);
            is_kept
        });
        first.truncate(kept);
    }
}

impl Lists {
    /// How many times the id at `position` was pushed.
    pub(crate) fn occurrences(&self, sources: &[Source<'_>], position: usize) -> u32 {
        if self.nodes.is_empty() {
            return sources[0].occurrences(self.first[position] as usize);
        }
        let node = |node: u32| self.nodes.get(node as usize).filter(|_| node != END);
        iter::successors(node(self.first[position]), |last| node(last.next))
            .map(|node| sources[node.source as usize].occurrences(node.number as usize))
            .fold(0, u32::saturating_add)
    }

    /// Writes the total gradient of the id at `position` to `out`. Each commit's gradients are
    /// summed from zero, and then those sums are added in order. `total` is scratch memory of the
    /// same length as `out`.
    #[inline(always)]
    pub(crate) fn sum<S: Simd>(
        &self,
        simd: S,
        sources: &[Source<'_>],
        position: usize,
        out: &mut [f32],
        total: &mut [f32],
    ) {
        if self.nodes.is_empty() {
            return sources[0].sum(simd, self.first[position] as usize, out, false);
        }
        let (dim, mut node) = (out.len(), self.nodes[self.first[position] as usize]);
        let (mut is_continued, mut has_total) = (false, false);
        loop {
            let source = &sources[node.source as usize];
            source.sum(simd, node.number as usize, out, is_continued);
            if node.next == END {
                break;
            }
            node = self.nodes[node.next as usize];
            is_continued = sources[node.source as usize].commit == source.commit;
            if !is_continued {
                for_each_vector(
                    simd,
                    dim,
                    #[inline(always)]
                    |at| {
                        let earlier = if has_total {
                            at.load(total)
                        } else {
                            simd.splat_f32s(0.0)
                        };
                        at.store(total, simd.add_f32s(earlier, at.load(out)));
                    },
                );
                has_total = true;
            }
        }
        if has_total {
            for_each_vector(
                simd,
                dim,
                #[inline(always)]
                |at| at.store(out, simd.add_f32s(at.load(total), at.load(out))),
            );
        }
    }
}
