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
use crate::memory;
use crate::store::Table;

pub(crate) type Ids<'py> = PyReadonlyArray1<'py, u64>;

/// The offsets, whether to take means, and the weights.
#[derive(FromPyObject)]
pub(crate) struct Pooling<'py>(
    PyReadonlyArray1<'py, usize>,
    bool,
    Option<PyReadonlyArray1<'py, f32>>,
);

/// A copy of a call's ids, and of its bags if it has any. No other thread can change it.
pub(crate) struct Batch {
    pub(crate) ids: Vec<u64>,
    offsets: Option<Vec<usize>>,
    mean: bool,
    weights: Option<Vec<f32>>,
}

pub(crate) fn copy_ids(ids: &Ids<'_>) -> PyResult<Vec<u64>> {
    memory::copy("a copy of the ids", ids.as_slice()?)
}

impl Batch {
    pub(crate) fn copy(ids: &Ids<'_>, pooling: Option<Pooling<'_>>) -> PyResult<Self> {
        let mut batch = Self {
            ids: copy_ids(ids)?,
            offsets: None,
            mean: false,
            weights: None,
        };
        if let Some(Pooling(offsets, mean, weights)) = pooling {
            batch.offsets = Some(memory::copy("a copy of the offsets", offsets.as_slice()?)?);
            batch.mean = mean;
            if let Some(weights) = weights {
                batch.weights = Some(memory::copy("a copy of the weights", weights.as_slice()?)?);
            }
        }
        Ok(batch)
    }

    /// Checks the bags, if it has any.
    pub(crate) fn bags(&self) -> tensorhold::Result<Option<Bags<'_>>> {
        (self.offsets.as_deref())
            .map(|offsets| self.bags_in(0..self.ids.len(), offsets))
            .transpose()
    }

    /// The ids at these `positions`, in bags whose `offsets` count from the first of them.
    fn bags_in<'a>(
        &'a self,
        positions: Range<usize>,
        offsets: &'a [usize],
    ) -> tensorhold::Result<Bags<'a>> {
        let bags = Bags::new(&self.ids[positions.clone()], offsets)?;
        let bags = if self.mean { bags.mean() } else { bags };
        (self.weights.as_ref()).map_or(Ok(bags), |weights| bags.weighted(&weights[positions]))
    }

    /// Runs `work` on some of the bags, all of which have been checked.
    pub(crate) fn with_part<R>(
        &self,
        bags: Range<usize>,
        work: impl FnOnce(&Bags<'_>) -> tensorhold::Result<R>,
    ) -> tensorhold::Result<R> {
        let all = self.offsets.as_deref().unwrap_or_default();
        let [start, end] =
            [bags.start, bags.end].map(|bag| all.get(bag).copied().unwrap_or(self.ids.len()));
        let offsets = all[bags].iter().map(|offset| offset - start);
        let offsets = memory::collect("a thread's offsets", offsets).map_err(Error::other)?;
        work(&self.bags_in(start..end, &offsets)?)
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
        let (batch, out) = (Batch::copy(&ids, pooling)?, view_mut(&mut out)?);
        let read = || match batch.bags()? {
            Some(bags) => self.0.pool_into(&table.0, &bags, out),
            None => self.0.lookup_into(&table.0, &batch.ids, out),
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
        let found = ids.iter().map(|&id| self.0.contains(&table.0, id));
        let found = py.detach(|| memory::collect("the result of `contains`", found))?;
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
