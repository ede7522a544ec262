//! A table's name and settings, as a save serialises them. These types mirror the public ones, so
//! that the public types can grow while these change only with a new version of the format.

use serde::{Deserialize, Serialize};

use crate::embedding::config::{EvictBy, Setup, TableConfig};
use crate::embedding::row::{Init, Method, Optimizer};
use crate::tensor::DType;

#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Settings {
    pub(crate) name: String,
    dim: usize,
    dtype: Element,
    #[serde(with = "InitSpelling")]
    init: Init,
    #[serde(with = "OptimizerSpelling")]
    optimizer: Optimizer,
    admit_after: u32,
    evict_idle: Option<u64>,
    max_rows: Option<usize>,
    #[serde(default, skip_serializing_if = "is_default", with = "EvictBySpelling")]
    evict_by: EvictBy,
    max_waiting: Option<usize>,
    #[serde(default, skip_serializing_if = "is_default")]
    frozen: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    borrows_optimizer: bool,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
enum Element {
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
    #[serde(rename = "adamw")]
    AdamW,
    Ftrl,
}

#[derive(Deserialize, Serialize)]
#[serde(remote = "EvictBy", rename_all = "snake_case")]
enum EvictBySpelling {
    Recency,
    Frequency,
}

#[derive(Deserialize, Serialize)]
#[serde(remote = "Optimizer", deny_unknown_fields)]
struct OptimizerSpelling {
    #[serde(with = "MethodSpelling")]
    method: Method,
    #[serde(rename = "rate")]
    learning_rate: f64,
    weight_decay: f64,
    max_gradient_norm: Option<f64>,
    epsilon: Option<f64>,
    betas: Option<[f64; 2]>,
    initial_accumulator: Option<f64>,
    #[serde(skip_serializing_if = "is_default")]
    momentum: Option<f64>,
    #[serde(skip_serializing_if = "is_default")]
    beta: Option<f64>,
    #[serde(skip_serializing_if = "is_default")]
    l1: Option<f64>,
    #[serde(skip_serializing_if = "is_default")]
    l2: Option<f64>,
    #[serde(default, skip_serializing_if = "is_default")]
    nesterov: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    dense_epsilon: bool,
}

impl Settings {
    pub(crate) fn of(name: &str, setup: &Setup) -> Self {
        let TableConfig {
            dim,
            init,
            optimizer,
            dtype,
            admit_after,
            evict_idle,
            max_rows,
            evict_by,
            max_waiting,
            frozen,
            borrows_optimizer,
        } = setup.config;
        let dtype = match dtype {
            DType::F16 => Element::F16,
            DType::BF16 => Element::BF16,
            _ => Element::F32,
        };
        Self {
            name: name.into(),
            dim,
            dtype,
            init,
            optimizer,
            admit_after,
            evict_idle,
            max_rows,
            evict_by,
            max_waiting,
            frozen,
            borrows_optimizer,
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
            evict_by,
            max_waiting,
            frozen,
            borrows_optimizer,
        } = *self;
        let dtype = match dtype {
            Element::F32 => DType::F32,
            Element::F16 => DType::F16,
            Element::BF16 => DType::BF16,
        };
        TableConfig {
            dim,
            init,
            optimizer,
            dtype,
            admit_after,
            evict_idle,
            max_rows,
            evict_by,
            max_waiting,
            frozen,
            borrows_optimizer,
        }
    }

    /// Whether rows that were saved under the `earlier` settings have the layout that these
    /// settings require.
    pub(crate) fn has_the_rows_of(&self, earlier: &Self) -> bool {
        let setups = Setup::new(self.config())
            .ok()
            .zip(Setup::new(earlier.config()).ok());
        setups.is_some_and(|(ours, earlier)| ours.has_the_rows_of(&earlier))
    }
}

/// Tells serde to leave out a member that has its default value. That keeps saves small, since each
/// one lists every table.
pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
