//! Makes one version of the weights after another.

use fastrand::Rng;
use tensorhold::ndarray::arr0;
use tensorhold::{ConcurrentHolder, Holder, Result, Tensor};

use crate::network::{Network, random_batch};

/// Version `n` depends only on `n` and the width, so the check can make it again.
pub struct Trainer {
    pub network: Network,
    pub version: u64,
    rng: Rng,
}

impl Trainer {
    pub fn new(width: usize) -> Self {
        let mut rng = Rng::with_seed(u64::MAX); // Requests are seeded with their numbers.
        Self {
            network: Network::new(width, &mut rng),
            version: 0,
            rng,
        }
    }

    /// Moves to the next version, and returns the loss of the one before.
    pub fn step(&mut self) -> f32 {
        self.version += 1;
        self.network.learn(&random_batch(&mut self.rng))
    }

    /// Publishes all the weights, and their version, at one instant.
    pub fn publish(&self, holder: &ConcurrentHolder) -> Result<()> {
        holder.set_all([
            ("encoder", Tensor::from(self.network.encoder.view())),
            ("mixer", Tensor::from(self.network.mixer.view())),
            ("version", Tensor::from(arr0(self.version))),
        ])
    }
}
