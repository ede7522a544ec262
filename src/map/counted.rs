//! Reference-counted blocks: the value is dropped at once, and the epoch reclaims the memory.
//!
//! An epoch alone frees late, and by number of objects rather than by size: one parked reader would
//! keep gigabytes of replaced tensors. Reference counts alone make every reader write to every node
//! on its path. So a block is destroyed in two steps:
//!
//! 1. When its reference count reaches zero, the value is moved out and dropped **at once**. The
//!    move is a read: the block's bytes stay as they were.
//! 2. Its **memory** is retired, and the epoch reclaims it after every thread that was pinned then
//!    has unpinned.
//!
//! In between, a pinned thread that holds no reference may still read the plain fields of the value
//! (hashes, and pointers to other blocks), and may try to take a reference. A reference count of
//! zero is final: taking a reference is an increment-if-nonzero, so a value is dropped once and
//! never seen afterwards.
//!
//! The epoch thus owns bytes only. It never runs a user's `Drop` and never keeps a tensor.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr::NonNull;

use crate::sync::{self, AtomicUsize, Ordering, RaceDetector};

/// The start of every block, whatever its value.
pub(super) struct Header {
    ref_count: AtomicUsize,
    /// The bytes of the block, which are written once, before it is published.
    bytes: RaceDetector,
    /// What the value owns, which its drop destroys.
    contents: RaceDetector,
}

impl Header {
    #[inline]
    fn new() -> Self {
        Self {
            ref_count: AtomicUsize::new(1),
            bytes: RaceDetector::new(),
            contents: RaceDetector::new(),
        }
    }

    /// Adds a reference for a caller that already has one.
    #[inline]
    pub(super) fn retain(&self) {
        // ORDERING: Relaxed, since the caller's own reference keeps the value alive and visible.
        if self.ref_count.fetch_add(1, Ordering::Relaxed) > isize::MAX as usize {
            std::process::abort(); // Only leaked handles get here; wrapping would free too soon.
        }
    }

    /// Adds a reference unless the value has been dropped, and says whether it did.
    #[inline]
    pub(super) fn try_retain(&self) -> bool {
        let next = |count| match count {
            0 => None,
            _ if count > isize::MAX as usize => std::process::abort(),
            _ => Some(count + 1),
        };
        // ORDERING: Relaxed on success, since the value came with the pointer that led here.
        // Acquire on reading zero pairs with both releases: the caller's next load of the root then
        // sees the swap that unlinked this block, so its retry is not spent on the same version.
        // UNMODELLED: only progress rests on that. Loom soon gives a looping thread the newest
        // root whatever the ordering, and a few wasted retries change no outcome.
        let (success, zero) = (Ordering::Relaxed, Ordering::Acquire);
        self.ref_count.fetch_update(success, zero, next).is_ok()
    }

    /// Releases a reference, and says whether it was the last.
    #[inline]
    pub(super) fn release(&self) -> bool {
        // ORDERING: AcqRel pairs with itself: every owner's reads of the value (Release) come
        // before the last owner drops it (Acquire).
        self.ref_count.fetch_sub(1, Ordering::AcqRel) == 1
    }

    /// Releases a reference only if it is the last, and says whether it did.
    #[inline]
    fn release_if_last(&self) -> bool {
        // ORDERING: AcqRel. As an Acquire it pairs with `release`: every other owner's reads of the
        // value come before we take it. As a Release it pairs with a `try_retain` that reads our
        // zero. Relaxed on failure, since the caller keeps its reference.
        // UNMODELLED as Acquire: only progress rests on the Release, as `try_retain` explains.
        let (success, failure) = (Ordering::AcqRel, Ordering::Relaxed);
        self.ref_count
            .compare_exchange(1, 0, success, failure)
            .is_ok()
    }
}

#[repr(C)]
struct Block<T> {
    header: Header,
    value: ManuallyDrop<T>,
}

/// One reference to a block: an `Arc` that pinned threads may read without a reference.
#[repr(transparent)]
pub(crate) struct Counted<T> {
    block: NonNull<Block<T>>,
    owns: PhantomData<T>,
}

// SAFETY: the bounds are `Arc`'s, since any owner may read the value (`Sync`) or be the one to drop
// it (`Send`).
unsafe impl<T: Send + Sync> Send for Counted<T> {}
// SAFETY: a shared handle can be cloned into an owned one, so the same bounds apply.
unsafe impl<T: Send + Sync> Sync for Counted<T> {}

impl<T> Counted<T> {
    #[inline]
    pub(crate) fn new(value: T) -> Self {
        Self::with(|| value)
    }

    /// Like [`Self::new`], but lets a large value be made in its place.
    #[inline]
    pub(super) fn with(make: impl FnOnce() -> T) -> Self {
        let block = || Block {
            header: Header::new(),
            value: ManuallyDrop::new(make()),
        };
        Self {
            block: sync::allocate(block),
            owns: PhantomData,
        }
    }

