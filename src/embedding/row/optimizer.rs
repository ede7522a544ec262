//! The optimisers' settings.

use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Method {
    Sgd,
    Adagrad,
    RowwiseAdagrad,
    Adam,
}

/// How a step turns a row's summed gradient `g` into new weights `w`.
///
/// It runs only for the rows that have a gradient in that step. First `g` is scaled down to
/// [`max_gradient_norm`](Self::max_gradient_norm), and then [`weight_decay`](Self::weight_decay) is
/// added. [`add_table`](crate::embedding::EmbeddingStore::add_table) refuses a setting that is out of
/// range, or that the optimiser does not have.
///
/// ```
/// use tensorhold::embedding::Optimizer;
///
/// let optimizer = Optimizer::adam(1e-3).betas(0.9, 0.99).weight_decay(1e-4);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Optimizer {
    pub(crate) method: Method,
    pub(crate) rate: f64,
    pub(crate) weight_decay: f64,
    pub(crate) max_gradient_norm: Option<f64>,
    pub(crate) epsilon: Option<f64>,
    pub(crate) betas: Option<[f64; 2]>,
    pub(crate) initial_accumulator: Option<f64>,
}

impl Optimizer {
    fn new(method: Method, rate: f64) -> Self {
        Self {
            method,
            rate,
            weight_decay: 0.0,
            max_gradient_norm: None,
            epsilon: None,
            betas: None,
            initial_accumulator: None,
        }
    }

    /// `w -= rate·g`. It keeps no state.
    pub fn sgd(rate: impl Into<f64>) -> Self {
        Self::new(Method::Sgd, rate.into())
    }

    /// As in PyTorch: `s += g²; w -= rate·g / (√s + ε)`, with `ε` = 1e-10. It keeps a float for each
    /// weight.
    pub fn adagrad(rate: impl Into<f64>) -> Self {
        Self::new(Method::Adagrad, rate.into())
    }

    /// As in FBGEMM: `s += mean(g²); w -= rate·g / (√s + ε)`, with `ε` = 1e-8. It keeps one float for
    /// each row.
    pub fn rowwise_adagrad(rate: impl Into<f64>) -> Self {
        Self::new(Method::RowwiseAdagrad, rate.into())
    }

    /// As PyTorch's `SparseAdam`: `w -= rate·√(1-β₂ᵗ)/(1-β₁ᵗ)·m / (√v + ε)`, with `ε` = 1e-8. `t` counts
    /// the steps that had any gradient for the table. It keeps two floats for each weight.
    pub fn adam(rate: impl Into<f64>) -> Self {
        Self::new(Method::Adam, rate.into())
    }

    /// Adds `decay·w` to the gradient. The default is 0.
    pub fn weight_decay(mut self, decay: impl Into<f64>) -> Self {
        self.weight_decay = decay.into();
        self
    }

    /// Scales down a row's summed gradient if its Euclidean norm is above `norm`.
    pub fn max_gradient_norm(mut self, norm: impl Into<f64>) -> Self {
        self.max_gradient_norm = Some(norm.into());
        self
    }

    /// Sets `ε`, which is above 0. SGD has none.
    pub fn epsilon(mut self, epsilon: impl Into<f64>) -> Self {
        self.epsilon = Some(epsilon.into());
        self
    }

    /// Sets Adam's `β₁` and `β₂`, at least 0 and below 1. The defaults are 0.9 and 0.999.
    pub fn betas(mut self, first: impl Into<f64>, second: impl Into<f64>) -> Self {
        self.betas = Some([first.into(), second.into()]);
        self
    }

    /// Sets the `s` of a new row, for either Adagrad. The default is 0.
    pub fn initial_accumulator(mut self, value: impl Into<f64>) -> Self {
        self.initial_accumulator = Some(value.into());
        self
    }

    pub(crate) fn check(&self) -> Result<()> {
        let method = self.method;
        let adagrad = matches!(method, Method::Adagrad | Method::RowwiseAdagrad);
        let misplaced = [
            ("epsilon", self.epsilon.is_some() && method == Method::Sgd),
            ("betas", self.betas.is_some() && method != Method::Adam),
            (
                "initial_accumulator",
                self.initial_accumulator.is_some() && !adagrad,
            ),
        ];
        if let Some((setting, _)) = misplaced.iter().find(|(_, misplaced)| *misplaced) {
            return Err(Error::invalid(
                "optimiser",
                format!("{method:?} has no `{setting}`"),
            ));
        }

        check_rate(self.rate)?;
        check_at_least("weight decay", Some(self.weight_decay), 0.0)?;
        check_at_least(
            "limit on the gradient's norm",
            self.max_gradient_norm,
            f32::MIN_POSITIVE,
        )?;
        check_at_least("epsilon", self.epsilon, f32::MIN_POSITIVE)?;
        check_at_least("initial accumulator", self.initial_accumulator, 0.0)?;
        match self
            .betas
            .iter()
            .flatten()
            .find(|beta| !(0.0..1.0).contains(*beta))
        {
            Some(beta) => Err(Error::invalid(
                "beta",
                format!("{beta} is not at least 0 and below 1"),
            )),
            None => Ok(()),
        }
    }

    /// The floats of state for a row of `dim` weights.
    pub(crate) fn state_len(&self, dim: usize) -> usize {
        match self.method {
            Method::Sgd => 0,
            Method::RowwiseAdagrad => 1,
            Method::Adagrad => dim,
            Method::Adam => 2 * dim,
        }
    }

    /// What each of those starts as.
    pub(crate) fn initial_state(&self) -> f32 {
        self.initial_accumulator.unwrap_or(0.0) as f32
    }
}

pub(crate) fn check_rate(rate: f64) -> Result<()> {
    check_at_least("learning rate", Some(rate), 0.0)
}

/// The arithmetic is in `f32`, so the value must be in range there.
fn check_at_least(what: &'static str, value: Option<f64>, least: f32) -> Result<()> {
    match value.filter(|&value| !(least..=f32::MAX).contains(&(value as f32))) {
        Some(value) => {
            let bound = if least > 0.0 {
                "above 0"
            } else {
                "of at least 0"
            };
            Err(Error::invalid(
                what,
                format!("{value:?} is not a finite f32 {bound}"),
            ))
        }
        None => Ok(()),
    }
}
