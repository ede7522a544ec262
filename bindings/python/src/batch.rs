//! The ids and bags of one call, which are copied and checked once, and then used both to read rows
//! and to push gradients.

use std::sync::{Arc, Mutex, PoisonError};

use numpy::{
    PyArray1, PyReadonlyArray1, PyReadonlyArray2, PyReadonlyArrayDyn, PyUntypedArrayMethods,
};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tensorhold::embedding::{self, Bags, Plans, StoreSnapshot, StoreWriter};
use tensorhold::ndarray::{Array2, ArrayView1, ArrayViewMut2, Axis};

use crate::error::OrRaise;
use crate::lists::{IDS, Lists, OFFSETS, WEIGHTS, without_the_last};
use crate::memory;
use crate::table::Table;

/// The table of each feature, and how bags are pooled. Its methods build a [`Batch`] from each of
/// the input layouts.
#[pyclass(frozen, module = "tensorhold._native")]
pub(crate) struct Features {
    pub(crate) tables: Arc<[embedding::Table]>,
    is_mean: bool,
    /// An id that is left out of its bag.
    padding: Option<u64>,
}

#[pymethods]
impl Features {
    #[new]
    fn new(tables: Vec<PyRef<'_, Table>>, is_mean: bool, padding: Option<u64>) -> Self {
        let tables = tables.iter().map(|table| table.0.clone()).collect();
        Self {
            tables,
            is_mean,
            padding,
        }
    }

    /// Builds a batch for a plain lookup in a single table. `ids` may have any shape, and each id
    /// is a bag of its own.
    fn of_ids(&self, ids: PyReadonlyArrayDyn<'_, u64>) -> PyResult<Batch> {
        let ids = ids.as_slice()?;
        let batch = self.batch(Lists {
            ids: memory::copy(IDS, ids)?,
            starts: vec![0, ids.len()],
            bags: ids.len(),
            ..Lists::default()
        })?;
        let padding = self.padding.filter(|_| batch.lists.ids.len() < ids.len());
        Ok(Batch { padding, ..batch })
    }

    /// Builds a batch for a single table from the input of `torch.nn.EmbeddingBag`: a vector of ids
    /// with offsets, or a matrix of ids without.
    fn of_bags(
        &self,
        ids: PyReadonlyArrayDyn<'_, u64>,
        offsets: Option<Offsets<'_>>,
        weights: Option<Weights<'_>>,
        has_last_offset: bool,
    ) -> PyResult<Batch> {
        let offsets = match (ids.shape(), offsets) {
            (&[bags, len], None) => memory::collect(OFFSETS, (0..bags).map(|bag| bag * len))?,
            ([_], Some(offsets)) if has_last_offset => {
                without_the_last(copy_offsets(&offsets)?, ids.len())?
            }
            ([_], Some(offsets)) => copy_offsets(&offsets)?,
            (shape, offsets) => {
                return Err(wrong_shape(
                    "a matrix of ids without",
                    shape,
                    offsets.is_some(),
                ));
            }
        };
        let weights = weights
            .map(|weights| memory::copy(WEIGHTS, weights.as_slice()?))
            .transpose()?;
        let (ids, bags) = (memory::copy(IDS, ids.as_slice()?)?, offsets.len());
        self.batch(Lists {
            starts: vec![0, ids.len()],
            ids,
            bags,
            offsets: Some(offsets),
            weights,
            sources: None,
        })
    }

    /// Builds a batch for all features. `ids` is either a matrix with a column for each feature, or
    /// a vector with one feature after another. A vector needs the `offsets` of all bags and of the
    /// end.
    ///
    /// `picks` is given if the input's features are not exactly ours in order. It has the number of
    /// features in the input, and the position of each of ours among them.
    fn of_many(
        &self,
        ids: PyReadonlyArrayDyn<'_, u64>,
        offsets: Option<Offsets<'_>>,
        weights: Option<Weights<'_>>,
        picks: Option<(usize, Vec<usize>)>,
    ) -> PyResult<Batch> {
        let (count, weights) = (
            self.tables.len(),
            weights.as_ref().map(Weights::as_slice).transpose()?,
        );
        let lists = match (ids.shape(), offsets) {
            (&[bags, columns], None) if columns == count => {
                Lists::of_columns(ids.as_slice()?, weights, bags, columns)?
            }
            ([_], Some(offsets)) => {
                let (given, picks) = picks.unwrap_or_else(|| (count, (0..count).collect()));
                Lists::of_features(
                    ids.as_slice()?,
                    copy_offsets(&offsets)?,
                    weights,
                    given,
                    &picks,
                )?
            }
            (shape, offsets) => {
                return Err(wrong_shape(
                    &format!("a matrix of {count} columns, one for each feature, without"),
                    shape,
                    offsets.is_some(),
                ));
            }
        };
        self.batch(lists)
    }
}

