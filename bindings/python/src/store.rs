//! The store and its tables.

use std::path::PathBuf;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tensorhold::embedding::{self, DType, EmbeddingStore, Init, Optimizer, TableConfig};

use crate::dense::Dense;
use crate::error::OrRaise;
use crate::ranks::Ranks;
use crate::read::{Ids, Snapshot};
use crate::threads::on_pool;
use crate::writer::Writer;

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

#[pyclass(frozen, module = "tensorhold._native")]
pub(crate) struct Store(EmbeddingStore);

#[pymethods]
impl Store {
    #[new]
    fn new(seed: u64, ranks: Option<Ranks>) -> PyResult<Self> {
        let store = ranks.map_or_else(
            || Ok(EmbeddingStore::new(seed)),
            |ranks| EmbeddingStore::sharded(seed, &ranks),
        );
        store.map(Self).or_raise()
    }

    #[staticmethod]
    fn restore(
        py: Python<'_>,
        path: PathBuf,
        step: Option<u64>,
        ranks: Option<Ranks>,
    ) -> PyResult<Self> {
        let restore = || match (ranks, step) {
            (Some(mut ranks), _) => EmbeddingStore::restore_across(&mut ranks, path, step),
            (None, Some(step)) => EmbeddingStore::restore_step(path, step),
            (None, None) => EmbeddingStore::restore(path),
        };
        on_pool(py, || restore().map(Self).or_raise())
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
        let report = on_pool(py, || step().or_raise())?;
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
