//! Applying the pending commits, shard by shard.

mod gather;
mod report;
mod rows;
mod shard;
mod stepper;

pub use report::StepReport;
pub(super) use stepper::Stepper;