type Offsets<'py> = PyReadonlyArrayDyn<'py, u64>;
/// Per-sample weights. The Python package has checked that there is one for each id.
type Weights<'py> = PyReadonlyArrayDyn<'py, f32>;

fn wrong_shape(matrix: &str, shape: &[usize], has_offsets: bool) -> PyErr {
    let (shape, given) = (
        format!("{shape:?}").replace('[', "(").replace(']', ")"),
        if has_offsets { "offsets" } else { "no offsets" },
    );
    PyValueError::new_err(format!(
        "bags are a vector of ids with offsets, or {matrix}; got the shape {shape} and {given}"
    ))
}

fn copy_offsets(offsets: &Offsets<'_>) -> PyResult<Vec<usize>> {
    let copy = memory::collect(
        OFFSETS,
        offsets.as_slice()?.iter().map(|&offset| offset as usize),
    )?;
    if offsets.ndim() != 1
        || copy.iter().fold(0, |bits, offset| bits | offset) > isize::MAX as usize
    {
        return Err(PyValueError::new_err(
            "offsets must be a vector with no negative number",
        ));
    }
    Ok(copy)
}

impl Features {
    /// Makes a batch of `lists`, with the padding id removed from every bag.
    fn batch(&self, mut lists: Lists) -> PyResult<Batch> {
        if let Some(padding) = self.padding.filter(|padding| lists.ids.contains(padding)) {
            // The weights of padding ids are ignored and may be invalid, so only the offsets are
            // checked before the padding is removed.
            let weights = lists.weights.take();
            (0..self.tables.len())
                .try_for_each(|feature| lists.bags(feature, false).map(drop))
                .or_raise()?;
            lists = Lists { weights, ..lists }.without(padding)?;
        }
        Ok(Batch {
            tables: self.tables.clone(),
            is_mean: self.is_mean,
            lists,
            padding: None,
            plans: Mutex::default(),
            rows: Mutex::default(),
        })
    }
}

/// The input of one call. It owns copies of the ids, offsets and weights, so no other thread can
/// change them after they have been checked.
#[pyclass(frozen, module = "tensorhold._native")]
pub(crate) struct Batch {
    tables: Arc<[embedding::Table]>,
    is_mean: bool,
    lists: Lists,
    /// The padding id, if this is a plain lookup that had it. Each empty bag then stands for that
    /// id, which reads as its row if it has one, and gets no gradient.
    padding: Option<u64>,
    /// Where the forward pass found the ids. They are kept here so that the backward pass need not
    /// search again.
    plans: Mutex<Plans>,
    /// Each feature's unpooled rows, if the read kept them for `weight_gradients`.
    rows: Mutex<Vec<Array2<f32>>>,
}

