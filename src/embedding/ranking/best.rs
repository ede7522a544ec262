//! One query's best rows so far.

use std::cmp::{Ordering, Reverse};
use std::collections::BinaryHeap;

use crate::error::{Error, Result};
use crate::rows::room;

pub(super) const WHAT: &str = "the results of `top_k`";

/// A row's id and its score. The better hit compares greater: it has the higher score, or the lower
/// id if the scores are equal.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Hit {
    /// The score, which is always finite and never negative zero.
    pub(super) score: f32,
    pub(super) id: u64,
}

impl Eq for Hit {}

impl Ord for Hit {
    fn cmp(&self, other: &Self) -> Ordering {
        (self.score.total_cmp(&other.score)).then(other.id.cmp(&self.id))
    }
}

impl PartialOrd for Hit {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// The best rows that one query has found so far.
pub(super) struct Best {
    /// A heap with the worst of the kept rows on top.
    hits: BinaryHeap<Reverse<Hit>>,
    /// The number of rows to keep.
    most: usize,
    /// The ids to leave out, in ascending order.
    excluded: Vec<u64>,
    /// The worst kept score once `most` rows are kept, and `-∞` until then. No row with a lower
    /// score can be among the best.
    pub(super) floor: f32,
}

impl Best {
    pub(super) fn new(most: usize, excluded: &[u64]) -> Result<Self> {
        let mut best = Self {
            hits: BinaryHeap::new(),
            most,
            excluded: Vec::new(),
            floor: f32::NEG_INFINITY,
        };
        best.hits
            .try_reserve_exact(most)
            .map_err(|_| Error::out_of_memory(WHAT))?;
        room::extend(&mut best.excluded, excluded.iter().copied(), WHAT)?;
        best.excluded.sort_unstable();
        Ok(best)
    }

    /// Keeps a row if it is among the best so far and is not excluded. Returns false if the row is
    /// not excluded and its score is not finite.
    #[inline(never)]
    pub(super) fn offer(&mut self, score: f32, id: u64) -> bool {
        if self.excluded.binary_search(&id).is_ok() {
            return true;
        } else if !score.is_finite() {
            return false;
        }
        let hit = Reverse(Hit {
            score: score + 0.0,
            id,
        });
        if self.hits.len() < self.most {
            self.hits.push(hit);
        } else if let Some(mut worst) = self.hits.peek_mut().filter(|worst| hit < **worst) {
            *worst = hit;
        }
        if let Some(Reverse(worst)) = self.hits.peek().filter(|_| self.hits.len() == self.most) {
            self.floor = worst.score;
        }
        true
    }

    /// Returns the kept rows, best first.
    pub(super) fn into_hits(self) -> impl ExactSizeIterator<Item = Hit> {
        self.hits
            .into_sorted_vec()
            .into_iter()
            .map(|Reverse(hit)| hit)
    }
}
