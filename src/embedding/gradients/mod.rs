//! Gradients that their owner keeps until a step, so that it can read them, clip them or drop them meanwhile.

mod held;
mod sums;

pub use held::Gradients;
pub use sums::GradientSums;
