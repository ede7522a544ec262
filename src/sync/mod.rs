//! The only module that imports atomics, epoch pins and arc-swap, and any `Arc` whose reference
//! count orders accesses.
//!
//! An ordinary build gets the real ones from `real`. Under `--cfg tensorhold_model` the same names
//! come from `model`, so our loom models run the code that ships. Users' models, under `--cfg loom`, get
//! the real ones and `user_model`. The rest use `std`'s `Arc`: those in the
//! public API, and those that only share a value that never changes.

#[cfg(not(tensorhold_model))]
mod blocks;
mod chunks;
#[cfg(not(tensorhold_model))]
mod epoch;
#[cfg(tensorhold_model)]
pub mod model;
mod pages;
#[cfg(not(tensorhold_model))]
mod real;
mod ref_count;
mod slot;
mod update;
mod user_model;

#[cfg(tensorhold_model)]
use model as backend;
#[cfg(not(tensorhold_model))]
use real as backend;

#[cfg(not(loom))]
pub(crate) use backend::thread_local;
pub(crate) use backend::{
    Arc, ArcCell, ArcSlice, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize, Pin, RaceDetector,
    allocate, as_only_writer, back_off, initialize, pin, retire, unique_id, yield_if_stalled,
    yield_now,
};
pub(crate) use chunks::Chunks;
#[cfg(tensorhold_model)]
pub(crate) use model::RefCount;
pub(crate) use pages::{
    HUGE_PAGE, ask_for_huge_pages, collapse_into_huge_pages, return_free_memory,
};
#[cfg(not(tensorhold_model))]
pub(crate) use ref_count::AtomicCount as RefCount;
pub(crate) use slot::{OnceSlot, Slot};
pub(crate) use std::sync::atomic::Ordering;
#[cfg(loom)]
pub(crate) use user_model::{LocalKey, thread_local};
pub(crate) use user_model::{SchedulingPoint, in_user_model, with_enough_stack};
