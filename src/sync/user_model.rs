//! What a user's own loom model sees of this crate, in a build with `--cfg loom`.
//!
//! That build runs the real primitives, which loom cannot see, so no thread is switched inside them.
//! Each container instead has one loom atomic, and modifies it just before each instant at which one of
//! its operations takes effect. Loom then tries those operations in every order, and nothing finer.
//! That is enough because they are linearizable, which the crate's own models check.
//!
//! Outside a model, and in every other build, all of this does nothing.

/// Whether this is one of loom's threads. Loom cannot say, but they are generators.
#[inline(always)]
pub(crate) fn in_user_model() -> bool {
    #[cfg(loom)]
    return generator::is_generator();
    #[cfg(not(loom))]
    false
}

/// Runs work with large frames: a vector kernel, a store's step, the epoch's collector, or a file's codec.
/// Unoptimised, it needs more than the 32 KiB of stack that loom's threads have.
#[inline(always)]
pub(crate) fn with_enough_stack<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(loom)]
    return match in_user_model() {
        true => stacker::grow(1 << 20, work),
        false => run_apart(work),
    };
    #[cfg(not(loom))]
    work()
}

/// Keeps the work's frame out of its caller's.
#[cfg(loom)]
#[inline(never)]
fn run_apart<R>(work: impl FnOnce() -> R) -> R {
    work()
}

/// Where a user's model may switch threads, for one container.
pub(crate) struct SchedulingPoint(#[cfg(loom)] Option<loom::sync::atomic::AtomicUsize>);

impl SchedulingPoint {
    #[inline(always)]
    pub(crate) fn new() -> Self {
        Self(
            #[cfg(loom)]
            in_user_model().then(Default::default),
        )
    }

    /// The caller's next accesses to the container must follow with no other such call between: loom
    /// takes them for part of this step. How often it is called must not depend on a hash or an id.
    #[inline(always)]
    pub(crate) fn reach(&self) {
        #[cfg(loom)]
        if let Some(atomic) = &self.0
            && in_user_model()
            && !std::thread::panicking()
        {
            // ORDERING: AcqRel pairs with itself, as a write pairs with the read that sees it. Reads
            // modify it too, since loom lets a load hide an earlier one's conflict.
            atomic.fetch_add(1, super::Ordering::AcqRel);
        }
    }
}

/// A thread-local of which each of a model's threads has its own, though they share a real thread.
#[cfg(loom)]
pub(crate) struct LocalKey<T: 'static> {
    pub(crate) real: &'static std::thread::LocalKey<T>,
    pub(crate) modelled: &'static loom::thread::LocalKey<T>,
}

#[cfg(loom)]
impl<T> LocalKey<T> {
    pub(crate) fn with<R>(&self, access: impl FnOnce(&T) -> R) -> R {
        self.try_with(access).expect("the thread has not exited")
    }

    pub(crate) fn try_with<R>(&self, access: impl FnOnce(&T) -> R) -> Result<R, ()> {
        match in_user_model() {
            true => self.modelled.try_with(access).map_err(drop),
            false => self.real.try_with(access).map_err(drop),
        }
    }
}

#[cfg(loom)]
macro_rules! either_thread_local {
    ($(#[$attribute:meta])* static $name:ident: $type:ty = const { $value:expr };) => {
        $(#[$attribute])*
        static $name: $crate::sync::LocalKey<$type> = {
            std::thread_local!(static REAL: $type = const { $value });
            loom::thread_local!(static MODELLED: $type = $value);
            $crate::sync::LocalKey { real: &REAL, modelled: &MODELLED }
        };
    };
}
#[cfg(loom)]
pub(crate) use either_thread_local as thread_local;
