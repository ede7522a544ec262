//! One table whose rows many writers train at once.
//!
//! | Module | Job |
//! |---|---|
//! | [`float`], [`kernel`], [`rule`], [`limits`] | the arithmetic on one row, and its checks |
//! | [`index`], [`copies`], [`committed`] | a writer's copies, before and after its commit |
//! | [`version`] | a published table, and the reuse of its buffer |
//! | [`state`] | what threads share, and **the protocol** |
//! | [`order`], [`plan`] | combining all copies into the next version |
//! | [`proxy`], [`collapse`], [`growth`] | the table's public methods |
//! | [`writer`], [`rows`], [`claim`], [`round`] | the ways to write |
//! | `ranks` | a round that spans processes |

mod claim;
mod collapse;
mod committed;
mod copies;
mod float;
mod growth;
mod index;
mod kernel;
mod limits;
mod order;
mod plan;
mod proxy;
#[cfg(any(feature = "mpi", all(test, not(loom))))]
pub(crate) mod ranks;
mod round;
mod rows;
mod rule;
mod state;
mod version;
mod writer;

pub use float::Float;
pub use proxy::AveragingProxy;
pub use round::{Round, RoundOutcome, RoundStats};
pub use rows::Rows;
pub use rule::Combine;
pub use version::TableSnapshot;
pub use writer::Writer;
