//! Embedding tables by 64-bit id, with optimisers, served while they train.
//!
//! [Writers](StoreWriter) read rows and commit gradients. A [step](EmbeddingStore::step) sums them,
//! runs each table's [`Optimizer`] and publishes. A [snapshot](StoreSnapshot) reads one whole step
//! of all tables, and costs only the rows that change while it is held. The same seed and the same
//! commits give the same bits, on any number of threads and any instruction set. A
//! [sharded](EmbeddingStore::sharded) store gives them on any number of machines.
//!
//! This is multi-version concurrency control: a step writes each changed row into another slot, and
//! reuses the old slot once no snapshot sees it. The source argues that in `versions/mod.rs`.
//!
//! ```
//! use tensorhold::embedding::{EmbeddingStore, Optimizer, TableConfig};
//!
//! let store = EmbeddingStore::new(1);
//! let items = store.add_table("items", TableConfig::new(16).optimizer(Optimizer::adagrad(0.1)))?;
//!
//! let ids = [42, u64::MAX];
//! for _ in 0..500 {
//!     let mut writer = store.writer(0);
//!     let gradients = writer.lookup(&items, &ids)? - 1.0; // Pulls the rows towards 1.
//!     writer.push(&items, &ids, gradients.view())?;
//!     writer.commit()?;
//!     store.step()?;
//! }
//!
//! let snapshot = store.snapshot(); // From any thread, at any time.
//! assert!((snapshot.lookup(&items, &[42])?[[0, 0]] - 1.0).abs() < 0.01);
//! # Ok::<(), tensorhold::Error>(())
//! ```

mod bags;
mod commit;
mod config;
#[cfg(all(test, not(tensorhold_model)))]
mod costs;
mod features;
mod gradients;
mod next_step;
mod placement;
mod plan;
mod policy;
mod ranking;
mod ranks;
mod read;
mod row;
mod savable;
#[cfg(feature = "checkpoint")]
mod saves;
mod state;
mod step;
mod store;
mod table;
mod tables;
mod threads;
mod versions;

pub use crate::ranks::{Transport, fail_across};
pub use bags::Bags;
pub use commit::{Plans, StoreWriter};
pub use config::{EvictBy, TableConfig};
pub use gradients::{GradientSums, Gradients};
pub use next_step::NextStep;
pub use ranking::{Metric, TopK};
pub use read::{Changes, StoreSnapshot};
pub use row::{Init, Method, Optimizer, Precision};
#[cfg(feature = "checkpoint")]
pub use saves::{
    FollowerOptions, FollowerStatus, SaveInfo, SaveReport, StoreFolder, StoreFollower, TableInfo,
    VerifyReport,
};
pub use state::TableStats;
pub use step::{Evicted, StepReport};
pub use store::EmbeddingStore;
pub use table::Table;
pub use threads::Threads;
pub use versions::SHARDS;

pub use crate::tensor::DType;
