//! The buffer pool, through the public API.

#[path = "../common/mod.rs"]
mod common;
mod support;

mod budget;
mod ownership;
mod races;
mod reuse;
