//! The harness of tensorhold's loom models. Run them with `loom_tests/run`.
//!
//! A [`Model`] runs under both reclaimers and with both kinds of load. Every execution is checked
//! for races, leaks, double frees and accesses after free. In each mode the outcomes seen must be
//! exactly those allowed, since loom can pass a model after exploring a single execution.

mod model;
mod names;
mod threads;

pub use model::Model;
pub use names::{colliding_name, neighbouring_names};
pub use threads::Threads;
