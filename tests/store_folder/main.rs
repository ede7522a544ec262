//! Saving a store, restoring it and following it, through the public API.

#[path = "../common/mod.rs"]
mod common;
mod following;
mod forging;
mod policy;
mod refusals;
mod resuming;
mod run;
#[path = "../checkpoint/support.rs"]
mod support;
