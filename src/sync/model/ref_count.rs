//! Reference counts: the shipped ones, or a stand-in with their contract and fewer conflicts.
//!
//! Every change of a real count conflicts with every other, and a model spends most of its executions on
//! their orders. By the contract few of those orders matter: two operations commute unless the count is
//! zero before, between or after them.
//!
//! With two threads the count is `1 + a + b`, where `a` and `b` are their net changes so far, so it is
//! zero only where `a = -1 - b`. The stand-in counts in plain cells, and has a loom atomic for each such
//! `a`. An operation modifies the one at which it would make, or find, a zero. Two operations then
//! conflict whenever they do not commute. `retain` is no step: its caller has a reference, and nobody asks
//! whether a reference is the last while another thread clones that same one.
//!
//! The `ref_count::` models hold both to the same outcomes, with no bound.

use std::sync::Mutex;
use std::sync::atomic::Ordering;

use super::execution::{current, step, thread, unless_unwinding, unwinding, without_preemption};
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

/// Zeros that are this far apart share an atomic, which adds conflicts and hides none.
const ZEROS: usize = 4;

pub(super) struct StandIn {
    /// Each thread's net change.
    changes: Mutex<[isize; 2]>,
    /// Empty if it was made after the model failed.
    zeros: Option<[loom::sync::atomic::AtomicUsize; ZEROS]>,
}

impl StandIn {
    /// A count of one, if this execution has stand-ins.
    pub(super) fn if_in_use() -> Option<Self> {
        matches!(current().reclamation, Reclamation::Never).then(|| Self {
            changes: Mutex::default(),
            zeros: unless_unwinding(Default::default),
        })
    }

    /// Returns the count as it was.
    fn add(&self, change: isize) -> isize {
        let mut changes = self.changes.lock().expect("nothing panics under the lock");
        let count = 1 + changes[0] + changes[1];
        changes[unless_unwinding(thread).unwrap_or(0)] += change;
        count
    }

    /// The step of an operation whose answer is whether the count is `count`, and that answer. If it is yes, the
    /// step also has the ordering `if_so`.
    fn ask(&self, count: isize, always: Ordering, if_so: Ordering) -> bool {
        step();
        let zero = unless_unwinding(|| {
            let own = self.changes.lock().expect("nothing panics under the lock")[thread()] - count;
            let zero = if thread() == 0 { own } else { -1 - own };
            let zero = &self.zeros.as_ref()?[zero.rem_euclid(ZEROS as isize) as usize];
            zero.fetch_add(0, always);
            Some(zero)
        });
        let is_so = self.add(0) == count;
        if let Some(zero) = zero
            .flatten()
            .filter(|_| is_so && if_so != Ordering::Relaxed)
        {
            without_preemption(|| zero.fetch_add(0, if_so));
        }
        is_so
    }

    pub(super) fn retain(&self) {
        assert!(
            self.add(1) > 0 || unwinding(),
            "a reference was added to none"
        );
    }

    fn try_retain(&self) -> bool {
        // ORDERING: as the shipped count promises, here and below. The last release shares its atomic with
        // the other thread's last, and with whatever finds the zero.
        let is_zero = self.ask(0, Ordering::Relaxed, Ordering::Acquire);
        self.add((!is_zero).into()) > 0
    }

    pub(super) fn release(&self) -> bool {
        self.ask(1, Ordering::Release, Ordering::Acquire);
        self.add(-1) == 1
    }

    pub(super) fn release_if_last(&self) -> bool {
        let is_last = self.ask(1, Ordering::Relaxed, Ordering::AcqRel);
        self.add(-isize::from(is_last)) == 1
    }

    fn is_unique(&self) -> bool {
        self.ask(1, Ordering::Relaxed, Ordering::Relaxed)
    }
}
