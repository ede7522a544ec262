//! Immutable, shared arrays.

mod element;
mod handle;

pub use element::{DType, Element};
pub use handle::{Tensor, TensorId};
