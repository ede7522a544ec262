//! A reference count that a thread with no reference may try to raise. Zero is final.

use super::{AtomicUsize, Ordering};

pub(crate) struct AtomicCount(AtomicUsize);

impl AtomicCount {
    /// A count of one.
    #[inline]
    pub(crate) fn new() -> Self {
        Self(AtomicUsize::new(1))
    }

    /// Adds a reference for a caller that already has one.
    #[inline]
    pub(crate) fn retain(&self) {
        // ORDERING: Relaxed, since the caller's own reference keeps the value alive and visible.
        if self.0.fetch_add(1, Ordering::Relaxed) > isize::MAX as usize {
            std::process::abort(); // Only leaked handles get here; wrapping would free too soon.
        }
    }

    /// Adds a reference unless the value has been dropped, and says whether it did.
    #[inline]
    pub(crate) fn try_retain(&self) -> bool {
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
        self.0.fetch_update(success, zero, next).is_ok()
    }

    /// Releases a reference, and says whether it was the last.
    #[inline]
    pub(crate) fn release(&self) -> bool {
        // ORDERING: AcqRel pairs with itself: every owner's reads of the value (Release) come
        // before the last owner drops it (Acquire).
        self.0.fetch_sub(1, Ordering::AcqRel) == 1
    }

    /// Releases a reference only if it is the last, and says whether it did.
    #[inline]
    pub(crate) fn release_if_last(&self) -> bool {
        // ORDERING: AcqRel. As an Acquire it pairs with `release`: every other owner's reads of the
        // value come before we take it. As a Release it pairs with a `try_retain` that reads our
        // zero. Relaxed on failure, since the caller keeps its reference.
        // UNMODELLED as Acquire: only progress rests on the Release, as `try_retain` explains.
        let (success, failure) = (Ordering::AcqRel, Ordering::Relaxed);
        self.0.compare_exchange(1, 0, success, failure).is_ok()
    }

    /// A hint of whether the caller's reference is the last.
    pub(crate) fn is_unique(&self) -> bool {
        // ORDERING: Relaxed, since nothing is accessed on the strength of it.
        self.0.load(Ordering::Relaxed) == 1
    }
}

#[cfg(all(test, not(tensorhold_model)))]
mod tests {
    use super::*;

    #[test]
    fn a_reference_count_of_zero_is_final() {
        let count = AtomicCount::new();
        assert!(count.try_retain());
        assert_eq!([count.release(), count.release()], [false, true]);
        assert!(!count.try_retain());
    }
}
