//! Combines the committed copies into the next version.

mod plan;
mod reentry;
mod seal;

pub(super) use plan::{Collapsed, Plan, runs};
pub(super) use seal::collapse;
