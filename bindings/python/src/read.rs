//! Snapshots, and the arrays that they and writers read into.

use std::collections::BTreeMap;
use std::path::PathBuf;

use numpy::{PyArray1, PyReadonlyArray2, PyReadwriteArray2, PyUntypedArrayMethods};
use pyo3::prelude::*;
use tensorhold::embedding::StoreSnapshot;
use tensorhold::ndarray::ArrayViewMut2;
use tensorhold::{Error, TensorId};

use crate::batch::{Batch, Ids, Reader};
use crate::error::OrRaise;
use crate::settings::{METRICS, PRECISIONS, Settings};
use crate::table::Table;
use crate::{dense, memory};

/// Borrows a contiguous NumPy matrix as a mutable `ndarray` view.
pub(crate) fn view_mut<'a>(
    array: &'a mut PyReadwriteArray2<'_, f32>,
) -> PyResult<ArrayViewMut2<'a, f32>> {
    let shape = (array.shape()[0], array.shape()[1]);
    ArrayViewMut2::from_shape(shape, array.as_slice_mut()?)
        .map_err(Error::from)
        .or_raise()
}

/// Identifies a snapshot's dense weights without keeping them alive. Two snapshots that share their
/// dense tensors have equal ids.
#[pyclass(frozen, eq, module = "tensorhold._native")]
#[derive(PartialEq)]
pub(crate) struct DenseId(Vec<TensorId>);

#[pyclass(frozen, module = "tensorhold._native")]
pub(crate) struct Snapshot(pub(crate) StoreSnapshot);

#[pymethods]
impl Snapshot {
    fn step(&self) -> u64 {
        self.0.step()
    }

    #[pyo3(signature = (batch, out, keeps_rows = false))]
    fn read(
        &self,
        py: Python<'_>,
        batch: &Batch,
        mut out: PyReadwriteArray2<'_, f32>,
        keeps_rows: bool,
    ) -> PyResult<()> {
        let out = view_mut(&mut out)?;
        py.detach(|| batch.read(Reader::Snapshot(&self.0), out, keeps_rows))
            .or_raise()
    }

    fn contains<'py>(
        &self,
        py: Python<'py>,
        table: &Table,
        ids: Ids<'_>,
    ) -> PyResult<Bound<'py, PyArray1<bool>>> {
        let ids = memory::copy("a copy of the ids", ids.as_slice()?)?;
        let found = py.detach(|| self.0.found(&table.0, &ids)).or_raise()?;
        Ok(PyArray1::from_vec(py, found))
    }

    fn ids<'py>(&self, py: Python<'py>, table: &Table) -> PyResult<Bound<'py, PyArray1<u64>>> {
        Ok(PyArray1::from_vec(
            py,
            py.detach(|| self.0.ids(&table.0)).or_raise()?,
        ))
    }

    fn rank_of<'py>(&self, py: Python<'py>, ids: Ids<'_>) -> PyResult<Bound<'py, PyArray1<i64>>> {
        let ranks = ids.as_slice()?.iter().map(|&id| self.0.rank_of(id) as i64);
        let ranks = memory::collect("the result of `rank_of`", ranks)?;
        Ok(PyArray1::from_vec(py, ranks))
    }

    fn config(&self, table: &Table) -> PyResult<Settings> {
        self.0.config(&table.0).map(Settings::from).or_raise()
    }

    fn stats(&self, table: &Table) -> [usize; 4] {
        let stats = self.0.stats(&table.0);
        [stats.rows, stats.waiting, stats.retained, stats.bytes]
    }

    /// Writes each query's results at the start of its row of `ids` and `scores`, and returns the
    /// number of results for each query. `exclude` has the excluded ids of all queries in one
    /// array, and the position where each query's ids end.
    fn top_k(
        &self,
        table: &Table,
        queries: PyReadonlyArray2<'_, f32>,
        metric: &str,
        exclude: (Ids<'_>, Vec<usize>),
        mut ids: PyReadwriteArray2<'_, u64>,
        mut scores: PyReadwriteArray2<'_, f32>,
    ) -> PyResult<Vec<usize>> {
        let (py, metric, k) = (queries.py(), METRICS.value(metric)?, ids.shape()[1]);
        let (queries, excluded, ends) = (queries.as_array(), exclude.0.as_slice()?, &exclude.1);
        let span =
            |query: usize| query.checked_sub(1).map_or(0, |before| ends[before])..ends[query];
        let exclude = memory::collect(
            "the exclusions",
            (0..ends.len()).map(|query| &excluded[span(query)]),
        )?;
        let top = py
            .detach(|| self.0.top_k(&table.0, queries, k, metric, &exclude))
            .or_raise()?;
        let rows = ids
            .as_slice_mut()?
            .chunks_mut(k)
            .zip(scores.as_slice_mut()?.chunks_mut(k));
        for ((ids, scores), best) in rows.zip(top.iter()) {
            ids[..best.0.len()].copy_from_slice(best.0);
            scores[..best.1.len()].copy_from_slice(best.1);
        }
        memory::collect(
            "the results of `top_k`",
            top.iter().map(|(ids, _)| ids.len()),
        )
    }

    fn changes<'py>(
        &self,
        py: Python<'py>,
        table: &Table,
        since: &Self,
    ) -> PyResult<[Bound<'py, PyArray1<u64>>; 2]> {
        let changes = py
            .detach(|| self.0.changes(&table.0, &since.0))
            .or_raise()?;
        Ok([changes.changed, changes.removed].map(|ids| PyArray1::from_vec(py, ids)))
    }

    fn export_to(&self, py: Python<'_>, table: &Table, path: PathBuf, dtype: &str) -> PyResult<()> {
        let precision = PRECISIONS.value(dtype)?;
        py.detach(|| self.0.export_as(&table.0, path, precision))
            .or_raise()
    }

    fn tables(&self) -> Vec<Table> {
        self.0.tables().cloned().map(Table).collect()
    }

    fn dense<'py>(&self, py: Python<'py>) -> PyResult<Option<Vec<dense::Outgoing<'py>>>> {
        let convert = |dense: &tensorhold::Snapshot| {
            dense
                .iter()
                .map(|(name, tensor)| dense::to_python(py, name, tensor))
                .collect()
        };
        self.0.dense().map(convert).transpose()
    }

    fn dense_id(&self) -> DenseId {
        let tensors = self.0.dense().into_iter().flat_map(|dense| dense.iter());
        DenseId(tensors.map(|(_, tensor)| tensor.id()).collect())
    }

    fn metadata(&self) -> &BTreeMap<String, String> {
        self.0.metadata()
    }
}
