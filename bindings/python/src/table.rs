//! A handle on a table.

use pyo3::prelude::*;
use tensorhold::embedding;

#[pyclass(frozen, module = "tensorhold._native")]
pub(crate) struct Table(pub(crate) embedding::Table);

#[pymethods]
impl Table {
    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    #[getter]
    fn dim(&self) -> usize {
        self.0.dim()
    }
}
