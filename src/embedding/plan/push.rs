//! The plan of one list of ids, and the gradients that are pushed for it.

use std::mem;

use super::numbering::Numbering;
use crate::embedding::bags::Bags;
use crate::embedding::versions::Heads;
use crate::error::Result;
use crate::rows::room::{self, Floats};

const WHAT: &str = "a batch's gradients";

/// Its lists keep their memory from one step to a later one.
#[derive(Default)]
pub(crate) struct Push {
    /// The distinct ids, and where the lookup found them if there was one.
    pub(crate) heads: Heads,
    /// For each id as it was given, its position among the distinct ones.
    pub(crate) numbers: Vec<u32>,
    /// Where each distinct id's terms start, and where the last one's end.
    pub(crate) starts: Vec<u32>,
    /// For each distinct id's occurrences, in the order that they were given: the row of gradients, which is its bag's.
    pub(crate) terms: Vec<u32>,
    /// The weight of each term, if the bags have weights.
    pub(crate) weights: Vec<f32>,
    /// The rows of gradients.
    pub(crate) values: Floats,
    /// If the gradients are summed: how often each id occurred. Another rank sends this only if the table counts them.
    pub(crate) counts: Vec<u32>,
    /// How many ids were given. For one that came from another rank, that includes the ids of all other ranks.
    pub(crate) given: usize,
}

impl Push {
    pub(crate) fn number(&mut self, ids: &[u64], numbering: &mut Numbering) -> Result<()> {
        self.given = ids.len();
        let numbered = numbering.number(ids, self.heads.ids_mut(), &mut self.numbers);
        numbered.inspect_err(|_| self.numbers.clear())
    }

    /// Whether these are the ids that it has numbered.
    pub(crate) fn is_plan_of(&self, ids: &[u64]) -> bool {
        let distinct = self.heads.ids();
        // With no early exit, which would cost more than it could save.
        let pairs = self.numbers.iter().zip(ids);
        self.numbers.len() == ids.len()
            && pairs.fold(0, |bits, (&number, &id)| {
                bits | distinct[number as usize] ^ id
            }) == 0
    }

    /// Sorts the occurrences of the numbered ids in `bags` by their numbers. It is a counting sort, which keeps their order.
    pub(crate) fn group(&mut self, bags: &Bags<'_>) -> Result<()> {
        room::resize(&mut self.starts, self.heads.len() + 2, WHAT)?;
        room::resize(&mut self.terms, self.numbers.len(), WHAT)?;
        let (starts, terms) = (&mut self.starts[..], &mut self.terms[..]);
        starts.fill(0);
        // Each count lands two places on. The sums then put each start one place on, and the sort moves it to the next id's.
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

    /// Gives each of its distinct ids the row of gradients that has the id's number.
    pub(crate) fn group_as_sums(&mut self) {
        self.starts.clear();
        self.terms.clear();
    }

    /// Whether its rows of gradients are the distinct ids' sums. It then has no terms.
    #[inline(always)]
    pub(crate) fn is_summed(&self) -> bool {
        self.starts.is_empty()
    }

    /// Whether its memory is small enough to keep for a later step.
    pub(crate) fn is_worth_keeping(&self) -> bool {
        8 * self.numbers.capacity() + self.values.get().len() < 1 << 24
    }
}
