//! The only module that imports atomics, epoch pins and arc-swap, and any `Arc` whose reference
//! count orders accesses.
//!
//! An ordinary build gets the real ones from `real`. Under `--cfg loom` the same names come from
//! `model`, so the loom models run the code that ships. The rest use `std`'s `Arc`: those in the
//! public API, and those that only share a value that never changes.

#[cfg(not(loom))]
mod blocks;
mod chunks;
#[cfg(not(loom))]
mod epoch;
#[cfg(loom)]
pub mod model;
#[cfg(not(loom))]
mod real;
mod slot;

#[cfg(loom)]
use model as backend;
#[cfg(not(loom))]
use real as backend;

pub(crate) use backend::{
    Arc, ArcCell, ArcSlice, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize, Pin, RaceDetector,
    allocate, as_only_writer, back_off, initialize, pin, retire, thread_local, unique_id,
    yield_if_stalled, yield_now,
};
pub(crate) use chunks::Chunks;
pub(crate) use slot::{OnceSlot, Slot};
pub(crate) use std::sync::atomic::Ordering;
