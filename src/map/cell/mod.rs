//! One atomic pointer to a short list of labelled entries, or to the larger value that replaced it.
//!
//! # Protocol
//!
//! The pointer is null, a [`List`] that is never empty, or a tagged block: the *spill*.
//!
//! A list is plain bytes and owns nothing. Instead **the cell owns one reference for each item** of
//! its current list. So a writer copies a list without touching a reference count, and the one whose
//! swap unlinks an item thereby receives its reference. The epoch reclaims the old list.
//!
//! Every step on a list runs pinned. The pin keeps the list allocated, so a swap cannot suffer ABA,
//! and it keeps the blocks of its entries, which were alive at the load. A reader may try to take a
//! reference to one. If the entry has been dropped, a swap has succeeded, and the reader starts again.
//! Null does recur, and that is harmless: it always means the same.
//!
//! A spill is used as a [root](super::root) uses a version: under a reference, and unpinned. The
//! cell goes back to lists by way of null.

#![allow(unsafe_code)]

mod list;

use std::marker::PhantomData;
use std::mem;
use std::ops::Deref;
use std::ptr::{self, NonNull};

use arrayvec::ArrayVec;

use self::list::{List, MAX_LEN};
use super::counted::{Counted, Header};
use super::node::Entry;
use super::root::Invariant;
use crate::sync::{AtomicPtr, Ordering, Pin};

const SPILL: usize = 1;

/// `L` is a label, `(K, V)` an entry, and `S` the spill.
pub(crate) struct Cell<L: Copy, K, V, S> {
    current: AtomicPtr<Header>,
    owns: PhantomData<Counted<(L, K, V, S)>>,
    /// Whatever can be written through `&self` must not be covariant.
    invariant: Invariant<(L, K, V, S)>,
}

/// An item as it lies in a list.
#[derive(Clone, Copy)]
struct Stored<L> {
    label: L,
    entry: NonNull<Header>,
}

/// An item of a list that is pinned. Its entry may have been dropped.
#[repr(transparent)]
pub(crate) struct Item<L, K, V>(Stored<L>, PhantomData<Entry<K, V>>);

impl<L: Copy, K, V> Item<L, K, V> {
    #[inline]
    pub(crate) fn label(&self) -> L {
        self.0.label
    }

    #[inline]
    pub(crate) fn is(&self, entry: &Entry<K, V>) -> bool {
        self.0.entry == entry.as_raw()
    }

    #[inline]
    pub(crate) fn has_hash_of(&self, entry: &Entry<K, V>) -> bool {
        // SAFETY: items are lent only for as long as the pin that keeps their entries allocated.
        unsafe { Entry::<K, V>::hash_at(self.0.entry) == entry.hash() }
    }

    /// A reference to the entry, unless it has been dropped.
    #[inline]
    pub(crate) fn acquire(&self) -> Option<Entry<K, V>> {
        let entry = self.0.entry;
        // SAFETY: items are lent only for as long as the pin that keeps their entries allocated,
        // and we hand over the reference just taken.
        unsafe {
            let is_alive = entry.as_ref().ref_count.try_retain();
            is_alive.then(|| Entry::from_raw(entry))
        }
    }
}

/// What a cell held at one load.
pub(crate) enum Contents<'cell, 'pin, L: Copy, K, V, S> {
    Listed(Listed<'pin, L, K, V, S>),
    Spilled(Spilled<'cell, L, K, V, S>),
}

pub(crate) struct Listed<'pin, L: Copy, K, V, S> {
    cell: &'pin Cell<L, K, V, S>,
    list: Option<NonNull<List<Stored<L>>>>,
    items: &'pin [Stored<L>],
}

pub(crate) struct Spilled<'cell, L: Copy, K, V, S> {
    cell: &'cell Cell<L, K, V, S>,
    spill: Counted<S>,
}

impl<L: Copy, K, V, S> Cell<L, K, V, S> {
    pub(crate) fn new() -> Self {
        Self {
            current: AtomicPtr::new(ptr::null_mut()),
            owns: PhantomData,
            invariant: PhantomData,
        }
    }

