//! Immutable, shared arrays, and the pool that recycles their memory.

mod element;
mod handle;
mod pool;
mod stacking;

pub use element::{DType, Element};
pub(crate) use handle::Shared;
pub use handle::{Tensor, TensorId};
pub use pool::{BufferPool, PoolStats};
