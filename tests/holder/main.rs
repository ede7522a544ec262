//! Tensors, holders, devices and suppliers, through the public API.

#[path = "../common/mod.rs"]
mod common;
mod fixtures;

mod api;
mod bindings;
mod callbacks;
mod device_local;
mod races;
mod refresh;
mod replicas;
mod snapshots;
mod suppliers;
mod tensor;
mod updates;
