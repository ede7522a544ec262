//! Numbered slots, each with a header and a fixed number of words.
//!
//! Chunk `k` has the slots from `2^k` up to `2^(k+1)`, so a table starts small, grows without
//! moving anything, and finds a slot with no search. Tombstones have no words, so their slots are
//! in separate chunks. A slot is *claimed* when it is first taken from a chunk. After that it is
//! reused through the writer's free list, and its memory is freed only with the whole map.
//!
//! ```text
//!   │ row 0 │ header 0 ┊ header 1 │ row 1 │ row 2 │ header 2 ┊ header 3 │ row 3 │
//! ```
//!
//! Two headers fill a cache line. So a row whose size is a whole number of lines is aligned, and a
//! reader that needs no header loads none. Each header is beside its row because most of a step's
//! time goes to TLB misses, and a second line on the same page is nearly free.

#![allow(unsafe_code)]

use std::array;
use std::hint::select_unpredictable;
use std::ptr::{self, NonNull};

use super::chunk;
use super::link::{Link, SlotNumber};
use super::slot::{Header, Slot};
use crate::error::{Error, Result};
use crate::map::MODEL_OR_FUZZING;
use crate::rows::room;
use crate::sync::{AtomicPtr, Ordering, collapse_into_huge_pages};

/// The number of the first slot. It is also the size of the first chunk, which is all that a tiny
/// table needs.
const FIRST_SLOT: u32 = if MODEL_OR_FUZZING { 16 } else { 64 };
const CHUNKS: usize = if cfg!(tensorhold_model) { 6 } else { 31 };

/// Slots of one size, in chunks that double in size and never move.
struct Arena {
    /// The start of each chunk. It is null until a slot in that chunk is claimed.
    chunks: [AtomicPtr<u8>; CHUNKS],
    words: usize,
    slot_bytes: usize,
}

impl Arena {
    fn new(words: usize) -> Self {
        let chunks = array::from_fn(|_| AtomicPtr::new(ptr::null_mut()));
        // A row is padded so that a header can follow it.
        let row_bytes = (size_of::<u32>() * words).next_multiple_of(align_of::<Header>());
        Self {
            chunks,
            words,
            slot_bytes: row_bytes + size_of::<Header>(),
        }
    }

    /// # Safety
    ///
    /// The claim of `slot` happened before this call.
    #[inline(always)]
    unsafe fn get(&self, SlotNumber(slot): SlotNumber) -> Slot<'_> {
        let number = (slot | 1).ilog2();
        let position = (slot ^ 1 << number) as usize;
        // ORDERING: Relaxed, since the chunk was stored before the claim.
        let chunk = self.chunks[number as usize].load(Ordering::Relaxed);
        let (bytes, is_odd) = (self.slot_bytes, slot % 2 == 1);
        let header = select_unpredictable(is_odd, 0, bytes - size_of::<Header>());
        let row = usize::from(is_odd) * size_of::<Header>();
        // SAFETY: a claimed slot has a chunk with room for `2^number` slots. The claim has written
        // its header and its row.
        unsafe {
            let start = NonNull::new_unchecked(chunk).add(position * bytes);
            Slot::new(start.add(header).cast(), start.add(row).cast(), self.words)
        }
    }

    /// If `slot` is the first slot of a chunk, allocates that chunk. Returns `None` if there is no
    /// memory, or no chunk is left.
    fn allocate_chunk_for(&self, SlotNumber(slot): SlotNumber) -> Option<()> {
        if slot.is_power_of_two() {
            let cell = self.chunks.get(slot.ilog2() as usize)?;
            let chunk = chunk::allocate((slot as usize).checked_mul(self.slot_bytes)?)?;
            // ORDERING: Relaxed, since a reader gets to the chunk only by a link that is published
            // later.
            cell.swap(chunk.as_ptr(), Ordering::Relaxed);
        }
        Some(())
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        for (number, chunk) in self.chunks.iter().enumerate() {
            // ORDERING: Relaxed, since whatever gave us `&mut self` came after every other access.
            if let Some(chunk) = NonNull::new(chunk.load(Ordering::Relaxed)) {
                // SAFETY: `allocate_chunk_for` allocated this many bytes, and every version borrows the arena.
                unsafe { chunk::free(chunk, self.slot_bytes << number) };
            }
        }
    }
}

/// All slots of one map: an arena for rows, and then one for tombstones.
pub(in crate::embedding::versions) struct Slots([Arena; 2]);

impl Slots {
    pub(in crate::embedding::versions) fn new(words: usize) -> Self {
        Self([words, 0].map(Arena::new))
    }

