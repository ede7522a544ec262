//! Fallible allocation for vectors whose size depends on the user's input, so that running out of
//! memory raises `MemoryError` instead of aborting.

use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;

/// An empty vector with room for `len` items. `what` names them in the error.
pub(crate) fn with_capacity<T>(what: &str, len: usize) -> PyResult<Vec<T>> {
    let mut vector = Vec::new();
    vector.try_reserve_exact(len).map_err(|_| {
        let bytes = len.saturating_mul(size_of::<T>());
        PyMemoryError::new_err(format!("cannot allocate {bytes} bytes for {what}"))
    })?;
    Ok(vector)
}

pub(crate) fn collect<T>(what: &str, items: impl ExactSizeIterator<Item = T>) -> PyResult<Vec<T>> {
    let mut vector = with_capacity(what, items.len())?;
    vector.extend(items);
    Ok(vector)
}

pub(crate) fn copy<T: Copy>(what: &str, items: &[T]) -> PyResult<Vec<T>> {
    let mut vector = with_capacity(what, items.len())?;
    vector.extend_from_slice(items);
    Ok(vector)
}
