//! The optimisers' arithmetic, in the order of operations of their namesakes.

use pulp::Simd;

use super::optimizer::{Method, Optimizer};
use crate::rows::kernel::{norm, zip, zip2};
use crate::rows::vector::sum_of_squares;

/// An optimiser, with its constants for one step.
pub(crate) struct Update {
    method: Method,
    /// Adam's includes the correction of its bias.
    rate: f32,
    weight_decay: f32,
    max_gradient_norm: Option<f64>,
    epsilon: f32,
    /// One minus each of Adam's betas.
    forgetting: [f32; 2],
}

impl Update {
    /// For the `count`th step that has a gradient for the table.
    pub(crate) fn new(optimizer: &Optimizer, mut rate: f64, count: u64) -> Self {
        let (method, betas) = (optimizer.method, optimizer.betas.unwrap_or([0.9, 0.999]));
        if method == Method::Adam {
            let [first, second] = betas.map(|beta| 1.0 - libm::pow(beta, count as f64));
            rate = rate * second.sqrt() / first;
        }
        let epsilon = if method == Method::Adagrad {
            1e-10
        } else {
            1e-8
        };
        Self {
            method,
            rate: rate as f32,
            weight_decay: optimizer.weight_decay as f32,
            max_gradient_norm: optimizer.max_gradient_norm,
            epsilon: optimizer.epsilon.unwrap_or(epsilon) as f32,
            forgetting: betas.map(|beta| (1.0 - beta) as f32),
        }
    }

    /// Computes new weights and state from the `old` ones. It uses up `gradient`.
    #[inline(always)]
    pub(crate) fn apply(
        &self,
        simd: impl Simd,
        gradient: &mut [f32],
        old: (&[f32], &[f32]),
        new: (&mut [f32], &mut [f32]),
    ) {
        let ((weights, state), (new_weights, new_state)) = (old, new);
        let Self {
            rate,
            weight_decay,
            epsilon,
            ..
        } = *self;
        if let Some(limit) = self.max_gradient_norm
            && let norm = norm(gradient)
            && norm > limit
        {
            let scale = limit / norm;
            gradient
                .iter_mut()
                .for_each(|g| *g = (f64::from(*g) * scale) as f32);
        }
        if weight_decay != 0.0 {
            zip(gradient, weights, |g, w| g + weight_decay * w);
        }

        let rate = match self.method {
            Method::Sgd => rate,
            Method::RowwiseAdagrad => {
                new_state[0] = state[0] + sum_of_squares(simd, gradient) / gradient.len() as f32;
                rate / (new_state[0].sqrt() + epsilon)
            }
            Method::Adagrad => {
                let (state, new_state) =
                    (&state[..gradient.len()], &mut new_state[..gradient.len()]);
                zip2(new_state, state, gradient, |_, s, g| s + g * g);
                zip(gradient, new_state, |g, s| g / (s.sqrt() + epsilon));
                rate
            }
            Method::Adam => {
                let [first, second] = self.forgetting;
                let (means, squares) = state.split_at(gradient.len());
                let (new_means, new_squares) = new_state.split_at_mut(gradient.len());
                zip2(new_means, means, gradient, |_, m, g| m + (g - m) * first);
                zip2(new_squares, squares, gradient, |_, v, g| {
                    v + (g * g - v) * second
                });
                zip2(gradient, new_means, new_squares, |_, m, v| {
                    m / (v.sqrt() + epsilon)
                });
                rate
            }
        };
        zip2(new_weights, weights, gradient, |_, w, g| w - rate * g);
    }
}
