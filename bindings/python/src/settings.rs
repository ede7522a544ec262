//! A table's settings, which pass between Python and Rust as a dictionary with the Python package's
//! names.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tensorhold::embedding::{
    DType, EvictBy, Init, Method, Metric, Optimizer, Precision, TableConfig,
};

/// A [`TableConfig`] in the form of that dictionary.
#[derive(FromPyObject, IntoPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct Settings {
    dim: usize,
    dtype: String,
    /// The kind of initialiser, and its two parameters.
    init: (String, f32, f32),
    optimizer: Rule,
    borrows_optimizer: bool,
    admit_after: u32,
    evict_idle: Option<u64>,
    max_rows: Option<usize>,
    evict_by: String,
    max_waiting: Option<usize>,
    frozen: bool,
}

/// An optimiser's settings. The dictionary omits the settings that this kind of optimiser lacks,
/// and may omit those that have their default values.
#[derive(FromPyObject, IntoPyObject)]
#[pyo3(from_item_all)]
struct Rule {
    method: String,
    lr: f64,
    weight_decay: f64,
    max_grad_norm: Option<f64>,
    #[pyo3(default)]
    eps: Option<f64>,
    #[pyo3(default)]
    betas: Option<(f64, f64)>,
    #[pyo3(default)]
    initial_accumulator_value: Option<f64>,
    #[pyo3(default)]
    momentum: Option<f64>,
    #[pyo3(default)]
    beta: Option<f64>,
    #[pyo3(default)]
    l1: Option<f64>,
    #[pyo3(default)]
    l2: Option<f64>,
    #[pyo3(default)]
    nesterov: bool,
    #[pyo3(default)]
    dense_eps: bool,
}

/// The allowed values of one setting: the start of the error message for an unknown name, and each
/// name with its value.
pub(crate) struct Choice<T: 'static>(&'static str, &'static [(&'static str, T)]);

const DTYPES: Choice<DType> = Choice(
    "a table stores float32, float16 or bfloat16",
    &[
        ("float32", DType::F32),
        ("float16", DType::F16),
        ("bfloat16", DType::BF16),
    ],
);

pub(crate) const PRECISIONS: Choice<Precision> = Choice(
    "`dtype` is float32, float16, bfloat16, int8 or int4",
    &[
        ("float32", Precision::F32),
        ("float16", Precision::F16),
        ("bfloat16", Precision::BF16),
        ("int8", Precision::Int8),
        ("int4", Precision::Int4),
    ],
);

pub(crate) const METRICS: Choice<Metric> = Choice(
    "`metric` is dot or cosine",
    &[("dot", Metric::Dot), ("cosine", Metric::Cosine)],
);

const POLICIES: Choice<EvictBy> = Choice(
    "`evict_by` is recency or frequency",
    &[
        ("recency", EvictBy::Recency),
        ("frequency", EvictBy::Frequency),
    ],
);

const METHODS: Choice<Method> = Choice(
    "the optimisers are SGD, two Adagrads, Adam, AdamW and Ftrl",
    &[
        ("sgd", Method::Sgd),
        ("adagrad", Method::Adagrad),
        ("rowwise_adagrad", Method::RowwiseAdagrad),
        ("adam", Method::Adam),
        ("adamw", Method::AdamW),
        ("ftrl", Method::Ftrl),
    ],
);

impl<T: Copy + PartialEq> Choice<T> {
    pub(crate) fn value(&self, name: &str) -> PyResult<T> {
        let found = self.1.iter().find(|&&(ours, _)| ours == name);
        found
            .map(|&(_, value)| value)
            .ok_or_else(|| PyValueError::new_err(format!("{}, not {name}", self.0)))
    }

    fn name(&self, value: T) -> String {
        let found = self.1.iter().find(|&&(_, ours)| ours == value);
        found.expect("the package is built with its crate").0.into()
    }
}

impl Settings {
    pub(crate) fn config(&self) -> PyResult<TableConfig> {
        let mut config = TableConfig::new(self.dim)
            .dtype(DTYPES.value(&self.dtype)?)
            .optimizer(self.optimizer.optimizer()?)
            .admit_after(self.admit_after)
            .evict_by(POLICIES.value(&self.evict_by)?)
            .frozen(self.frozen)
            .init(match (&*self.init.0, self.init.1, self.init.2) {
                ("uniform", low, high) => Init::Uniform(low, high),
                ("normal", mean, deviation) => Init::Normal(mean, deviation),
                _ => Init::Zeros,
            });
        config.borrows_optimizer = self.borrows_optimizer;
        config.evict_idle = self.evict_idle;
        config.max_rows = self.max_rows;
        config.max_waiting = self.max_waiting;
        Ok(config)
    }
}

impl From<TableConfig> for Settings {
    fn from(config: TableConfig) -> Self {
        Self {
            dim: config.dim,
            dtype: DTYPES.name(config.dtype),
            init: match config.init {
                Init::Uniform(low, high) => ("uniform".into(), low, high),
                Init::Normal(mean, deviation) => ("normal".into(), mean, deviation),
                _ => ("zeros".into(), 0.0, 0.0),
            },
            optimizer: config.optimizer.into(),
            borrows_optimizer: config.borrows_optimizer,
            admit_after: config.admit_after,
            evict_idle: config.evict_idle,
            max_rows: config.max_rows,
            evict_by: POLICIES.name(config.evict_by),
            max_waiting: config.max_waiting,
            frozen: config.frozen,
        }
    }
}

impl Rule {
    fn optimizer(&self) -> PyResult<Optimizer> {
        let mut optimizer = Optimizer::sgd(self.lr)
            .weight_decay(self.weight_decay)
            .nesterov(self.nesterov)
            .dense_epsilon(self.dense_eps);
        optimizer.method = METHODS.value(&self.method)?;
        optimizer.max_gradient_norm = self.max_grad_norm;
        optimizer.epsilon = self.eps;
        optimizer.betas = self.betas.map(Into::into);
        optimizer.initial_accumulator = self.initial_accumulator_value;
        optimizer.momentum = self.momentum;
        (optimizer.beta, optimizer.l1, optimizer.l2) = (self.beta, self.l1, self.l2);
        Ok(optimizer)
    }
}

impl From<Optimizer> for Rule {
    fn from(optimizer: Optimizer) -> Self {
        Self {
            method: METHODS.name(optimizer.method),
            lr: optimizer.learning_rate,
            weight_decay: optimizer.weight_decay,
            max_grad_norm: optimizer.max_gradient_norm,
            eps: optimizer.epsilon,
            betas: optimizer.betas.map(Into::into),
            initial_accumulator_value: optimizer.initial_accumulator,
            momentum: optimizer.momentum,
            beta: optimizer.beta,
            l1: optimizer.l1,
            l2: optimizer.l2,
            nesterov: optimizer.nesterov,
            dense_eps: optimizer.dense_epsilon,
        }
    }
}
