//! The primitives of an ordinary build.

use std::sync::atomic::Ordering;

use arc_swap::ArcSwap;

pub(crate) use super::blocks::{allocate, retire, yield_if_stalled};
pub(crate) use super::epoch::{Pin, initialize, pin};
pub(crate) use std::sync::Arc;
pub(crate) use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64, AtomicUsize};
pub(crate) use std::thread::yield_now;
#[cfg(not(loom))]
pub(crate) use std::thread_local;

pub(crate) type ArcSlice<T> = Arc<[T]>;

/// Leaves the cache lines of a race to its winner, for some microseconds: more after
/// more `losses`, up to a bound. It waits for nothing.
#[inline]
pub(crate) fn back_off(losses: u32) {
    (0..128 << losses.min(2)).for_each(|_| std::hint::spin_loop());
}

/// Runs `work`, during which no other thread stores to an atomic integer or pointer that it loads.
/// That changes nothing here, and saves the loom models from exploring those loads.
#[inline(always)]
pub(crate) fn as_only_writer<R>(work: impl FnOnce() -> R) -> R {
    work()
}

/// Returns a number that no other call in this process returns.
#[inline]
pub(crate) fn unique_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    // ORDERING: Relaxed, since atomicity alone makes the numbers distinct and no data crosses.
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// Stands for plain memory that the loom models watch for races. In this build it does nothing.
pub(crate) struct RaceDetector;

impl RaceDetector {
    #[inline(always)]
    pub(crate) fn new() -> Self {
        Self
    }

    #[inline(always)]
    pub(crate) fn read(&self) {}

    #[inline(always)]
    pub(crate) fn write(&self) {}
}

/// An `Arc` that can be replaced atomically. Every operation is sequentially consistent.
pub(crate) struct ArcCell<T>(ArcSwap<T>);

impl<T> ArcCell<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(ArcSwap::from_pointee(value))
    }

    pub(crate) fn load(&self) -> Arc<T> {
        self.0.load_full()
    }

    /// Runs a brief `look` on the value, usually without touching the value's reference count.
    pub(crate) fn read<R>(&self, look: impl FnOnce(&T) -> R) -> R {
        look(&self.0.load())
    }

    pub(crate) fn swap(&self, new: T) -> Arc<T> {
        self.0.swap(Arc::new(new))
    }

    /// Installs `new` if the cell still holds `current`, and says whether it did.
    pub(crate) fn replace(&self, current: &Arc<T>, new: T) -> bool {
        self.replace_shared(current, Arc::new(new))
    }

    pub(crate) fn replace_shared(&self, current: &Arc<T>, new: Arc<T>) -> bool {
        Arc::ptr_eq(&self.0.compare_and_swap(current, new), current)
    }
}
