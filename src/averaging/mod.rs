//! One table whose rows many writers train at once.
//!
//! | Module | Job |
//! |---|---|
//! | [`rule`], [`limits`] | the arithmetic on one row, and its checks |
//! | [`version`] | a published table, its overlay, and the reuse of buffers |
//! | [`committed`] | a key's copies, between their commit and their collapse |
//! | [`state`] | what threads share, and **the protocol** |
//! | [`table`], [`spares`] | the state's atomic cell, the settings, and memory kept for reuse |
//! | [`writer`], [`collapse`], [`growth`] | the operations that change the state |
//! | [`proxy`] | the public type |
//! | [`round`] | workers and a collapse, as one repeatable step |

mod collapse;
mod committed;
mod growth;
mod limits;
mod proxy;
mod round;
mod rule;
mod spares;
mod state;
mod table;
mod version;
mod writer;

pub use proxy::AveragingProxy;
pub use round::{Round, RoundOutcome, RoundStats};
pub use rule::Combine;
pub use version::TableSnapshot;
pub use writer::{Rows, Writer};