    #[inline]
    fn current(&self) -> *mut Header {
        // ORDERING: SeqCst, for the single total order of accesses to all roots. As an Acquire it
        // pairs with `exchange`: whoever sees a list sees its items and their entries.
        self.current.load(Ordering::SeqCst)
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.current().is_null()
    }

    #[inline]
    pub(crate) fn load<'cell: 'pin, 'pin>(
        &'cell self,
        _: &'pin Pin,
    ) -> Contents<'cell, 'pin, L, K, V, S> {
        loop {
            let current = self.current();
            // SAFETY: the tag names the block's type, and the pin keeps it allocated. A spill gets
            // the reference just taken.
            unsafe {
                let Some(spill) = as_spill(current) else {
                    let list = NonNull::new(current.cast());
                    let items = list.map_or(&[][..], |list| List::items(list));
                    return Contents::Listed(Listed {
                        cell: self,
                        list,
                        items,
                    });
                };
                if spill.as_ref().ref_count.try_retain() {
                    let spill = Counted::from_raw(spill);
                    return Contents::Spilled(Spilled { cell: self, spill });
                }
            }
        }
    }

    #[inline]
    fn exchange(&self, old: *mut Header, new: *mut Header) -> bool {
        // ORDERING: SeqCst, for the single total order of accesses to all roots. As a Release it
        // pairs with `current` and publishes the new block. Relaxed on failure, since nothing is read.
        let (success, failure) = (Ordering::SeqCst, Ordering::Relaxed);
        (self.current.compare_exchange(old, new, success, failure)).is_ok()
    }

    /// Makes `new` current if `old` still is, and otherwise gives it back.
    fn exchange_for_spill(
        &self,
        old: *mut Header,
        new: Option<S>,
    ) -> Result<(), Option<Counted<S>>> {
        let new = new.map(Counted::new);
        let exchanged = self.exchange(old, new.as_ref().map_or(ptr::null_mut(), tagged));
        if !exchanged {
            return Err(new);
        }
        mem::forget(new); // Its reference is now the cell's.
        Ok(())
    }

    pub(crate) fn clear(&self) {
        if self.is_empty() {
            return;
        }
        // ORDERING: SeqCst, for the single total order of accesses to all roots. As an Acquire it
        // pairs with `exchange`, since we read what we unlinked.
        let old = self.current.swap(ptr::null_mut(), Ordering::SeqCst);
        // SAFETY: the swap passed us the block and all the cell's references. Nobody else retires it.
        unsafe {
            if let Some(spill) = as_spill(old) {
                drop(Counted::<S>::from_raw(spill));
            } else if let Some(list) = NonNull::new(old.cast::<List<Stored<L>>>()) {
                let entries = owned::<L, K, V>(List::items(list));
                List::retire(list);
                drop(entries);
            }
        }
    }
}

impl<L: Copy, K, V, S> Drop for Cell<L, K, V, S> {
    #[inline]
    fn drop(&mut self) {
        self.clear();
    }
}

