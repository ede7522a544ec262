//! Applying the pending commits, shard by shard.

mod gather;
mod report;
mod rows;
mod shard;
mod stepper;

pub(super) use gather::{Edit, Gathered};
pub use report::StepReport;
pub(super) use stepper::Stepper;
