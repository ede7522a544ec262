//! Counts the iterations of loops whose length could grow with a store's history, and not only with
//! the number of ids in a call. The tests in `costs.rs` put bounds on the count. In any other build
//! nothing is counted.

#[cfg(all(test, not(tensorhold_model)))]
std::thread_local!(pub(crate) static DONE: std::cell::Cell<usize> = const { std::cell::Cell::new(0) });

#[inline(always)]
pub(crate) fn count() {
    #[cfg(all(test, not(tensorhold_model)))]
    DONE.set(DONE.get() + 1);
}
