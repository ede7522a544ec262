//! The store and its tables.

use std::path::PathBuf;

use numpy::{PyReadonlyArray2, PyReadwriteArray2};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tensorhold::embedding::{
    DType, EmbeddingStore, Init, Optimizer, Plans, TableConfig, Transport,
};

use crate::batch::{Batch, Features, Ids, Reader};
use crate::dense::Dense;
use crate::error::OrRaise;
use crate::ranks::Ranks;
use crate::read::{Snapshot, view_mut};
use crate::table::Table;
use crate::threads::{CallerAndPool, on_pool};
use crate::writer::Writer;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Settings {
    dim: usize,
    dtype: String,
    init: (String, f32, f32),
    method: String,
    lr: f64,
    weight_decay: f64,
    max_grad_norm: Option<f64>,
    eps: Option<f64>,
    betas: Option<[f64; 2]>,
    initial_accumulator_value: Option<f64>,
    admit_after: u32,
    evict_idle: Option<u64>,
    max_rows: Option<usize>,
    max_waiting: Option<usize>,
}

/// Applies a builder's method if it has a value.
fn with<B, V>(builder: B, value: Option<V>, set: impl FnOnce(B, V) -> B) -> B {
    match value {
        Some(value) => set(builder, value),
        None => builder,
    }
}

impl Settings {
    fn config(&self) -> PyResult<TableConfig> {
        let unknown = |what, name| Err(PyValueError::new_err(format!("{what}, not {name}")));
        let dtype = match &*self.dtype {
            "float32" => DType::F32,
            "float16" => DType::F16,
            "bfloat16" => DType::BF16,
            other => return unknown("a table stores float32, float16 or bfloat16", other),
        };
        let init = match (&*self.init.0, self.init.1, self.init.2) {
            ("uniform", low, high) => Init::Uniform(low, high),
            ("normal", mean, deviation) => Init::Normal(mean, deviation),
            ("zeros", ..) => Init::Zeros,
            (other, ..) => return unknown("rows start as zeros, uniform or normal", other),
        };
        let optimizer = match &*self.method {
            "sgd" => Optimizer::sgd(self.lr),
            "adagrad" => Optimizer::adagrad(self.lr),
            "rowwise_adagrad" => Optimizer::rowwise_adagrad(self.lr),
            "adam" => Optimizer::adam(self.lr),
            other => return unknown("the optimisers are SGD, two Adagrads and Adam", other),
        };
        let optimizer = with(
            optimizer.weight_decay(self.weight_decay),
            self.eps,
            Optimizer::epsilon,
        );
        let optimizer = with(optimizer, self.max_grad_norm, Optimizer::max_gradient_norm);
        let optimizer = with(
            optimizer,
            self.initial_accumulator_value,
            Optimizer::initial_accumulator,
        );
        let optimizer = with(optimizer, self.betas, |optimizer, [first, second]| {
            optimizer.betas(first, second)
        });

        let config = TableConfig::new(self.dim)
            .dtype(dtype)
            .init(init)
            .optimizer(optimizer);
        let config = with(
            config.admit_after(self.admit_after),
            self.evict_idle,
            TableConfig::evict_idle,
        );
        let config = with(config, self.max_rows, TableConfig::max_rows);
        Ok(with(config, self.max_waiting, TableConfig::max_waiting))
    }
}

/// A store, and the key of its modules' writers, which is its rank.
#[pyclass(frozen, module = "tensorhold._native")]
pub(crate) struct Store(EmbeddingStore, u64);

fn key_of(ranks: Option<&Ranks>) -> u64 {
    ranks.map_or(0, |ranks| ranks.rank() as u64)
}

#[pymethods]
impl Store {
    #[new]
    fn new(py: Python<'_>, seed: u64, ranks: Option<Ranks>) -> PyResult<Self> {
        let key = key_of(ranks.as_ref());
        let store = ranks.map_or_else(
            || Ok(EmbeddingStore::new(seed)),
            |ranks| EmbeddingStore::sharded(seed, &ranks),
        );
        Ok(Self(
            store.or_raise()?.with_threads(CallerAndPool::new(py)),
            key,
        ))
    }

    #[staticmethod]
    fn restore(
        py: Python<'_>,
        path: PathBuf,
        step: Option<u64>,
        ranks: Option<Ranks>,
    ) -> PyResult<Self> {
        let key = key_of(ranks.as_ref());
        let restore = || match (ranks, step) {
            (Some(mut ranks), _) => EmbeddingStore::restore_across(&mut ranks, path, step),
            (None, Some(step)) => EmbeddingStore::restore_step(path, step),
            (None, None) => EmbeddingStore::restore(path),
        };
        Ok(Self(
            on_pool(py, || restore().or_raise())?.with_threads(CallerAndPool::new(py)),
            key,
        ))
    }

