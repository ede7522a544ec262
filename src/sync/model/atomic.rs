//! Loom's atomics, with three ways to load and a check that their memory has not been freed.

use std::marker::PhantomData;
use std::sync::Mutex;
use std::sync::atomic::Ordering;
use std::{mem, ptr};

use super::execution::{
    Loads, current, only_writers_turn, step, thread, unless_unwinding, without_preemption,
};
use super::memory::assert_not_freed;

/// No reference count, no pointer and no id in a model has this value.
const NEVER: usize = usize::MAX - 1;

/// The values of an atomic that loom lets a load choose from.
const STORES_KEPT: usize = 7;

type Modelled = loom::sync::atomic::AtomicUsize;

pub(crate) struct AtomicUsize {
    /// One, or under [`Loads::OwnCopy`] one for each of two threads. None if it was made after the model failed.
    copies: [Option<Modelled>; 2],
    /// The last value written, for destructors that run while a failed model unwinds.
    newest: Mutex<usize>,
    /// An only writer's turn, and how many of its stores were made with no preemption.
    joined: Mutex<(u64, usize)>,
}

impl AtomicUsize {
    pub(crate) fn new(value: usize) -> Self {
        let copy = || unless_unwinding(|| Modelled::new(value));
        let has_second = current().loads == Loads::OwnCopy;
        Self {
            copies: [copy(), has_second.then(copy).flatten()],
            newest: Mutex::new(value),
            joined: Mutex::default(),
        }
    }

    /// One step on all copies, which returns the value it found. `operation` is the step as loom takes it,
    /// and `written` says what it leaves in place of a given value.
    fn access(
        &self,
        operation: impl Fn(&Modelled) -> usize,
        written: impl FnOnce(usize) -> Option<usize>,
    ) -> usize {
        let on_all = || {
            let found = operation(self.copies[0].as_ref()?);
            if let Some(other) = &self.copies[1] {
                assert_eq!(
                    without_preemption(|| operation(other)),
                    found,
                    "the copies differ"
                );
            }
            Some(found)
        };
        self.take_step(on_all, written)
    }

    fn take_step(
        &self,
        in_loom: impl FnOnce() -> Option<usize>,
        written: impl FnOnce(usize) -> Option<usize>,
    ) -> usize {
        step();
        let modelled = unless_unwinding(in_loom).flatten();
        // Afterwards, because other threads run at the start of loom's operation.
        assert_not_freed(self);
        let mut newest = self.newest.lock().expect("nothing panics under the lock");
        let found = modelled.unwrap_or(*newest);
        *newest = written(found).unwrap_or(*newest);
        found
    }

    pub(crate) fn load(&self, order: Ordering) -> usize {
        match current().loads {
            _ if only_writers_turn().is_some() => {
                *self.newest.lock().expect("nothing panics under the lock")
            }
            Loads::Plain => self.access(|atomic| atomic.load(order), |_| None),
            Loads::Exchange => (self.compare_exchange(NEVER, NEVER, order, order))
                .expect_err("no atomic holds `NEVER`"),
            Loads::OwnCopy => {
                let fail =
                    |copy: &Modelled| copy.compare_exchange(NEVER, NEVER, order, order).err();
                self.take_step(|| fail(self.copies[thread()].as_ref()?), |_| None)
            }
        }
    }

    pub(crate) fn store(&self, new: usize, order: Ordering) {
        // A rival that only loads gains nothing by running just before this store. Afterwards it can read the
        // same values, as stale ones.
        let turn = only_writers_turn().filter(|_| current().loads == Loads::Plain);
        if let Some(turn) = turn {
            let (last, stores) = &mut *self.joined.lock().expect("the model has not failed");
            *stores = if mem::replace(last, turn) == turn {
                *stores + 1
            } else {
                1
            };
            assert!(
                *stores < STORES_KEPT,
                "loom would forget a value that a reader can see"
            );
        }
        let store = |atomic: &Modelled| {
            match turn.is_some() {
                true => without_preemption(|| atomic.store(new, order)),
                false => atomic.store(new, order),
            }
            new
        };
        self.access(store, |_| Some(new));
    }

    pub(crate) fn swap(&self, new: usize, order: Ordering) -> usize {
        self.access(|atomic| atomic.swap(new, order), |_| Some(new))
    }

    pub(crate) fn fetch_add(&self, amount: usize, order: Ordering) -> usize {
        let sum = |found: usize| Some(found.wrapping_add(amount));
        self.access(|atomic| atomic.fetch_add(amount, order), sum)
    }

    pub(crate) fn fetch_sub(&self, amount: usize, order: Ordering) -> usize {
        self.fetch_add(amount.wrapping_neg(), order)
    }

    pub(crate) fn compare_exchange(
        &self,
        old: usize,
        new: usize,
        success: Ordering,
        failure: Ordering,
    ) -> Result<usize, usize> {
        let found = self.access(
            |atomic| match atomic.compare_exchange(old, new, success, failure) {
                Ok(found) | Err(found) => found,
            },
            |found| (found == old).then_some(new),
        );
        if found == old { Ok(found) } else { Err(found) }
    }

    /// A load and then exchanges, each a step of its own, as on real hardware.
    pub(crate) fn fetch_update(
        &self,
        success: Ordering,
        failure: Ordering,
        mut next: impl FnMut(usize) -> Option<usize>,
    ) -> Result<usize, usize> {
        let mut seen = self.load(failure);
        loop {
            match self.compare_exchange(seen, next(seen).ok_or(seen)?, success, failure) {
                Ok(old) => return Ok(old),
                Err(found) => seen = found,
            }
        }
    }
}

/// Defines atomic integers that are only loaded and stored.
macro_rules! integers {
    ($($atomic:ident: $integer:ty),*) => {$(
        pub(crate) struct $atomic(AtomicUsize);

        impl $atomic {
            pub(crate) fn new(value: $integer) -> Self {
                Self(AtomicUsize::new(value as usize))
            }

            pub(crate) fn load(&self, order: Ordering) -> $integer {
                self.0.load(order) as $integer
            }

            pub(crate) fn store(&self, new: $integer, order: Ordering) {
                self.0.store(new as usize, order);
            }
        }
    )*};
}

integers!(AtomicU32: u32, AtomicU64: u64);

pub(crate) struct AtomicPtr<T> {
    address: AtomicUsize,
    /// Gives this the variance and auto traits of the real one.
    like: PhantomData<std::sync::atomic::AtomicPtr<T>>,
}

impl<T> AtomicPtr<T> {
    pub(crate) fn new(pointer: *mut T) -> Self {
        Self {
            address: AtomicUsize::new(pointer.expose_provenance()),
            like: PhantomData,
        }
    }

    pub(crate) fn load(&self, order: Ordering) -> *mut T {
        ptr::with_exposed_provenance_mut(self.address.load(order))
    }

    pub(crate) fn swap(&self, new: *mut T, order: Ordering) -> *mut T {
        ptr::with_exposed_provenance_mut(self.address.swap(new.expose_provenance(), order))
    }

    pub(crate) fn compare_exchange(
        &self,
        old: *mut T,
        new: *mut T,
        success: Ordering,
        failure: Ordering,
    ) -> Result<*mut T, *mut T> {
        (self.address)
            .compare_exchange(old.addr(), new.expose_provenance(), success, failure)
            .map(ptr::with_exposed_provenance_mut)
            .map_err(ptr::with_exposed_provenance_mut)
    }
}
