//! Hashes text to ids.

use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyFloat, PyString};
use twox_hash::XxHash3_64;

use crate::memory;

/// Hashes each `str` or `bytes` with XXH3-64. For any other value it calls `other`, which returns
/// an id or raises. The last answer is reused if the next such value is the same object, or if both
/// are NaN.
#[pyfunction]
pub(crate) fn hash_texts<'py>(
    texts: PyReadonlyArray1<'py, Py<PyAny>>,
    other: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyArray1<u64>>> {
    let (py, len) = (other.py(), texts.as_array().len());
    let is_nan = |value: &Bound<'_, PyAny>| {
        value
            .cast::<PyFloat>()
            .is_ok_and(|float| float.value().is_nan())
    };
    let (mut hashes, mut last) = (memory::with_capacity("the hashes", len)?, None);
    for position in 0..len {
        // Calling `other` may let another thread change the array, so we borrow the array anew for
        // each value.
        let value = texts.as_slice()?[position].bind(py).clone();
        hashes.push(if let Ok(text) = value.cast::<PyString>() {
            XxHash3_64::oneshot(text.to_str()?.as_bytes())
        } else if let Ok(bytes) = value.cast::<PyBytes>() {
            XxHash3_64::oneshot(bytes.as_bytes())
        } else {
            match &last {
                Some((seen, id)) if value.is(seen) || (is_nan(&value) && is_nan(seen)) => *id,
                _ => {
                    last.insert((value.clone(), other.call1((value,))?.extract()?))
                        .1
                }
            }
        });
    }
    Ok(PyArray1::from_vec(py, hashes))
}
