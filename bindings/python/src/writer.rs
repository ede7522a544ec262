//! A writer, which Python threads may share.

use std::sync::{Mutex, PoisonError};

use numpy::{PyReadonlyArray2, PyReadwriteArray2};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use tensorhold::embedding::StoreWriter;

use crate::batch::{Batch, Ids, Reader};
use crate::error::OrRaise;
use crate::memory;
use crate::read::{Snapshot, view_mut};
use crate::table::Table;

/// A writer, or `None` once it has been committed or discarded. The lock is only taken while the
/// GIL is released.
#[pyclass(frozen, module = "tensorhold._native")]
pub(crate) struct Writer(Mutex<Option<StoreWriter>>);

impl From<StoreWriter> for Writer {
    fn from(writer: StoreWriter) -> Self {
        Self(Mutex::new(Some(writer)))
    }
}

fn closed() -> PyErr {
    PyRuntimeError::new_err("the writer has been committed or discarded; open another")
}

impl Writer {
    fn with<R>(&self, work: impl FnOnce(&mut StoreWriter) -> tensorhold::Result<R>) -> PyResult<R> {
        work(
            self.0
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .as_mut()
                .ok_or_else(closed)?,
        )
        .or_raise()
    }

    fn take(&self) -> Option<StoreWriter> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

#[pymethods]
impl Writer {
    fn read(
        &self,
        py: Python<'_>,
        batch: &Batch,
        mut out: PyReadwriteArray2<'_, f32>,
    ) -> PyResult<()> {
        let out = view_mut(&mut out)?;
        py.detach(|| self.with(|writer| batch.read(Reader::Writer(writer), out, false)))
    }

    fn snapshot(&self, py: Python<'_>) -> PyResult<Snapshot> {
        py.detach(|| self.with(|writer| Ok(Snapshot(writer.snapshot().clone()))))
    }

    fn push(
        &self,
        py: Python<'_>,
        batch: &Batch,
        gradients: PyReadonlyArray2<'_, f32>,
    ) -> PyResult<()> {
        let gradients = gradients.as_array();
        py.detach(|| {
            self.with(|writer| {
                batch.with_features(|features| writer.push_many(features, gradients))
            })
        })
    }

    fn assign(
        &self,
        py: Python<'_>,
        table: &Table,
        ids: Ids<'_>,
        rows: PyReadonlyArray2<'_, f32>,
        keep_state: bool,
    ) -> PyResult<()> {
        let (ids, rows) = (
            memory::copy("a copy of the ids", ids.as_slice()?)?,
            rows.as_array(),
        );
        let assign = if keep_state {
            StoreWriter::assign_keeping_state
        } else {
            StoreWriter::assign
        };
        py.detach(|| self.with(|writer| assign(writer, &table.0, &ids, rows)))
    }

    fn remove(&self, py: Python<'_>, table: &Table, ids: Ids<'_>) -> PyResult<()> {
        let ids = memory::copy("a copy of the ids", ids.as_slice()?)?;
        py.detach(|| self.with(|writer| writer.remove(&table.0, &ids)))
    }

    fn commit(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.take().ok_or_else(closed)?.commit().or_raise())
    }

    fn discard(&self, py: Python<'_>) {
        py.detach(|| drop(self.take()));
    }
}
