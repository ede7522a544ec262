//! One slot: its header, the sequence lock that guards the header, and its row.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ptr::NonNull;
use std::{mem, slice};

use super::chunk::CACHE_LINE;
use super::link::{AtomicLink, Link};
use crate::embedding::versions::step::Step;
use crate::rows::kernel::{prefetch_line, prefetch_line_to_write};
use crate::sync::{AtomicU64, Ordering, RaceDetector};

/// What a slot records about the version in it. Readers may load a header while the slot is being
/// reused, so every field that they check is atomic.
pub(super) struct Header {
    /// The step that made this version.
    step: AtomicU64,
    id: AtomicU64,
    /// The low half is the link to the previous version. The high half is a sequence lock over that
    /// link and `id`: a count that is odd while the slot is being rewritten. Unlinking a version
    /// leaves the count alone, since that is one store and a reader may follow either link.
    chain: AtomicU64,
    /// The link to the next newer version of the same id. The writer sets it only when garbage
    /// collection or the order of eviction needs it, and it is `NONE` until then. Readers do not
    /// use it.
    newer: AtomicLink,
    /// The row's extra word.
    extra: UnsafeCell<u32>,
    /// Represents the row in the loom models, which so detect a data race on it.
    race_detector: RaceDetector,
}

const _: () = assert!(cfg!(tensorhold_model) || size_of::<Header>() == CACHE_LINE / 2);
const _: () = assert!(!mem::needs_drop::<Header>());

/// The amount to add to a header's `chain` to raise the sequence lock's count by one.
const COUNT: u64 = 1 << 32;

/// The value of an id. Its `extra` word is kept in the header, so that `words` can be whole cache
/// lines.
#[derive(Clone, Copy)]
pub(crate) struct Row<'a> {
    pub(crate) words: &'a [u32],
    pub(crate) extra: &'a u32,
}

/// A [`Row`] that is being written.
pub(crate) struct RowMut<'a> {
    pub(crate) words: &'a mut [u32],
    pub(crate) extra: &'a mut u32,
}

/// A pointer to a slot that has been claimed. The version in the slot changes each time that the
/// slot is reused.
#[derive(Clone, Copy)]
pub(in crate::embedding::versions) struct Slot<'a> {
    header: NonNull<Header>,
    words: NonNull<u32>,
    /// The number of words in the row.
    len: usize,
    slots: PhantomData<&'a Header>,
}

impl<'a> Slot<'a> {
    /// # Safety
    ///
    /// For `'a`, the pointers are valid for a header and for `len` words. Either the slot has been
    /// [initialized](Self::initialize), or `initialize` is the first method called on the result.
    #[inline(always)]
    pub(super) unsafe fn new(header: NonNull<Header>, words: NonNull<u32>, len: usize) -> Self {
        let slots = PhantomData;
        Self {
            header,
            words,
            len,
            slots,
        }
    }

    /// Writes an empty header and zeroes the row.
    ///
    /// # Safety
    ///
    /// No other thread can reach the slot.
    #[inline(always)]
    pub(super) unsafe fn initialize(self) {
        // SAFETY: the slot is the caller's alone, and its parts are aligned.
        unsafe {
            self.header.write(Header {
                step: AtomicU64::new(0),
                id: AtomicU64::new(0),
                chain: AtomicU64::new(0),
                newer: AtomicLink::none(),
                extra: UnsafeCell::new(0),
                race_detector: RaceDetector::new(),
            });
            self.words.write_bytes(0, self.len);
        }
    }

