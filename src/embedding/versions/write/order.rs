//! A map's rows in the order of eviction: by the step that made them, and then by id.
//!
//! A step appends the links of its new rows to a queue, and leaves the links of the rows that they
//! replace where they are. A link in the queue is *stale* once its row has been replaced, which
//! shows as a header that has another step or links to a newer version. Stale links are dropped as
//! they reach the front, and by an incremental *sweep* over the queue once they make up half of it.
//! Only the front is ever sorted by id.
//!
//! Rows may be divided into *classes*, each with a queue of its own. A row's class is in the top
//! bits of its last word. Eviction by frequency and admission use classes.

use std::collections::VecDeque;
use std::mem;

use super::chains::{Chains, Change};
use crate::embedding::versions::memory::Link;
use crate::embedding::versions::step::Step;
use crate::embedding::versions::work;
use crate::error::{Error, Result};
use crate::map::MODEL_OR_FUZZING;

/// Headers are prefetched this many links ahead.
const LOOKAHEAD: usize = 16;

/// A row's class is its last word shifted right by this many bits.
pub(crate) const CLASS_SHIFT: u32 = 23;

/// A sweep examines this many links for each link that a step appends.
const SWEEP_RATE: usize = 3;
/// A queue is swept only if it has more stale links than this.
const FEW: usize = if MODEL_OR_FUZZING { 0 } else { 64 };

/// A row that may be evicted. Candidates sort in the order of eviction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Candidate {
    /// The step that made the row.
    pub(crate) step: Step,
    pub(crate) id: u64,
}

fn refused<E>(_: E) -> Error {
    Error::out_of_memory("a table's order of eviction")
}

/// A queue of links in the order of the steps that made their rows. The steps are run-length
/// encoded.
#[derive(Default)]
struct Runs {
    links: VecDeque<Link>,
    /// Each step, and how many of the links it made.
    steps: VecDeque<(Step, usize)>,
}

impl Runs {
    fn reserve(&mut self, links: usize) -> Result<()> {
        self.links
            .try_reserve(links)
            .and_then(|()| self.steps.try_reserve(1))
            .map_err(refused)
    }

    #[inline(always)]
    fn push(&mut self, step: Step, link: Link) {
        match self.steps.back_mut() {
            Some((last, count)) if *last == step => *count += 1,
            _ => self.steps.push_back((step, 1)),
        }
        self.links.push_back(link);
    }

    /// Removes all links of the earliest step, and visits those that are not stale.
    fn pop(&mut self, chains: &Chains, mut visit: impl FnMut(Link)) {
        let (step, count) = self.steps.pop_front().unwrap_or_default();
        for _ in 0..count {
            work::count();
            self.links
                .get(LOOKAHEAD)
                .inspect(|&&later| chains.row_slot(later).prefetch_header());
            self.links
                .pop_front()
                .filter(|&link| !is_stale(chains, step, link))
                .map(&mut visit);
        }
    }

    fn bytes(&self) -> usize {
        self.links.capacity() * size_of::<Link>()
            + self.steps.capacity() * size_of::<(Step, usize)>()
    }
}

/// Whether the row that `step` wrote into the slot of `link` has since been replaced or removed.
#[inline(always)]
fn is_stale(chains: &Chains, step: Step, link: Link) -> bool {
    let slot = chains.row_slot(link);
    slot.step() != step || slot.newer() != Link::NONE
}

/// The rows of one class. The order of eviction runs through `sorted`, then `swept`, then
/// `unswept`.
#[derive(Default)]
pub(super) struct Queue {
    /// The front of the queue, sorted by step and then by id.
    sorted: VecDeque<(Candidate, Link)>,
    /// The links that the current sweep has examined and kept. It is empty between sweeps.
    swept: Runs,
    /// The rest of the queue, to which new rows are appended.
    unswept: Runs,
    /// How many more links the sweep may examine, or `None` between sweeps. It can be negative,
    /// because a sweep takes all links of a step at once.
    credit: Option<isize>,
    /// How many rows the class had after the last step that was published.
    pub(super) rows: usize,
}

impl Queue {
    /// A lower bound on the steps that made the rows in this queue.
    pub(super) fn first_step(&self) -> Option<Step> {
        let unsorted = self.swept.steps.front().or(self.unswept.steps.front());
        self.sorted
            .front()
            .map(|(candidate, _)| candidate.step)
            .or(unsorted.map(|&(step, _)| step))
    }

    /// Returns the row at `position`, sorting more of the queue if necessary. The row may be stale.
    /// Returns `None` if the queue is too short, or if that row was made after step `last`.
    pub(super) fn get(
        &mut self,
        chains: &Chains,
        position: usize,
        last: Step,
    ) -> Result<Option<(Candidate, Link)>> {
        while self.sorted.len() <= position {
            let runs = if self.swept.steps.is_empty() {
                &mut self.unswept
            } else {
                &mut self.swept
            };
            let Some(&(step, count)) = runs.steps.front().filter(|&&(step, _)| step <= last) else {
                return Ok(None);
            };
            let mut rows = Vec::new();
            rows.try_reserve_exact(count)
                .and_then(|()| self.sorted.try_reserve(count))
                .map_err(refused)?;
            runs.pop(chains, |link| {
                rows.push((
                    Candidate {
                        step,
                        id: chains.row_slot(link).id(),
                    },
                    link,
                ))
            });
            rows.sort_unstable_by_key(|(candidate, _)| candidate.id);
            self.sorted.extend(rows);
        }
        Ok(Some(self.sorted[position]).filter(|(candidate, _)| candidate.step <= last))
    }

