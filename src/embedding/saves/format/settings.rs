//! A table's name and settings, as a save spells them. The public types may grow, and these may not
//! without a new version of the format.

use serde::{Deserialize, Serialize};

use crate::embedding::config::TableConfig;
use crate::embedding::row::{Init, Method, Optimizer, Precision};
use crate::embedding::state::TableState;
use crate::tensor::DType;

#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Settings {
    pub(crate) name: String,
    dim: usize,
    #[serde(with = "PrecisionSpelling")]
    dtype: Precision,
    #[serde(with = "InitSpelling")]
    init: Init,
    #[serde(with = "OptimizerSpelling")]
    optimizer: Optimizer,
    admit_after: u32,
    evict_idle: Option<u64>,
    max_rows: Option<usize>,
    max_waiting: Option<usize>,
}

#[derive(Deserialize, Serialize)]
#[serde(remote = "Precision")]
enum PrecisionSpelling {
    F32,
    F16,
    BF16,
}

#[derive(Deserialize, Serialize)]
#[serde(remote = "Init", rename_all = "snake_case")]
enum InitSpelling {
    Zeros,
    Uniform(f32, f32),
    Normal(f32, f32),
}

#[derive(Deserialize, Serialize)]
#[serde(remote = "Method", rename_all = "snake_case")]
enum MethodSpelling {
    Sgd,
    Adagrad,
    RowwiseAdagrad,
    Adam,
}

#[derive(Deserialize, Serialize)]
#[serde(remote = "Optimizer", deny_unknown_fields)]
struct OptimizerSpelling {
    #[serde(with = "MethodSpelling")]
    method: Method,
    rate: f64,
    weight_decay: f64,
    max_gradient_norm: Option<f64>,
    epsilon: Option<f64>,
    betas: Option<[f64; 2]>,
    initial_accumulator: Option<f64>,
}

impl Settings {
    pub(crate) fn of(state: &TableState) -> Self {
        let TableConfig {
            dim,
            init,
            optimizer,
            dtype: _,
            admit_after,
            evict_idle,
            max_rows,
            max_waiting,
        } = state.storage.config;
        let (name, dtype) = (state.table.name().into(), state.storage.format.precision);
        Self {
            name,
            dim,
            dtype,
            init,
            optimizer,
            admit_after,
            evict_idle,
            max_rows,
            max_waiting,
        }
    }

    pub(crate) fn config(&self) -> TableConfig {
        let Self {
            name: _,
            dim,
            dtype,
            init,
            optimizer,
            admit_after,
            evict_idle,
            max_rows,
            max_waiting,
        } = *self;
        let dtype = dtype_of(dtype);
        TableConfig {
            dim,
            init,
            optimizer,
            dtype,
            admit_after,
            evict_idle,
            max_rows,
            max_waiting,
        }
    }

    /// Whether rows that were saved under `earlier` settings are laid out as these call for.
    pub(crate) fn has_the_rows_of(&self, earlier: &Self) -> bool {
        let layout = |of: &Self| (of.dim, of.dtype, of.optimizer.method);
        layout(self) == layout(earlier)
    }

    /// For a table that only holds weights: it has no optimiser's state, and evicts nothing.
    pub(crate) fn config_for_serving(&self) -> TableConfig {
        TableConfig::new(self.dim).dtype(dtype_of(self.dtype))
    }
}

fn dtype_of(precision: Precision) -> DType {
    match precision {
        Precision::F32 => DType::F32,
        Precision::F16 => DType::F16,
        Precision::BF16 => DType::BF16,
    }
}
