//! Applying the pending commits, table by table.
//!
//! | Module | Job |
//! |---|---|
//! | `inputs`, `agenda` | what the commits ask of each table, and which other tables need a visit |
//! | `gather`, `update` | summing each id's gradients, and computing its new row |
//! | `edits`, `waiting` | assignments and removals; admission |
//! | `remake` | copying a table for new settings, or to give memory back |
//! | `task` | one table's part of a step |
//! | `limits` | eviction, which ranks agree on |
//! | `stepper` | the whole step |

mod agenda;
mod edits;
mod gather;
mod inputs;
mod limits;
mod remake;
mod report;
mod stepper;
mod task;
mod update;
mod waiting;

pub(super) use edits::LastEdits;
pub(super) use gather::Gathered;
pub(super) use inputs::{Input, Inputs};
pub(super) use limits::Peers;
pub use report::{Evicted, StepReport};
pub(super) use stepper::{Choices, Stepper};
