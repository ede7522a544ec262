//! The reclaimers: the real epoch, one that frees as early as an epoch may, and one that frees as late.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::atomic::Ordering;

use crossbeam_epoch::{Collector, LocalHandle};

use super::heap::Heap;

/// What decides when retired memory is freed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reclaimer {
    /// The real crossbeam-epoch. A model is too short to fill its bags, so it frees at the end.
    Epoch,
    /// Frees a block as soon as no earlier pin is left: the worst that an epoch may do.
    Earliest,
    /// Frees nothing that a thread could see, and takes no step. Reference counts are then stand-ins too.
    Never,
}

/// What a reclaimer keeps for each thread of an execution.
pub(super) enum Reclamation {
    Epoch(Vec<LocalHandle>),
    Earliest(Vec<Participant>),
    Never,
}

impl Reclamation {
    pub(super) fn new(reclaimer: Reclaimer, threads: usize) -> Self {
        match reclaimer {
            Reclaimer::Epoch => {
                // Registering and the first pin, which collects, both walk shared lists. Doing
                // them before any thread is spawned keeps those races out of every model.
                let collector = Collector::new();
                let handles: Vec<_> = (0..threads).map(|_| collector.register()).collect();
                handles.iter().for_each(|handle| drop(handle.pin()));
                Self::Epoch(handles)
            }
            Reclaimer::Never => Self::Never,
            Reclaimer::Earliest => {
                Self::Earliest((0..threads).map(|_| Default::default()).collect())
            }
        }
    }
}

/// A retired block, which is freed when this is dropped.
pub(super) struct Garbage {
    pub(super) heap: Rc<Heap>,
    pub(super) address: usize,
}

impl Drop for Garbage {
    fn drop(&mut self) {
        self.heap.free(self.address);
    }
}

/// One thread, as the `Earliest` reclaimer sees it.
#[derive(Default)]
pub(super) struct Participant {
    /// Touched by this thread's pins and by other threads' retirements, so that loom tries them
    /// in every order.
    order: loom::sync::atomic::AtomicUsize,
    pins: Cell<usize>,
    /// The blocks retired since this thread pinned.
    protected: RefCell<Vec<Rc<Garbage>>>,
}

impl Participant {
    pub(super) fn pin(&self) {
        // ORDERING: Acquire pairs with the Release in `protect`. It is the least that an epoch
        // promises: a pin that is too late to protect a block sees that the block was unlinked.
        self.order.swap(0, Ordering::Acquire);
        self.pins.update(|pins| pins + 1);
    }

    pub(super) fn unpin(&self) {
        // ORDERING: Relaxed, so that the reclaimer covers for no ordering that the crate lacks.
        self.order.swap(0, Ordering::Relaxed);
        self.pins.update(|pins| pins - 1);
        if self.pins.get() == 0 {
            self.protected.take();
        }
    }

    /// Keeps `garbage` until this thread unpins, if it is pinned. `retirer` is the caller.
    pub(super) fn protect(&self, garbage: &Rc<Garbage>, retirer: &Self) {
        if !std::ptr::eq(self, retirer) {
            // ORDERING: Release pairs with the Acquire in `pin`.
            self.order.swap(0, Ordering::Release);
        }
        if self.pins.get() > 0 {
            self.protected.borrow_mut().push(garbage.clone());
        }
    }
}