/// A snapshot or a writer.
#[derive(Clone, Copy)]
pub(crate) enum Reader<'a> {
    Snapshot(&'a StoreSnapshot),
    Writer(&'a StoreWriter),
}

impl Batch {
    /// Checks the bags, and calls `work` with each feature's table and bags.
    pub(crate) fn with_features<R>(
        &self,
        work: impl FnOnce(&[(&embedding::Table, &Bags<'_>)]) -> tensorhold::Result<R>,
    ) -> tensorhold::Result<R> {
        let bags = (0..self.tables.len()).map(|feature| self.lists.bags(feature, self.is_mean));
        let bags = bags.collect::<tensorhold::Result<Vec<_>>>()?;
        work(&Vec::from_iter(self.tables.iter().zip(&bags)))
    }

    /// Each feature's table and ids.
    fn ids(&self) -> impl Iterator<Item = (&embedding::Table, &[u64])> {
        self.tables.iter().zip(
            self.lists
                .starts
                .windows(2)
                .map(|span| &self.lists.ids[span[0]..span[1]]),
        )
    }

    /// The ids that a read needs, with their tables, including the padding id of a plain lookup.
    pub(crate) fn ids_to_fetch(&self) -> impl Iterator<Item = (&embedding::Table, &[u64])> {
        self.ids().chain(
            self.tables
                .first()
                .zip(self.padding.as_ref().map(std::slice::from_ref)),
        )
    }

    /// Writes the pooled rows to `out`. With `keeps_rows`, it also stores the unpooled rows for
    /// `weight_gradients`.
    pub(crate) fn read(
        &self,
        reader: Reader<'_>,
        mut out: ArrayViewMut2<'_, f32>,
        keeps_rows: bool,
    ) -> tensorhold::Result<()> {
        if keeps_rows {
            let rows = self.ids().map(|(table, ids)| match reader {
                Reader::Snapshot(snapshot) => snapshot.lookup(table, ids),
                Reader::Writer(writer) => writer.lookup(table, ids),
            });
            *self.rows.lock().unwrap_or_else(PoisonError::into_inner) =
                rows.collect::<tensorhold::Result<_>>()?;
        }
        self.with_features(|features| match reader {
            Reader::Snapshot(snapshot) => snapshot.pool_many_into(features, out.view_mut()),
            Reader::Writer(writer) => writer.pool_many_into(features, out.view_mut()),
        })?;
        if let Some(padding) = self.padding {
            let snapshot = match reader {
                Reader::Snapshot(snapshot) => snapshot,
                Reader::Writer(writer) => writer.snapshot(),
            };
            let row = snapshot.lookup(&self.tables[0], &[padding])?;
            let padded = (0..self.lists.bags).filter(|&bag| self.lists.span(0, bag).is_empty());
            padded.for_each(|bag| out.row_mut(bag).assign(&row.row(0)));
        }
        Ok(())
    }

    /// Stores `plans` in the batch, and returns the plans that it had.
    pub(crate) fn swap_plans(&self, plans: Plans) -> Plans {
        std::mem::replace(
            &mut self.plans.lock().unwrap_or_else(PoisonError::into_inner),
            plans,
        )
    }
}

#[pymethods]
impl Batch {
    /// The shape of the pooled result: the number of examples, and the total width of the tables.
    #[getter]
    fn shape(&self) -> (usize, usize) {
        (
            self.lists.bags,
            self.tables.iter().map(|table| table.dim()).sum(),
        )
    }

    /// Checks the bags now. Otherwise they are first checked by the read.
    fn check(&self) -> PyResult<()> {
        self.with_features(|_| Ok(())).or_raise()
    }

    /// Computes the gradients of the `count` per-sample weights, in the caller's order, from the
    /// `gradients` of the pooled rows. The read must have been made with `keeps_rows`.
    fn weight_gradients<'py>(
        &self,
        py: Python<'py>,
        gradients: PyReadonlyArray2<'_, f32>,
        count: usize,
    ) -> PyResult<Bound<'py, PyArray1<f32>>> {
        let (mut out, lists) = (
            memory::collect(WEIGHTS, (0..count).map(|_| 0.0))?,
            &self.lists,
        );
        let (gradients, mut column) = (gradients.as_array(), 0);
        for (feature, rows) in self
            .rows
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .iter()
            .enumerate()
        {
            for bag in 0..lists.bags {
                let (gradient, span): (ArrayView1<'_, f32>, _) = (
                    gradients
                        .row(bag)
                        .slice_axis_move(Axis(0), (column..column + rows.ncols()).into()),
                    lists.span(feature, bag),
                );
                for position in span {
                    out[lists.source(position)] +=
                        rows.row(position - lists.starts[feature]).dot(&gradient);
                }
            }
            column += rows.ncols();
        }
        Ok(PyArray1::from_vec(py, out))
    }
}

pub(crate) type Ids<'py> = PyReadonlyArray1<'py, u64>;
