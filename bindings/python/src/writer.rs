//! A writer, which Python threads may share.

use std::sync::{Mutex, PoisonError};

use numpy::{PyReadonlyArray2, PyReadwriteArray2, PyUntypedArrayMethods};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::PyList;
use rayon::prelude::*;
use tensorhold::Error;
use tensorhold::embedding::StoreWriter;
use tensorhold::ndarray::{ArrayView2, ArrayViewMut2, Axis};

use crate::error::OrRaise;
use crate::read::{Batch, Ids, Pooling, copy_ids, view_mut};
use crate::store::Table;
use crate::threads;

/// A read of this many ids is shared among the pool's threads.
const PARALLEL_IDS: usize = 8192;

/// Empty once it has been committed or discarded. The lock is taken without the GIL.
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

fn view<'a>(array: &'a PyReadonlyArray2<'_, f32>) -> PyResult<ArrayView2<'a, f32>> {
    ArrayView2::from_shape((array.shape()[0], array.shape()[1]), array.as_slice()?)
        .map_err(Error::from)
        .or_raise()
}

/// Reads in so many `parts`, each with whole rows of `out`, so their number changes no bit.
fn read(
    writer: &StoreWriter,
    table: &Table,
    batch: &Batch,
    mut out: ArrayViewMut2<'_, f32>,
    parts: usize,
) -> tensorhold::Result<()> {
    let (ids, bags) = (&batch.ids, batch.bags()?);
    let rows = bags.map_or(ids.len(), |bags| bags.len());
    if parts == 1 || rows != out.nrows() {
        return match bags {
            Some(bags) => writer.pool_into(&table.0, &bags, out),
            None => writer.lookup_into(&table.0, ids, out),
        };
    }
    let share = rows.div_ceil(parts).max(1);
    let parts = Vec::from_iter(out.axis_chunks_iter_mut(Axis(0), share));
    parts
        .into_par_iter()
        .enumerate()
        .try_for_each(|(part, out)| {
            let rows = part * share..part * share + out.nrows();
            match bags {
                Some(_) => batch.with_part(rows, |bags| writer.pool_into(&table.0, bags, out)),
                None => writer.lookup_into(&table.0, &ids[rows], out),
            }
        })
}

#[pymethods]
impl Writer {
    fn read(
        &self,
        py: Python<'_>,
        table: &Table,
        ids: Ids<'_>,
        pooling: Option<Pooling<'_>>,
        mut out: PyReadwriteArray2<'_, f32>,
    ) -> PyResult<()> {
        let (batch, out) = (Batch::copy(&ids, pooling)?, view_mut(&mut out)?);
        if batch.ids.len() < PARALLEL_IDS {
            return py.detach(|| self.with(|writer| read(writer, table, &batch, out, 1)));
        }
        // The lock is not taken on the pool, whose thread could meanwhile run another caller's job and take it again.
        let pool = threads::pool(py)?;
        let parts = 4 * pool.current_num_threads();
        py.detach(|| self.with(|writer| pool.install(|| read(writer, table, &batch, out, parts))))
    }

    fn push(
        &self,
        py: Python<'_>,
        table: &Table,
        ids: Ids<'_>,
        pooling: Option<Pooling<'_>>,
        gradients: PyReadonlyArray2<'_, f32>,
    ) -> PyResult<()> {
        let (batch, gradients) = (Batch::copy(&ids, pooling)?, view(&gradients)?);
        let push = |writer: &mut StoreWriter| match batch.bags()? {
            Some(bags) => writer.push_pooled(&table.0, &bags, gradients),
            None => writer.push(&table.0, &batch.ids, gradients),
        };
        py.detach(|| self.with(push))
    }

    fn assign(
        &self,
        py: Python<'_>,
        table: &Table,
        ids: Ids<'_>,
        rows: PyReadonlyArray2<'_, f32>,
    ) -> PyResult<()> {
        let (ids, rows) = (copy_ids(&ids)?, view(&rows)?);
        py.detach(|| self.with(|writer| writer.assign(&table.0, &ids, rows)))
    }

    fn remove(&self, py: Python<'_>, table: &Table, ids: Ids<'_>) -> PyResult<()> {
        let ids = copy_ids(&ids)?;
        py.detach(|| self.with(|writer| writer.remove(&table.0, &ids)))
    }

    fn commit(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.take().ok_or_else(closed)?.commit().or_raise())
    }

    fn discard(&self, py: Python<'_>) {
        py.detach(|| drop(self.take()));
    }
}

/// Empties a list of writers and commits them. Python raises `KeyboardInterrupt` only between its own
/// instructions, so each writer is then either still in the list or committed.
#[pyfunction]
pub(crate) fn commit_all(writers: &Bound<'_, PyList>) -> PyResult<()> {
    let taken: Vec<Bound<'_, Writer>> = writers.extract()?;
    writers.del_slice(0, taken.len())?;
    let taken = Vec::from_iter(taken.iter().map(Bound::get));
    let mut open = taken.into_iter().filter_map(Writer::take);
    writers
        .py()
        .detach(|| open.try_for_each(StoreWriter::commit))
        .or_raise()
}
