//! The optimisers' arithmetic. Each uses the same order of operations as the PyTorch or FBGEMM
//! optimiser that it is named after.

use pulp::Simd;

use super::ftrl::Ftrl;
use super::optimizer::{Method, Optimizer};
use crate::rows::kernel::{norm, zip};
use crate::rows::vector::{FiniteCheck, for_each_vector};

/// An optimiser, with its constants for one step.
pub(crate) struct Update {
    method: Method,
    /// The learning rate. For Adam and AdamW it includes the bias correction.
    rate: f32,
    weight_decay: f32,
    max_gradient_norm: Option<f64>,
    epsilon: f32,
    /// One minus each of Adam's betas.
    forgetting: [f32; 2],
    /// The factor that AdamW's weight decay multiplies each weight by.
    retention: f32,
    /// SGD's momentum, if it has any, and whether that is Nesterov momentum.
    momentum: Option<(f32, bool)>,
    ftrl: Ftrl,
}

impl Update {
    /// Computes the constants for the `count`th step that has a gradient for the table.
    pub(crate) fn new(optimizer: &Optimizer, mut rate: f64, count: u64) -> Self {
        let optimizer = optimizer.in_full();
        let (method, betas) = (optimizer.method, optimizer.betas.unwrap_or_default());
        let [mut epsilon, momentum, beta, l1, l2] = [
            optimizer.epsilon,
            optimizer.momentum,
            optimizer.beta,
            optimizer.l1,
            optimizer.l2,
        ]
        .map(Option::unwrap_or_default);
        let (weight_decay, retention) = match method {
            Method::AdamW => (0.0, 1.0 - rate * optimizer.weight_decay),
            _ => (optimizer.weight_decay, 1.0),
        };
        if optimizer.betas.is_some() {
            let [first, second] = betas.map(|beta| 1.0 - libm::pow(beta, count as f64));
            rate = rate * second.sqrt() / first;
            if method == Method::AdamW || optimizer.dense_epsilon {
                epsilon = (epsilon * second.sqrt()).max(f32::MIN_POSITIVE.into());
            }
        }
        Self {
            method,
            rate: rate as f32,
            weight_decay: weight_decay as f32,
            max_gradient_norm: optimizer.max_gradient_norm,
            epsilon: epsilon as f32,
            forgetting: betas.map(|beta| (1.0 - beta) as f32),
            retention: retention as f32,
            momentum: optimizer
                .has_momentum()
                .then_some((momentum as f32, optimizer.nesterov)),
            ftrl: Ftrl {
                alpha: rate as f32,
                damping: (beta + rate * l2) as f32,
                l1: l1 as f32,
            },
        }
    }

    /// Whether [`condition`](Self::condition) does anything.
    #[inline(always)]
    pub(crate) fn conditions(&self) -> bool {
        self.max_gradient_norm.is_some() || self.weight_decay != 0.0
    }

    /// Clips the norm of a row's summed `gradient`, and then adds the weight decay of its
    /// `weights`.
    #[inline(always)]
    pub(crate) fn condition(&self, gradient: &mut [f32], weights: &[f32]) {
        if let Some(limit) = self.max_gradient_norm
            && let norm = norm(gradient)
            && norm > limit
        {
            let scale = limit / norm;
            gradient
                .iter_mut()
                .for_each(|g| *g = (f64::from(*g) * scale) as f32);
        }
        if self.weight_decay != 0.0 {
            zip(gradient, weights, |g, w| g + self.weight_decay * w);
        }
    }

    #[inline(always)]
    pub(crate) fn is_rowwise(&self) -> bool {
        self.method == Method::RowwiseAdagrad
    }

