//! Two cells that own a box through one atomic pointer. Both are wait-free.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr;

use super::{AtomicPtr, Ordering, RaceDetector};

struct Content<T> {
    race_detector: RaceDetector,
    value: T,
}

/// A pointer that is null or owns a boxed `T`.
struct AtomicBox<T> {
    pointer: AtomicPtr<Content<T>>,
    owns: PhantomData<Box<T>>,
}

impl<T> AtomicBox<T> {
    fn new(value: Option<T>) -> Self {
        Self {
            pointer: AtomicPtr::new(value.map_or(ptr::null_mut(), Self::boxed)),
            owns: PhantomData,
        }
    }

    fn boxed(value: T) -> *mut Content<T> {
        let race_detector = RaceDetector::new();
        Box::into_raw(Box::new(Content {
            race_detector,
            value,
        }))
    }

    /// # Safety
    ///
    /// `pointer` is null, or came from [`Self::boxed`] and belongs to the caller alone.
    unsafe fn unboxed(pointer: *mut Content<T>) -> Option<T> {
        // SAFETY: the caller owns the box.
        let content = (!pointer.is_null()).then(|| unsafe { Box::from_raw(pointer) })?;
        content.race_detector.write();
        Some(content.value)
    }
}

impl<T> Drop for AtomicBox<T> {
    fn drop(&mut self) {
        // ORDERING: Relaxed, since whatever gave us `&mut self` came after every other access.
        let pointer = self.pointer.load(Ordering::Relaxed);
        // SAFETY: the cell owns its box, and no borrow of the cell is left.
        drop(unsafe { Self::unboxed(pointer) });
    }
}

/// A cell that is filled once. Racing threads may each make a value; one is kept, none waits.
pub(crate) struct OnceSlot<T> {
    owner: AtomicBox<T>,
    /// Sharing the cell moves a `T` between threads as well as sharing it.
    send_and_sync: PhantomData<std::sync::Arc<T>>,
}

impl<T> OnceSlot<T> {
    pub(crate) fn empty() -> Self {
        Self::new(None)
    }

    pub(crate) fn filled(value: T) -> Self {
        Self::new(Some(value))
    }

    fn new(value: Option<T>) -> Self {
        Self {
            owner: AtomicBox::new(value),
            send_and_sync: PhantomData,
        }
    }

    #[inline]
    pub(crate) fn get(&self) -> Option<&T> {
        self.get_or_try_fill(|| Err(())).ok()
    }

    /// Returns the value, first offering the one from `make` if there is none yet.
    #[inline]
    pub(crate) fn get_or_try_fill<E>(&self, make: impl FnOnce() -> Result<T, E>) -> Result<&T, E> {
        let cell = &self.owner.pointer;
        // ORDERING: SeqCst, for the single total order of accesses to all roots, since the value may
        // hold some. As an Acquire it pairs with the exchange: whoever sees the pointer sees the value.
        let mut kept = cell.load(Ordering::SeqCst);
        if kept.is_null() {
            let ours = AtomicBox::boxed(make()?);
            // ORDERING: SeqCst, for the same order. Success publishes our value, and failure receives
            // the winner's.
            kept = match cell.compare_exchange(kept, ours, Ordering::SeqCst, Ordering::SeqCst) {
                Ok(_) => ours,
                Err(winner) => {
                    // SAFETY: the exchange failed, so nobody else has seen our box.
                    drop(unsafe { AtomicBox::unboxed(ours) });
                    winner
                }
            };
        }
        // SAFETY: a filled cell keeps its box, unchanged, until the cell is dropped.
        let content = unsafe { &*kept };
        content.race_detector.read();
        Ok(&content.value)
    }
}

/// A cell through which threads hand each other a value for reuse.
pub(crate) struct Slot<T>(AtomicBox<T>);

impl<T: Send> Slot<T> {
    pub(crate) fn empty() -> Self {
        Self::new(None)
    }

    pub(crate) fn new(value: Option<T>) -> Self {
        Self(AtomicBox::new(value))
    }

    /// A guess that saves a swap. It may be out of date at once.
    pub(crate) fn seems_empty(&self) -> bool {
        // ORDERING: Relaxed, since the pointer is not followed.
        self.0.pointer.load(Ordering::Relaxed).is_null()
    }

    pub(crate) fn take(&self) -> Option<T> {
        self.swap(None)
    }

    /// Stores `value` and drops what was there.
    pub(crate) fn put(&self, value: T) {
        self.swap(Some(value));
    }

    fn swap(&self, value: Option<T>) -> Option<T> {
        let new = value.map_or(ptr::null_mut(), AtomicBox::boxed);
        // ORDERING: AcqRel pairs with itself: Release hands over our value, Acquire receives the
        // last thread's.
        let old = self.0.pointer.swap(new, Ordering::AcqRel);
        // SAFETY: the swap took the box out of the cell, which never lends it. `T: Send` lets it
        // change threads.
        unsafe { AtomicBox::unboxed(old) }
    }
}

#[cfg(all(test, not(tensorhold_model)))]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn a_slot_hands_over_its_last_value_and_drops_the_others() {
        let (slot, values) = (Slot::empty(), [1, 2, 3].map(Arc::new));
        slot.put(values[0].clone());
        slot.put(values[1].clone());
        assert_eq!((slot.take(), slot.take()), (Some(Arc::new(2)), None));
        slot.put(values[2].clone());
        drop(slot);
        assert_eq!(values.each_ref().map(Arc::strong_count), [1; 3]);
    }

    #[test]
    fn the_loser_of_a_race_to_fill_gets_the_winners_value_and_drops_its_own() {
        let (slot, loser) = (OnceSlot::empty(), Arc::new("loser"));
        assert_eq!(slot.get_or_try_fill(|| Err("failed")), Err("failed"));
        let kept = slot.get_or_try_fill(|| {
            slot.get_or_try_fill(|| Ok::<_, ()>(Arc::new("winner")))?;
            Ok::<_, ()>(loser.clone())
        });
        assert_eq!((**kept.unwrap(), Arc::strong_count(&loser)), ("winner", 1));
    }
}