impl<'pin, L: Copy, K, V, S> Listed<'pin, L, K, V, S> {
    /// Oldest first.
    #[inline]
    pub(crate) fn items(&self) -> &'pin [Item<L, K, V>] {
        // SAFETY: an `Item` is a transparent wrapper, and the pin lasts for `'pin`.
        unsafe { &*(ptr::from_ref(self.items) as *const [Item<L, K, V>]) }
    }

    #[inline]
    pub(crate) fn is_full(&self) -> bool {
        self.items.len() == MAX_LEN
    }

    /// Appends to a list that is not full. If the cell has changed, this gives `entry` back.
    #[inline]
    pub(crate) fn push(self, label: L, entry: Entry<K, V>) -> Result<(), Entry<K, V>> {
        let last = Stored {
            label,
            entry: entry.as_raw(),
        };
        let item = |index| self.items.get(index).copied().unwrap_or(last);
        if !self.replace(Some(List::allocate(self.items.len() + 1, item))) {
            return Err(entry);
        }
        mem::forget(entry); // Its reference is now the cell's.
        Ok(())
    }

    /// Removes the `chosen` items, and gives their entries to `take`, which must not drop a last
    /// reference while pinned. False if the cell has changed, and then nothing is done.
    #[inline]
    pub(crate) fn remove(
        self,
        chosen: impl Fn(&Item<L, K, V>) -> bool,
        mut take: impl FnMut(Entry<K, V>),
    ) -> bool {
        const { assert!(MAX_LEN < u64::BITS as usize) };
        let bits = self.items().iter().enumerate();
        let mut removed = bits.fold(0_u64, |bits, (index, item)| {
            bits | u64::from(chosen(item)) << index
        });
        let mut kept = !removed & ((1 << self.items.len()) - 1);
        let lowest = |bits: &mut u64| {
            self.items[mem::replace(bits, *bits & (*bits - 1)).trailing_zeros() as usize]
        };
        let len = kept.count_ones() as usize;
        if removed != 0
            && !self.replace((len > 0).then(|| List::allocate(len, |_| lowest(&mut kept))))
        {
            return false;
        }
        while removed != 0 {
            // SAFETY: our swap unlinked this item, and so passed us the cell's reference for it.
            take(unsafe { Entry::from_raw(lowest(&mut removed).entry) });
        }
        true
    }

    /// Replaces the list with `spill`. What this returns must be dropped unpinned: the list's entries,
    /// or the spill if the cell has changed.
    pub(crate) fn spill(
        self,
        spill: S,
    ) -> Result<impl Sized + use<L, K, V, S>, impl Sized + use<L, K, V, S>> {
        self.cell
            .exchange_for_spill(self.address(), Some(spill))
            .map(|()| {
                // SAFETY: our swap unlinked the list, and so passed us the cell's references.
                unsafe {
                    self.list.into_iter().for_each(|list| List::retire(list));
                    owned::<L, K, V>(self.items)
                }
            })
    }

    #[inline]
    fn address(&self) -> *mut Header {
        self.list
            .map_or(ptr::null_mut(), |list| list.as_ptr().cast())
    }

    /// Makes `new`, which nobody else has seen, current if this list still is.
    #[inline]
    fn replace(&self, new: Option<NonNull<List<Stored<L>>>>) -> bool {
        let address = new.map_or(ptr::null_mut(), |list| list.as_ptr().cast());
        let replaced = self.cell.exchange(self.address(), address);
        if let Some(unlinked) = if replaced { self.list } else { new } {
            // SAFETY: only one swap unlinks a list, and one that failed published nothing.
            unsafe { List::retire(unlinked) };
        }
        replaced
    }
}

impl<L: Copy, K, V, S> Spilled<'_, L, K, V, S> {
    /// Replaces the spill, or empties the cell. False if the cell has changed.
    pub(crate) fn replace(&self, new: Option<S>) -> bool {
        let replaced = self
            .cell
            .exchange_for_spill(tagged(&self.spill), new)
            .is_ok();
        if replaced {
            // SAFETY: our swap passed us the cell's reference, and our own prevented ABA.
            drop(unsafe { Counted::<S>::from_raw(self.spill.as_raw()) });
        }
        replaced
    }
}

impl<L: Copy, K, V, S> Deref for Spilled<'_, L, K, V, S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.spill
    }
}

fn tagged<S>(spill: &Counted<S>) -> *mut Header {
    spill.as_raw().as_ptr().map_addr(|address| address | SPILL)
}

#[inline]
fn as_spill(pointer: *mut Header) -> Option<NonNull<Header>> {
    NonNull::new(pointer.map_addr(|address| address & !SPILL))
        .filter(|_| pointer.addr() & SPILL != 0)
}

/// # Safety
///
/// The caller hands over one reference for each item.
unsafe fn owned<L, K, V>(items: &[Stored<L>]) -> ArrayVec<Entry<K, V>, MAX_LEN> {
    // SAFETY: the contract is the same.
    (items
        .iter()
        .map(|item| unsafe { Entry::from_raw(item.entry) }))
    .collect()
}
