//! Runs [candle](https://docs.rs/candle-core/0.11) 0.11 models from a holder.
//!
//! | To | Use |
//! |---|---|
//! | keep candle's copy of each tensor, in the stored type | candle's own [`Device`](candle::Device), which is a [`Device`] |
//! | keep it in the type that the model computes in | [`Cast`] |
//! | load a model from a snapshot | [`var_builder`] |
//! | store a candle tensor | `Tensor::try_from(&tensor)` |
//!
//! # Element types
//!
//! candle lacks five of the [element types](crate::DType). `bool` becomes `u8`, `i8` becomes `i16`,
//! `u16` becomes `u32`, and `u64` becomes `i64` if every value fits. Text is refused.
//!
//! A float that is asked for as another float is rounded, but is refused if it would become
//! infinite. A conversion from or to an integer is refused unless every value stays exactly the same.
//!
//! # Sharing
//!
//! Every model that is built from one version of a tensor shares one replica. Do not change it in
//! place, as `slice_set` does. candle takes locks of its own, which are outside this crate's promise.

mod builder;
mod convert;

pub use builder::var_builder;
#[doc(no_inline)]
pub use {candle_core_0_11 as candle_core, candle_nn_0_11 as candle_nn};

use candle_core_0_11 as candle;

use crate::device::Device;
use crate::error::Result;
use crate::tensor::Tensor;

/// Keeps each tensor in its stored type, or in the
/// [nearest that candle has](crate::candle_0_11#element-types).
impl Device for candle::Device {
    type Replica = candle::Tensor;

    fn upload(&self, tensor: &Tensor) -> Result<candle::Tensor> {
        convert::to_candle(tensor, None, self)
    }
}

/// A candle device that keeps every float tensor in one type. Other tensors keep their own.
///
/// With it, a `bf16` checkpoint that runs in `f32` is cast once for each version of a tensor, and
/// not each time a model is built. The device holds only the result.
#[derive(Clone, Debug)]
pub struct Cast {
    dtype: candle::DType,
    device: candle::Device,
}

impl Cast {
    /// Keeps floats as `dtype` on `device`.
    pub fn new(dtype: candle::DType, device: &candle::Device) -> Self {
        let device = device.clone();
        Self { dtype, device }
    }
}

impl Device for Cast {
    type Replica = candle::Tensor;

    fn upload(&self, tensor: &Tensor) -> Result<candle::Tensor> {
        use crate::tensor::DType::{BF16, F16, F32, F64};

        let is_float = matches!(tensor.dtype(), F16 | BF16 | F32 | F64);
        convert::to_candle(tensor, is_float.then_some(self.dtype), &self.device)
    }
}
