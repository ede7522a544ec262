//! A lock-free store of embeddings and parameters, served and saved while they train.
//!
//! Many threads train rows of shared tables, read and publish named tensors, and track when arrays
//! can be freed. No reader ever blocks or sees half an update, and the same seed gives the same bits
//! on any number of threads or machines. To train embeddings, start with the module [`embedding`].
//!
//! One idea runs through the crate: **a published value never changes.** A writer builds the next
//! version aside and installs it with one compare-and-swap. A reader keeps the version it took.
//!
//! | To | Use |
//! |---|---|
//! | train and serve embeddings by 64-bit id | the module [`embedding`] |
//! | share named tensors | [`ConcurrentHolder`], through [`Holder`], [`Snapshot`] and [`Reader`] |
//! | compute a tensor when it is read | [`SupplierHolder`] |
//! | keep a copy on each device | [`Device`], with a holder or a [`DeviceLocal`] |
//! | train rows of a dense table by your own rule | [`AveragingProxy`], with a [`Round`] or free-running [`Writer`]s |
//! | give each request its own layer over shared weights | [`VariableProxy`] over a [`VariableSpace`] |
//! | learn when a tensor's last consumer is done | [`DependencyMap`] |
//! | reuse the memory of freed tensors | [`BufferPool`] |
//! | save and load safetensors, `.npy` and `.npz` | the module `checkpoint` |
//!
//! | Feature | Adds the module | For |
//! |---|---|---|
//! | `checkpoint` (default) | `checkpoint` | files, and the saves of a store |
//! | `candle-0_11` | `candle_0_11` | running candle's models from a holder |
//! | `cuda` | `cuda` | replicas on NVIDIA GPUs |
//! | `mpi` | `mpi` | a [`Transport`] for rounds and stores that span machines |
//!
//! # Train while serving
//!
//! ```
//! use tensorhold::ndarray::Array2;
//! use tensorhold::{AveragingProxy, Combine, ConcurrentHolder, Holder, Round};
//!
//! let table = AveragingProxy::new(Array2::<f32>::zeros((1000, 16))).with_rule(Combine::AdaSum);
//! let served = ConcurrentHolder::new();
//!
//! let round = Round::new(8)?;
//! for _ in 0..20 {
//!     round.run([&table], |_worker, [table]| {
//!         for value in table.writeable(42)? {
//!             *value += 0.5 * (1.0 - *value); // Eight workers pull one row towards 1.
//!         }
//!         Ok(())
//!     })?;
//!     served.set("embeddings", table.snapshot().into())?; // Copies nothing.
//! }
//!
//! let embeddings = served.get("embeddings")?; // From any thread, at any time.
//! assert!((embeddings.view::<f32>()?[[42, 0]] - 1.0).abs() < 1e-4);
//! # Ok::<(), tensorhold::Error>(())
//! ```
//!
//! # What "lock-free" means here
//!
//! There is no lock, spin-wait or parking anywhere on the operation's path, so a thread that stalls
//! holds up no other. The memory allocator, code of yours that an operation calls, the first
//! constructor in a process and the first operation on each thread are outside that promise. Any
//! other exception is stated on its method. Under contention a write may pause for a bounded time, or
//! yield its core, but it never waits for another thread to do anything.

#![cfg_attr(docsrs, feature(doc_cfg))]

// Each module imports only from those above it.
mod error;
mod sync;

mod map;

mod tensor;

mod device;

mod holder;

mod rows;

mod ranks;

mod averaging;

mod dependency;

mod variable;

#[cfg(feature = "checkpoint")]
pub mod checkpoint;

pub mod embedding;

#[cfg(feature = "candle-0_11")]
#[path = "candle/mod.rs"]
pub mod candle_0_11;

#[cfg(feature = "cuda")]
pub mod cuda;

#[cfg(feature = "mpi")]
pub mod mpi;

pub use averaging::{
    AveragingProxy, Combine, Round, RoundOutcome, RoundStats, Rows, TableSnapshot, Writer,
};
pub use dependency::{DependencyMap, Group, Removed};
pub use device::{Device, DeviceLocal, Host, Replication};
pub use error::{Error, Result};
pub use holder::{ConcurrentHolder, Holder, Reader, Snapshot, SnapshotIter, SupplierHolder};
pub use ranks::{Transport, fail_across};
pub use rows::Float;
pub use tensor::{BufferPool, DType, Element, PoolStats, Tensor, TensorId, fp8};
pub use variable::{
    FlowPath, FrameState, NodeState, Stash, TensorList, Usage, Variable, VariableKey,
    VariableProxy, VariableSpace, Variables,
};
pub use {half, ndarray};
#[cfg(tensorhold_model)]
#[doc(hidden)]
pub use {map::hash_of, sync::model};

/// Runs the code in the README and the manual as tests.
#[cfg(doctest)]
mod manual {
    macro_rules! pages {
        ($($(#[$only:meta])? $name:ident: $path:literal,)*) => {$(
            $(#[$only])?
            #[doc = include_str!($path)]
            struct $name;
        )*};
    }

    pages! {
        Readme: "../README.md",
        Averaging: "../docs/concurrent-types/averaging.md",
        BufferPool: "../docs/concurrent-types/buffer-pool.md",
        #[cfg(feature = "checkpoint")] Checkpoints: "../docs/concurrent-types/checkpoints.md",
        #[cfg(feature = "cuda")] Cuda: "../docs/serve/cuda.md",
        DependencyMap: "../docs/concurrent-types/dependency-map.md",
        EmbeddingStore: "../docs/train/embedding-store.md",
        #[cfg(feature = "checkpoint")] Errors: "../docs/reference/errors.md",
        Holders: "../docs/concurrent-types/holders.md",
        #[cfg(feature = "mpi")] Mpi: "../docs/concurrent-types/mpi.md",
        #[cfg(all(feature = "mpi", feature = "checkpoint"))] StoreRanks: "../docs/train/ranks.md",
        #[cfg(feature = "checkpoint")] StoreSaves: "../docs/train/saves.md",
        #[cfg(feature = "checkpoint")] Serving: "../docs/serve/followers.md",
        StoreSettings: "../docs/train/settings.md",
        Transport: "../docs/reference/transport.md",
        Variables: "../docs/concurrent-types/variables.md",
        MustNotCompile: "../tests/must_not_compile.md",
    }
}