    /// Drops stale links from the front, and advances the sweep in proportion to the number of
    /// links that a step has `appended`.
    fn tidy(&mut self, chains: &Chains, appended: usize) -> Result<()> {
        while self
            .sorted
            .front()
            .is_some_and(|&(candidate, link)| is_stale(chains, candidate.step, link))
        {
            self.sorted.pop_front();
        }
        if self.sorted.capacity() > 8 * self.sorted.len().max(1024) {
            self.sorted.shrink_to(2 * self.sorted.len());
        }
        let is_long = self.unswept.links.len() > 2 * self.rows + FEW;
        let Some(credit) = self.credit.or(is_long.then_some(0)) else {
            return Ok(());
        };
        let credit = self
            .credit
            .insert(credit + (SWEEP_RATE * appended) as isize);
        while let Some(&(step, count)) = self.unswept.steps.front().filter(|_| *credit > 0) {
            self.swept.reserve(count)?;
            self.unswept.pop(chains, |link| self.swept.push(step, link));
            *credit -= count as isize;
        }
        if self.unswept.steps.is_empty() {
            (self.unswept, self.credit) = (mem::take(&mut self.swept), None);
        }
        Ok(())
    }
}

/// A map's order of eviction, with a queue for each class. It has no queue if the map never evicts.
#[derive(Default)]
pub(super) struct Order(pub(super) Vec<Queue>);

impl Order {
    /// Builds the order of the newest rows in `chains`, divided into `classes` classes.
    pub(super) fn of(chains: &Chains, classes: usize) -> Result<Self> {
        let (mut order, mut rows) = (Self::default(), Vec::new());
        if classes == 0 {
            return Ok(order);
        }
        order.0.resize_with(classes, Queue::default);
        rows.try_reserve_exact(chains.rows()).map_err(refused)?;
        let heads = chains.index.directory().linked();
        rows.extend(
            heads
                .filter(|(_, link)| link.is_row())
                .map(|(_, link)| (Step::ZERO, link)),
        );
        for position in 0..rows.len() {
            rows.get(position + LOOKAHEAD)
                .inspect(|&&(_, later)| chains.row_slot(later).prefetch_header());
            rows[position].0 = chains.row_slot(rows[position].1).step();
        }
        rows.sort_unstable_by_key(|&(step, _)| step);
        for (step, link) in rows {
            let class = order.class_of(chains, link);
            let queue = &mut order.0[class];
            queue.unswept.reserve(1)?;
            queue.unswept.push(step, link);
            queue.rows += 1;
        }
        Ok(order)
    }

    pub(super) fn bytes(&self) -> usize {
        let bytes = |queue: &Queue| {
            queue.sorted.capacity() * size_of::<(Candidate, Link)>()
                + queue.swept.bytes()
                + queue.unswept.bytes()
        };
        self.0.iter().map(bytes).sum()
    }

    #[inline(always)]
    pub(super) fn class_of(&self, chains: &Chains, link: Link) -> usize {
        match self.0.len() {
            1 => 0,
            classes => chains
                .row(link)
                .words
                .last()
                .map_or(0, |&word| (word >> CLASS_SHIFT) as usize)
                .min(classes - 1),
        }
    }

    /// Returns two counts for each class: the new versions of rows that `changes` have added to it,
    /// and the rows that it has after those changes.
    pub(super) fn count(&self, chains: &Chains, changes: &[Change]) -> Vec<[usize; 2]> {
        if let [_] = self.0[..] {
            return vec![[
                changes.iter().filter(|change| change.new.is_row()).count(),
                chains.rows(),
            ]];
        }
        let mut counts = Vec::from_iter(self.0.iter().map(|queue| [0, queue.rows]));
        for &Change { old, new } in changes {
            if new.is_row() {
                counts[self.class_of(chains, new)]
                    .iter_mut()
                    .for_each(|count| *count += 1);
            }
            if old.is_row() {
                counts[self.class_of(chains, old)][1] -= 1;
            }
        }
        counts
    }

    /// Makes room for the rows that [`count`](Self::count) says were added.
    pub(super) fn reserve(&mut self, counts: &[[usize; 2]]) -> Result<()> {
        self.0
            .iter_mut()
            .zip(counts)
            .try_for_each(|(queue, &[added, _])| queue.unswept.reserve(added))
    }

    /// Appends a row that `step` made. No row in its class may have been made by a later step.
    #[inline(always)]
    pub(super) fn push(&mut self, chains: &Chains, step: Step, link: Link) {
        let class = self.class_of(chains, link);
        self.0[class].unswept.push(step, link);
    }

    /// Records each class's new number of rows, and drops stale links. Call it after a step's rows
    /// have been pushed, and the versions that they replaced have been given their links to newer
    /// ones.
    pub(super) fn tidy(&mut self, chains: &Chains, counts: &[[usize; 2]]) -> Result<()> {
        self.0
            .iter_mut()
            .zip(counts)
            .for_each(|(queue, &[_, rows])| queue.rows = rows);
        self.0
            .iter_mut()
            .zip(counts)
            .try_for_each(|(queue, &[added, _])| queue.tidy(chains, added))
    }
}
