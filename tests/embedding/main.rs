//! The embedding store, through the public API. `proptests` compares it with a reference model.

mod bags;
#[path = "../common/mod.rs"]
mod common;
mod eviction;
mod freezing;
mod frequency;
mod gradients;
mod many;
mod memory;
mod optimizers;
mod ranking;
mod reconfiguring;
mod refusals;
mod rows;
mod savable;
mod small;
mod snapshots;
mod support;
mod threads;
