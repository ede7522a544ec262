//! Buffers that are reused, so that a steady run of steps makes no allocation whose size depends on
//! its batches.

use std::any::{Any, TypeId};
use std::array;
use std::cell::Cell;

use crate::sync::{self, Slot};

/// The most values that a pool keeps. The loom models keep none, since [`Slot`] has models of its
/// own.
const SPARES: usize = if cfg!(tensorhold_model) { 0 } else { 16 };

/// A small pool of values that any thread may leave for any other. Taking and giving are wait-free.
pub(crate) struct Spares<T>([Slot<Box<T>>; SPARES]);

impl<T: Default + Send> Spares<T> {
    pub(crate) fn new() -> Self {
        Self(array::from_fn(|_| Slot::empty()))
    }

    /// Takes a value from the pool, or makes a default one if it finds none.
    pub(crate) fn take(&self) -> Box<T> {
        self.0
            .iter()
            .filter(|slot| !slot.seems_empty())
            .find_map(Slot::take)
            .unwrap_or_default()
    }

    pub(crate) fn clear(&self) {
        self.0.iter().for_each(|slot| drop(slot.take()));
    }

    /// Puts `spare` in the pool, or drops it if the pool is full. If another thread fills the same
    /// place first, that thread's value is dropped.
    pub(crate) fn give(&self, spare: Box<T>) {
        if let Some(slot) = self.0.iter().find(|slot| slot.seems_empty()) {
            slot.put(spare);
        }
    }
}

type Values = Vec<(TypeId, Box<dyn Any>)>;

sync::thread_local! {
    static SCRATCH: Cell<Values> = const { Cell::new(Vec::new()) };
}

/// A thread keeps its scratch memory only from calls on up to this many ids.
const MOST_IDS: usize = 1 << 19;

/// Lends `work` this thread's scratch value of type `T`. `ids` is the size of the call. A very
/// large call gets a new value, and so does one that is nested in another for the same type.
pub(crate) fn with_scratch<T: Default + 'static, R>(
    ids: usize,
    work: impl FnOnce(&mut T) -> R,
) -> R {
    if ids > MOST_IDS || cfg!(tensorhold_model) {
        return work(&mut T::default());
    }
    let mut work = Some(work);
    let mut call = |scratch: &mut T| work.take().expect("it is called once")(scratch);
    let outcome = SCRATCH.try_with(|cell| {
        let mut all = cell.take();
        let position = all.iter().position(|(id, _)| *id == TypeId::of::<T>());
        let (id, mut scratch) = match position {
            Some(position) => all.swap_remove(position),
            None => (TypeId::of::<T>(), Box::<T>::default() as Box<dyn Any>),
        };
        cell.set(all);
        let outcome = call(scratch.downcast_mut().expect("it is filed under its type"));
        let mut all = cell.take();
        all.push((id, scratch));
        cell.set(all);
        outcome
    });
    // The thread-local is gone if the thread is exiting.
    outcome.unwrap_or_else(|_| call(&mut T::default()))
}
