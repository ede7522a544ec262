//! Remembers where one thread's look-ups ended, so that the next need neither hash nor walk.
//!
//! A hot loop asks with the same strings again and again. So a memo is keyed by the *address* of
//! the text that is asked for, which costs one multiplication. That address is only a hint, since
//! the text there may have changed: the name in the entry is always compared. Where the text keeps
//! changing, as in a buffer that names are formatted into, the key is its hash, which saves the walk.

#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ptr;

use super::key::{Name, Query};
use super::node::Entry;
use super::trie::Trie;

/// One version of a trie, and a table of entries that have been found in it.
pub(crate) struct Memo<V> {
    trie: Trie<Name, V>,
    /// A slot from an earlier generation is vacant, so invalidating all slots is O(1).
    generation: u64,
    /// Probed linearly. Its length is a power of two, and over `SPREAD` times `used`.
    slots: Box<[Slot<V>]>,
    used: usize,
}

struct Slot<V> {
    generation: u64,
    /// An address or a hash. If the two clash, a comparison fails and the trie is asked.
    key: u64,
    /// Whether the text at this address changed between the last two look-ups.
    is_changing: bool,
    /// Has no reference of its own, so that a look-up writes no shared memory. It is alive if
    /// `generation` is the memo's, since the memo's trie has it.
    entry: Option<ManuallyDrop<Entry<Name, V>>>,
}

const SPREAD: usize = 2;

impl<V> Memo<V> {
    pub(crate) fn new() -> Self {
        Self {
            trie: Trie::new(),
            generation: 1,
            slots: vacant(1),
            used: 0,
        }
    }

    /// Switches to another version of the trie, and invalidates every slot.
    pub(crate) fn set_trie(&mut self, trie: Trie<Name, V>) {
        self.invalidate(); // First, since dropping the old version can panic.
        self.trie = trie;
    }

    #[inline]
    pub(crate) fn get(&mut self, name: &str) -> Option<&V> {
        let mut index = self.slot_index(address(name));
        if self.slots[index].is_changing || !self.has(index, name) {
            index = self.look_further(index, name);
        }
        self.slots[index].entry.as_deref().map(Entry::value)
    }

    #[inline]
    fn has(&self, index: usize, name: &str) -> bool {
        let slot = &self.slots[index];
        slot.generation == self.generation
            && (slot.entry.as_ref()).is_some_and(|entry| entry.key().is(name))
    }

    /// The slot with this key, or the vacant one where it would go.
    #[inline]
    fn slot_index(&self, key: u64) -> usize {
        let mask = self.slots.len() - 1;
        // A folded multiply, since either half alone crowds addresses that lie at certain strides.
        let product = u128::from(key) * 0x9e37_79b9_7f4a_7c15;
        let mut index = (product ^ (product >> 64)) as usize & mask;
        while self.slots[index].generation == self.generation && self.slots[index].key != key {
            index = (index + 1) & mask;
        }
        index
    }

    /// A slot with the answer for `name`, which the slot `by_address` does not have.
    #[inline(never)]
    fn look_further(&mut self, by_address: usize, name: &str) -> usize {
        if self.slots[by_address].generation != self.generation {
            return self.fill_slot(address(name), self.trie.entry(name).map(alias));
        }
        let hash = Query::<Name>::key_hash(name);
        let by_hash = self.slot_index(hash);
        if !self.has(by_hash, name) {
            // Absent names share their address's slot, so that they crowd out no other.
            let entry = self.trie.entry(name).map(alias);
            return self.fill_slot(entry.as_ref().map_or(address(name), |_| hash), entry);
        }
        let (found, slot) = (
            self.slots[by_hash].entry.as_deref().map(alias),
            &mut self.slots[by_address],
        );
        slot.is_changing =
            (slot.entry.as_ref().zip(found.as_ref())).is_none_or(|(last, found)| !last.is(found));
        slot.entry = found;
        by_hash
    }

    #[inline(never)]
    fn fill_slot(&mut self, key: u64, entry: Option<ManuallyDrop<Entry<Name, V>>>) -> usize {
        let mut index = self.slot_index(key);
        if self.slots[index].generation != self.generation {
            if SPREAD * (self.used + 1) >= self.slots.len() {
                self.make_room();
                index = self.slot_index(key);
            }
            self.used += 1;
        }
        self.slots[index] = Slot {
            generation: self.generation,
            key,
            is_changing: false,
            entry,
        };
        index
    }

