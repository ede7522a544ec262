//! The native module behind the `tensorhold` Python package.
//!
//! The Python package converts users' arguments, and has the documentation. So the arrays that
//! arrive here are contiguous and have exact types. Everything that can take long runs without the
//! GIL.
//!
//! Another thread may refill an array while a call reads it. So ids, offsets and weights are copied
//! here before anything checks them or reads them twice, and a `StoreWriter` checks its own copy of
//! the rows.

mod batch;
mod dense;
mod error;
mod gradients;
mod hashing;
mod lists;
mod memory;
mod ranks;
mod read;
mod saves;
mod settings;
mod store;
mod table;
mod threads;
mod writer;

use pyo3::prelude::*;

#[pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::{
        batch::{Batch, Features},
        dense::Dense,
        gradients::{Gradients, Sums},
        hashing::hash_texts,
        ranks::fail,
        read::{DenseId, Snapshot},
        saves::{Folder, Follower},
        store::Store,
        table::Table,
        threads::{get_num_threads, set_num_threads},
        writer::Writer,
    };
}