    /// The package has copied the ids, so that a failure to copy them reaches all ranks.
    fn fetch(
        &self,
        py: Python<'_>,
        mut ranks: Ranks,
        ids: Vec<(PyRef<'_, Table>, Ids<'_>)>,
    ) -> PyResult<Snapshot> {
        let ids = ids
            .iter()
            .map(|(table, ids)| Ok((&table.0, ids.as_slice()?)));
        let ids = ids.collect::<PyResult<Vec<_>>>()?;
        py.detach(|| self.0.fetch_across(&mut ranks, ids).map(Snapshot))
            .or_raise()
    }

    /// A module's forward pass. In `training` it reads as a writer does, and leaves its plans in the batch.
    fn forward(
        &self,
        py: Python<'_>,
        batch: &Batch,
        mut out: PyReadwriteArray2<'_, f32>,
        training: bool,
        keeps_rows: bool,
        ranks: Option<Ranks>,
    ) -> PyResult<()> {
        let out = view_mut(&mut out)?;
        let read = || {
            ranks
                .map(|mut ranks| self.0.fetch_across(&mut ranks, batch.ids()))
                .transpose()?;
            if !training {
                return batch.read(Reader::Snapshot(&self.0.snapshot()), out, keeps_rows);
            }
            let writer = self.0.writer(self.1);
            batch.read(Reader::Writer(&writer), out, keeps_rows)?;
            batch.swap_plans(writer.into_plans());
            Ok(())
        };
        py.detach(read).or_raise()
    }

    /// Its backward pass, which gives a writer that has the `gradients`.
    fn backward(
        &self,
        py: Python<'_>,
        batch: &Batch,
        gradients: PyReadonlyArray2<'_, f32>,
    ) -> PyResult<Writer> {
        let gradients = gradients.as_array();
        let push = || {
            let mut writer = self
                .0
                .writer(self.1)
                .with_plans(batch.swap_plans(Plans::default()));
            batch
                .with_features(|features| writer.push_many(features, gradients))
                .map(|()| writer.into())
        };
        py.detach(push).or_raise()
    }

    fn add_table(&self, name: &str, settings: Settings) -> PyResult<Table> {
        self.0
            .add_table(name, settings.config()?)
            .map(Table)
            .or_raise()
    }

    fn table(&self, name: &str) -> PyResult<Table> {
        self.0.table(name).map(Table).or_raise()
    }

    fn learning_rate(&self, table: &Table) -> PyResult<f64> {
        self.0.learning_rate(&table.0).or_raise()
    }

    fn set_learning_rate(&self, table: &Table, rate: f64) -> PyResult<()> {
        self.0.set_learning_rate(&table.0, rate).or_raise()
    }

    /// Sets the rate of each of the features' tables, where it differs.
    fn set_learning_rates(&self, features: &Features, rates: Vec<f64>) -> PyResult<()> {
        for (table, rate) in features.tables.iter().zip(rates) {
            if self.0.learning_rate(table).or_raise()? != rate {
                self.0.set_learning_rate(table, rate).or_raise()?;
            }
        }
        Ok(())
    }

    fn writer(&self, key: u64) -> Writer {
        self.0.writer(key).into()
    }

    fn snapshot(&self) -> Snapshot {
        Snapshot(self.0.snapshot())
    }

    fn step(
        &self,
        py: Python<'_>,
        dense: Option<PyRef<'_, Dense>>,
        ranks: Option<Ranks>,
    ) -> PyResult<(u64, [usize; 7])> {
        let dense = dense.map(|dense| dense.0.clone());
        let step = || match (ranks, dense) {
            (Some(mut ranks), dense) => self.0.step_across(&mut ranks, dense),
            (None, Some(dense)) => self.0.step_with(dense),
            (None, None) => self.0.step(),
        };
        let report = py.detach(step).or_raise()?;
        Ok((
            report.step,
            [
                report.commits,
                report.updated,
                report.admitted,
                report.assigned,
                report.removed,
                report.evicted,
                report.dropped,
            ],
        ))
    }

    fn discard_pending(&self) {
        self.0.discard_pending();
    }

    fn discard_gradients(&self) {
        self.0.discard_gradients();
    }
}
