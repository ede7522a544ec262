//! Serving a folder that another process saves to.
//!
//! | Module | Job |
//! |---|---|
//! | `follower`, `options` | the follower, and how one is opened |
//! | `roster` | the follower's tables and their handles, from one save to the next |
//! | `weights` | reading a save's weights in the precision that is served |
//! | `private` | keeping the rows in this process's memory |
//! | `cache` | keeping the rows in files that all processes on a host map |

mod cache;
mod follower;
mod options;
mod private;
mod roster;
mod weights;

pub use follower::{FollowerStatus, StoreFollower};
pub use options::FollowerOptions;
