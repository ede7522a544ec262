//! From a writer's calls to the commits that a step finds.

mod batch;
mod pending;
mod writer;

pub(super) use batch::{Batch, Commit, List, Occurrence};
pub(super) use pending::Pending;
pub use writer::StoreWriter;
