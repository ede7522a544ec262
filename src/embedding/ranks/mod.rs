//! A store whose shards are spread over the processes of a job, which are called ranks.
//!
//! [`crate::ranks`] carries the messages, and makes each call succeed on all ranks or on none.
//!
//! | Module | Job |
//! |---|---|
//! | `description` | what the stores of all ranks must have in common |
//! | `fetch` | copying rows from the ranks that hold them |
//! | `sums` | what a commit sends to each other rank |
//! | `step` | a step of all ranks |
//!
//! Saves and restores use the same exchanges. A store in one process is then a job of one rank.

mod description;
mod fetch;
mod step;
mod sums;

#[cfg(feature = "checkpoint")]
pub(super) use description::StoreDescription;
