//! The optimisers' settings.

use crate::error::{Error, Result};

/// Which update rule an [`Optimizer`] follows. Each rule is described at the constructor with the
/// same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Method {
    /// [`Optimizer::sgd`].
    Sgd,
    /// [`Optimizer::adagrad`].
    Adagrad,
    /// [`Optimizer::rowwise_adagrad`].
    RowwiseAdagrad,
    /// [`Optimizer::adam`].
    Adam,
    /// [`Optimizer::adamw`].
    AdamW,
    /// [`Optimizer::ftrl`].
    Ftrl,
}

/// How a step turns a row's summed gradient `g` into new weights `w`.
///
/// It runs only for the rows that have a gradient in that step. First `g` is scaled down to
/// [`max_gradient_norm`](Self::max_gradient_norm()), and then
/// [`weight_decay`](Self::weight_decay()) is added.
/// [`add_table`](crate::embedding::EmbeddingStore::add_table) refuses a setting that is out of
/// range, or that the optimiser does not have.
///
/// ```
/// use tensorhold::embedding::Optimizer;
///
/// let optimizer = Optimizer::adam(1e-3).betas(0.9, 0.99).weight_decay(1e-4);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
#[non_exhaustive]
pub struct Optimizer {
    /// The update rule.
    pub method: Method,
    /// The initial learning rate.
    pub learning_rate: f64,
    /// See [`weight_decay()`](Self::weight_decay()).
    pub weight_decay: f64,
    /// See [`max_gradient_norm()`](Self::max_gradient_norm()).
    pub max_gradient_norm: Option<f64>,
    /// See [`epsilon()`](Self::epsilon()). In this and the following optional fields, `None` means
    /// the default.
    pub epsilon: Option<f64>,
    /// See [`betas()`](Self::betas()).
    pub betas: Option<[f64; 2]>,
    /// See [`initial_accumulator()`](Self::initial_accumulator()).
    pub initial_accumulator: Option<f64>,
    /// See [`momentum()`](Self::momentum()).
    pub momentum: Option<f64>,
    /// See [`beta()`](Self::beta()).
    pub beta: Option<f64>,
    /// See [`l1()`](Self::l1()).
    pub l1: Option<f64>,
    /// See [`l2()`](Self::l2()).
    pub l2: Option<f64>,
    /// See [`nesterov()`](Self::nesterov()).
    pub nesterov: bool,
    /// See [`dense_epsilon()`](Self::dense_epsilon()).
    pub dense_epsilon: bool,
}

impl Optimizer {
    fn new(method: Method, rate: f64) -> Self {
        Self {
            method,
            learning_rate: rate,
            weight_decay: 0.0,
            max_gradient_norm: None,
            epsilon: None,
            betas: None,
            initial_accumulator: None,
            momentum: None,
            beta: None,
            l1: None,
            l2: None,
            nesterov: false,
            dense_epsilon: false,
        }
    }

    /// `w -= rate·g`. It keeps no state, unless it has [`momentum`](Self::momentum()).
    pub fn sgd(rate: impl Into<f64>) -> Self {
        Self::new(Method::Sgd, rate.into())
    }

    /// As in PyTorch: `s += g²; w -= rate·g / (√s + ε)`, with `ε` = 1e-10. It keeps a float for
    /// each weight.
    pub fn adagrad(rate: impl Into<f64>) -> Self {
        Self::new(Method::Adagrad, rate.into())
    }

    /// As in FBGEMM: `s += mean(g²); w -= rate·g / (√s + ε)`, with `ε` = 1e-8. It keeps one float
    /// for each row.
    pub fn rowwise_adagrad(rate: impl Into<f64>) -> Self {
        Self::new(Method::RowwiseAdagrad, rate.into())
    }

    /// As PyTorch's `SparseAdam`: `w -= rate·√(1-β₂ᵗ)/(1-β₁ᵗ)·m / (√v + ε)`, with `ε` = 1e-8. `t`
    /// counts the steps that had any gradient for the table. It keeps two floats for each weight.
    pub fn adam(rate: impl Into<f64>) -> Self {
        Self::new(Method::Adam, rate.into())
    }

    /// As PyTorch's `AdamW`: `w *= 1 - rate·decay`, and then Adam's update with a [dense
    /// `ε`](Self::dense_epsilon()). The decay is 0.01 unless you [set](Self::weight_decay()) it. It
    /// keeps two floats for each weight.
    pub fn adamw(rate: impl Into<f64>) -> Self {
        Self::new(Method::AdamW, rate.into()).weight_decay(0.01)
    }

    /// FTRL-Proximal, as in McMahan and others, "Ad Click Prediction: a View from the Trenches"
    /// (2013), with `rate` as their `α`. Its [`l1`](Self::l1()) penalty drives weights to exactly
    /// zero. It keeps two floats for each weight.
    ///
    /// The paper's weights start at zero. Here a row that is initialised or assigned to other
    /// values goes on training from those values.
    pub fn ftrl(rate: impl Into<f64>) -> Self {
        Self::new(Method::Ftrl, rate.into())
    }

    /// Adds `decay·w` to the gradient. The default is 0. [AdamW](Self::adamw) instead applies the
    /// decay directly to the weights, with a default of 0.01.
    pub fn weight_decay(mut self, decay: impl Into<f64>) -> Self {
        self.weight_decay = decay.into();
        self
    }

    /// Scales down a row's summed gradient if its Euclidean norm is above `norm`.
    pub fn max_gradient_norm(mut self, norm: impl Into<f64>) -> Self {
        self.max_gradient_norm = Some(norm.into());
        self
    }

    /// Sets `ε`, which must be above 0. SGD and FTRL have no `ε`.
    pub fn epsilon(mut self, epsilon: impl Into<f64>) -> Self {
        self.epsilon = Some(epsilon.into());
        self
    }

