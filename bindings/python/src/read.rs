//! Snapshots, and the arrays that they and writers read into.

use std::collections::BTreeMap;
use std::path::PathBuf;

use numpy::{PyArray1, PyReadwriteArray2, PyUntypedArrayMethods};
use pyo3::prelude::*;
use tensorhold::Error;
use tensorhold::embedding::StoreSnapshot;
use tensorhold::ndarray::ArrayViewMut2;

use crate::batch::{Batch, Ids, Reader};
use crate::error::OrRaise;
use crate::settings::Settings;
use crate::table::Table;
use crate::{dense, memory};

pub(crate) fn view_mut<'a>(
    array: &'a mut PyReadwriteArray2<'_, f32>,
) -> PyResult<ArrayViewMut2<'a, f32>> {
    let shape = (array.shape()[0], array.shape()[1]);
    ArrayViewMut2::from_shape(shape, array.as_slice_mut()?)
        .map_err(Error::from)
        .or_raise()
}

#[pyclass(frozen, module = "tensorhold._native")]
pub(crate) struct Snapshot(pub(crate) StoreSnapshot);

#[pymethods]
impl Snapshot {
    fn step(&self) -> u64 {
        self.0.step()
    }

    fn read(
        &self,
        py: Python<'_>,
        batch: &Batch,
        mut out: PyReadwriteArray2<'_, f32>,
    ) -> PyResult<()> {
        let out = view_mut(&mut out)?;
        py.detach(|| batch.read(Reader::Snapshot(&self.0), out, false))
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

    fn export_to(&self, py: Python<'_>, table: &Table, path: PathBuf) -> PyResult<()> {
        py.detach(|| self.0.export_to(&table.0, path)).or_raise()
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

    fn metadata(&self) -> &BTreeMap<String, String> {
        self.0.metadata()
    }
}
