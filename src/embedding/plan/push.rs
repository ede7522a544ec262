//! The plan of one list of ids, and the gradients that are pushed for it.

use std::mem;

use super::numbering::Numbering;
use crate::embedding::bags::Bags;
use crate::embedding::versions::Heads;
use crate::error::Result;
use crate::rows::room::{self, Floats};

const WHAT: &str = "a batch's gradients";

/// The plan of one list of ids in one table and, after a push, their gradients. Its buffers are
/// reused by later steps.
///
/// The gradients have one of two forms. If they [are summed](Self::is_summed), `values` has a row
/// for each distinct id. Otherwise it has a row for each bag, and each occurrence of an id is a
/// *term* that refers to its bag's row.
#[derive(Default)]
pub(crate) struct Push {
    /// The distinct ids, and where the lookup found them if there was one.
    pub(crate) heads: Heads,
    /// For each id as it was given, its position among the distinct ones.
    pub(crate) numbers: Vec<u32>,
    /// The terms of distinct id `n` are at `starts[n]..starts[n + 1]`.
    pub(crate) starts: Vec<u32>,
    /// For each term, the index of its row in `values`. The terms of one id are together, in the
    /// order that they were given.
    pub(crate) terms: Vec<u32>,
    /// The weight of each term, if the bags have weights.
    pub(crate) weights: Vec<f32>,
    /// The rows of gradients.
    pub(crate) values: Floats,
    /// How many times each distinct id occurred, if the gradients are summed. A push from another
    /// rank has these only if the table needs them.
    pub(crate) counts: Vec<u32>,
    /// How many ids were given, with repeats. A push from another rank counts all ids that the
    /// commit pushed to the table, including those that went to other ranks.
    pub(crate) given: usize,
}

impl Push {
    /// Makes this the plan of `ids`, by numbering the distinct ones.
    pub(crate) fn number(&mut self, ids: &[u64], numbering: &mut Numbering) -> Result<()> {
        self.given = ids.len();
        let numbered = numbering.number(ids, self.heads.ids_mut(), &mut self.numbers);
        numbered.inspect_err(|_| self.numbers.clear())
    }

    /// Whether `ids` are exactly the ids that were last numbered.
    pub(crate) fn is_plan_of(&self, ids: &[u64]) -> bool {
        let distinct = self.heads.ids();
        // The loop has no early exit, which would cost more than it could save.
        let pairs = self.numbers.iter().zip(ids);
        self.numbers.len() == ids.len()
            && pairs.fold(0, |bits, (&number, &id)| {
                bits | distinct[number as usize] ^ id
            }) == 0
    }

    /// Builds the terms from `bags`, whose ids have been numbered. It is a counting sort by number,
    /// which keeps each id's occurrences in order.
    pub(crate) fn group(&mut self, bags: &Bags<'_>) -> Result<()> {
        room::resize(&mut self.starts, self.heads.len() + 2, WHAT)?;
        room::resize(&mut self.terms, self.numbers.len(), WHAT)?;
        let (starts, terms) = (&mut self.starts[..], &mut self.terms[..]);
        starts.fill(0);
        // The count of id `n` goes to `starts[n + 2]`, so the prefix sums leave its start in
        // `starts[n + 1]`. Placing its terms then advances that element to the start of id `n + 1`.
        let counts = &mut starts[2..];
        self.numbers
            .iter()
            .for_each(|&number| counts[number as usize] += 1);
        let mut total = 0;
        for count in counts {
            total += *count;
            *count = total;
        }
        let next = &mut starts[1..];
        let mut place = |number: u32, row: u32| {
            let next = &mut next[number as usize];
            terms[*next as usize] = row;
            mem::replace(next, *next + 1) as usize
        };
        room::resize(
            &mut self.weights,
            bags.weights.map_or(0, <[f32]>::len),
            WHAT,
        )?;
        for (row, positions) in (0..).zip(bags.spans()) {
            let numbers = self.numbers[positions.clone()].iter();
            match bags.weights {
                None => numbers.for_each(|&number| _ = place(number, row)),
                Some(weights) => numbers
                    .zip(&weights[positions])
                    .for_each(|(&number, &weight)| self.weights[place(number, row)] = weight),
            }
        }
        Ok(())
    }

    /// Marks the gradients as summed: row `n` of `values` belongs to distinct id `n`.
    pub(crate) fn group_as_sums(&mut self) {
        self.starts.clear();
        self.terms.clear();
    }

    /// Whether `values` has one summed row for each distinct id. There are then no terms.
    #[inline(always)]
    pub(crate) fn is_summed(&self) -> bool {
        self.starts.is_empty()
    }

    /// Whether the buffers are small enough to keep for a later step.
    pub(crate) fn is_worth_keeping(&self) -> bool {
        8 * self.numbers.capacity() + self.values.get().len() < 1 << 24
    }
}
