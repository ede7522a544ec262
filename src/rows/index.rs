//! Finds a row's slot in a slab.

use foldhash::HashMap;

/// Numbers rows in the order they are added. Its size follows those rows, not the table.
///
/// Low rows are looked up in an array, whose length grows with the rows added, and the rest in a
/// hash map. A writer that touches a fair share of its table thus never hashes, and where rows are
/// numbered by frequency, as in a vocabulary, no writer hashes the hot ones.
#[derive(Default)]
pub(super) struct Index {
    /// The row in each slot.
    rows: Vec<usize>,
    /// The slot of each low row, or `ABSENT`.
    low: Vec<u32>,
    high: HashMap<usize, usize>,
}

const ABSENT: u32 = u32::MAX;
/// The array is at least this many times as long as the list of rows, once that is `SMALL`.
const SPREAD: usize = 8;
const SMALL: usize = 64;

impl Index {
    pub(super) fn rows(&self) -> &[usize] {
        &self.rows
    }

    /// How many rows the memory in hand would serve.
    pub(super) fn capacity(&self) -> usize {
        self.rows.capacity()
    }

    #[inline]
    pub(super) fn get(&self, row: usize) -> Option<usize> {
        match self.low.get(row) {
            Some(&slot) => (slot != ABSENT).then_some(slot as usize),
            None => self.high.get(&row).copied(),
        }
    }

    /// Gives `row`, which must be absent, the next slot.
    #[inline]
    pub(super) fn push(&mut self, row: usize) -> usize {
        let slot = self.rows.len();
        if slot >= SMALL && slot * SPREAD > self.low.len() {
            self.widen();
        }
        self.rows.push(row);
        self.place(row, slot);
        slot
    }

    /// Forgets all but the first `len` rows.
    pub(super) fn truncate(&mut self, len: usize) {
        for row in self.rows.drain(len..) {
            match self.low.get_mut(row) {
                Some(slot) => *slot = ABSENT,
                None if len > 0 => drop(self.high.remove(&row)),
                None => {}
            }
        }
        if len == 0 {
            self.high.clear();
        }
    }

    #[inline]
    fn place(&mut self, row: usize, slot: usize) {
        match self.low.get_mut(row) {
            Some(low) => *low = u32::try_from(slot + 1).expect("under 2^32 copies in a slab") - 1,
            None => drop(self.high.insert(row, slot)),
        }
    }

    #[cold]
    fn widen(&mut self) {
        self.low.resize(2 * SPREAD * self.rows.len(), ABSENT);
        for (row, slot) in std::mem::take(&mut self.high) {
            self.place(row, slot);
        }
    }
}

#[cfg(all(test, not(tensorhold_model)))]
mod tests {
    use super::*;

    #[test]
    fn rows_keep_their_slots_as_the_array_widens_and_lose_them_when_truncated() {
        let rows: Vec<_> = (0..3000).map(|i| i * 7919 % 100_003).collect();
        let mut index = Index::default();
        for kept in [1000, 0, 10] {
            for (slot, &row) in rows.iter().enumerate().skip(index.rows().len()) {
                assert_eq!((index.get(row), index.push(row)), (None, slot));
            }
            assert!((SPREAD * 2999..=2 * SPREAD * 3000).contains(&index.low.len()));
            index.truncate(kept);
            for (slot, &row) in rows.iter().enumerate() {
                assert_eq!(index.get(row), (slot < kept).then_some(slot));
            }
        }
    }
}
