//! Saving a store, restoring it and following it, through the public API.

mod caching;
#[path = "../common/mod.rs"]
mod common;
mod damage;
mod following;
mod forging;
mod owning;
mod policy;
mod refusals;
mod released;
mod resuming;
mod run;
mod serving;
#[path = "../checkpoint/support.rs"]
mod support;