    /// The block's address, which is its identity for as long as a reference is held.
    #[inline]
    pub(super) fn as_raw(&self) -> NonNull<Header> {
        self.block.cast()
    }

    /// Turns the handle into a pointer that carries its reference.
    #[inline]
    pub(super) fn into_raw(self) -> NonNull<Header> {
        ManuallyDrop::new(self).as_raw()
    }

    /// # Safety
    ///
    /// `raw` is the block of a `Counted<T>`, and the caller hands over one reference to it.
    #[inline]
    pub(super) unsafe fn from_raw(raw: NonNull<Header>) -> Self {
        Self {
            block: raw.cast(),
            owns: PhantomData,
        }
    }

    /// Points at the value in a block. Without a reference, the value may have been dropped: read
    /// only fields that own no memory other than blocks, and create no `&T`.
    ///
    /// # Safety
    ///
    /// `raw` is the block of a `Counted<T>`, kept allocated by a reference or a pin.
    #[inline]
    pub(super) unsafe fn peek(raw: NonNull<Header>) -> *const T {
        // SAFETY: the caller keeps the block allocated, and its header is never dropped.
        unsafe {
            raw.as_ref().bytes.read();
            (&raw const (*raw.cast::<Block<T>>().as_ptr()).value).cast()
        }
    }

    /// Drops the value now and retires the memory.
    ///
    /// # Safety
    ///
    /// `raw` is the block of a `Counted<T>` whose last reference the caller has just released.
    #[inline(never)]
    pub(super) unsafe fn destroy(raw: NonNull<Header>) {
        // SAFETY: the caller has just released the last reference to this block of a `Counted<T>`.
        let value = unsafe { Self::take_value(raw) };
        // Last, so that a `Drop` that panics or calls back in finds all in order.
        drop(value);
    }

    /// If this is the last handle, retires the memory and never drops the value, so that all
    /// it owns is left to the caller.
    #[inline]
    pub(super) fn try_forget(self) -> Result<(), Self> {
        if !self.header().release_if_last() {
            return Err(self);
        }
        // SAFETY: ours was the last reference, and the handle is not dropped.
        unsafe { Self::retire(self.into_raw()) };
        Ok(())
    }

    /// The value, if this is the last handle on it.
    pub(crate) fn try_unwrap(self) -> Result<T, Self> {
        if !self.header().release_if_last() {
            return Err(self);
        }
        // SAFETY: ours was the last reference, and the handle is not dropped.
        Ok(unsafe { Self::take_value(self.into_raw()) })
    }

    /// A hint of whether this is the last handle.
    pub(crate) fn is_unique(&self) -> bool {
        // ORDERING: Relaxed, since nothing is accessed on the strength of it.
        self.header().ref_count.load(Ordering::Relaxed) == 1
    }

    /// # Safety
    ///
    /// `raw` is the block of a `Counted<T>` whose last reference the caller has just released.
    #[inline]
    unsafe fn take_value(raw: NonNull<Header>) -> T {
        // SAFETY: a reference count reaches zero once, so we alone move the value out.
        unsafe {
            let value = Self::peek(raw).read();
            Self::retire(raw);
            value
        }
    }

    /// # Safety
    ///
    /// `raw` is the block of a `Counted<T>` whose last reference the caller has just released.
    #[inline]
    unsafe fn retire(raw: NonNull<Header>) {
        // SAFETY: a node that points at the block has a reference to it, or borrows from one that
        // keeps its reference until then. So no root leads here any more, and no later pin can
        // arrive.
        unsafe {
            raw.as_ref().contents.write();
            sync::retire(raw.cast::<Block<T>>());
        }
    }

    #[inline]
    fn header(&self) -> &Header {
        // SAFETY: our reference keeps the block allocated.
        unsafe { self.as_raw().as_ref() }
    }
}

impl<T> Deref for Counted<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.header().contents.read();
        // SAFETY: our reference keeps the value alive, and nobody ever changes it.
        unsafe { &self.block.as_ref().value }
    }
}

impl<T> Clone for Counted<T> {
    #[inline]
    fn clone(&self) -> Self {
        self.header().retain();
        // SAFETY: we hand over the reference just added.
        unsafe { Self::from_raw(self.as_raw()) }
    }
}

impl<T> Drop for Counted<T> {
    #[inline]
    fn drop(&mut self) {
        if self.header().release() {
            // SAFETY: ours was the last reference.
            unsafe { Self::destroy(self.as_raw()) };
        }
    }
}

#[cfg(all(test, not(tensorhold_model)))]
mod tests {
    use super::*;

    #[test]
    fn a_reference_count_of_zero_is_final() {
        let header = Header::new();
        assert!(header.try_retain());
        assert_eq!([header.release(), header.release()], [false, true]);
        assert!(!header.try_retain());
    }
}
