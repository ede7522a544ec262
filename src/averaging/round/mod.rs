//! Repeatable training: a fixed number of logical workers, then one collapse.

mod across;
mod agreement;
mod claim;
mod outcome;
mod run;

pub use outcome::{RoundOutcome, RoundStats};
pub use run::Round;
