//! Combines the committed copies into the next version.

mod plan;
mod reentry;
mod seal;

#[cfg(any(feature = "mpi", all(test, not(tensorhold_model))))]
pub(crate) use plan::runs;
pub(crate) use plan::{Collapsed, Plan};
pub(super) use seal::collapse;
