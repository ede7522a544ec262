//! The store, for the Python package around this module.
//!
//! That package converts what users pass, and has the documentation. Here arrays are contiguous and have their
//! exact types, and everything that can take long runs without the GIL.
//!
//! Another thread may refill an array while a call reads it. So ids, offsets and weights are copied here before
//! anything checks them or reads them twice, and a `StoreWriter` checks its own copy of the rows.

mod batch;
mod dense;
mod error;
mod lists;
mod memory;
mod ranks;
mod read;
mod saves;
mod store;
mod table;
mod threads;
mod writer;

use pyo3::prelude::*;

#[pymodule(gil_used = true)]
mod _native {
    use numpy::PyArray1;
    use pyo3::prelude::*;
    use pyo3::types::PyList;
    use twox_hash::XxHash3_64;

    #[pymodule_export]
    use crate::{
        batch::{Batch, Features},
        dense::Dense,
        ranks::fail,
        read::Snapshot,
        saves::{Folder, Follower},
        store::Store,
        table::Table,
        threads::{get_num_threads, set_num_threads},
        writer::{Writer, commit_all},
    };

    #[pyfunction]
    fn hash_texts<'py>(texts: &Bound<'py, PyList>) -> PyResult<Bound<'py, PyArray1<u64>>> {
        let mut hashes = crate::memory::with_capacity("the hashes", texts.len())?;
        for text in texts {
            hashes.push(XxHash3_64::oneshot(text.extract()?));
        }
        Ok(PyArray1::from_vec(texts.py(), hashes))
    }
}
