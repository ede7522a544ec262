//! Counts the steps of the loops whose length could follow a store's history and not a call's ids, so that this
//! crate's own tests can bound them. In any other build it does nothing.

#[cfg(all(test, not(tensorhold_model)))]
std::thread_local!(pub(crate) static DONE: std::cell::Cell<usize> = const { std::cell::Cell::new(0) });

#[inline(always)]
pub(crate) fn count() {
    #[cfg(all(test, not(tensorhold_model)))]
    DONE.set(DONE.get() + 1);
}
