//! Pins and retirement, on the current execution's reclaimer.

#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::rc::Rc;

use crossbeam_epoch::Guard;

use super::execution::{current, step, thread, unwinding};
use super::reclaim::{Garbage, Reclamation};

pub(crate) struct Pin {
    /// Present under the `Epoch` reclaimer.
    guard: Option<ManuallyDrop<Guard>>,
}

pub(crate) fn pin() -> Pin {
    step();
    let guard = match &current().reclamation {
        _ if unwinding() => None,
        Reclamation::Never => None,
        Reclamation::Epoch(handles) => Some(ManuallyDrop::new(handles[thread()].pin())),
        Reclamation::Earliest(participants) => {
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
            Reclamation::Never => {}
            Reclamation::Epoch(_) => drop(self.guard.take().map(ManuallyDrop::into_inner)),
            Reclamation::Earliest(participants) => participants[thread()].unpin(),
        }
    }
}

/// Marks `memory` as freed once every current pin has ended.
///
/// # Safety
///
/// `memory` came from `allocate`, is retired once, and is out of reach of any later pin. Here a
/// breach fails the model.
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
        Reclamation::Never => execution.unfreed.borrow_mut().push(garbage),
        Reclamation::Epoch(handles) => {
            let guard = handles[thread()].pin();
            // SAFETY: the closure borrows nothing, and all of loom's threads are one real thread.
            unsafe { guard.defer_unchecked(move || drop(garbage)) };
        }
        Reclamation::Earliest(participants) => {
            let (garbage, retirer) = (Rc::new(garbage), &participants[thread()]);
            for participant in participants {
                participant.protect(&garbage, retirer);
            }
        }
    }
}
