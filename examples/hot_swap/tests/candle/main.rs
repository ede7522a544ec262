//! The feature `candle-0_11`, and the example as a program.

mod builder;
mod conversions;
mod example;

use candle_core::{DType, Device};
use candle_nn::VarBuilder;
use tensorhold::candle_0_11::var_builder;
use tensorhold::{ConcurrentHolder, Holder, Replication, Tensor};

const CPU: &Device = &Device::Cpu;

/// A lazy holder on `device` that has `tensor` as `w`.
fn holding<D: tensorhold::Device>(device: D, tensor: impl Into<Tensor>) -> ConcurrentHolder<D> {
    let holder = ConcurrentHolder::with_devices([device], Replication::Lazy);
    holder.set("w", tensor.into()).unwrap();
    holder
}

fn weights<D>(holder: &ConcurrentHolder<D>, dtype: DType) -> VarBuilder<'static>
where
    D: tensorhold::Device<Replica = candle_core::Tensor>,
{
    var_builder(&holder.snapshot(), 0, dtype, CPU)
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, impl ToString>, words: &[&str]) {
    let message = result.map_err(|error| error.to_string()).unwrap_err();
    for word in words {
        assert!(message.contains(word), "{message:?} lacks {word:?}");
    }
}
