//! The state that a store publishes to its readers. It is one immutable value, which is replaced by
//! each step and by each change to the store's tables.

mod fetched;
mod published;
mod removals;
mod rows;
mod tables;

pub(super) use fetched::Fetched;
pub(super) use published::State;
#[cfg(feature = "checkpoint")]
pub(super) use published::{Base, Identity, Origin};
pub(super) use removals::Removals;
pub(super) use rows::{FixedRows, Rows};
#[cfg(feature = "checkpoint")]
pub(super) use rows::{SCANNED, Scanner, Visitor};
pub use tables::TableStats;
pub(super) use tables::{MAX_TABLES, Progress, TableState, Tables};
