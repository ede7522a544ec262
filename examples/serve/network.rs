//! The network in plain ndarray: what the trainer improves, and what answers are checked against.
//!
//! It is an autoencoder with one residual layer, whose decoder is its encoder transposed.

use std::hash::{DefaultHasher, Hasher};

use fastrand::Rng;
use tensorhold::ndarray::{Array2, ArrayView2, ArrayViewMut2};

/// The rows in a request or a training step.
pub const BATCH: usize = 8;
/// The numbers in a row.
pub const FEATURES: usize = 32;
pub const MAX_WIDTH: usize = 512;

const LEARNING_RATE: f32 = 0.05;

pub struct Network {
    pub encoder: Array2<f32>,
    pub mixer: Array2<f32>,
}

pub struct Activations {
    hidden: Array2<f32>,
    code: Array2<f32>,
    pub output: Array2<f32>,
}

impl Network {
    pub fn new(width: usize, rng: &mut Rng) -> Self {
        let mut encoder = Array2::zeros((FEATURES, width));
        randomise(encoder.view_mut(), rng);
        Self {
            encoder: encoder / (width.max(FEATURES) as f32).sqrt(),
            mixer: Array2::zeros((width, width)),
        }
    }

    pub fn forward(&self, input: &Array2<f32>) -> Activations {
        let hidden = input.dot(&self.encoder).mapv(f32::tanh);
        let code = &hidden + &hidden.dot(&self.mixer);
        let output = code.dot(&self.encoder.t());
        Activations {
            hidden,
            code,
            output,
        }
    }

    /// Takes one step of gradient descent, and returns the mean squared error before it.
    pub fn learn(&mut self, input: &Array2<f32>) -> f32 {
        let seen = self.forward(input);
        let error = seen.output - input;
        let at_code = error.dot(&self.encoder);
        let at_hidden = &at_code + &at_code.dot(&self.mixer.t());
        let at_product = at_hidden * (1.0 - seen.hidden.pow2());
        let at_encoder = input.t().dot(&at_product) + error.t().dot(&seen.code);
        let at_mixer = seen.hidden.t().dot(&at_code);

        let step = -LEARNING_RATE / BATCH as f32;
        self.encoder.scaled_add(step, &at_encoder);
        self.mixer.scaled_add(step, &at_mixer);
        error.pow2().sum() / error.len() as f32
    }
}

/// Fills `array` with numbers from -1 to 1.
pub fn randomise(mut array: ArrayViewMut2<'_, f32>, rng: &mut Rng) {
    array.map_inplace(|value| *value = 2.0 * rng.f32() - 1.0);
}

pub fn random_batch(rng: &mut Rng) -> Array2<f32> {
    let mut batch = Array2::zeros((BATCH, FEATURES));
    randomise(batch.view_mut(), rng);
    batch
}

/// A hash of every bit of an output, so that the output itself need not be kept.
pub fn digest(output: ArrayView2<'_, f32>) -> u64 {
    let mut hasher = DefaultHasher::new();
    for value in output {
        hasher.write_u32(value.to_bits());
    }
    hasher.finish()
}
