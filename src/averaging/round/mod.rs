//! Repeatable training: a fixed number of logical workers, then one collapse.

mod claim;
mod outcome;
mod run;

pub use outcome::{RoundOutcome, RoundStats};
pub use run::Round;
#[cfg(any(feature = "mpi", all(test, not(tensorhold_model))))]
pub(crate) use {claim::Claim, outcome::publish, run::recycle};
