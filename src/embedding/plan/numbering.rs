//! Deduplicates a list of ids, numbering the distinct ones in the order that they first occur.

use std::hint::select_unpredictable;

use crate::embedding::versions::Hasher;
use crate::error::{Error, Result};
use crate::rows::kernel::prefetch_line;
use crate::rows::room;

const WHAT: &str = "numbering a batch's ids";

/// A hash table with this many places does not fit in the L1 cache, so its places are prefetched.
const LARGE_TABLE: usize = 1 << 13;
/// Places are prefetched this many ids ahead.
const LOOKAHEAD: usize = 24;

/// An open-addressed hash table for numbering ids. Its memory is reused from one list to the next.
pub(crate) struct Numbering {
    hasher: Hasher,
    /// Each place holds an id's number plus one, or zero if it is vacant. The length is a power of
    /// two.
    places: Vec<u32>,
}

impl Default for Numbering {
    fn default() -> Self {
        Self {
            hasher: Hasher::new(),
            places: Vec::new(),
        }
    }
}

impl Numbering {
    /// Fills `distinct` with the distinct `ids`, and `numbers` with the position of each id in
    /// `distinct`. The length that `distinct` has on entry is used as an estimate of its new
    /// length.
    pub(crate) fn number(
        &mut self,
        ids: &[u64],
        distinct: &mut Vec<u64>,
        numbers: &mut Vec<u32>,
    ) -> Result<()> {
        if ids.len() >= 1 << 31 {
            return Err(Error::invalid(
                "number of ids",
                format!("a table takes fewer than 2^31 at once, not {}", ids.len()),
            ));
        }
        room::resize(numbers, ids.len(), WHAT)?;
        // Until an id has been numbered, its element of `numbers` holds its hash.
        (numbers.iter_mut().zip(ids)).for_each(|(hash, &id)| *hash = self.hash(id));
        let mut expected = distinct.len().max(1024).min(ids.len());
        let (mut count, mut done) = (0, 0);
        while done < ids.len() {
            // The table starts at most a quarter full, since each collision costs a mispredicted
            // branch.
            let size = (4 * expected).next_power_of_two();
            self.rebuild(size, &distinct[..count])?;
            let most = (size / 2).min(count + ids.len() - done);
            room::resize(distinct, most.max(count) + 1, WHAT)?;
            (count, done) = match size >= LARGE_TABLE {
                true => self.fill::<true>(ids, distinct, numbers, count, done),
                false => self.fill::<false>(ids, distinct, numbers, count, done),
            };
            expected = 2 * count;
        }
        distinct.truncate(count);
        Ok(())
    }

    fn hash(&self, id: u64) -> u32 {
        (self.hasher.hash(id) >> 32) as u32
    }

    /// Resets the table to `size` places, and inserts the `distinct` ids that have been found so
    /// far.
    fn rebuild(&mut self, size: usize, distinct: &[u64]) -> Result<()> {
        self.places.clear();
        room::reserve(&mut self.places, size, WHAT)?;
        self.places.resize(size, 0);
        for (number, &id) in (1..).zip(distinct) {
            let mut place = self.hash(id) as usize % size;
            while self.places[place] != 0 {
                place = (place + 1) % size;
            }
            self.places[place] = number;
        }
        Ok(())
    }

    /// Continues the numbering, given that the first `done` ids had `count` distinct ones. Stops
    /// when all ids are done or `distinct` is full, and returns the new `count` and `done`.
    ///
    /// Whether an id is new is as good as random, so no branch depends on it: each id is first
    /// appended to `distinct` as if it were new.
    #[inline(never)]
    fn fill<const PREFETCHES: bool>(
        &mut self,
        ids: &[u64],
        distinct: &mut [u64],
        numbers: &mut [u32],
        mut count: usize,
        done: usize,
    ) -> (usize, usize) {
        let (places, numbers) = (&mut self.places[..], &mut numbers[..ids.len()]);
        let mask = places.len() - 1;
        let places = &mut places[..=mask];
        for position in done..ids.len() {
            if PREFETCHES && let Some(&later) = numbers.get(position + LOOKAHEAD) {
                prefetch_line(&places[later as usize & mask]);
            }
            let (id, out) = (ids[position], &mut numbers[position]);
            let Some(next) = distinct.get_mut(count) else {
                return (count, position);
            };
            *next = id;
            let mut place = *out as usize;
            loop {
                let held = places[place & mask] as usize;
                let number = select_unpredictable(held == 0, count, held.wrapping_sub(1));
                if distinct[number] == id {
                    (places[place & mask], *out) = (number as u32 + 1, number as u32);
                    count += usize::from(held == 0);
                    break;
                }
                place += 1;
            }
        }
        (count, ids.len())
    }
}
