//! From a writer's calls to the commits that a step finds.

mod changes;
mod copying;
mod pending;
mod plans;
mod writer;

pub(super) use changes::{Commit, Edit};
pub(super) use pending::Pending;
pub use plans::Plans;
pub use writer::StoreWriter;