    pub(in crate::embedding::versions) fn regain_huge_pages(&self) {
        for (number, chunk) in self.0[0].chunks.iter().enumerate() {
            // ORDERING: Relaxed, since the pointer is not followed.
            let chunk = chunk.load(Ordering::Relaxed);
            if !chunk.is_null() {
                collapse_into_huge_pages(chunk, self.0[0].slot_bytes << number);
            }
        }
    }

    /// Whether more than about 32,000 slots have been claimed for rows.
    pub(in crate::embedding::versions) fn is_large(&self) -> bool {
        // ORDERING: Relaxed, since the pointer is not followed.
        (self.0[0].chunks.get(15)).is_some_and(|chunk| !chunk.load(Ordering::Relaxed).is_null())
    }

    /// The size of a row's slot, with its header.
    pub(in crate::embedding::versions) fn bytes_of_a_row(&self) -> usize {
        self.0[0].slot_bytes
    }

    /// # Safety
    ///
    /// `link` came from a [claim](Claims::claim) on `self` that happened before this call.
    #[inline(always)]
    pub(in crate::embedding::versions) unsafe fn get(&self, link: Link) -> Slot<'_> {
        let arena = &self.0[usize::from(link.is_tombstone())];
        // SAFETY: the caller vouches for the claim.
        unsafe { arena.get(link.slot()) }
    }

    /// Like [`get`](Self::get), without testing for a tombstone.
    ///
    /// # Safety
    ///
    /// As for `get`, and `link` is a row's.
    #[inline(always)]
    pub(in crate::embedding::versions) unsafe fn get_row(&self, link: Link) -> Slot<'_> {
        // SAFETY: the caller vouches for the claim.
        unsafe { self.0[0].get(link.row_slot()) }
    }
}

/// The right to claim a map's unused slots, and the count of those claimed so far. The map's one
/// writer owns it.
pub(in crate::embedding::versions) struct Claims {
    /// How many slots have been claimed, for rows and for tombstones.
    counts: [u32; 2],
}

impl Claims {
    /// # Safety
    ///
    /// Every call on the result must be given the same `Slots`, and no other `Claims` may ever be
    /// given those.
    pub(in crate::embedding::versions) unsafe fn new() -> Self {
        Self { counts: [0; 2] }
    }

    pub(in crate::embedding::versions) fn count(&self) -> usize {
        self.counts[0] as usize + self.counts[1] as usize
    }

    /// The total size of the slots that have been claimed.
    pub(in crate::embedding::versions) fn bytes(&self, slots: &Slots) -> usize {
        (slots.0.iter().zip(self.counts))
            .map(|(arena, count)| count as usize * arena.slot_bytes)
            .sum()
    }

    /// Claims `count` unused slots, for rows or for `tombstones`, and appends them to the `free`
    /// list. After an error, the slots that were claimed before it are in the list.
    pub(in crate::embedding::versions) fn claim(
        &mut self,
        slots: &Slots,
        tombstones: bool,
        count: usize,
        free: &mut Vec<Link>,
    ) -> Result<()> {
        let (arena, claimed) = (
            &slots.0[usize::from(tombstones)],
            &mut self.counts[usize::from(tombstones)],
        );
        room::reserve(free, count, "a table's rows")?;
        for _ in 0..count {
            let slot = SlotNumber(FIRST_SLOT + *claimed);
            arena
                .allocate_chunk_for(slot)
                .ok_or_else(|| Error::out_of_memory("a table's rows"))?;
            // SAFETY: the slot has a chunk, since slots are claimed in order, and nobody has had
            // it.
            unsafe { arena.get(slot).initialize() };
            *claimed += 1;
            free.push(Link::new(slot, tombstones));
        }
        Ok(())
    }

    /// The slot that `link` leads to. This is the writer's safe way to follow a link.
    ///
    /// # Panics
    ///
    /// If the slot has not been claimed.
    #[inline(always)]
    pub(in crate::embedding::versions) fn get<'a>(&self, slots: &'a Slots, link: Link) -> Slot<'a> {
        let claimed = self.counts[usize::from(link.is_tombstone())];
        assert!(
            link.slot().0.wrapping_sub(FIRST_SLOT) < claimed,
            "a link to no slot"
        );
        // SAFETY: `self` has claimed it on these slots, and whatever shares `self` between threads
        // has ordered that.
        unsafe { slots.get(link) }
    }

    /// Like [`get`](Self::get), for the link of a row.
    #[inline(always)]
    pub(in crate::embedding::versions) fn get_row<'a>(
        &self,
        slots: &'a Slots,
        link: Link,
    ) -> Slot<'a> {
        assert!(
            link.row_slot().0.wrapping_sub(FIRST_SLOT) < self.counts[0],
            "a link to no row"
        );
        // SAFETY: as in `get`. No count reaches a tombstone's bit, so the link is a row's.
        unsafe { slots.get_row(link) }
    }
}
