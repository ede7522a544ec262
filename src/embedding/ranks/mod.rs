//! A store whose shards are spread over the processes of a job, called ranks.
//!
//! | Module | Job |
//! |---|---|
//! | `transport`, `message` | how bytes travel, and what they mean |
//! | `group` | one exchange, which succeeds on all ranks or on none |
//! | `fetch` | copying other ranks' rows |
//! | `sums`, `step` | what a commit sends to another rank; a step of all ranks |
//!
//! Saves and restores are written for a group too, which in one process has one rank.

mod fetch;
mod group;
mod message;
mod step;
mod sums;
mod transport;

pub use group::fail_across;
pub use transport::Transport;
#[cfg(feature = "checkpoint")]
pub(super) use {
    group::{Description, Group},
    transport::Alone,
};
