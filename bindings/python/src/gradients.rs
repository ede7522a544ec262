//! The gradients from PyTorch modules, which their parameters hold until an optimiser's step.

use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;
use tensorhold::embedding::{self, GradientSums};

use crate::error::OrRaise;
use crate::memory;

/// The gradients from one backward pass, in the form that a step takes.
#[pyclass(frozen, module = "tensorhold._native")]
pub(crate) struct Gradients(pub(crate) embedding::Gradients);

/// Extracts the Rust value from each [`Gradients`] in a Python list.
pub(crate) fn unwrap_all(list: &Bound<'_, PyAny>) -> PyResult<Vec<embedding::Gradients>> {
    let each = list
        .try_iter()?
        .map(|item| Ok(item?.cast::<Gradients>()?.get().0.clone()));
    each.collect()
}

/// The distinct ids of some summed gradients. Python holds the sums themselves, as an array.
#[pyclass(frozen, module = "tensorhold._native")]
pub(crate) struct Sums(pub(crate) GradientSums);

#[pymethods]
impl Sums {
    /// The ids of the first table.
    fn ids<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArray1<u64>>> {
        let ids = self.0.ids().next().map_or(&[][..], |(_, ids)| ids);
        Ok(PyArray1::from_vec(
            py,
            memory::copy("a copy of the ids", ids)?,
        ))
    }

    /// Makes gradients that give these ids `values` in place of their original sums.
    fn with_values(
        &self,
        py: Python<'_>,
        values: PyReadonlyArray1<'_, f32>,
    ) -> PyResult<Gradients> {
        let values = values.as_slice()?;
        py.detach(|| self.0.with_values(values).map(Gradients))
            .or_raise()
    }
}