    /// Starts again, with a larger table unless it is ample for the trie. Text that is always at a
    /// new address would otherwise grow it without end.
    #[cold]
    fn make_room(&mut self) {
        self.invalidate();
        if self.slots.len() < 4 * SPREAD * self.trie.len().max(8) {
            self.slots = vacant(4 * self.slots.len());
        }
    }

    fn invalidate(&mut self) {
        self.generation += 1;
        self.used = 0;
    }
}

#[inline]
fn address(text: &str) -> u64 {
    text.as_ptr().addr() as u64
}

#[inline]
fn alias<V>(entry: &Entry<Name, V>) -> ManuallyDrop<Entry<Name, V>> {
    // SAFETY: the copy is never dropped, and is used only while the memo holds the entry's trie.
    ManuallyDrop::new(unsafe { ptr::read(entry) })
}

fn vacant<V>(slots: usize) -> Box<[Slot<V>]> {
    (0..slots)
        .map(|_| Slot {
            generation: 0,
            key: 0,
            is_changing: false,
            entry: None,
        })
        .collect()
}

#[cfg(all(test, not(tensorhold_model)))]
mod tests {
    use super::*;

    /// A memo of the first `len` names.
    fn memo_of(names: &[&str], len: usize) -> Memo<()> {
        let mut memo = Memo::new();
        memo.set_trie(
            names[..len]
                .iter()
                .map(|&name| Entry::new(name.into(), ()))
                .collect(),
        );
        memo
    }

    /// Different text at each of many addresses.
    fn suffixes(text: &str) -> Vec<&str> {
        (0..text.len()).map(|start| &text[start..]).collect()
    }

    #[test]
    fn strings_that_come_again_each_have_a_slot_and_are_spread_out() {
        let text = "w".repeat(500);
        let names = suffixes(&text);
        let mut memo = memo_of(&names, 500);
        (0..4).for_each(|_| assert!(names.iter().all(|name| memo.get(name).is_some())));
        assert_eq!((memo.used, memo.slots.len()), (500, 1024));

        assert!(
            names
                .iter()
                .all(|name| memo.slots[memo.slot_index(address(name))].key == address(name))
        );
        let runs = memo.slots.split(|slot| slot.generation != memo.generation);
        assert!(runs.map(<[_]>::len).max() < Some(50));

        // A hit does not look at the trie.
        let _alive = std::mem::replace(&mut memo.trie, Trie::new());
        assert!(names.iter().all(|name| memo.get(name).is_some()));
    }

    #[test]
    fn addresses_at_any_stride_of_an_allocator_need_few_probes() {
        for stride in (16..=if cfg!(miri) { 32 } else { 512 }).step_by(16) {
            let [mut memo, empty] = [(); 2].map(|()| Memo::<()> {
                slots: vacant(4096),
                ..Memo::new()
            });
            let extra_probes: usize = (0..1000)
                .map(|n| 0x55d3_a000_1230 + n * stride)
                .map(|key| (memo.fill_slot(key, None)).wrapping_sub(empty.slot_index(key)) % 4096)
                .sum();
            assert!(extra_probes < 500, "{extra_probes} at a stride of {stride}");
        }
    }

    #[test]
    fn names_in_one_buffer_are_remembered_by_hash_until_the_text_stays() {
        let (names, mut buffer) = (["aa", "bb", "cc", "missing"], String::with_capacity(9));
        let mut memo = memo_of(&names, 3);
        let mut ask = |memo: &mut Memo<()>, name: &str| {
            name.clone_into(&mut buffer);
            assert_eq!(memo.get(&buffer).is_some(), name != "missing");
            memo.slots[memo.slot_index(address(&buffer))].is_changing
        };
        (0..5)
            .flat_map(|_| names)
            .for_each(|name| _ = ask(&mut memo, name));
        let _alive = std::mem::replace(&mut memo.trie, Trie::new());
        assert_eq!(
            ["aa", "bb", "bb"].map(|name| ask(&mut memo, name)),
            [true, true, false]
        );
    }

    #[test]
    fn strings_at_ever_new_addresses_grow_the_table_only_as_far_as_the_trie_warrants() {
        let text = "w".repeat(if cfg!(miri) { 600 } else { 5000 });
        let names = suffixes(&text);
        for (len, slots) in [(0, 64), (8, 64), (9, 256), (32, 256), (33, 1024)] {
            let mut memo = memo_of(&names, len);
            for name in &names {
                memo.get(name);
                assert!(SPREAD * memo.used < memo.slots.len());
            }
            assert_eq!(memo.slots.len(), slots);
        }
    }
}
