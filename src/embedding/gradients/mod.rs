//! Gradients that the caller keeps until a step, so that it can read, clip or drop them first.

mod held;
mod sums;

pub use held::Gradients;
pub use sums::GradientSums;