    /// Sets `β₁` and `β₂` for Adam or AdamW. Each must be at least 0 and below 1. The defaults are
    /// 0.9 and 0.999.
    pub fn betas(mut self, first: impl Into<f64>, second: impl Into<f64>) -> Self {
        self.betas = Some([first.into(), second.into()]);
        self
    }

    /// Sets the accumulator `s` of a new row, for Adagrad or row-wise Adagrad. The default is 0.
    pub fn initial_accumulator(mut self, value: impl Into<f64>) -> Self {
        self.initial_accumulator = Some(value.into());
        self
    }

    /// Gives SGD momentum, as in PyTorch: `b = momentum·b + g; w -= rate·b`. It then keeps a float
    /// for each weight.
    pub fn momentum(mut self, momentum: impl Into<f64>) -> Self {
        self.momentum = Some(momentum.into());
        self
    }

    /// Makes SGD use Nesterov [momentum](Self::momentum()): `w -= rate·(g + momentum·b)`.
    pub fn nesterov(mut self, nesterov: bool) -> Self {
        self.nesterov = nesterov;
        self
    }

    /// Makes [Adam](Self::adam) add `ε` after it has corrected the bias of `√v`, as
    /// `torch.optim.Adam` does.
    pub fn dense_epsilon(mut self, dense: bool) -> Self {
        self.dense_epsilon = dense;
        self
    }

    /// Sets FTRL's `β`, which keeps a weight's first rates from being too high. The default is 1.
    pub fn beta(mut self, beta: impl Into<f64>) -> Self {
        self.beta = Some(beta.into());
        self
    }

    /// Sets the strength of FTRL's L1 penalty. The default is 0.
    pub fn l1(mut self, strength: impl Into<f64>) -> Self {
        self.l1 = Some(strength.into());
        self
    }

    /// Sets the strength of FTRL's L2 penalty. The default is 0.
    pub fn l2(mut self, strength: impl Into<f64>) -> Self {
        self.l2 = Some(strength.into());
        self
    }

    /// Returns the same optimiser, with the default filled in for each unset setting of its method.
    pub(crate) fn in_full(mut self) -> Self {
        match self.method {
            Method::Sgd => self.momentum = self.momentum.or(Some(0.0)),
            Method::Adagrad | Method::RowwiseAdagrad => {
                let epsilon = if self.method == Method::Adagrad {
                    1e-10
                } else {
                    1e-8
                };
                self.epsilon = self.epsilon.or(Some(epsilon));
                self.initial_accumulator = self.initial_accumulator.or(Some(0.0));
            }
            Method::Adam | Method::AdamW => {
                self.epsilon = self.epsilon.or(Some(1e-8));
                self.betas = self.betas.or(Some([0.9, 0.999]));
            }
            Method::Ftrl => {
                self.beta = self.beta.or(Some(1.0));
                (self.l1, self.l2) = (self.l1.or(Some(0.0)), self.l2.or(Some(0.0)));
            }
        }
        self
    }

    /// Checks that each setting is in range, and is one that the method has.
    pub(crate) fn check(&self) -> Result<()> {
        let method = self.method;
        let has = Self::new(method, 0.0).in_full();
        let misplaced = [
            ("epsilon", self.epsilon.is_some() && has.epsilon.is_none()),
            ("betas", self.betas.is_some() && has.betas.is_none()),
            (
                "initial_accumulator",
                self.initial_accumulator.is_some() && has.initial_accumulator.is_none(),
            ),
            (
                "momentum",
                self.momentum.is_some() && has.momentum.is_none(),
            ),
            ("nesterov", self.nesterov && has.momentum.is_none()),
            (
                "dense_epsilon",
                self.dense_epsilon && method != Method::Adam,
            ),
            ("beta", self.beta.is_some() && has.beta.is_none()),
            ("l1", self.l1.is_some() && has.l1.is_none()),
            ("l2", self.l2.is_some() && has.l2.is_none()),
        ];
        if let Some((setting, _)) = misplaced.iter().find(|(_, misplaced)| *misplaced) {
            return Err(Error::invalid(
                "optimiser",
                format!("{method:?} has no `{setting}`"),
            ));
        }

        if self.nesterov && !self.has_momentum() {
            return Err(Error::invalid(
                "optimiser",
                "`nesterov` needs a `momentum` above 0",
            ));
        }

        check_rate(self.learning_rate)?;
        check_at_least("momentum", self.momentum, 0.0)?;
        check_at_least("beta", self.beta, 0.0)?;
        check_at_least("L1 penalty", self.l1, 0.0)?;
        check_at_least("L2 penalty", self.l2, 0.0)?;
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

    pub(super) fn has_momentum(&self) -> bool {
        self.momentum.is_some_and(|momentum| momentum > 0.0)
    }

    /// The number of floats of optimiser state for a row of `dim` weights.
    pub(crate) fn state_len(&self, dim: usize) -> usize {
        match self.method {
            Method::Sgd => dim * usize::from(self.has_momentum()),
            Method::RowwiseAdagrad => 1,
            Method::Adagrad => dim,
            Method::Adam | Method::AdamW | Method::Ftrl => 2 * dim,
        }
    }

    /// The initial value of every float of a row's optimiser state.
    pub(crate) fn initial_state(&self) -> f32 {
        self.initial_accumulator.unwrap_or(0.0) as f32
    }
}

pub(crate) fn check_rate(rate: f64) -> Result<()> {
    check_at_least("learning rate", Some(rate), 0.0)
}

/// Checks that `value` is finite and at least `least` once converted to `f32`, the type that the
/// optimisers compute in.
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
