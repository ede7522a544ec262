//! What the tests of this binary share.

use tensorhold::ndarray::ArrayD;
use tensorhold::{BufferPool, Tensor};

/// A tensor of ones.
pub fn floats(shape: &[usize]) -> Tensor {
    Tensor::from(ArrayD::<f32>::ones(shape))
}

/// Gives the pool a new tensor, which it must keep, and returns where its memory is.
#[track_caller]
pub fn stock(pool: &BufferPool, shape: &[usize]) -> *const f32 {
    let tensor = floats(shape);
    let memory = tensor.view::<f32>().unwrap().as_ptr();
    assert!(pool.give(tensor));
    memory
}

/// The idle bytes and buffers.
pub fn contents(pool: &BufferPool) -> (usize, usize) {
    let stats = pool.stats();
    (stats.bytes, stats.buffers)
}