    /// Returns the learning rate of each row in a block. For row-wise Adagrad, `squares` has the
    /// sum of each row's squared gradients, and this first adds their mean to the row's
    /// accumulator. Rows come in blocks so that their divisions and square roots are vectorised
    /// together.
    #[inline(always)]
    pub(crate) fn rates<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        dim: usize,
        squares: &[f32; ROWS],
        accumulators: &mut [f32; ROWS],
        check: &mut FiniteCheck<S>,
    ) -> [f32; ROWS] {
        let mut rates = [self.rate; ROWS];
        if self.is_rowwise() {
            let [rate, epsilon, dim] = [
                simd.splat_f32s(self.rate),
                simd.splat_f32s(self.epsilon),
                simd.splat_f32s(dim as f32),
            ];
            for_each_vector(
                simd,
                ROWS,
                #[inline(always)]
                |at| {
                    let sums =
                        simd.add_f32s(at.load(accumulators), simd.div_f32s(at.load(squares), dim));
                    at.store(accumulators, check.see(sums));
                    at.store(
                        &mut rates,
                        simd.div_f32s(rate, simd.add_f32s(simd.sqrt_f32s(sums), epsilon)),
                    );
                },
            );
        }
        rates
    }

    /// Applies a `gradient` to one row, at the row's `rate`. `old` and `new` each have the row's
    /// weights and any per-weight optimiser state. `check` records whether the results are finite.
    #[inline(always)]
    pub(crate) fn apply<S: Simd>(
        &self,
        simd: S,
        rate: f32,
        gradient: &[f32],
        old: (&[f32], &[f32]),
        new: (&mut [f32], &mut [f32]),
        check: &mut FiniteCheck<S>,
    ) {
        let ((weights, state), (new_weights, new_state), dim) = (old, new, gradient.len());
        let (weights, new_weights) = (&weights[..dim], &mut new_weights[..dim]);
        let (rate, epsilon) = (simd.splat_f32s(rate), simd.splat_f32s(self.epsilon));
        macro_rules! descend {
            (|$at:ident, $g:ident| $direction:expr) => {
                descend!(|$at, $g| $direction, from $at.load(weights))
            };
            (|$at:ident, $g:ident| $direction:expr, from $start:expr) => {
                for_each_vector(
                    simd,
                    dim,
                    #[inline(always)]
                    |$at| {
                        let $g = $at.load(gradient);
                        let step = simd.mul_f32s(rate, $direction);
                        $at.store(new_weights, check.see(simd.sub_f32s($start, step)));
                    },
                )
            };
        }
        match (self.method, self.momentum) {
            (Method::Sgd | Method::RowwiseAdagrad, None) => descend!(|at, g| g),
            (_, Some((momentum, is_nesterov))) => {
                let momentum = simd.splat_f32s(momentum);
                descend!(|at, g| {
                    let b = simd.add_f32s(simd.mul_f32s(momentum, at.load(state)), g);
                    at.store(new_state, check.see(b));
                    if is_nesterov {
                        simd.add_f32s(g, simd.mul_f32s(momentum, b))
                    } else {
                        b
                    }
                })
            }
            (Method::Adagrad, _) => descend!(|at, g| {
                let s = simd.add_f32s(at.load(state), simd.mul_f32s(g, g));
                at.store(new_state, check.see(s));
                simd.div_f32s(g, simd.add_f32s(simd.sqrt_f32s(s), epsilon))
            }),
            (Method::Ftrl, _) => {
                let ((pulls, squares), (new_pulls, new_squares)) =
                    (state.split_at(dim), new_state.split_at_mut(dim));
                let (squares, new_squares) = (&squares[..dim], &mut new_squares[..dim]);
                for i in 0..dim {
                    [new_weights[i], new_pulls[i], new_squares[i]] = self
                        .ftrl
                        .apply(gradient[i], [weights[i], pulls[i], squares[i]]);
                }
                for_each_vector(
                    simd,
                    dim,
                    #[inline(always)]
                    |at| {
                        _ = (
                            check.see(at.load(new_weights)),
                            check.see(at.load(new_squares)),
                        )
                    },
                );
            }
            (Method::Adam | Method::AdamW, _) => {
                let retention = simd.splat_f32s(self.retention);
                let [first, second] = [
                    simd.splat_f32s(self.forgetting[0]),
                    simd.splat_f32s(self.forgetting[1]),
                ];
                let ((means, squares), (new_means, new_squares)) =
                    (state.split_at(dim), new_state.split_at_mut(dim));
                descend!(|at, g| {
                    let (m, v) = (at.load(means), at.load(squares));
                    let m = simd.add_f32s(m, simd.mul_f32s(simd.sub_f32s(g, m), first));
                    let v = simd.add_f32s(
                        v,
                        simd.mul_f32s(simd.sub_f32s(simd.mul_f32s(g, g), v), second),
                    );
                    at.store(new_means, check.see(m));
                    at.store(new_squares, check.see(v));
                    simd.div_f32s(m, simd.add_f32s(simd.sqrt_f32s(v), epsilon))
                }, from simd.mul_f32s(at.load(weights), retention))
            }
        }
    }
}
