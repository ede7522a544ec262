//! Numbered slots, each with a header and a fixed number of words.
//!
//! Chunk `k` has the slots from `2^k` up to `2^(k+1)`, so a table starts small, grows without moving
//! anything, and finds a slot with no search. All shards of a table share the chunks: with chunks of
//! their own, each would waste part of a huge page. Tombstones have no words, and chunks apart.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::{array, mem, slice};

use super::chunk::{CACHE_LINE, Chunk};
use crate::error::{Error, Result};
use crate::rows::kernel::{prefetch_line, prefetch_line_to_write};
use crate::sync::{AtomicU64, AtomicUsize, OnceSlot, Ordering, RaceDetector};

/// The words that come before a slot's own, for those who align them.
pub(crate) const HEADER_WORDS: usize = 6;
const _: () = assert!(cfg!(tensorhold_model) || size_of::<Header>() == 4 * HEADER_WORDS);
const _: () = assert!(!mem::needs_drop::<Header>());

const FIRST_SLOT: usize = 16;
const CHUNKS: usize = if cfg!(tensorhold_model) { 6 } else { 31 };

/// A slot's number, with the top bit set for a tombstone's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Link(pub(super) u32);

impl Link {
    /// The end of a chain.
    pub(super) const NONE: Self = Self(0);
    const TOMBSTONE: u32 = 1 << 31;

    #[inline(always)]
    pub(super) fn is_tombstone(self) -> bool {
        self.0 & Self::TOMBSTONE != 0
    }

    /// Whether it leads to a version that has words.
    #[inline(always)]
    pub(super) fn is_row(self) -> bool {
        self.0.cast_signed() > 0
    }
}

struct Header {
    /// The step that made this version.
    step: AtomicU64,
    id: AtomicU64,
    /// The link to the previous version in the low half. The high half is the sequence lock over that
    /// and `id`: a count that is odd while they are being replaced.
    chain: AtomicU64,
    /// Stands for the words.
    race_detector: RaceDetector,
}

/// One, in the high half of a header's `chain`.
const COUNT: u64 = 1 << 32;

struct Arena {
    chunks: [OnceSlot<Chunk>; CHUNKS],
    /// The first slot that no shard has claimed.
    next: AtomicUsize,
    words: usize,
    stride: usize,
}

impl Arena {
    fn new(words: usize) -> Self {
        Self {
            chunks: array::from_fn(|_| OnceSlot::empty()),
            next: AtomicUsize::new(FIRST_SLOT),
            words,
            stride: (size_of::<Header>() + 4 * words).next_multiple_of(align_of::<Header>()),
        }
    }

    #[inline(always)]
    fn address(&self, slot: u32) -> NonNull<Header> {
        let number = slot.ilog2();
        let chunk = self.chunks[number as usize]
            .get()
            .expect("a claimed slot has a chunk");
        let offset = (slot ^ 1 << number) as usize * self.stride;
        // SAFETY: the chunk has room for `2^number` slots.
        unsafe { chunk.start().add(offset).cast() }
    }

    /// Allocates the chunks that the slots before `end` are in, starting from `start`'s.
    fn back(&self, start: usize, end: usize) -> Option<()> {
        (start.ilog2()..=(end - 1).ilog2()).try_for_each(|number| {
            let allocate = || Chunk::new(1 << number, self.stride).ok_or(());
            self.chunks
                .get(number as usize)?
                .get_or_try_fill(allocate)
                .ok()
                .map(drop)
        })
    }
}

pub(super) struct Slots {
    /// Those of rows, and those of tombstones.
    arenas: [Arena; 2],
}

impl Slots {
    pub(super) fn new(words: usize) -> Self {
        let arenas = [words, 0].map(Arena::new);
        Self { arenas }
    }

    /// The bytes of all slots that have been claimed.
    pub(super) fn bytes(&self) -> usize {
        // ORDERING: Relaxed, since no data crosses.
        let claimed = |arena: &Arena| arena.next.load(Ordering::Relaxed) - FIRST_SLOT;
        self.arenas
            .iter()
            .map(|arena| claimed(arena) * arena.stride)
            .sum()
    }

    /// Adds `count` slots that nobody has had to `free`, for rows or for `tombstones`.
    pub(super) fn claim(&self, tombstones: bool, count: usize, free: &mut Vec<Link>) -> Result<()> {
        let arena = &self.arenas[usize::from(tombstones)];
        let refused = || Error::out_of_memory("a table's rows");
        free.try_reserve(count).map_err(|_| refused())?;
        let advance = |start| arena.back(start, start + count).map(|()| start + count);
        // ORDERING: Relaxed, since atomicity alone makes the ranges distinct.
        let claimed = (arena.next).fetch_update(Ordering::Relaxed, Ordering::Relaxed, advance);
        let start = claimed.map_err(|_| refused())? as u32;
        // Reversed, so that they are popped in the order of their addresses.
        for slot in (start..start + count as u32).rev() {
            let address = arena.address(slot);
            // SAFETY: the slot is ours alone, and aligned for a header.
            unsafe {
                address.write(Header {
                    step: AtomicU64::new(0),
                    id: AtomicU64::new(0),
                    chain: AtomicU64::new(0),
                    race_detector: RaceDetector::new(),
                });
                address.add(1).cast::<u32>().write_bytes(0, arena.words);
            }
            free.push(Link(slot | if tombstones { Link::TOMBSTONE } else { 0 }));
        }
        Ok(())
    }