    #[inline(always)]
    fn header(self) -> &'a Header {
        // SAFETY: the claim wrote the header, which has changed only through its cells since.
        unsafe { self.header.as_ref() }
    }

    /// # Safety
    ///
    /// The last write to the row happened before this call, and the next happens after `'a`.
    #[inline(always)]
    pub(in crate::embedding::versions) unsafe fn row(self) -> Row<'a> {
        let header = self.header();
        header.race_detector.read();
        // SAFETY: the claim zeroed both parts, and the caller rules out a writer.
        unsafe {
            Row {
                words: slice::from_raw_parts(self.words.as_ptr(), self.len),
                extra: &*header.extra.get(),
            }
        }
    }

    /// # Safety
    ///
    /// Every other access to the row happened before this call, or happens after `'a`.
    #[inline(always)]
    pub(in crate::embedding::versions) unsafe fn row_mut(self) -> RowMut<'a> {
        let header = self.header();
        header.race_detector.write();
        // SAFETY: the claim zeroed both parts, and the caller rules out any other access.
        unsafe {
            RowMut {
                words: slice::from_raw_parts_mut(self.words.as_ptr(), self.len),
                extra: &mut *header.extra.get(),
            }
        }
    }

    #[inline(always)]
    pub(in crate::embedding::versions) fn prefetch_header(self) {
        prefetch_line(self.header.as_ptr());
    }

    /// Prefetches the first `words` words of the row.
    #[inline(always)]
    pub(in crate::embedding::versions) fn prefetch(self, words: usize) {
        for_each_line(self.words.as_ptr(), words, prefetch_line);
    }

    /// Like [`prefetch`](Self::prefetch), for a slot that is about to be written.
    #[inline(always)]
    pub(in crate::embedding::versions) fn prefetch_to_write(self, words: usize) {
        for_each_line(self.words.as_ptr(), words, prefetch_line_to_write);
    }

    /// The step that made the version which is now in the slot.
    #[inline(always)]
    pub(in crate::embedding::versions) fn step(self) -> Step {
        // ORDERING: Acquire pairs with the store in `rewrite`. A reader that finds a later
        // version's step must not go on to follow the earlier one's link, which may dangle.
        Step::new(self.header().step.load(Ordering::Acquire))
    }

    /// The id of the version in the slot. The caller must know that the slot is not being reused.
    #[inline(always)]
    pub(in crate::embedding::versions) fn id(self) -> u64 {
        // ORDERING: Relaxed, since the caller is the writer, or has a lease that came after the
        // store.
        self.header().id.load(Ordering::Relaxed)
    }

    /// The link to the previous version. It skips the sequence lock, so it is only for the map's
    /// writer.
    #[inline(always)]
    pub(in crate::embedding::versions) fn previous(self) -> Link {
        // ORDERING: Relaxed, since the caller is the only writer.
        Link(self.header().chain.load(Ordering::Relaxed) as u32)
    }

    /// Reads the link to the previous version under the sequence lock. Returns `None` if the header
    /// is being rewritten, or if the slot now holds a version of another id.
    pub(in crate::embedding::versions) fn previous_of(self, id: u64) -> Option<Link> {
        let header = self.header();
        // ORDERING: Acquire pairs with each Release store of `chain`. The id is then no older than
        // this count, and the header that the link leads to is visible.
        let chain = header.chain.load(Ordering::Acquire);
        // ORDERING: Acquire pairs with the store of `id`. If this one came from a later rewrite,
        // the count below is no older than that rewrite's odd one.
        let is_ours = chain & COUNT == 0 && header.id.load(Ordering::Acquire) == id;
        // ORDERING: Relaxed, since only the count matters.
        let whole = is_ours && header.chain.load(Ordering::Relaxed) / COUNT == chain / COUNT;
        whole.then_some(Link(chain as u32))
    }

    /// Rewrites the header of a free slot, so that it holds the version of `id` that `step` made.
    /// Only the one thread that has been given the slot may call this.
    ///
    /// If a store here makes a reader restart its walk, the reader has synchronised with that
    /// store, or will on its next try. It then sees that the slot has left its chain, and does not
    /// meet the slot again.
    #[inline(always)]
    pub(in crate::embedding::versions) fn rewrite(self, id: u64, step: Step, previous: Link) {
        let header = self.header();
        // ORDERING: Relaxed, since the caller is the only writer.
        let odd = (header.chain.load(Ordering::Relaxed) / COUNT + 1) * COUNT;
        // ORDERING: Release pairs with the first load in `previous_of`.
        header.chain.store(odd, Ordering::Release);
        // ORDERING: Release pairs with the load of `id` in `previous_of`, and publishes the odd
        // count.
        header.id.store(id, Ordering::Release);
        // ORDERING: Release pairs with the load in `step`, and publishes the odd count too.
        header.step.store(step.get(), Ordering::Release);
        self.store_chain(odd.wrapping_add(COUNT), previous);
        self.set_newer(Link::NONE);
    }

    /// Changes the link to the previous version, to take a version out of the chain. Only the map's
    /// writer may call this.
    #[inline(always)]
    pub(in crate::embedding::versions) fn set_previous(self, previous: Link) {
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

    #[inline(always)]
    pub(in crate::embedding::versions) fn newer(self) -> Link {
        // ORDERING: Relaxed, since only the map's writer uses it.
        self.header().newer.load(Ordering::Relaxed)
    }

    #[inline(always)]
    pub(in crate::embedding::versions) fn set_newer(self, newer: Link) {
        // ORDERING: Relaxed, since only the map's writer uses it.
        self.header().newer.store(newer, Ordering::Relaxed);
    }
}

/// Visits one address in each cache line of a row that is `words` words long. If the row's size is
/// a whole number of lines, it is assumed to start on a line.
#[inline(always)]
pub(in crate::embedding::versions) fn for_each_line(
    start: *const u32,
    words: usize,
    visit: impl Fn(*const u32),
) {
    const WORDS: usize = CACHE_LINE / size_of::<u32>();
    for line in 0..words.div_ceil(WORDS) {
        visit(start.wrapping_add(WORDS * line));
    }
    if !words.is_multiple_of(WORDS) {
        visit(start.wrapping_add(words - 1));
    }
}
