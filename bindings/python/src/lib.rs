//! The store, for the Python package around this module.
//!
//! That package converts what users pass, and has the documentation. Here arrays are contiguous and have their
//! exact types, and everything that can take long runs without the GIL.

mod dense;
mod error;
mod ranks;
mod read;
mod saves;
mod store;
mod threads;
mod writer;

use pyo3::prelude::*;

#[pymodule(gil_used = true)]
mod _native {
    use numpy::PyArray1;
    use pyo3::prelude::*;
    use twox_hash::XxHash3_64;

    #[pymodule_export]
    use crate::{
        dense::Dense,
        ranks::fail,
        read::Snapshot,
        saves::{Folder, Follower},
        store::{Store, Table},
        threads::{get_num_threads, set_num_threads},
        writer::Writer,
    };

    #[pyfunction]
    fn hash_texts<'py>(
        py: Python<'py>,
        texts: Vec<pyo3::pybacked::PyBackedBytes>,
    ) -> Bound<'py, PyArray1<u64>> {
        PyArray1::from_iter(py, texts.iter().map(|text| XxHash3_64::oneshot(text)))
    }
}