    /// # Safety
    ///
    /// `link` came from a [`claim`](Self::claim) on `self` that happened before this call.
    #[inline(always)]
    pub(super) unsafe fn get(&self, link: Link) -> Version<'_> {
        let [rows, tombstones] = &self.arenas;
        Version {
            header: match link.is_row() {
                true => rows.address(link.0),
                false => tombstones.address(link.0 & !Link::TOMBSTONE),
            },
            slots: PhantomData,
        }
    }

    /// # Safety
    ///
    /// `row` is one of these slots, and no tombstone. The last write to its words happened before this
    /// call, and the next happens after the borrow.
    #[inline(always)]
    pub(super) unsafe fn words(&self, row: Version<'_>) -> &[u32] {
        row.header().race_detector.read();
        // SAFETY: the words follow the header, and the claim zeroed them.
        unsafe { slice::from_raw_parts(row.header.add(1).cast().as_ptr(), self.arenas[0].words) }
    }

    /// # Safety
    ///
    /// `row` is one of these slots, and no tombstone. Every other access to its words happened before
    /// this call, or happens after the borrow.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub(super) unsafe fn words_mut(&self, row: Version<'_>) -> &mut [u32] {
        row.header().race_detector.write();
        // SAFETY: the words follow the header, and the claim zeroed them.
        unsafe {
            slice::from_raw_parts_mut(row.header.add(1).cast().as_ptr(), self.arenas[0].words)
        }
    }
}

/// A slot that has been claimed, with whichever version it has at the moment.
#[derive(Clone, Copy)]
pub(super) struct Version<'a> {
    header: NonNull<Header>,
    slots: PhantomData<&'a Slots>,
}

impl<'a> Version<'a> {
    #[inline(always)]
    fn header(self) -> &'a Header {
        // SAFETY: the claim wrote the header, which has been accessed only atomically since.
        unsafe { self.header.as_ref() }
    }

    /// Starts loading its first cache line, and so translating its address.
    #[inline(always)]
    pub(super) fn prefetch_start(self) {
        prefetch_line(self.header.as_ptr());
    }

    /// Starts loading the header and so many `words`.
    #[inline(always)]
    pub(super) fn prefetch(self, words: usize) {
        self.for_each_line(words, prefetch_line);
    }

    /// The same, for a slot that is about to be written.
    #[inline(always)]
    pub(super) fn prefetch_to_write(self, words: usize) {
        self.for_each_line(words, prefetch_line_to_write);
    }

    #[inline(always)]
    fn for_each_line(self, words: usize, visit: impl Fn(*const Header)) {
        let (start, last) = (self.header.as_ptr(), size_of::<Header>() + 4 * words - 1);
        for line in 0..last / CACHE_LINE + 1 {
            visit(start.wrapping_byte_add(CACHE_LINE * line));
        }
        visit(start.wrapping_byte_add(last));
    }

    #[inline(always)]
    pub(super) fn step(self) -> u64 {
        // ORDERING: Acquire pairs with the store in `rewrite`. A reader that finds a later version's step
        // must not go on to follow the earlier one's link, which may dangle.
        self.header().step.load(Ordering::Acquire)
    }

    /// The link to the previous version, as the shard's writer reads it.
    #[inline(always)]
    pub(super) fn previous(self) -> Link {
        // ORDERING: Relaxed, since the caller is the only writer.
        Link(self.header().chain.load(Ordering::Relaxed) as u32)
    }

    /// The link to the previous version, as a reader reads it, unless the slot is no longer `id`'s.
    pub(super) fn previous_of(self, id: u64) -> Option<Link> {
        let header = self.header();
        // ORDERING: Acquire pairs with each Release store of `chain`. The id is then no older than this
        // count, and the header that the link leads to is visible.
        let chain = header.chain.load(Ordering::Acquire);
        // ORDERING: Acquire pairs with the store of `id`. If this one came from a later rewrite, the
        // count below is no older than that rewrite's odd one.
        let is_ours = chain & COUNT == 0 && header.id.load(Ordering::Acquire) == id;
        // ORDERING: Relaxed, since only the count matters.
        let whole = is_ours && header.chain.load(Ordering::Relaxed) / COUNT == chain / COUNT;
        whole.then_some(Link(chain as u32))
    }

    /// Makes a free slot the version of `id` that `step` made. For the shard's writer.
    ///
    /// A reader that starts again because of a store here has synchronised with it, or will on its next
    /// try. It then sees that the slot has left its chain, and does not meet it again.
    #[inline(always)]
    pub(super) fn rewrite(self, id: u64, step: u64, previous: Link) {
        let header = self.header();
        // ORDERING: Relaxed, since the caller is the only writer.
        let odd = (header.chain.load(Ordering::Relaxed) / COUNT + 1) * COUNT;
        // ORDERING: Release pairs with the first load in `previous_of`.
        header.chain.store(odd, Ordering::Release);
        // ORDERING: Release pairs with the load of `id` in `previous_of`, and publishes the odd count.
        header.id.store(id, Ordering::Release);
        // ORDERING: Release pairs with the load in `step`, and publishes the odd count too.
        header.step.store(step, Ordering::Release);
        self.store_chain(odd.wrapping_add(COUNT), previous);
    }

    /// Skips a version in the chain. For the shard's writer.
    #[inline(always)]
    pub(super) fn set_previous(self, previous: Link) {
        // ORDERING: Relaxed, since the caller is the only writer.
        self.store_chain(
            self.header().chain.load(Ordering::Relaxed) / COUNT * COUNT,
            previous,
        );
    }

    #[inline(always)]
    fn store_chain(self, count: u64, previous: Link) {
        // ORDERING: Release pairs with the first load in `previous_of`.
        self.header()
            .chain
            .store(count | u64::from(previous.0), Ordering::Release);
    }
}
