//! What the processes of a job, called ranks, say to each other, over any [`Wire`].
//!
//! | Module | Job |
//! |---|---|
//! | [`wire`], [`message`] | how words travel, and what they mean |
//! | [`step`] | one exchange, which succeeds on all ranks or on none |
//! | [`agreement`], [`round`] | a round that spans ranks |

mod agreement;
mod message;
mod round;
mod step;
#[cfg(test)]
mod tests;
mod wire;

#[cfg(feature = "mpi")]
pub(crate) use {
    round::{Ranks, share},
    wire::{Wire, Word},
};
