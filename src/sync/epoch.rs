//! The crate's own epoch collector, and pins on it.

use std::sync::LazyLock;

use crossbeam_epoch::{Collector, LocalHandle};

use super::user_model::with_enough_stack;

pub(crate) use crossbeam_epoch::Guard as Pin;

/// A collector of our own. With crossbeam's default one, our pins would run other crates'
/// destructors, and their pins would hold back our memory.
static COLLECTOR: LazyLock<Collector> = LazyLock::new(Collector::new);

thread_local! {
    static HANDLE: LocalHandle = COLLECTOR.register();
}

/// Sets up the collector, which a racing thread could otherwise wait for in the middle of an
/// operation. Constructors call this.
#[inline]
pub(crate) fn initialize() {
    with_enough_stack(|| LazyLock::force(&COLLECTOR));
}

/// Keeps all memory that is [retired](super::retire) from now on allocated, until the pin is dropped.
#[inline]
pub(crate) fn pin() -> Pin {
    // An exiting thread may have lost its handle before its other locals drop their maps.
    with_enough_stack(
        #[inline(always)]
        || (HANDLE.try_with(LocalHandle::pin)).unwrap_or_else(|_| COLLECTOR.register().pin()),
    )
}
