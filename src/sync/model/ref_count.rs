//! Reference counts: the shipped ones, or a stand-in with their contract and fewer conflicts.
//!
//! Every change of a real count conflicts with every other, and a model spends most of its executions on
//! their orders. By the contract few of those orders matter. Adding a reference to one's own commutes
//! with everything, and two releases commute unless one is the last. So the stand-in counts in a plain
//! cell, and gives each thread a loom atomic of its own that its releases modify. An operation that
//! *looks* at the count modifies the other threads' atomics too, which makes it conflict with their
//! releases, and only with those.
//!
//! The `ref_count::` models hold both to the same outcomes, with no bound.

use std::sync::Mutex;
use std::sync::atomic::Ordering;

use super::execution::{current, step, thread, unless_unwinding};
use super::reclaim::Reclamation;
use crate::sync::ref_count::AtomicCount;

/// The reference count of a block, as the current execution's mode has it.
pub struct RefCount(Kind);

enum Kind {
    Shipped(AtomicCount),
    StandIn(StandIn),
}

/// Defines methods that go to either kind.
macro_rules! operations {
    ($($(#[$doc:meta])* $name:ident $(-> $answer:ty)?;)*) => {$(
        $(#[$doc])*
        pub fn $name(&self) $(-> $answer)? {
            match &self.0 {
                Kind::Shipped(count) => count.$name(),
                Kind::StandIn(count) => count.$name(),
            }
        }
    )*};
}

impl RefCount {
    /// A count of one.
    #[allow(clippy::new_without_default)]
    pub fn new() -> Self {
        Self(StandIn::if_in_use().map_or_else(|| Kind::Shipped(AtomicCount::new()), Kind::StandIn))
    }

    operations! {
        /// Adds a reference for a caller that already has one.
        retain;
        /// Adds a reference unless there is none, and says whether it did.
        try_retain -> bool;
        /// Releases a reference, and says whether it was the last.
        release -> bool;
        /// Releases a reference only if it is the last, and says whether it did.
        release_if_last -> bool;
        /// A hint of whether the caller's reference is the last.
        is_unique -> bool;
    }
}

impl std::fmt::Debug for RefCount {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("RefCount")
    }
}

pub(super) struct StandIn {
    count: Mutex<usize>,
    /// By thread. Empty if it was made after the model failed.
    releases: Vec<loom::sync::atomic::AtomicUsize>,
}

impl StandIn {
    /// A count of one, if this execution has stand-ins.
    pub(super) fn if_in_use() -> Option<Self> {
        let execution = current();
        let atomics = || (0..execution.threads).map(|_| Default::default()).collect();
        matches!(execution.reclamation, Reclamation::Never).then(|| Self {
            count: Mutex::new(1),
            releases: unless_unwinding(atomics).unwrap_or_default(),
        })
    }

    fn change<R>(&self, change: impl FnOnce(&mut usize) -> R) -> R {
        change(&mut self.count.lock().expect("nothing panics under the lock"))
    }

    /// Modifies this thread's atomic, or else all the others.
    fn touch(&self, own: bool, order: Ordering) {
        step();
        unless_unwinding(|| {
            let chosen = self
                .releases
                .iter()
                .enumerate()
                .filter(|&(of, _)| (of == thread()) == own);
            chosen.for_each(|(_, atomic)| _ = atomic.fetch_add(0, order));
        });
    }

    pub(super) fn retain(&self) {
        self.change(|count| *count += 1);
    }

    fn try_retain(&self) -> bool {
        self.touch(false, Ordering::Relaxed);
        !self.acquire_if(self.change(|count| {
            *count += usize::from(*count > 0);
            *count == 0
        }))
    }

    pub(super) fn release(&self) -> bool {
        // ORDERING: Release pairs with `acquire_if`, as the shipped count promises.
        self.touch(true, Ordering::Release);
        self.acquire_if(self.change(|count| {
            *count -= 1;
            *count == 0
        }))
    }

    pub(super) fn release_if_last(&self) -> bool {
        // ORDERING: Release pairs with `acquire_if`, for a `try_retain` that finds our zero.
        self.touch(true, Ordering::Release);
        self.touch(false, Ordering::Relaxed);
        self.acquire_if(self.change(|count| {
            *count -= usize::from(*count == 1);
            *count == 0
        }))
    }

    fn is_unique(&self) -> bool {
        self.touch(false, Ordering::Relaxed);
        self.change(|count| *count == 1)
    }

    fn acquire_if(&self, is_zero: bool) -> bool {
        if is_zero {
            // ORDERING: Acquire pairs with every other thread's `release`.
            self.touch(false, Ordering::Acquire);
        }
        is_zero
    }
}
