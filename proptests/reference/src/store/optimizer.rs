//! The optimisers' formulas, one number at a time.

use super::{DIM, MAX_GRADIENT_NORM, Method, TableSetup, WEIGHT_DECAY};

pub type Floats = [f32; DIM];

/// `count` is the number of steps that have had a gradient for the table. Returns the weights and the
/// two kinds of state, of which an optimiser may use part.
pub fn update(
    setup: &TableSetup,
    rate: f64,
    count: u64,
    mut g: Floats,
    [mut w, mut m, mut s]: [Floats; 3],
) -> [Floats; 3] {
    let squares = |g: Floats| g[0] * g[0] + g[1] * g[1];
    if setup.max_gradient_norm {
        let norm = match squares(g) {
            squares if squares.is_finite() => f64::from(squares).sqrt(),
            _ => f64::from(g[0]).hypot(g[1].into()),
        };
        let scale = (f64::from(MAX_GRADIENT_NORM) / norm).min(1.0);
        g = g.map(|g| (f64::from(g) * scale) as f32);
    }
    if setup.weight_decay {
        g = [0, 1].map(|i| g[i] + WEIGHT_DECAY * w[i]);
    }
    for i in 0..DIM {
        w[i] -= match setup.method {
            Method::Sgd => rate as f32 * g[i],
            Method::Adagrad => {
                s[i] += g[i] * g[i];
                rate as f32 * (g[i] / (s[i].sqrt() + 1e-10))
            }
            Method::RowwiseAdagrad => {
                s[i] += squares(g) / DIM as f32;
                rate as f32 / (s[i].sqrt() + 1e-8) * g[i]
            }
            Method::Adam => {
                m[i] += (g[i] - m[i]) * 0.1;
                s[i] += (g[i] * g[i] - s[i]) * 0.001;
                let [first, second] = [0.9_f64, 0.999].map(|beta| 1.0 - beta.powf(count as f64));
                (rate * second.sqrt() / first) as f32 * (m[i] / (s[i].sqrt() + 1e-8))
            }
        };
    }
    [w, m, s]
}
