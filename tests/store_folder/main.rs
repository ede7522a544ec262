//! Saving a store, restoring it and following it, through the public API.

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
#[path = "../checkpoint/support.rs"]
mod support;
