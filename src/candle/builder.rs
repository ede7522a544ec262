//! A snapshot as the source of a model's weights.

use candle_core_0_11 as candle;
use candle_nn_0_11::var_builder::SimpleBackend;
use candle_nn_0_11::{Init, VarBuilder};

use super::convert;
use crate::device::Device;
use crate::error::Error;
use crate::holder::Snapshot;
use crate::tensor::Tensor;

/// A [`VarBuilder`] that lends the replicas which `snapshot` has on the device numbered `number`.
///
/// `dtype` and `device` are the builder's, as in candle's own constructors. Give those of the
/// replicas, and a model costs no copying: only a tensor that has no replica yet is converted. A
/// tensor that is asked for in another type than its replica's is converted from the stored values
/// at each request, and one that is asked for on another device is copied there. Its replica is
/// made all the same, and the request fails if that does.
///
/// This is O(1). The builder keeps the snapshot, so all of a model's weights are of one instant,
/// whatever is written meanwhile.
///
/// The builder's errors name the tensor: one that is missing, has another shape, or
/// [cannot be converted](super#element-types). It also reports a `number` that is out of range.
pub fn var_builder<D: Device<Replica = candle::Tensor>>(
    snapshot: &Snapshot<D>,
    number: usize,
    dtype: candle::DType,
    device: &candle::Device,
) -> VarBuilder<'static> {
    let snapshot = snapshot.clone();
    let backend = Box::new(Weights { snapshot, number });
    VarBuilder::from_backend(backend, dtype, device.clone())
}

struct Weights<D: Device> {
    snapshot: Snapshot<D>,
    number: usize,
}

impl<D: Device> Weights<D> {
    /// A missing name gets candle's own error, which models match on to try another.
    fn stored(&self, name: &str) -> candle::Result<&Tensor> {
        let missing = || candle::Error::CannotFindTensor { path: name.into() };
        self.snapshot.try_get(name).ok_or_else(missing)
    }
}

impl<D: Device<Replica = candle::Tensor>> SimpleBackend for Weights<D> {
    fn get(
        &self,
        expected: candle::Shape,
        name: &str,
        _: Init,
        dtype: candle::DType,
        device: &candle::Device,
    ) -> candle::Result<candle::Tensor> {
        let shape = self.stored(name)?.shape();
        if shape != expected.dims() {
            let (msg, got) = (format!("`{name}` has another shape"), shape.into());
            return Err(candle::Error::UnexpectedShape { msg, expected, got });
        }
        self.get_unchecked(name, dtype, device)
    }

    fn get_unchecked(
        &self,
        name: &str,
        dtype: candle::DType,
        device: &candle::Device,
    ) -> candle::Result<candle::Tensor> {
        let stored = self.stored(name)?;
        let replica = self.snapshot.get_on(self.number, name);
        let replica = replica.map_err(candle::Error::wrap)?;
        let lent = if replica.dtype() == dtype {
            replica.to_device(device).map_err(Error::other)
        } else {
            // Not from the replica, which may have been rounded.
            convert::to_candle(stored, Some(dtype), device)
        };
        lent.map_err(|cause| candle::Error::msg(format!("cannot convert `{name}`: {cause}")))
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.snapshot.contains(name)
    }
}
