//! A transport that calls back into Python.

use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;
use tensorhold::Error;
use tensorhold::embedding::{Transport, fail_across};

use crate::error::OrRaise;
use crate::memory;

#[derive(FromPyObject)]
pub(crate) struct Ranks {
    rank: usize,
    size: usize,
    /// Takes and gives a list of arrays of bytes.
    #[pyo3(attribute("_all_to_all"))]
    all_to_all: Py<PyAny>,
}

impl Transport for Ranks {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_to_all(&mut self, outgoing: Vec<Vec<u8>>) -> tensorhold::Result<Vec<Vec<u8>>> {
        let exchange = |py: Python<'_>| -> PyResult<_> {
            let outgoing = Vec::from_iter(
                outgoing
                    .into_iter()
                    .map(|bytes| PyArray1::from_vec(py, bytes)),
            );
            let incoming: Vec<PyReadonlyArray1<'_, u8>> =
                self.all_to_all.bind(py).call1((outgoing,))?.extract()?;
            incoming
                .iter()
                .map(|bytes| memory::copy("another rank's message", bytes.as_slice()?))
                .collect()
        };
        Python::attach(exchange).map_err(Error::other)
    }
}

#[pyfunction]
pub(crate) fn fail(py: Python<'_>, mut ranks: Ranks, reason: &str) -> PyResult<()> {
    Err(py.detach(|| fail_across(&mut ranks, reason))).or_raise()
}
