//! Loom's `Arc` behind the step hook, and a stand-in for arc-swap.

use std::mem;
use std::ops::Deref;
use std::sync::Mutex;

use super::execution::{step, unless_unwinding, unwinding};
use super::ref_count::StandIn;

/// Loom's `Arc` decides the interleavings and the ordering. A real one, whose reference count changes
/// in the same step, holds the value, and still works when the model has failed.
pub(crate) struct Arc<T> {
    /// First, so that the value is dropped after the step.
    count: Count,
    value: std::sync::Arc<T>,
}

enum Count {
    /// Empty once it has been released, or if it was made after the model failed.
    Loom(Option<loom::sync::Arc<()>>),
    /// Empty once it has been released.
    StandIn(Option<std::sync::Arc<StandIn>>),
}

impl Count {
    fn new() -> Self {
        match StandIn::if_in_use() {
            Some(count) => Self::StandIn(Some(count.into())),
            None => Self::Loom(unless_unwinding(|| loom::sync::Arc::new(()))),
        }
    }

    fn share(&self) -> Self {
        match self {
            Self::Loom(count) => Self::Loom(unless_unwinding(|| count.clone()).flatten()),
            Self::StandIn(count) => Self::StandIn(count.clone().inspect(|count| count.retain())),
        }
    }

    fn release_if_last(&mut self) -> bool {
        step();
        match self {
            Self::Loom(count) => {
                let unwrapped = unless_unwinding(|| count.take())
                    .flatten()
                    .map(loom::sync::Arc::try_unwrap);
                unwrapped.is_some_and(|unwrapped| {
                    unwrapped.map_err(|shared| *count = Some(shared)).is_ok()
                })
            }
            Self::StandIn(count) => count.take_if(|count| count.release_if_last()).is_some(),
        }
    }
}

impl Drop for Count {
    fn drop(&mut self) {
        match self {
            Self::Loom(count) => {
                // Wrapped first, since a thread that the hook freezes may be unwound from there.
                let Some(count) = count.take().map(mem::ManuallyDrop::new) else {
                    return;
                };
                step();
                if !unwinding() {
                    drop(mem::ManuallyDrop::into_inner(count));
                }
            }
            Self::StandIn(count) => count.iter().for_each(|count| _ = count.release()),
        }
    }
}

impl<T> Arc<T> {
    pub(crate) fn new(value: T) -> Self {
        let (count, value) = (Count::new(), std::sync::Arc::new(value));
        Self { count, value }
    }

    pub(crate) fn try_unwrap(mut this: Self) -> Result<T, Self> {
        if !this.count.release_if_last() {
            return Err(this);
        }
        Ok(std::sync::Arc::into_inner(this.value).expect("the reference counts agree"))
    }

    /// A clone that is part of the caller's step.
    fn share(&self) -> Self {
        let (count, value) = (self.count.share(), self.value.clone());
        Self { count, value }
    }
}

impl<T> Clone for Arc<T> {
    fn clone(&self) -> Self {
        step();
        self.share()
    }
}

impl<T> Deref for Arc<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

/// Stands in for arc-swap, whose inside loom cannot see.
///
/// Each operation is one step. Under the lock there is no hook, no drop and no caller's code, so
/// a frozen thread never holds it. It orders more than arc-swap does: loads also order each other.
pub(crate) struct ArcCell<T> {
    order: loom::sync::Mutex<()>,
    held: Mutex<Arc<T>>,
}

impl<T> ArcCell<T> {
    pub(crate) fn new(value: T) -> Self {
        Self {
            order: loom::sync::Mutex::new(()),
            held: Mutex::new(Arc::new(value)),
        }
    }

    fn access<R>(&self, operation: impl FnOnce(&mut Arc<T>) -> R) -> R {
        step();
        let _order = unless_unwinding(|| self.order.lock());
        operation(&mut self.held.lock().expect("nothing panics under the lock"))
    }

    pub(crate) fn load(&self) -> Arc<T> {
        self.access(|held| held.share())
    }

    pub(crate) fn read<R>(&self, look: impl FnOnce(&T) -> R) -> R {
        look(&self.load())
    }

    pub(crate) fn swap(&self, new: T) -> Arc<T> {
        let new = Arc::new(new);
        self.access(|held| mem::replace(held, new))
    }

    pub(crate) fn replace(&self, current: &Arc<T>, new: T) -> bool {
        self.replace_shared(current, Arc::new(new))
    }

    /// The new value, or the one it displaced, is dropped outside the lock.
    pub(crate) fn replace_shared(&self, current: &Arc<T>, mut spare: Arc<T>) -> bool {
        self.access(|held| {
            let unchanged = std::sync::Arc::ptr_eq(&held.value, &current.value);
            if unchanged {
                mem::swap(held, &mut spare);
            }
            unchanged
        })
    }
}

/// Loom's `Arc` cannot hold a slice directly.
pub(crate) type ArcSlice<T> = Arc<Box<[T]>>;

impl<T> FromIterator<T> for ArcSlice<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Self::new(items.into_iter().collect())
    }
}
