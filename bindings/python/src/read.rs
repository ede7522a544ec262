//! Snapshots, and the arrays that they and writers read into.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;

use numpy::{PyArray1, PyReadonlyArray1, PyReadwriteArray2, PyUntypedArrayMethods};
use pyo3::prelude::*;
use tensorhold::Error;
use tensorhold::embedding::{Bags, StoreSnapshot};
use tensorhold::ndarray::ArrayViewMut2;

use crate::dense;
use crate::error::OrRaise;
use crate::store::Table;

pub(crate) type Ids<'py> = PyReadonlyArray1<'py, u64>;

/// The offsets, whether to take means, and the weights.
#[derive(FromPyObject)]
pub(crate) struct Pooling<'py>(
    PyReadonlyArray1<'py, usize>,
    bool,
    Option<PyReadonlyArray1<'py, f32>>,
);

/// The same, for use without the GIL.
#[derive(Clone, Copy)]
pub(crate) struct Bagging<'a> {
    pub(crate) offsets: &'a [usize],
    mean: bool,
    weights: Option<&'a [f32]>,
}

impl Pooling<'_> {
    pub(crate) fn borrow(&self) -> PyResult<Bagging<'_>> {
        let weights = self
            .2
            .as_ref()
            .map(|weights| weights.as_slice())
            .transpose()?;
        Ok(Bagging {
            offsets: self.0.as_slice()?,
            mean: self.1,
            weights,
        })
    }
}

impl<'a> Bagging<'a> {
    pub(crate) fn of(self, ids: &'a [u64]) -> tensorhold::Result<Bags<'a>> {
        let bags = Bags::new(ids, self.offsets)?;
        let bags = if self.mean { bags.mean() } else { bags };
        self.weights
            .map_or(Ok(bags), |weights| bags.weighted(weights))
    }

    /// Runs `work` on some of the bags, all of which have been checked.
    pub(crate) fn with_part<R>(
        self,
        ids: &[u64],
        bags: Range<usize>,
        work: impl FnOnce(&Bags<'_>) -> tensorhold::Result<R>,
    ) -> tensorhold::Result<R> {
        let [start, end] =
            [bags.start, bags.end].map(|bag| self.offsets.get(bag).copied().unwrap_or(ids.len()));
        let offsets = Vec::from_iter(self.offsets[bags].iter().map(|offset| offset - start));
        let (offsets, weights) = (
            &offsets[..],
            self.weights.map(|weights| &weights[start..end]),
        );
        work(
            &Bagging {
                offsets,
                weights,
                mean: self.mean,
            }
            .of(&ids[start..end])?,
        )
    }
}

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
        table: &Table,
        ids: Ids<'_>,
        pooling: Option<Pooling<'_>>,
        mut out: PyReadwriteArray2<'_, f32>,
    ) -> PyResult<()> {
        let (ids, bagging, out) = (
            ids.as_slice()?,
            pooling.as_ref().map(Pooling::borrow).transpose()?,
            view_mut(&mut out)?,
        );
        let read = || match bagging {
            Some(bagging) => self.0.pool_into(&table.0, &bagging.of(ids)?, out),
            None => self.0.lookup_into(&table.0, ids, out),
        };
        py.detach(read).or_raise()
    }

    fn contains<'py>(
        &self,
        py: Python<'py>,
        table: &Table,
        ids: Ids<'_>,
    ) -> PyResult<Bound<'py, PyArray1<bool>>> {
        let ids = ids.as_slice()?;
        Ok(PyArray1::from_vec(
            py,
            py.detach(|| {
                ids.iter()
                    .map(|&id| self.0.contains(&table.0, id))
                    .collect()
            }),
        ))
    }

    fn ids<'py>(&self, py: Python<'py>, table: &Table) -> PyResult<Bound<'py, PyArray1<u64>>> {
        Ok(PyArray1::from_vec(
            py,
            py.detach(|| self.0.ids(&table.0)).or_raise()?,
        ))
    }

    fn rank_of<'py>(&self, py: Python<'py>, ids: Ids<'_>) -> PyResult<Bound<'py, PyArray1<i64>>> {
        Ok(PyArray1::from_iter(
            py,
            ids.as_slice()?.iter().map(|&id| self.0.rank_of(id) as i64),
        ))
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
