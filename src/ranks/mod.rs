//! Communication between the processes of a job, which are called ranks.
//!
//! Both kinds of table span ranks through this one layer: the rounds of an `AveragingProxy`, and
//! the fetches, steps and saves of a sharded `EmbeddingStore`.
//!
//! | Module | Job |
//! |---|---|
//! | `transport` | the public trait that carries bytes between ranks |
//! | `message` | how numbers and lists are laid out in those bytes |
//! | `group` | **the protocol:** an exchange of messages that succeeds on all ranks or on none |

mod group;
mod message;
mod transport;

pub use group::fail_across;
pub(crate) use group::{Description, Failure, Group};
pub(crate) use message::{Message, Received, well_formed};
#[cfg(feature = "checkpoint")]
pub(crate) use transport::Alone;
pub use transport::Transport;
