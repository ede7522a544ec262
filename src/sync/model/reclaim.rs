//! Pins and retirement, by the real epoch or by a reclaimer that frees as early as one may.

#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::atomic::Ordering;

use crossbeam_epoch::{Collector, Guard, LocalHandle};

use super::execution::{Reclaimer, current, step, thread, unwinding};
use super::heap::Heap;

/// What a reclaimer keeps for each thread of an execution.
pub(super) enum Reclamation {
    Epoch(Vec<LocalHandle>),
    Prompt(Vec<Participant>),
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
            Reclaimer::Prompt => Self::Prompt((0..threads).map(|_| Default::default()).collect()),
        }
    }
}

/// A retired block, which is freed when this is dropped.
struct Garbage {
    heap: Rc<Heap>,
    address: usize,
}

impl Drop for Garbage {
    fn drop(&mut self) {
        self.heap.free(self.address);
    }
}

/// One thread, as the prompt reclaimer sees it.
#[derive(Default)]
pub(super) struct Participant {
    /// Touched by this thread's pins and by other threads' retirements, so that loom tries them
    /// in every order.
    turn: loom::sync::atomic::AtomicUsize,
    pins: Cell<usize>,
    /// The blocks retired since this thread pinned.
    holds_back: RefCell<Vec<Rc<Garbage>>>,
}

impl Participant {
    fn pin(&self) {
        // ORDERING: Acquire pairs with the Release in `hold_back`. It is the least that an epoch
        // promises: a pin that is too late to protect a block sees that the block was unlinked.
        self.turn.swap(0, Ordering::Acquire);
        self.pins.update(|pins| pins + 1);
    }

    fn unpin(&self) {
        // ORDERING: Relaxed, so that the reclaimer covers for no ordering that the crate lacks.
        self.turn.swap(0, Ordering::Relaxed);
        self.pins.update(|pins| pins - 1);
        if self.pins.get() == 0 {
            self.holds_back.take();
        }
    }

    /// Keeps `garbage` until this thread unpins, if it is pinned. `retirer` is the caller.
    fn hold_back(&self, garbage: &Rc<Garbage>, retirer: &Self) {
        if !std::ptr::eq(self, retirer) {
            // ORDERING: Release pairs with the Acquire in `pin`.
            self.turn.swap(0, Ordering::Release);
        }
        if self.pins.get() > 0 {
            self.holds_back.borrow_mut().push(garbage.clone());
        }
    }
}

pub(crate) struct Pin {
    /// Absent under the prompt reclaimer.
    guard: Option<ManuallyDrop<Guard>>,
}

pub(crate) fn pin() -> Pin {
    step();
    let guard = match &current().reclamation {
        _ if unwinding() => None,
        Reclamation::Epoch(handles) => Some(ManuallyDrop::new(handles[thread()].pin())),
        Reclamation::Prompt(participants) => {
            participants[thread()].pin();
            None
        }
    };
    Pin { guard }
}

impl Drop for Pin {
    fn drop(&mut self) {
        step();
        match &current().reclamation {
            _ if unwinding() => {}
            Reclamation::Epoch(_) => drop(self.guard.take().map(ManuallyDrop::into_inner)),
            Reclamation::Prompt(participants) => participants[thread()].unpin(),
        }
    }
}

/// Marks `memory` as freed once every current pin has ended.
///
/// # Safety
///
/// As in an ordinary build, though here a breach fails the model.
pub(crate) unsafe fn retire<T>(memory: NonNull<T>) {
    step();
    if unwinding() {
        return;
    }
    let execution = current();
    let (heap, address) = (execution.heap.clone(), memory.addr().get());
    heap.retire(address);
    let garbage = Garbage { heap, address };
    match &execution.reclamation {
        Reclamation::Epoch(handles) => {
            let guard = handles[thread()].pin();
            // SAFETY: the closure borrows nothing, and all of loom's threads are one real thread.
            unsafe { guard.defer_unchecked(move || drop(garbage)) };
        }
        Reclamation::Prompt(participants) => {
            let (garbage, retirer) = (Rc::new(garbage), &participants[thread()]);
            for participant in participants {
                participant.hold_back(&garbage, retirer);
            }
        }
    }
}
