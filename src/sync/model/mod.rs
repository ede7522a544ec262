//! The primitives of a loom build, and the controls that `loom_tests` drives them with.
//!
//! | Module | Job |
//! |---|---|
//! | `heap` | the table of blocks, which finds leaks and double frees |
//! | `reclaim` | the three reclaimers |
//! | `ref_count` | reference counts, and their stand-in |
//! | `execution` | the state of one execution, its [`Mode`], and the hook before every step |
//! | `atomic` | atomics, with three ways to load |
//! | `arc` | `Arc`, and the stand-in for arc-swap |
//! | `memory` | allocation, accesses after free, and races on plain memory |
//! | `pin` | pins and retirement |
//!
//! # Failing cleanly
//!
//! A panic fails the model. Loom then unwinds the other threads too, after its own state is gone,
//! and a second panic in a destructor would abort the process. So while threads unwind nothing is
//! checked, no block is freed, and every primitive bypasses loom.

mod arc;
mod atomic;
mod execution;
mod heap;
mod memory;
mod pin;
mod reclaim;
mod ref_count;

pub(crate) use arc::{Arc, ArcCell, ArcSlice};
pub(crate) use atomic::{AtomicPtr, AtomicU32, AtomicU64, AtomicUsize};
pub use execution::{Loads, Mode, enter_thread, execute, set_step_hook};
pub(crate) use execution::{as_only_writer, unique_id};
pub(crate) use memory::{RaceDetector, allocate};
pub(crate) use pin::{Pin, pin, retire};
pub use reclaim::Reclaimer;
pub use ref_count::RefCount;

/// Does nothing: [`execute`] sets up a collector for each execution.
pub(crate) fn initialize() {}

/// Does nothing: a delay changes no outcome, and loom tries every delay.
pub(crate) fn back_off(_: u32) {}

/// Does nothing, for the same reason as [`back_off`].
pub(crate) fn yield_if_stalled() {}

/// Does nothing, for the same reason as [`back_off`].
pub(crate) fn yield_now() {}

/// Loom's `thread_local!`, which does not itself take the `const` form.
macro_rules! model_thread_local {
    ($(#[$attribute:meta])* static $name:ident: $type:ty = const { $value:expr };) => {
        loom::thread_local!($(#[$attribute])* static $name: $type = $value);
    };
}
pub(crate) use model_thread_local as thread_local;
