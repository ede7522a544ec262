//! The optimisers' formulas, one number at a time.

use super::{DIM, L1, MAX_GRADIENT_NORM, MOMENTUM, Method, TableSetup, WEIGHT_DECAY};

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
    if setup.weight_decay && setup.method == Method::AdamW {
        w = w.map(|w| w * (1.0 - rate * f64::from(WEIGHT_DECAY)) as f32);
    } else if setup.weight_decay {
        g = [0, 1].map(|i| g[i] + WEIGHT_DECAY * w[i]);
    }
    for i in 0..DIM {
        let descent = match setup.method {
            Method::Sgd => rate as f32 * g[i],
            Method::Adagrad => {
                s[i] += g[i] * g[i];
                rate as f32 * (g[i] / (s[i].sqrt() + 1e-10))
            }
            Method::RowwiseAdagrad => {
                s[i] += squares(g) / DIM as f32;
                rate as f32 / (s[i].sqrt() + 1e-8) * g[i]
            }
            Method::Momentum => {
                m[i] = MOMENTUM * m[i] + g[i];
                rate as f32 * m[i]
            }
            Method::Ftrl => {
                s[i] += g[i] * g[i];
                let rate = rate as f32 / (1.0 + s[i].sqrt());
                let (pull, held) = if w[i] == 0.0 {
                    (m[i], 0.0)
                } else {
                    (L1.copysign(w[i]), w[i] / rate)
                };
                let [positive, negative] =
                    [-L1, L1].map(|l1| w[i] - rate * g[i] + rate * (pull + l1));
                m[i] = (pull - g[i] + held).clamp(-L1, L1);
                w[i] = [positive, 0.0, negative]
                    [usize::from(positive <= 0.0) + usize::from(negative < 0.0)];
                0.0
            }
            Method::Adam | Method::AdamW => {
                m[i] += (g[i] - m[i]) * 0.1;
                s[i] += (g[i] * g[i] - s[i]) * 0.001;
                let [first, second] = [0.9_f64, 0.999].map(|beta| 1.0 - beta.powf(count as f64));
                let epsilon = 1e-8
                    * if setup.method == Method::AdamW {
                        second.sqrt()
                    } else {
                        1.0
                    };
                (rate * second.sqrt() / first) as f32 * (m[i] / (s[i].sqrt() + epsilon as f32))
            }
        };
        w[i] -= descent;
    }
    [w, m, s]
}
