//! One slot: its header, the sequence lock in that, and its row.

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

pub(super) struct Header {
    /// The step that made this version.
    step: AtomicU64,
    id: AtomicU64,
    /// The link to the previous version in the low half. The high half is the sequence lock over that
    /// and `id`: a count that is odd while they are being replaced.
    chain: AtomicU64,
    /// The version that replaced this one, if the writer has needed to note that. Readers do not use it.
    newer: AtomicLink,
    /// The row's extra word.
    extra: UnsafeCell<u32>,
    /// Stands for the row.
    race_detector: RaceDetector,
}

const _: () = assert!(cfg!(tensorhold_model) || size_of::<Header>() == CACHE_LINE / 2);
const _: () = assert!(!mem::needs_drop::<Header>());

/// One, in the high half of a header's `chain`.
const COUNT: u64 = 1 << 32;

/// The value of an id. Its `extra` word is kept in the header, so that `words` can be whole cache lines.
#[derive(Clone, Copy)]
pub(crate) struct Row<'a> {
    pub(crate) words: &'a [u32],
    pub(crate) extra: &'a u32,
}

pub(crate) struct RowMut<'a> {
    pub(crate) words: &'a mut [u32],
    pub(crate) extra: &'a mut u32,
}

/// A slot that has been claimed, with whichever version it has at the moment.
#[derive(Clone, Copy)]
pub(in crate::embedding::versions) struct Slot<'a> {
    header: NonNull<Header>,
    words: NonNull<u32>,
    len: usize,
    slots: PhantomData<&'a Header>,
}

impl<'a> Slot<'a> {
    /// # Safety
    ///
    /// For `'a`, the pointers are to a header and to `len` words. They have been [initialized](Self::initialize), or
    /// that is the first call.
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

    /// # Safety
    ///
    /// Nobody else has the slot.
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

    /// Starts loading the first so many `words` of the row.
    #[inline(always)]
    pub(in crate::embedding::versions) fn prefetch(self, words: usize) {
        for_each_line(self.words.as_ptr(), words, prefetch_line);
    }

    /// The same, for a slot that is about to be written.
    #[inline(always)]
    pub(in crate::embedding::versions) fn prefetch_to_write(self, words: usize) {
        for_each_line(self.words.as_ptr(), words, prefetch_line_to_write);
    }

    #[inline(always)]
    pub(in crate::embedding::versions) fn step(self) -> Step {
        // ORDERING: Acquire pairs with the store in `rewrite`. A reader that finds a later version's step
        // must not go on to follow the earlier one's link, which may dangle.
        Step::new(self.header().step.load(Ordering::Acquire))
    }

    /// The id of a version that cannot be reused meanwhile.
    #[inline(always)]
    pub(in crate::embedding::versions) fn id(self) -> u64 {
        // ORDERING: Relaxed, since the caller is the writer, or has a lease that came after the store.
        self.header().id.load(Ordering::Relaxed)
    }

    /// The link to the previous version, as the map's writer reads it.
    #[inline(always)]
    pub(in crate::embedding::versions) fn previous(self) -> Link {
        // ORDERING: Relaxed, since the caller is the only writer.
        Link(self.header().chain.load(Ordering::Relaxed) as u32)
    }

    /// The link to the previous version, as a reader reads it, unless the slot is no longer `id`'s.
    pub(in crate::embedding::versions) fn previous_of(self, id: u64) -> Option<Link> {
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

    /// Makes a free slot the version of `id` that `step` made. For the one thread that has been given the slot.
    ///
    /// A reader that starts again because of a store here has synchronised with it, or will on its next
    /// try. It then sees that the slot has left its chain, and does not meet it again.
    #[inline(always)]
    pub(in crate::embedding::versions) fn rewrite(self, id: u64, step: Step, previous: Link) {
        let header = self.header();
        // ORDERING: Relaxed, since the caller is the only writer.
        let odd = (header.chain.load(Ordering::Relaxed) / COUNT + 1) * COUNT;
        // ORDERING: Release pairs with the first load in `previous_of`.
        header.chain.store(odd, Ordering::Release);
        // ORDERING: Release pairs with the load of `id` in `previous_of`, and publishes the odd count.
        header.id.store(id, Ordering::Release);
        // ORDERING: Release pairs with the load in `step`, and publishes the odd count too.
        header.step.store(step.get(), Ordering::Release);
        self.store_chain(odd.wrapping_add(COUNT), previous);
        self.set_newer(Link::NONE);
    }

    /// Skips a version in the chain. For the map's writer.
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

/// Visits an address in each cache line of a row of so many `words`. A row of whole lines starts on one.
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
