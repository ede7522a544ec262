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

use crate::sync::{self, RaceDetector, RefCount};

/// The start of every block, whatever its value.
pub(super) struct Header {
    pub(super) ref_count: RefCount,
    /// The bytes of the block, which are written once, before it is published.
    bytes: RaceDetector,
    /// What the value owns, which its drop destroys.
    contents: RaceDetector,
}

impl Header {
    #[inline]
    fn new() -> Self {
        Self {
            ref_count: RefCount::new(),
            bytes: RaceDetector::new(),
            contents: RaceDetector::new(),
        }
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
        if !self.header().ref_count.release_if_last() {
            return Err(self);
        }
        // SAFETY: ours was the last reference, and the handle is not dropped.
        unsafe { Self::retire(self.into_raw()) };
        Ok(())
    }

    /// The value, if this is the last handle on it.
    pub(crate) fn try_unwrap(self) -> Result<T, Self> {
        if !self.header().ref_count.release_if_last() {
            return Err(self);
        }
        // SAFETY: ours was the last reference, and the handle is not dropped.
        Ok(unsafe { Self::take_value(self.into_raw()) })
    }

    /// A hint of whether this is the last handle.
    pub(crate) fn is_unique(&self) -> bool {
        self.header().ref_count.is_unique()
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
        self.header().ref_count.retain();
        // SAFETY: we hand over the reference just added.
        unsafe { Self::from_raw(self.as_raw()) }
    }
}

impl<T> Drop for Counted<T> {
    #[inline]
    fn drop(&mut self) {
        if self.header().ref_count.release() {
            // SAFETY: ours was the last reference.
            unsafe { Self::destroy(self.as_raw()) };
        }
    }
}
