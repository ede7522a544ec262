//! Lists the copies in several slabs by row, and within a row by key.
//!
//! The slabs come in key order, so a stable sort by row is enough. It is a radix sort, whose passes
//! follow the highest row that has a copy.

use super::slab::Slab;

/// Where one copy is.
#[derive(Clone, Copy, Default)]
pub(crate) struct Item {
    pub(crate) row: usize,
    /// The slab's position in key order, above the slot in it.
    place: u64,
}

impl Item {
    const SLOT_BITS: u32 = 36;

    fn new(row: usize, slab: usize, slot: usize) -> Self {
        let place = (slab as u64) << Self::SLOT_BITS | slot as u64;
        Self { row, place }
    }

    #[inline(always)]
    pub(crate) fn copy<'a, T>(self, slabs: &[Slab<'a, T>]) -> &'a [T] {
        let slot = self.place & ((1 << Self::SLOT_BITS) - 1);
        slabs[(self.place >> Self::SLOT_BITS) as usize].at(slot as usize)
    }
}

/// The memory for a list, which one collapse hands to the next.
#[derive(Default)]
pub(crate) struct Order {
    items: Vec<Item>,
    scratch: Vec<Item>,
}

/// A pass sorts by at most this many bits, so that its counts stay in the nearest cache.
const DIGIT_BITS: u32 = 9;
/// Fewer items than this are sorted by comparison.
const FEW: usize = 256;

impl Order {
    pub(crate) fn of<T>(&mut self, slabs: &[Slab<'_, T>]) -> &[Item] {
        let Self { items, scratch } = self;
        let count = slabs.iter().map(|slab| slab.rows.len()).sum();
        for list in [&mut *items, &mut *scratch] {
            // A little room to spare, so that rounds of about one size allocate nothing.
            if !(count..=4 * count).contains(&list.capacity()) {
                *list = Vec::with_capacity(count + count / 8);
            }
        }
        items.clear();
        for (position, slab) in slabs.iter().enumerate() {
            let rows = slab.rows.iter().enumerate();
            items.extend(rows.map(|(slot, &row)| Item::new(row, position, slot)));
        }
        scratch.resize(count, Item::default());

        if items.len() < FEW {
            items.sort_unstable_by_key(|item| (item.row, item.place));
            return items;
        }
        let used = items.iter().fold(0, |used, item| used | item.row);
        for shift in (0..usize::BITS - used.leading_zeros()).step_by(DIGIT_BITS as usize) {
            distribute(items, scratch, shift);
            std::mem::swap(items, scratch);
        }
        items
    }
}

/// Copies `from` to `to`, stably sorted by the digit at `shift`.
fn distribute(from: &[Item], to: &mut [Item], shift: u32) {
    let digit = |item: &Item| (item.row >> shift) % (1 << DIGIT_BITS);
    let mut next = [0; 1 << DIGIT_BITS];
    from.iter().for_each(|item| next[digit(item)] += 1);
    let mut start = 0;
    for next in &mut next {
        start += std::mem::replace(next, start);
    }
    for item in from {
        to[next[digit(item)]] = *item;
        next[digit(item)] += 1;
    }
}

#[cfg(all(test, not(tensorhold_model)))]
mod tests {
    use super::super::copies::Copies;
    use super::*;

    #[test]
    fn copies_come_by_row_and_then_by_slab() {
        let (mut random, mut order) = (fastrand::Rng::with_seed(1), Order::default());
        for (writes, rows) in [(20, 30), (900, 1), (900, 513), (900, usize::MAX), (3, 9)] {
            let slabs = Vec::from_iter((0..300).take(writes).map(|key| {
                let mut slab = Copies::new(1);
                (0..5).for_each(|_| _ = slab.insert(random.usize(..rows), &[key as f32]));
                slab
            }));
            let copies = slabs.iter().flat_map(Copies::iter);
            let mut expected = Vec::from_iter(copies.map(|(row, copy)| (row, copy[0])));
            expected.sort_by_key(|&(row, _)| row);

            let slabs = Vec::from_iter(slabs.iter().map(Copies::slab));
            let listed = order.of(&slabs).iter();
            let listed = Vec::from_iter(listed.map(|item| (item.row, item.copy(&slabs)[0])));
            assert_eq!(listed, expected);
        }
    }
}
