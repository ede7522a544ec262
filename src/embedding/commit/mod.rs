//! Writers, and the commits through which their calls reach a step.

mod changes;
mod copying;
mod pending;
mod plans;
mod writer;

pub(super) use changes::{Commit, Edit};
pub(super) use pending::Pending;
pub use plans::Plans;
pub use writer::StoreWriter;
