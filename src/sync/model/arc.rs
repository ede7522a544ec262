//! Loom's `Arc` behind the step hook, and a stand-in for arc-swap.

use std::mem;
use std::ops::Deref;

use loom::sync::{Mutex, MutexGuard};

use super::execution::step;

pub(crate) struct Arc<T> {
    /// First, so that the step comes before the count is released.
    release: StepOnDrop,
    modelled: loom::sync::Arc<T>,
}

struct StepOnDrop;

impl Drop for StepOnDrop {
    fn drop(&mut self) {
        step();
    }
}

impl<T> Arc<T> {
    #[track_caller]
    pub(crate) fn new(value: T) -> Self {
        Self::wrap(loom::sync::Arc::new(value))
    }

    fn wrap(modelled: loom::sync::Arc<T>) -> Self {
        let release = StepOnDrop;
        Self { release, modelled }
    }

    pub(crate) fn try_unwrap(this: Self) -> Result<T, Self> {
        drop(this.release);
        loom::sync::Arc::try_unwrap(this.modelled).map_err(Self::wrap)
    }
}

impl<T> Clone for Arc<T> {
    fn clone(&self) -> Self {
        step();
        Self::wrap(self.modelled.clone())
    }
}

impl<T> Deref for Arc<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.modelled
    }
}

/// Stands in for arc-swap, whose inside loom cannot see.
///
/// Each operation is one step. Under the lock there is no hook, no drop and no caller's code, so
/// a frozen thread never holds it. It orders more than arc-swap does: loads also order each other.
pub(crate) struct ArcCell<T>(Mutex<Arc<T>>);

impl<T> ArcCell<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Mutex::new(Arc::new(value)))
    }

    fn lock(&self) -> MutexGuard<'_, Arc<T>> {
        step();
        self.0.lock().expect("nothing panics under the lock")
    }

    pub(crate) fn load(&self) -> Arc<T> {
        Arc::wrap(self.lock().modelled.clone())
    }

    pub(crate) fn read<R>(&self, look: impl FnOnce(&T) -> R) -> R {
        look(&self.load())
    }

    pub(crate) fn swap(&self, new: T) -> Arc<T> {
        mem::replace(&mut self.lock(), Arc::new(new))
    }

    pub(crate) fn replace(&self, current: &Arc<T>, new: T) -> bool {
        let mut spare = Arc::new(new);
        let mut held = self.lock();
        let unchanged = loom::sync::Arc::ptr_eq(&held.modelled, &current.modelled);
        if unchanged {
            mem::swap(&mut *held, &mut spare);
        }
        drop(held); // Before `spare`, whose value may be dropped with it.
        unchanged
    }
}
